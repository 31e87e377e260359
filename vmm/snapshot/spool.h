/*
 * Copies of pages that a guest is about to change, on their way to a file. That can take tens
 * of milliseconds over one write, and the guest would wait for all of that. Any thread may call.
 */
#pragma once

#include "uffd/pager.h"

#define SPOOL_MAX_SLOTS 128

struct spool_slot {
    atomic_int state;
    uint64_t first, count;
};

/* All zeros is a spool with no room. */
struct spool {
    uint8_t *room;
    size_t page_bytes, slot_bytes;
    unsigned slot_count;
    struct spool_slot slots[SPOOL_MAX_SLOTS];
};

/* Makes room for up to `bytes`, which cost memory only as they are used. */
void spool_open(struct spool *spool, uint64_t bytes, size_t page_bytes, size_t slot_bytes);
void spool_close(struct spool *spool);

/* Never waits. Returns whether it had room. */
bool spool_put(struct spool *spool, uint64_t first, uint64_t count, const uint8_t *data);

/* Saves what was put before the call, except for what another thread is saving. */
int spool_drain(struct spool *spool, struct page_sink *sink, struct vmm_error *err);
