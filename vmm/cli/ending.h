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

/* Takes an untrusted name. */
typedef int privileged_fn(const char *name, struct vmm_error *err);

/*
 * Leaves a small process behind with today's privileges, to remove the sockets made so far once
 * this one no longer may. It lets go of `listener`. Call it before there are threads.
 */
int ending_keep_privileges(int listener, privileged_fn *errand, struct vmm_error *err);

/* Runs that errand there, or here if there is no such process. */
int ending_with_privileges(privileged_fn *errand, const char *name, struct vmm_error *err);

/* Cleans up, then exits with `status`, or by the signal that asked for the end. */
_Noreturn void ending_exit(int status);
