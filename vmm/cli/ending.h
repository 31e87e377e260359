/* However a monitor ends, SIGKILL aside, its terminal and sockets are put back first. */
#pragma once

#include <libvmm.h>

/*
 * Handles crashes, sandbox violations and requests to end. A request wakes the eventfd; if the
 * process is still there some seconds later, or is asked again, it ends from the handler.
 */
void ending_install(int wake_fd);

/* Call it first. SIGTERM then asks for a shutdown, and counts as a request to end after `ms`. */
void ending_defer_term(uint64_t ms);
bool ending_shutdown_asked(void);

/* Makes that SIGTERM an ordinary one. */
void ending_give_up_shutdown(void);

/* The signal that asked the process to end, or 0. */
int ending_signal(void);

/* Cleans up, and waits until the process is asked to end. */
void ending_linger(void);

/* Cleans up, then exits with `status`, or by the signal that asked for the end. */
_Noreturn void ending_exit(int status);
