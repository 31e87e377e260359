/* Sends guest pages from wherever they are, without making any resident. One for each thread. */
#pragma once

#include "uffd/pager.h"
#include "vmm/migrate/wire.h"

struct sender {
    struct pager *pager;
    struct message message; /* the caller fills in its range, all but `zero` */
    uint64_t held[WIRE_MAX_RANGE_PAGES / 64];
    struct iovec *parts;
    size_t part_count;
    uint8_t *scratch; /* for pages that are not resident */
};

/* Even if it fails, sender_destroy() may follow. */
int sender_init(struct sender *sender, struct pager *pager, struct vmm_error *err);
void sender_destroy(struct sender *sender);

/* Starts a range, within one huge page, that carries nothing yet. */
struct page_range *sender_begin(struct sender *sender, uint64_t first, uint64_t count);

/* Sends the range, and gives the size of its data. */
int sender_send(struct sender *sender, struct link *link, uint64_t *data_bytes,
                struct vmm_error *err);
