#include "vmm/core/dirty.h"

#include <stdlib.h>

#include "vmm/base/bitmap.h"

int dirty_init(struct dirty_log *log, uint64_t page_count, struct vmm_error *err)
{
    *log = (struct dirty_log){.page_count = page_count, .pending = bitmap_new(page_count)};
    pthread_mutex_init(&log->lock, NULL);
    return log->pending ? 0 : error_no_memory(err);
}

void dirty_destroy(struct dirty_log *log)
{
    free(log->pending);
    log->pending = NULL;
}

/*
 * Marks are made even while there is no consumer. Asking first would need a full barrier between
 * the device's write and the question, which costs what the mark does.
 */
void dirty_mark(struct dirty_log *log, uint64_t first, uint64_t count)
{
    bitmap_set(log->pending, first, count);
}

static int distribute(struct dirty_log *log, struct vmm_error *err)
{
    int ret = 0;

    if (log->consumers && log->tracker.collect)
        ret = log->tracker.collect(log->tracker.opaque, log->pending, err);
    for (uint64_t i = 0; i < bitmap_words(log->page_count); i++) {
        uint64_t word;

        if (!__atomic_load_n(&log->pending[i], __ATOMIC_RELAXED))
            continue;
        /* Pairs with the release in bitmap_set(): whoever takes a mark sees the write. */
        word = __atomic_exchange_n(&log->pending[i], 0, __ATOMIC_ACQUIRE);
        for (struct dirty_consumer *each = log->consumers; each; each = each->next)
            __atomic_fetch_or(&each->pages[i], word, __ATOMIC_RELAXED);
    }
    return ret;
}

int dirty_sync(struct dirty_log *log, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&log->lock);
    ret = distribute(log, err);
    pthread_mutex_unlock(&log->lock);
    return ret;
}

static int enable_tracker(struct dirty_log *log, bool enabled, struct vmm_error *err)
{
    return log->tracker.enable ? log->tracker.enable(log->tracker.opaque, enabled, err) : 0;
}

int dirty_open(struct dirty_log *log, struct dirty_consumer *consumer, struct vmm_error *err)
{
    return dirty_open_wide(log, consumer, log->page_count, err);
}

int dirty_open_wide(struct dirty_log *log, struct dirty_consumer *consumer, uint64_t bits,
                    struct vmm_error *err)
{
    uint64_t *pages = bitmap_new(bits);
    int ret;

    if (!pages)
        return error_no_memory(err);
    pthread_mutex_lock(&log->lock);
    /* Earlier changes belong to the earlier consumers. */
    ret = distribute(log, err);
    if (!ret && !log->consumers)
        ret = enable_tracker(log, true, err);
    if (ret) {
        free(pages);
    } else {
        *consumer = (struct dirty_consumer){.pages = pages, .next = log->consumers};
        log->consumers = consumer;
    }
    pthread_mutex_unlock(&log->lock);
    return ret;
}

void dirty_close(struct dirty_log *log, struct dirty_consumer *consumer)
{
    struct dirty_consumer **link = &log->consumers;

    if (!consumer->pages)
        return;
    pthread_mutex_lock(&log->lock);
    while (*link != consumer)
        link = &(*link)->next;
    *link = consumer->next;
    if (!log->consumers)
        enable_tracker(log, false, NULL); /* a failure only leaves the guest slower */
    pthread_mutex_unlock(&log->lock);
    free(consumer->pages);
    consumer->pages = NULL;
}
