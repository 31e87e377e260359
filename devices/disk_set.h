/*
 * The disks that go along with a VM. Their blocks are numbered on from the pages of memory, so that
 * a snapshot, a migration or a fork moves both alike. Control threads make and release a set.
 */
#pragma once

#include "devices/block/disk.h"

/* Each disk begins at a multiple of this, so no huge page or bitmap word holds parts of two. */
#define DISK_SET_ALIGNMENT 8192
#define DISK_SET_MAX_BYTES (UINT64_C(1) << 41) /* with memory */

enum disk_choice {
    DISKS_PRIVATE, /* those that no other monitor could open */
    DISKS_ALL,
    DISKS_ARRIVING, /* those that the saved shape said would come */
};

struct placed_disk {
    struct disk *disk;
    uint32_t device; /* its place among all devices */
    uint64_t first, blocks, size_bytes;
};

/* Zeroed, it is empty. */
struct disk_set {
    struct devices *devices;
    uint64_t end;   /* of the last disk, or of memory */
    uint64_t pages; /* of both, without the gaps between */
    unsigned count;
    struct placed_disk list[VMM_MAX_DISKS];
};

/* No disk can be exchanged until the set is released. */
int disk_set_make(struct devices *devices, enum disk_choice choice, struct disk_set *set,
                  struct vmm_error *err);
void disk_set_release(struct disk_set *set);

/* The disk that has the start of a range, and how much of the range; NULL if none has. */
const struct placed_disk *disk_set_find(const struct disk_set *set, uint64_t first,
                                        uint64_t *count);
