/*
 * The event loop on which a VM's devices do their work: one thread around level-triggered epoll.
 * Callbacks and loop_call() functions never run at the same time as each other.
 */
#pragma once

#include <sys/epoll.h>

#include "vmm/base/thread.h"

struct loop;

/* Owned by the caller, who fills in the first three fields. */
struct loop_watch {
    int fd;
    void (*ready)(void *opaque, uint32_t events);
    void *opaque;
    uint32_t events; /* as last given to loop_watch() */
};

int loop_create(struct loop **loop, struct vmm_error *err);
void loop_destroy(struct loop *loop);

/* Until the thread is started, a test may drive the loop with loop_run_once(). */
int loop_start(struct loop *loop, const struct spawner *spawner, struct vmm_error *err);
void loop_stop(struct loop *loop);

/* Waits and dispatches. Returns how many descriptors were ready. */
int loop_run_once(struct loop *loop, int timeout_ms);

/*
 * Sets the EPOLL bits that a watch waits for; 0 removes it. Calls for one watch must not race. Once
 * removed on the loop's own thread, or while no thread runs, a watch is not called again and may be
 * freed. A regular file gives -EPERM.
 */
int loop_watch(struct loop *loop, struct loop_watch *watch, uint32_t events);

/*
 * Runs `run` on the loop's thread, or here if there is none, and returns after it has. If the loop
 * is stuck (on an absent page, say) until the deadline, it returns -ETIMEDOUT and `run` never runs.
 */
int loop_call(struct loop *loop, void (*run)(void *), void *argument, uint64_t deadline_ns);
