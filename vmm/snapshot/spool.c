#include "vmm/snapshot/spool.h"

#include <string.h>
#include <sys/mman.h>

#include "vmm/base/util.h"

enum {
    SLOT_FREE,
    SLOT_BUSY,
    SLOT_FULL
};

void spool_open(struct spool *spool, uint64_t bytes, size_t page_bytes, size_t slot_bytes)
{
    unsigned count = (unsigned)min_u64(div_round_up(bytes, slot_bytes), SPOOL_MAX_SLOTS);

    spool->room = reserve_memory(count * slot_bytes);
    if (!spool->room)
        return;
    madvise(spool->room, count * slot_bytes, MADV_HUGEPAGE);
    spool->page_bytes = page_bytes;
    spool->slot_bytes = slot_bytes;
    spool->slot_count = count;
}

void spool_close(struct spool *spool)
{
    if (spool->room)
        munmap(spool->room, spool->slot_count * spool->slot_bytes);
    spool->room = NULL;
    spool->slot_count = 0;
}

static bool take(struct spool_slot *slot, int state)
{
    return slot->state == state && atomic_compare_exchange_strong(&slot->state, &state, SLOT_BUSY);
}

/* The first slot that is free, so that few are ever touched. */
bool spool_put(struct spool *spool, uint64_t first, uint64_t count, const uint8_t *data)
{
    for (unsigned i = 0; i < spool->slot_count; i++) {
        struct spool_slot *slot = &spool->slots[i];

        if (count * spool->page_bytes > spool->slot_bytes || !take(slot, SLOT_FREE))
            continue;
        memcpy(spool->room + i * spool->slot_bytes, data, count * spool->page_bytes);
        slot->first = first;
        slot->count = count;
        slot->state = SLOT_FULL;
        return true;
    }
    return false;
}

int spool_drain(struct spool *spool, struct page_sink *sink, struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < spool->slot_count; i++) {
        struct spool_slot *slot = &spool->slots[i];

        if (!take(slot, SLOT_FULL))
            continue;
        ret = sink->save(sink, slot->first, slot->count, spool->room + i * spool->slot_bytes, err);
        slot->state = SLOT_FREE;
    }
    return ret;
}
