#include "vmm/aging/wake.h"

#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

/* The most that is remembered, and so the most that a wrong guess costs. */
#define MAX_BYTES (16 * MIB)

struct wake {
    void (*rouse)(void *opaque);
    void *opaque;
    uint64_t capacity;

    pthread_mutex_t lock;
    bool asleep, due;
    uint64_t quota;    /* how many more pages the next waking may add */
    uint64_t added;    /* in all; the latest `capacity` are in the ring */
    uint64_t *in_ring; /* by page */
    uint64_t ring[];
};

struct wake *wake_create(const struct pager_layout *layout, void (*rouse)(void *opaque),
                         void *opaque)
{
    uint64_t capacity = MAX_BYTES / layout->page_bytes;
    struct wake *wake =
        calloc(1, sizeof(*wake) + (capacity + bitmap_words(layout->pages)) * sizeof(uint64_t));

    if (wake)
        *wake = (struct wake){rouse, opaque, capacity, PTHREAD_MUTEX_INITIALIZER,
                              .in_ring = wake->ring + capacity};
    return wake;
}

void wake_note_sleep(struct wake *wake)
{
    pthread_mutex_lock(&wake->lock);
    wake->asleep = true;
    wake->quota = wake->capacity;
    pthread_mutex_unlock(&wake->lock);
}

static void remember(struct wake *wake, uint64_t page)
{
    uint64_t *slot = &wake->ring[wake->added % wake->capacity];

    if (!wake->quota || bitmap_test(wake->in_ring, page))
        return;
    if (wake->added++ >= wake->capacity)
        bitmap_clear(wake->in_ring, *slot, 1);
    *slot = page;
    bitmap_set(wake->in_ring, page, 1);
    wake->quota--;
}

void wake_note_refault(struct wake *wake, uint64_t first, uint64_t count)
{
    pthread_mutex_lock(&wake->lock);
    bool woken = wake->asleep;

    wake->asleep = false;
    wake->due |= woken;
    /* More than a word is a guess of the pager's, which it can make again. */
    for (uint64_t page = first; count <= 64 && page < first + count; page++)
        remember(wake, page);
    pthread_mutex_unlock(&wake->lock);
    if (woken)
        wake->rouse(wake->opaque);
}

void wake_note_use(struct wake *wake, uint64_t word, uint64_t pages)
{
    pthread_mutex_lock(&wake->lock);
    for (; pages; pages &= pages - 1)
        remember(wake, word * 64 + (uint64_t)__builtin_ctzll(pages));
    pthread_mutex_unlock(&wake->lock);
}

uint64_t wake_pages(const struct wake *wake, uint64_t word)
{
    return __atomic_load_n(&wake->in_ring[word], __ATOMIC_RELAXED);
}

bool wake_recall(struct wake *wake, struct pager *pager)
{
    uint64_t pages = pager_layout(pager)->pages;

    pthread_mutex_lock(&wake->lock);
    uint64_t end = wake->due ? wake->added : 0;
    int ret = 0;

    wake->due = false;
    for (uint64_t i = end - min_u64(end, wake->capacity); !ret && i < end; i++) {
        uint64_t first = wake->ring[i % wake->capacity];
        uint64_t count =
            bitmap_find(wake->in_ring, first, min_u64(first + 64, pages), false) - first;

        pthread_mutex_unlock(&wake->lock);
        ret = pager_recall(pager, first, count, NULL);
        pthread_mutex_lock(&wake->lock);
    }
    pthread_mutex_unlock(&wake->lock);
    return end > 0;
}
