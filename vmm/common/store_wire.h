/*
 * Messages between a monitor and vmm-store, on a Unix stream socket. Both are of one release and
 * one host. Pages are numbered as in devices/disk_set.h.
 */
#pragma once

#include <libvmm.h>

#define STORE_WIRE_VERSION   1
#define STORE_ID_BYTES       16
#define STORE_MAX_DATA_BYTES (32u << 20) /* of pages in one message */
#define STORE_MAX_BYTES      (UINT64_C(1) << 41)

enum store_kind {
    STORE_DONE = 1,
    STORE_FAILED, /* `first` is an errno, and the data a sentence. Nothing follows */
    STORE_NOTE,   /* the data is a sentence on why it takes long */
    STORE_BEGIN,  /* the data is a struct store_outline */
    STORE_PAGES,  /* from `first`; of a save, later ones replace earlier ones */
    STORE_ZEROS,
    STORE_BLOB,   /* `first` is an enum store_blob */
    STORE_SYNC,   /* DONE comes when all is uploaded, with the bytes so far in `first` */
    STORE_COMMIT, /* the same, and the snapshot has its name */
    STORE_LINE,   /* passes a socket for the next two, each answered by PAGES */
    STORE_DEMAND, /* the guest is waiting */
    STORE_READ,
    /* From the keeper of a home. */
    STORE_LEASE, /* the guest may run until `first`, in CLOCK_BOOTTIME. `count` is the holder */
    STORE_START, /* `first` is an enum store_start; it may come again, if the holder has gone */
    STORE_TAKER, /* `first` waits for the VM, and the data is a struct store_taker */
    STORE_TAKER_GONE,
    /* To it. */
    STORE_LISTENING, /* the data is a struct store_taker */
    STORE_ARRIVED,
    STORE_SAVE,    /* passes a socket for a save */
    STORE_RESTORE, /* or for a restore */
};

enum store_blob {
    BLOB_SHAPE,
    BLOB_STATE,
    BLOB_HOT,     /* a bitmap of memory's pages */
    BLOB_PRESENT, /* a bitmap of all pages: those that are not zeros */
    STORE_BLOBS
};

enum store_start {
    START_BOOT,
    START_RESTORE,
    START_RECEIVE,
};

struct store_message {
    uint64_t kind, first, count;
    uint64_t length; /* of the data that follows */
};

struct store_outline {
    uint32_t version, page_bytes;
    uint64_t pages, all_pages;
    uint64_t holder; /* of a save: the lease that it is made under, or 0 */
    /* The snapshot that is restored. A save that leaves pages out has them from there. */
    uint8_t origin[STORE_ID_BYTES];
};

struct store_taker {
    char address[280];
    char key[72]; /* as in a key file */
};

/* These return 0 or a negative errno; the other side's end is -EPIPE. */
int store_send(int fd, struct store_message message, const void *data);
int store_send_text(int fd, enum store_kind kind, int code, const char *text);
int store_take(int fd, void *data, size_t length);

/* Sends one end of a new socket. Returns the other. */
int store_pass_socket(int fd, enum store_kind kind);

/*
 * The next message, but not its data, unless that is a sentence: this goes to `text`. A FAILED is
 * returned as its code. `passed` may be NULL.
 */
int store_receive(int fd, struct store_message *message, int *passed, struct vmm_error *text);
