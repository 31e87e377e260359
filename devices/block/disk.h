/*
 * A disk: a stack of volumes, the guest's requests on it, and what jobs need of it. A request whose
 * bytes lie ready in a file goes straight there. Any other is done by a thread of the disk's own.
 *
 * Jobs see blocks of the host's page size. They may have them watched, or declare them absent.
 */
#pragma once

#include "devices/block/io.h"
#include "devices/block/volume.h"
#include "devices/spec.h"
#include "vmm/base/util.h"
#include "vmm/core/device.h"

struct disk;

/* ---- open.c: control ---- */

/* Opens what `spec` asks for, with `path` as its image, and does not claim it. It may name the
 * spec. */
int disk_open(struct device_spec *spec, const char *path, const struct device_env *env,
              struct disk **disk, struct vmm_error *err);
void disk_close(struct disk *disk); /* also after a failure; NULL is allowed */

/* A file with no name in `folder`, or in the default one. */
int disk_open_temporary(const char *folder, struct vmm_error *err);

uint64_t disk_size_bytes(const struct disk *disk);

int disk_claim(struct disk *disk, struct vmm_error *err);
/* Makes the writes so far visible to another host. Requests may be in flight. */
int disk_share(struct disk *disk, struct vmm_error *err);
void disk_release(struct disk *disk);

/* Whether no file that another monitor could open has its contents. */
bool disk_is_private(struct disk *disk);

/* The read-only file at the bottom of its stack, or NULL. */
const struct volume *disk_base(const struct disk *disk);

/* Before any request: a disk that is arriving has these contents. Takes `volume`. */
int disk_fill_from(struct disk *disk, struct volume *volume, struct vmm_error *err);

/* After that, once the VM has started: if its file is to last, a thread fills and settles it. */
int disk_start_filling(struct disk *disk, struct vmm_error *err);

/* Once an arriving disk is whole: makes it last, and gives its file its name. */
int disk_settle(struct disk *disk, struct vmm_error *err);

/* The disk is now another monitor's. If this one made its file, it removes that. */
void disk_abandon(struct disk *disk);

/* ---- requests.c: on the loop, unless one says otherwise. None blocks. ---- */

/* Control. Has `ready` called when disk_take() may have something. NULL ends that. */
int disk_connect(struct disk *disk, void (*ready)(void *, uint32_t), void *opaque);

/* As io_queue(), io_submit() and io_take(). It may shorten the operation's `iov`. */
void disk_queue(struct disk *disk, struct io_operation *operation);
bool disk_submit(struct disk *disk);
struct io_operation *disk_take(struct disk *disk);

/* Blocks, until disk_take() may have something. */
void disk_wait(struct disk *disk, int timeout_ms);

/* Control. Comes before any watch. */
int disk_start_thread(struct disk *disk, struct vmm_error *err);

/* ---- blocks.c: any thread that may block. A range has at most DISK_MAX_BLOCKS. ---- */

#define DISK_MAX_BYTES  (2 * MIB)
#define DISK_MAX_BLOCKS (DISK_MAX_BYTES / host_page_bytes())

/* The caller's. Both bitmaps are by block, and either may be NULL. */
struct disk_watch {
    uint64_t *changed; /* a block's bit is set once a write to it has ended */
    /* Each of these goes to `sink` once, as page `first` + block, at the latest before it changes.
     */
    uint64_t *owed;
    struct page_sink *sink;
    uint64_t first;
    bool over_base;         /* leave out those that are as in disk_base() */
    struct vmm_error error; /* with a code, nothing is owed any more; the guest is never held up */
    struct disk_watch *next;
};

/* With `owed`, no request may be in flight. */
void disk_watch(struct disk *disk, struct disk_watch *watch);

/* Returns the watch's failure, if any. Harmless if it is not watching. */
int disk_unwatch(struct disk *disk, struct disk_watch *watch, struct vmm_error *err);

/* Gives the sink what is owed of a range. `room` has DISK_MAX_BYTES. */
int disk_pay(struct disk *disk, struct disk_watch *watch, uint64_t first, uint64_t count,
             uint8_t *room, struct vmm_error *err);

/*
 * With no request in flight. Leaves in `blocks`, if given, only what has changed since the last
 * call, provided that that was given `since`. Both marks have DISK_MARK_BYTES.
 */
#define DISK_MARK_BYTES 24
void disk_mark(struct disk *disk, const void *since, const void *now, uint64_t *blocks);

/* Sets the bits of all blocks that are not known to be zeros. */
int disk_find_data(struct disk *disk, uint64_t *blocks, struct vmm_error *err);

/* Sets the bits of blocks that are still in the volume of disk_fill_from(), if that is `origin`. */
int disk_find_unchanged(struct disk *disk, const struct volume *origin, uint64_t *blocks,
                        struct vmm_error *err);

int disk_read(struct disk *disk, uint64_t first, uint64_t count, uint8_t *data,
              struct vmm_error *err);

/* As the guest's write would. NULL `data` is zeros. */
int disk_write(struct disk *disk, uint64_t first, uint64_t count, const uint8_t *data,
               struct vmm_error *err);

/* Control. Has absent blocks read from `source`, which it takes, and which many may read at once.
 */
int disk_attach(struct disk *disk, struct volume *source, struct vmm_error *err);

/* Before any request. Any number of blocks. */
void disk_invalidate(struct disk *disk, uint64_t first, uint64_t count);

/* Writes those of the blocks that are absent. */
int disk_install(struct disk *disk, uint64_t first, uint64_t count, const uint8_t *data,
                 struct vmm_error *err);

uint64_t disk_absent_blocks(struct disk *disk);
void disk_absent_bitmap(struct disk *disk, uint64_t *absent); /* adds to it */
