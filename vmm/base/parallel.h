/* Shares a range of pages out among a few THREAD_PAGER threads. Control threads only. */
#pragma once

#include "vmm/base/thread.h"

/* Beyond this, one file's lock or its disk is the limit. */
#define MAX_THREADS 4

struct parallel_work {
    const struct spawner *spawner;
    unsigned threads;
    uint64_t pages, chunk_pages;
    int (*run)(void *opaque, uint64_t first, uint64_t count, unsigned thread,
               struct vmm_error *err);
    void *opaque;
};

/* How many threads are worth starting for work that has the host to itself. */
unsigned parallel_threads(void);

/* Returns when all chunks are done, or soon after the first failure, with that. */
int parallel_run(const struct parallel_work *work, struct vmm_error *err);
