/* Sends guest pages from wherever they are, without making any resident. One for each thread. */
#pragma once

#include "vmm/migrate/disks.h"

struct sender {
    struct page_walker *walker;
    const struct heat *heat;      /* NULL unless the target wants it */
    const struct disk_set *disks; /* or NULL */
    uint8_t *room;                /* for their blocks */
    size_t page_bytes;
    struct message message; /* the caller fills in `carried` */
    struct iovec *parts;
    size_t part_count;
};

/* Even if it fails, sender_destroy() may follow. */
int sender_init(struct sender *sender, struct guest_memory *memory, const struct disk_set *disks,
                bool with_heat, struct vmm_error *err);
void sender_destroy(struct sender *sender);

/* Starts a range, within one huge page, that carries nothing yet. */
struct page_range *sender_begin(struct sender *sender, uint64_t first, uint64_t count);

/* Sends the range, and gives the size of its data. */
int sender_send(struct sender *sender, struct link *link, uint64_t *data_bytes,
                struct vmm_error *err);
