/*
 * Waits for guest memory in the event loop's place, so that an absent page holds up only the queue
 * that needs it. The loop makes the calls on a struct wait.
 */
#pragma once

#include "vmm/core/device.h"

/* A chain's buffers, an indirect table and the rings. */
#define WAIT_MAX_RANGES 260

struct fetcher;

/* What one queue waits for. The ranges stay held until it has used them, so it always gets on. */
struct wait {
    struct fetcher *fetcher;
    int event_fd;        /* signalled when they are there */
    atomic_bool pending; /* the rest is the fetcher's meanwhile */
    bool failed;         /* the VM is ending */
    unsigned count, held;
    struct wait *next;
    struct {
        uint64_t gpa, length;
        struct memory_span span;
    } ranges[WAIT_MAX_RANGES];
};

/* Control. After a failure, destroy whatever `*fetcher` is. */
int fetcher_create(struct device_env *env, struct fetcher **fetcher, struct vmm_error *err);
void fetcher_destroy(struct fetcher *fetcher);

/* These two are not for a wait that is pending. */
void wait_add(struct wait *wait, uint64_t gpa, uint64_t length);

/* At the end of a turn: starts on what has been added, or else lets go of what has been used. */
void wait_settle(struct wait *wait);

/* Lets go of everything, once the fetcher has. */
void wait_cancel(struct wait *wait);
