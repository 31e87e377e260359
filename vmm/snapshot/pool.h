/*
 * The pages of a VM's checkpoints, in one file that has no name. Each lies in a numbered slot,
 * which any number of checkpoints can share. Slot 0 stands for zeros. Any thread, once it is open.
 */
#pragma once

#include <pthread.h>

#include "vmm/base/error.h"

/* Starts zeroed. */
struct pool {
    pthread_mutex_t lock;
    int fd;
    uint8_t *users; /* by slot */
    uint64_t capacity, end, next, free_slots;
};

/* Control. Does nothing if it is open already. */
int pool_open(struct pool *pool, const char *folder, struct vmm_error *err);
void pool_close(struct pool *pool);

/* Stores pages, and replaces `slots` with theirs. NULL `data` is zeros. */
int pool_put(struct pool *pool, uint32_t *slots, uint64_t count, const uint8_t *data,
             struct vmm_error *err);

int pool_get(struct pool *pool, const uint32_t *slots, uint64_t count, uint8_t *data,
             struct vmm_error *err);

/* Adds 1 or -1 to the users of each. */
void pool_count(struct pool *pool, const uint32_t *slots, uint64_t count, int change);
