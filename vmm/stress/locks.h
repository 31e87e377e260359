/*
 * KVM's MMU lock, as the kernel's tracing sees it: how often one thread takes it, and how long
 * vCPUs wait for it. It needs root, kprobes and tracefs, and leaves nothing behind. One thread.
 */
#pragma once

#include "vmm/machine/control.h"

struct lock_trace;

/* Each is -1 if the kernel cannot tell. */
struct lock_counts {
    int64_t takes, waits, wait_ns;
};

/* NULL if there is nothing to be had. */
struct lock_trace *lock_trace_start(struct machine *machine, int taker_thread_id);

/* Call it every few milliseconds, or events are lost. */
void lock_trace_poll(struct lock_trace *trace);

/* Frees the trace. */
struct lock_counts lock_trace_end(struct lock_trace *trace);
