/* The inside of a disk, for this folder alone. */
#pragma once

#include "devices/block/disk.h"
#include "vmm/base/staged.h"
#include "vmm/base/util.h"

struct disk {
    const struct device_env *env;
    char id[SPEC_ID_BYTES];
    uint64_t size_bytes, blocks;
    bool ignore_flush;
    bool plain;     /* a raw file that the user has named, and nothing else */
    bool temporary; /* its writes end with it */
    bool made;      /* the monitor has chosen its file's name */

    struct io *direct, *_Atomic slow;
    struct loop_watch direct_ready, slow_ready;
    struct io_list finished; /* the loop's: those that needed neither */
    uint8_t *bounce;         /* the slow thread's: twice DISK_MAX_BYTES */
    struct log_limit complaints;

    /* For all that follows. It is held across file I/O, so the loop only ever tries it. */
    pthread_mutex_t lock;
    struct volume *volume;
    struct volume *source;
    uint64_t *absent;
    _Atomic uint64_t absent_blocks;
    struct staged_file *_Atomic unnamed; /* the file, until it is whole */
    _Atomic uint64_t arrived_bytes;
    struct thread filler;

    pthread_mutex_t watch_lock; /* held briefly; changing the list takes both */
    struct disk_watch *_Atomic watches;
    struct disk_watch changes; /* since `mark` */
    uint8_t mark[DISK_MARK_BYTES];
};

/* ---- blocks.c. Ranges are in bytes, and `room` has DISK_MAX_BYTES. ---- */

/* With the lock held: whether a request would have to fetch, or to pay, first. */
bool blocks_in_the_way(struct disk *disk, uint64_t offset, uint64_t length, bool write);

void blocks_note_write(struct disk *disk, uint64_t offset, uint64_t length);

/* Of a plain disk, while no request is in flight and no job has it. */
void disk_resize(struct disk *disk, uint64_t size_bytes);

/* Makes a range present. */
int blocks_fetch(struct disk *disk, uint64_t offset, uint64_t length, uint8_t *room,
                 struct vmm_error *err);

int blocks_write(struct disk *disk, const uint8_t *data, uint64_t offset, uint64_t length,
                 uint8_t *room, struct vmm_error *err);

/* ---- requests.c ---- */

/* Without the lock. */
int disk_flush(struct disk *disk, bool durable, struct vmm_error *err);

/* After a failure: whether it was a full file system, and is worth repeating, after a rest. */
bool disk_await_room(struct disk *disk, const struct vmm_error *error);
