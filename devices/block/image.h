/* A disk's file or block device on the host, and its lock. Control threads only. */
#pragma once

#include "vmm/base/error.h"

#define SECTOR_BYTES 512

struct image {
    int fd;              /* -1 when closed */
    uint64_t size_bytes; /* whole sectors */
    uint64_t device, inode;
    bool read_only, locked;
    bool shared; /* another host may reach it without going through this one's page cache */
};

/* Does not lock it. */
int image_open(struct image *image, const char *path, bool read_only, struct vmm_error *err);
void image_close(struct image *image);

/* One writer or any number of readers. Does nothing if it is held already. */
int image_lock(struct image *image, const char *path, struct vmm_error *err);
void image_unlock(struct image *image);
