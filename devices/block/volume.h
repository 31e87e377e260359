/*
 * A volume holds a disk's bytes: a raw file, a qcow2 image, a scratch file, a snapshot, a peer.
 * They stack, and what one does not hold is in the one below. Calls may block unless they say
 * otherwise. One thread at a time, with the system calls of THREAD_DEVICE; control threads open and
 * close.
 */
#pragma once

#include "vmm/base/error.h"

#define SECTOR_BYTES 512

enum piece_kind {
    PIECE_FILE, /* in `fd` at `offset`, for as long as the volume is claimed */
    PIECE_ZEROS,
    PIECE_OTHER, /* only `read` can give it */
    PIECE_BELOW,
};

/* The start of a range, for as far as it is stored alike. */
struct piece {
    enum piece_kind kind;
    uint64_t length, offset;
    struct volume *volume;
};

enum effort {
    FIND_NOW, /* without I/O, or else -EAGAIN */
    FIND_WAIT,
    FIND_HOLES, /* of files too */
};

struct volume {
    const struct volume_ops *ops;
    uint64_t size_bytes;  /* whole sectors */
    struct volume *below; /* owned; where there is none, or it is shorter, are zeros */
    int fd;               /* or -1 */
    char *path;           /* NULL unless it is a file that others can open, and so lock */
    enum vmm_disk_format format;
    bool read_only, locked;
    bool shared; /* another host may reach it without going through this one's page cache */
    bool dirty;  /* `flush` has something to do */
};

struct volume_ops {
    /* `piece` comes with the length and the volume filled in. */
    int (*find)(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err);
    int (*read)(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                struct vmm_error *err);
    /* NULL `data` writes zeros. After -ENOSPC it can be repeated. */
    int (*write)(struct volume *volume, const uint8_t *data, uint64_t offset, uint64_t length,
                 struct vmm_error *err);

    /* The rest are optional. This writes its tables; with `durable`, each after what it names. */
    int (*flush)(struct volume *volume, bool durable, struct vmm_error *err);
    /* Forgets its tables, which another may have changed. */
    int (*reload)(struct volume *volume, struct vmm_error *err);
    void (*close)(struct volume *volume);
};

/* ---- volume.c ---- */

/* Zeroed, for a struct that begins with a volume. Takes `fd`, even if memory runs out. */
void *volume_new(size_t size, const struct volume_ops *ops, int fd, uint64_t size_bytes);

/* With those below it. NULL is allowed. */
void volume_close(struct volume *volume);

/* Looks through the stack, so it never gives PIECE_BELOW. */
int volume_find(struct volume *volume, uint64_t offset, uint64_t length, enum effort effort,
                struct piece *piece, struct vmm_error *err);

/* `volume` may be NULL. */
int volume_read(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                struct vmm_error *err);

/* For messages. */
const char *volume_name(const struct volume *volume);

/* Of the volume's file. */
int volume_put(struct volume *volume, const void *data, uint64_t offset, uint64_t length,
               struct vmm_error *err);

/* Makes `piece` the volume's file at `offset`, or with FIND_HOLES perhaps a hole there. */
void volume_file_piece(uint64_t offset, enum effort effort, struct piece *piece);

/* ---- raw.c. After a failure, close whatever `*volume` is. ---- */

/* Takes `fd`, an open file or block device. `path` is NULL for one that has no name. */
int volume_adopt(int fd, const char *path, enum vmm_disk_format format, bool read_only,
                 struct volume **volume, struct vmm_error *err);

int volume_open(const char *path, enum vmm_disk_format format, bool read_only,
                struct volume **volume, struct vmm_error *err);

/* One writer or any number of readers. Does nothing if it is held already. */
int volume_claim(struct volume *volume, struct vmm_error *err);
void volume_release(struct volume *volume);

/* ---- scratch.c ---- */

/* Keeps writes in `fd`, an empty file that it takes, until it is closed. */
int scratch_create(int fd, uint64_t size_bytes, struct volume **volume, struct vmm_error *err);
