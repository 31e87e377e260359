/* A disk in a snapshot, as a volume that any number of threads may read. */
#pragma once

#include "vmm/snapshot/image.h"

/* NULL if out of memory. */
struct volume *image_disk(struct image *image, const struct placed_disk *placed);

/* What disk_mark() is given, for a disk as a snapshot holds it. */
struct disk_mark {
    struct snapshot_id id;
    uint64_t first;
};

_Static_assert(sizeof(struct disk_mark) == DISK_MARK_BYTES, "the disk compares this much");
