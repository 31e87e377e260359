/*
 * The library's threads. Each has a role, which decides what the sandbox lets it do, and starts
 * with all but crash signals blocked. Filters are inherited and only tighten, so only the
 * embedder's threads and THREAD_CONTROL may start threads, open paths or connect over the network.
 */
#pragma once

#include <pthread.h>

#include "vmm/base/error.h"

enum thread_role {
    THREAD_CONTROL, /* a job's coordinator, or the ager */
    THREAD_VCPU,    /* KVM_RUN, device registers, and in exit mode what THREAD_PAGER does */
    THREAD_DEVICE,  /* the event loop and disk workers; may connect to Unix sockets */
    THREAD_PAGER,   /* fault handlers and bulk workers: I/O on descriptors that are already open */
    THREAD_LOOKUP,  /* runs the host's name service modules; a call that it may not make fails */
    THREAD_ROLES,
};

/* How a VM starts its threads. NULL, or a NULL `confine`, means no sandbox. */
struct spawner {
    int (*confine)(enum thread_role role, struct vmm_error *err);
};

/* Starts zeroed, and must not move while the thread runs. */
struct thread {
    pthread_t handle;
    bool started;
    int id; /* the kernel's */
};

/* Returns once the thread is confined. `name` is cut to 15 bytes. */
int thread_start(struct thread *thread, const struct spawner *spawner, enum thread_role role,
                 const char *name, void (*run)(void *), void *argument, struct vmm_error *err);

/* Does nothing if the thread was never started, or has been joined. */
void thread_join(struct thread *thread);

/* The CPU time that it has had, or 0 if it is not running. */
uint64_t thread_cpu_ns(const struct thread *thread);

int thread_pin(const struct thread *thread, unsigned host_cpu, struct vmm_error *err);
