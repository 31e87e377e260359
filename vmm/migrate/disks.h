/*
 * What disks add to a migration. Their blocks are pages after those of memory, and move as those
 * do. The target begins with zeros, or with a base of its own, so only what differs from that is
 * pending.
 */
#pragma once

#include "devices/disk_set.h"
#include "vmm/migrate/session.h"

/* The target. Makes the blob of SUMS; free() it. */
int disks_sum(const struct disk_set *disks, struct session *session, uint64_t seed,
              struct message *message, struct vmm_error *err);

/* The source. Adds to `pending` the blocks that are not as SUMS says. */
int disks_compare(const struct disk_set *disks, struct session *session, uint64_t seed,
                  const struct message *sums, uint64_t *pending, struct vmm_error *err);

/* The disk that has all of a range that one message may carry, or NULL. */
const struct placed_disk *disks_locate(const struct disk_set *disks, uint64_t first,
                                       uint64_t count);

/* The target. Has absent blocks fetched from `source`, over that lane. */
int disks_attach(const struct disk_set *disks, struct page_source *source, unsigned lane,
                 struct vmm_error *err);

/* Makes the blocks in `stale` absent, and clears them there. */
void disks_invalidate(const struct disk_set *disks, uint64_t *stale);

/* Stores those of a range that it carries, or with `only_absent` those of them. */
int disks_store(const struct placed_disk *placed, const struct page_range *range,
                const uint8_t *data, bool only_absent, struct vmm_error *err);

/* Also adds them to `bitmap`, unless that is NULL. */
uint64_t disks_absent(const struct disk_set *disks, uint64_t *bitmap);
