/*
 * The dirty log: which pages the guest, its devices or a discard have changed. It has one owner,
 * and a bitmap for each consumer, which that consumer clears when it sees fit. Any thread.
 */
#pragma once

#include <pthread.h>

#include "vmm/base/error.h"

/* How the log reaches the hypervisor's. */
struct dirty_tracker {
    int (*enable)(void *opaque, bool enabled, struct vmm_error *err);
    /* Adds the pages written since the last call to `pages`, and starts watching them again. */
    int (*collect)(void *opaque, uint64_t *pages, struct vmm_error *err);
    void *opaque;
};

struct dirty_consumer {
    uint64_t *pages; /* a bitmap by page number; NULL while closed */
    struct dirty_consumer *next;
};

struct dirty_log {
    uint64_t page_count;
    struct dirty_tracker tracker;
    uint64_t *pending; /* not yet handed to the consumers */
    pthread_mutex_t lock;
    struct dirty_consumer *consumers;
};

int dirty_init(struct dirty_log *log, uint64_t page_count, struct vmm_error *err);
void dirty_destroy(struct dirty_log *log);

/* Starts a consumer with a clean bitmap. Logging slows the guest, and runs while there is one. */
int dirty_open(struct dirty_log *log, struct dirty_consumer *consumer, struct vmm_error *err);

/* The same with a bitmap of `bits`, of which those after memory's are the consumer's own. */
int dirty_open_wide(struct dirty_log *log, struct dirty_consumer *consumer, uint64_t bits,
                    struct vmm_error *err);

/* Does nothing to a consumer that is zeroed or already closed. */
void dirty_close(struct dirty_log *log, struct dirty_consumer *consumer);

/* Brings every consumer's bitmap up to date. Clear a page's bit before reading the page. */
int dirty_sync(struct dirty_log *log, struct vmm_error *err);

/* Call it after the pages have changed. */
void dirty_mark(struct dirty_log *log, uint64_t first, uint64_t count);
