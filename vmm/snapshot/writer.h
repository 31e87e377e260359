/* Writes one snapshot. One control thread makes the calls, unless one says otherwise. */
#pragma once

#include "vmm/base/staged.h"
#include "vmm/snapshot/image.h"

struct writer_config {
    const char *path;
    const char *memory_path; /* NULL keeps memory in the snapshot */
    /*
     * Pages with the checksum they have here are not stored. Without `memory_path` the result is a
     * diff. With it, it is a full snapshot whose memory file must be merged over the base's.
     */
    struct image *base;
    uint32_t page_bytes;
    uint64_t pages;
    uint64_t all_pages; /* with the disks */
};

/* Starts zeroed. */
struct writer {
    struct snapshot_metadata metadata;
    _Atomic uint64_t stored_pages;

    struct image *base;
    struct snapshot_layout layout; /* but for what follows the packed pages */
    uint64_t *table;
    uint32_t *slots;
    _Atomic uint64_t packed_pages;
    struct staged_file file, memory_file;
    struct staged_file *memory; /* one of those two */
    uint64_t memory_offset;
};

int writer_open(struct writer *writer, const struct writer_config *config, struct vmm_error *err);

/* Any thread. Takes each page at most once; one that it never gets is unchanged. NULL is zeros. */
int writer_save(struct writer *writer, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err);

/* Any thread. Starts sending a range to the disk, so that less is left for the end. */
void writer_write_behind(struct writer *writer, uint64_t first, uint64_t count);

/* The same, but it waits, and leaves none of the range in memory. */
int writer_write_through(struct writer *writer, uint64_t first, uint64_t count,
                         struct vmm_error *err);

/* Writes the rest and waits for the disk. `hot` is the prefetch record, or NULL. */
int writer_finish(struct writer *writer, struct state *shape, struct state *state,
                  const uint64_t *hot, struct vmm_error *err);

/* Puts the finished snapshot in its place. */
int writer_publish(struct writer *writer, struct vmm_error *err);

/* Leaves nothing behind of a snapshot that was not published. */
void writer_close(struct writer *writer);
