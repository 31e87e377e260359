/* The inside of a qcow2 volume: qcow2.c reads it, and qcow2_write.c changes it. */
#pragma once

#include <endian.h>
#include <limits.h>

#include "devices/block/qcow2.h"
#include "vmm/base/util.h"

#define QCOW2_MAGIC       0x514649fb
#define MAX_L1_BYTES      (32 * MIB) /* as in QEMU, and so are the next two */
#define MAX_COUNTS_BYTES  (8 * MIB)
#define MAX_BACKING_BYTES 1023
#define COUNT_ORDER       4 /* 16 bits, the only width that is written */

#define ENTRY_OFFSET     UINT64_C(0x00fffffffffffe00)
#define ENTRY_COPIED     (UINT64_C(1) << 63)
#define ENTRY_COMPRESSED (UINT64_C(1) << 62)
#define ENTRY_ZEROS      UINT64_C(1)

/* Big-endian, as are all tables, in memory too. */
struct __attribute__((packed)) qcow2_header {
    uint32_t magic, version;
    uint64_t backing_offset;
    uint32_t backing_bytes, cluster_bits;
    uint64_t size_bytes;
    uint32_t encryption, l1_entries;
    uint64_t l1_offset, counts_offset;
    uint32_t counts_clusters, snapshots;
    uint64_t snapshots_offset;
    /* Version 3. */
    uint64_t incompatible, compatible, autoclear;
    uint32_t count_order, header_bytes;
};

struct qcow2 {
    struct volume volume;
    struct qcow2_header header;
    char backing[MAX_BACKING_BYTES + 1];
    uint64_t cluster_bytes, table_entries;
    uint64_t file_bytes; /* as it was found; its last cluster may be short */
    uint64_t end;        /* new clusters go here, and none is ever used twice */

    uint64_t l1_entries, *l1;
    uint64_t **tables, table_count; /* the second level, as far as it has been needed */
    uint8_t *packed, *unpacked;     /* room for two clusters, and for one */
    uint64_t unpacked_entry;

    /* From the first write on. */
    uint64_t *counts, counts_entries; /* where the blocks of reference counts are */
    bool counts_changed;
    uint64_t counted; /* the file has the counts of all clusters before this offset */
    uint64_t *changed_tables;
    uint64_t *released; /* entries of compressed clusters that have been replaced */
    size_t released_count;
    uint8_t *cluster;
};

static inline struct qcow2 *qcow2_of(const struct volume *volume)
{
    return CONTAINER_OF(volume, struct qcow2, volume);
}

/* ---- qcow2.c ---- */

int qcow2_damaged(const struct qcow2 *image, const char *how, struct vmm_error *err);

/* Whether a table is aligned, and lies within the file and after the header. */
bool qcow2_holds(const struct qcow2 *image, uint64_t offset, uint64_t length);

/* Reads from the file, with zeros after its end. */
int qcow2_get(struct qcow2 *image, void *data, uint64_t offset, size_t length,
              struct vmm_error *err);

/* The second-level table for an offset of the disk, or NULL if there is none. */
int qcow2_table(struct qcow2 *image, uint64_t offset, uint64_t **table, struct vmm_error *err);

/* Where a compressed cluster's entry says that it lies. */
void qcow2_packed_range(const struct qcow2 *image, uint64_t entry, uint64_t *offset,
                        uint64_t *length);

/* ---- qcow2_write.c ---- */

int qcow2_write(struct volume *volume, const uint8_t *data, uint64_t offset, uint64_t length,
                struct vmm_error *err);
int qcow2_flush(struct volume *volume, bool durable, struct vmm_error *err);
