/* A disk's file or block device on the host, and its lock. Control threads only. */
#pragma once

#include "vmm/base/error.h"

#define SECTOR_BYTES 512

struct disk_image {
    int fd;              /* -1 when closed */
    uint64_t size_bytes; /* whole sectors */
    uint64_t device, inode;
    bool read_only, locked;
    bool shared; /* another host may reach it without going through this one's page cache */
};

/* Does not lock it. */
int disk_image_open(struct disk_image *image, const char *path, bool read_only,
                    struct vmm_error *err);
void disk_image_close(struct disk_image *image);

/* One writer or any number of readers. Does nothing if it is held already. */
int disk_image_lock(struct disk_image *image, const char *path, struct vmm_error *err);
void disk_image_unlock(struct disk_image *image);
