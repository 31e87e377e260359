/* One snapshot file, open for reading. Nothing in it is trusted. Any thread, once it is open. */
#pragma once

#include <stdatomic.h>

#include "vmm/machine/machine.h"
#include "vmm/snapshot/format.h"

struct layer {
    char *path;
    int fd;
    uint32_t version;
    struct state *sections; /* holds the metadata's blobs */
    struct snapshot_metadata metadata;
    struct snapshot_layout layout;
    struct machine_shape shape;
    uint64_t *table;   /* reserved whole, so that a fault need not allocate */
    uint32_t *slots;   /* after it, in the same way: where each packed page is */
    uint64_t *checked; /* by block: it has been read */
    pthread_mutex_t lock;

    /* The flat memory image: in this file, in another, with the embedder, or not given (-1). */
    const char *memory_path;
    int memory_fd;
    uint64_t memory_offset;
    vmm_page_source_fn page_source;
    void *page_source_opaque;
};

/* Checks the header and the metadata. Every error here and below names the file. */
int layer_open(const char *path, struct layer **layer, struct vmm_error *err);
void layer_close(struct layer *layer);

/* A table block's entries, or NULL if they are all ENTRY_INHERITED. */
int layer_block(struct layer *layer, uint64_t block, const uint64_t **entries,
                struct vmm_error *err);

/* Where a page is that the layer stores, once its block has been read. Returns the descriptor. */
int layer_place(const struct layer *layer, uint64_t page, uint64_t *offset);

/* Checks the contents of pages that the layer stores. */
int layer_check(struct layer *layer, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err);

/* Reads pages that the layer stores, and checks them. */
int layer_read(struct layer *layer, uint64_t first, uint64_t count, uint8_t *data,
               struct vmm_error *err);

/* pread_exact(), with an error that names the file. */
int read_part(const char *path, int fd, void *buffer, size_t length, uint64_t offset,
              struct vmm_error *err);

/* Parses `metadata.shape` or `metadata.state`. */
int layer_parse(const struct layer *layer, const struct blob *blob, struct state **state,
                struct vmm_error *err);
