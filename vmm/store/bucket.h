/* Named objects, in a folder or in S3. Any thread. Every call has been retried when it fails. */
#pragma once

#include <time.h>

#include "vmm/base/error.h"

#define OBJECT_NAME_BYTES 160 /* "FOLDER/HEX" */

/* free() its data. */
struct bytes {
    uint8_t *data;
    size_t length;
};

/* Stands for one version of an object, or if it is empty for none. */
struct tag {
    char text[128];
};

struct listing {
    struct listed {
        char name[OBJECT_NAME_BYTES];
        uint64_t bytes;
        time_t modified; /* by the store's clock */
    } * list;
    size_t count;
};

/* `most_bytes` from `offset` if it is a `range`; otherwise all, which must not be more. */
struct portion {
    uint64_t offset, most_bytes;
    bool range;
};

struct bucket {
    /* -ENOENT if there is none. `tag` may be NULL. */
    int (*get)(struct bucket *bucket, const char *name, struct portion portion, struct bytes *out,
               struct tag *tag, struct vmm_error *err);
    /* Whole or not at all. With `expected` only over that version, or else -ESTALE. */
    int (*put)(struct bucket *bucket, const char *name, struct bytes bytes,
               const struct tag *expected, struct vmm_error *err);
    /* It need not exist. */
    int (*remove)(struct bucket *bucket, const char *name, struct vmm_error *err);
    /* Adds to the listing. */
    int (*list)(struct bucket *bucket, const char *folder, struct listing *listing,
                struct vmm_error *err);
    bool remote;
    char *_Atomic own_address; /* from which this host has reached it, or NULL */
};

/* How the calling thread bears an outage. */
extern _Thread_local struct patience {
    uint64_t total_ms;   /* 0 is the default, and UINT64_MAX for ever */
    uint64_t request_ms; /* 0: for as long as it makes progress */
    void (*tell)(void *opaque, const char *trouble);
    void *opaque;
} patience;

/* From "DIR" and "BUCKET[/PREFIX]". They last as long as the process. */
int bucket_open_folder(const char *path, struct bucket **bucket, struct vmm_error *err);
int bucket_open_s3(const char *path, struct bucket **bucket, struct vmm_error *err);

/* Leaves out what is not "FOLDER/HEX". False if memory has run out. */
bool listing_add(struct listing *listing, const char *name, uint64_t bytes, time_t modified);
