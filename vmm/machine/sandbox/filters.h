/* The tables that policy.c generates at build time. */
#pragma once

#include <linux/filter.h>

#include "vmm/base/thread.h"

#define SANDBOX_MAX_STEPS  512
#define SANDBOX_CALLS      512
#define SANDBOX_NAME_BYTES 24

/* Stands for the process's id until a filter is loaded. No real id is this large. */
#define SANDBOX_OWN_PID 0x5e1f0000u

struct sandbox_filter {
    const struct sock_filter *steps;
    unsigned short count;
};

extern const struct sandbox_filter sandbox_filters[THREAD_ROLES];
extern const char sandbox_call_names[SANDBOX_CALLS][SANDBOX_NAME_BYTES];
