/* Seccomp filters by thread role. policy.c has the allow-lists. */
#pragma once

#include "vmm/base/thread.h"

/*
 * Confines the calling thread for good. A call outside its list raises SIGSYS, or for THREAD_LOOKUP
 * fails with ENOSYS.
 */
int sandbox_confine(enum thread_role role, struct vmm_error *err);

/* NULL if unknown. Safe in a signal handler. */
const char *sandbox_call_name(int number);
