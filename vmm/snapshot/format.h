/*
 * The snapshot file (docs/snapshots.md): a header, the flat memory image, the page table, the
 * prefetch record and the metadata. Checksums form a tree: the header covers the metadata, whose
 * directory covers the table's blocks, whose entries cover the pages. So opening reads little, and
 * the rest is checked when it is first needed.
 *
 * Version 2 is for diffs and disks. Their pages are packed, after any flat image, and the table is
 * a list of records for the pages that it names.
 */
#pragma once

#include <limits.h>
#include <string.h>

#include "vmm/base/state.h"
#include "vmm/base/util.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tables are stored as they are in memory");

#define SNAPSHOT_FORMAT_VERSION 2
#define SNAPSHOT_HEADER_BYTES   48
#define SNAPSHOT_MAX_CHAIN      256

/* The alignment of the parts suits every page size. */
#define SNAPSHOT_MEMORY_OFFSET (64 * KIB)

#define TABLE_BLOCK_PAGES UINT64_C(512)
#define TABLE_BLOCK_BYTES (TABLE_BLOCK_PAGES * sizeof(uint64_t))

/* A table entry is one of these two, or the checksum of a page that the snapshot stores. */
#define ENTRY_INHERITED 0 /* as in the base; zeros if there is none */
#define ENTRY_ZERO      1

struct table_record {
    uint64_t entry;
    uint32_t slot;  /* of a packed page */
    uint32_t index; /* in its block */
};

struct snapshot_id {
    uint8_t bytes[16];
};

static inline bool id_equal(const struct snapshot_id *a, const struct snapshot_id *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

void id_format(const struct snapshot_id *id, char text[33]);

struct snapshot_header {
    uint32_t version;
    uint64_t metadata_offset, metadata_bytes, metadata_checksum;
};

struct blob {
    const void *data;
    size_t length;
};

struct snapshot_metadata {
    struct snapshot_id id, base_id;
    char base_path[PATH_MAX]; /* empty unless this is a diff */
    uint64_t created_unix_ms;
    uint64_t seed; /* of the page checksums; one for a whole chain */
    uint32_t page_bytes;
    uint64_t pages, stored_pages;
    bool separate_memory;
    bool has_record;
    struct blob shape, state;
    struct blob directory; /* each table block's checksum, or 0 if all its entries are 0 */

    bool packed;        /* version 2 */
    uint64_t all_pages; /* with the disks' blocks, as struct disk_set numbers them */
    uint64_t packed_pages, records;
    struct blob ends; /* for each table block, a u32: how many records there are up to its end */
};

/* Where the parts lie, which follows from the metadata. */
struct snapshot_layout {
    uint64_t memory_bytes;
    uint64_t flat_pages; /* the first that is packed */
    uint64_t packed_offset;
    uint64_t table_offset, table_blocks;
    uint64_t record_offset;
    uint64_t metadata_offset;
};

struct snapshot_layout format_layout(const struct snapshot_metadata *metadata);

void format_write_header(struct snapshot_header *header, uint8_t bytes[SNAPSHOT_HEADER_BYTES]);

/* `bytes` is the start of a file, however short. An error says what the file is instead. */
int format_read_header(const uint8_t *bytes, size_t length, struct snapshot_header *header,
                       struct vmm_error *err);

/* Writes or reads. The blobs that it reads point into `state`. */
int format_code_metadata(struct state *state, struct snapshot_metadata *metadata,
                         struct vmm_error *err);

/* Never ENTRY_INHERITED or ENTRY_ZERO. */
uint64_t format_checksum(const void *data, size_t length, uint64_t seed);
