/*
 * A disk's back end: where its blocks are. To add one, fill in a struct disk_ops and have
 * disk_open() choose it. Requests are the event loop's, and never block it. Control threads make
 * the other calls.
 */
#pragma once

#include "devices/block/io.h"
#include "devices/spec.h"

#define SECTOR_BYTES 512

struct disk {
    const struct disk_ops *ops;
    uint64_t size_bytes;    /* whole sectors */
    uint64_t device, inode; /* the same for two that are one disk */
    int event_fd;           /* readable while `take` may have something */
};

struct disk_ops {
    /* As io_queue(), io_submit() and io_take(). The back end chooses the operation's `fd`. */
    void (*queue)(struct disk *disk, struct io_operation *operation);
    bool (*submit)(struct disk *disk);
    struct io_operation *(*take)(struct disk *disk);

    /* One writer or any number of readers. Does nothing if it is held already. */
    int (*claim)(struct disk *disk, const char *path, struct vmm_error *err);
    /* Makes the writes so far visible to another host. Requests may be in flight. */
    int (*share)(struct disk *disk);
    void (*release)(struct disk *disk);
    void (*close)(struct disk *disk);
};

/*
 * Opens `path` as `spec` asks, and does not claim it. After a failure, close whatever `*disk` is.
 */
int disk_open(const struct device_spec *spec, const char *path, const struct spawner *spawner,
              struct disk **disk, struct vmm_error *err);

static inline void disk_close(struct disk *disk)
{
    if (disk)
        disk->ops->close(disk);
}
