/* Standard input as the guest's keyboard: raw mode and the escape key. Main thread only. */
#pragma once

#include <libvmm.h>

/* Returns the descriptor that the guest should read: stdin itself unless that is a terminal. */
int terminal_open(struct vmm_error *err);

/* Whether keys have to be relayed, now or once the process is in the foreground. */
bool terminal_is_open(void);

/* Enters raw mode if the process is in the foreground. Returns whether to poll stdin. */
bool terminal_take(void);

/* Raw mode both ways, with no escape key, for a terminal in the guest. */
void terminal_lend(void);

/* Passes on what has been typed. Returns false after Ctrl-A x. */
bool terminal_relay(void);

/* Any thread; safe in a signal handler. */
void terminal_restore(void);
