/* The life of a process that holds a VM: set-up, the main loop and the way out. */
#pragma once

#include "vmm/api/monitor.h"
#include "vmm/cli/host.h"

#define CONSOLE_HELP                                                                               \
    "The guest's serial port is on stdin and stdout. On a terminal, Ctrl-A x ends the VM."

/*
 * Sets up signals, the control socket and the console, and returns the process's one monitor.
 * `guest_command`, if not NULL, is run once the guest is up, and has the standard streams instead
 * of the console. Like the other calls here, it ends the process when it fails.
 */
struct monitor *foreground_open(struct host_options *host, const struct vmm_command *guest_command);

/* Gives the monitor an empty VM, then drops privileges if asked to, and confines its files. */
struct vmm *foreground_create_vm(const struct host_options *host);

/* Before the socket is served: gives up on an incoming VM, and makes another empty one. */
struct vmm *foreground_replace_vm(const struct host_options *host);

/* Before the socket is served, so that no command comes first. A failure is only told. */
void foreground_renew_identity(void);

/* The vmm_arrival_fn. */
void foreground_arrived(void *unused, const char *name);

/* Serves the console and the control socket until the VM or a signal ends the process. */
_Noreturn void foreground_serve(void);

_Noreturn void foreground_fail(const struct vmm_error *err);
