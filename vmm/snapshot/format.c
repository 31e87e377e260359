#include "vmm/snapshot/format.h"

#include <stdio.h>
#include <xxhash.h>

#include "vmm/machine/machine.h"
#include "vmm/snapshot/record.h"

#define MAGIC        "VMMSNAP\n"
#define MAGIC_BYTES  8
#define SUMMED_BYTES (SNAPSHOT_HEADER_BYTES - sizeof(uint64_t))

void id_format(const struct snapshot_id *id, char text[33])
{
    for (size_t i = 0; i < sizeof(id->bytes); i++)
        snprintf(text + 2 * i, 3, "%02x", id->bytes[i]);
}

uint64_t format_checksum(const void *data, size_t length, uint64_t seed)
{
    uint64_t sum = XXH3_64bits_withSeed(data, length, seed);

    return sum > ENTRY_ZERO ? sum : sum + 2;
}

struct snapshot_layout format_layout(const struct snapshot_metadata *metadata)
{
    struct snapshot_layout layout = {
        .memory_bytes = metadata->pages * metadata->page_bytes,
        .flat_pages = metadata->packed && metadata->base_path[0] ? 0 : metadata->pages,
        .packed_offset = SNAPSHOT_MEMORY_OFFSET,
        .table_blocks = div_round_up(metadata->all_pages, TABLE_BLOCK_PAGES),
    };

    if (!metadata->separate_memory)
        layout.packed_offset += layout.flat_pages * metadata->page_bytes;
    layout.table_offset = layout.packed_offset + metadata->packed_pages * metadata->page_bytes;
    layout.record_offset =
        layout.table_offset + (metadata->packed ? metadata->records * sizeof(struct table_record)
                                                : layout.table_blocks * TABLE_BLOCK_BYTES);
    layout.metadata_offset = layout.record_offset;
    if (metadata->has_record)
        layout.metadata_offset += record_bytes(metadata->pages);
    return layout;
}

/* Returns the checksum that the fields should have. Every version keeps this much of the layout. */
static uint64_t code_header(struct codec *codec, struct snapshot_header *header)
{
    char magic[] = MAGIC;
    uint32_t reserved = 0;

    codec_bytes(codec, magic, MAGIC_BYTES);
    codec_u32(codec, &header->version);
    codec_u32(codec, &reserved);
    codec_u64(codec, &header->metadata_offset);
    codec_u64(codec, &header->metadata_bytes);
    codec_u64(codec, &header->metadata_checksum);
    return format_checksum(codec->data + MAGIC_BYTES, SUMMED_BYTES - MAGIC_BYTES, 0);
}

void format_write_header(struct snapshot_header *header, uint8_t bytes[SNAPSHOT_HEADER_BYTES])
{
    struct codec codec = codec_writer(bytes, SNAPSHOT_HEADER_BYTES);
    uint64_t checksum = code_header(&codec, header);

    codec_u64(&codec, &checksum);
}

static int refuse_foreign(const uint8_t *bytes, size_t length, struct vmm_error *err)
{
    static const struct {
        size_t offset;
        const char *mark, *what;
    } known[] = {
        {0, "QEVM", "QEMU's saved state, which vmm cannot read"},
        {4, "\x84\x19\x10\x07", "Firecracker's state file, which vmm cannot read"},
        {0, "\x28\xb5\x2f\xfd", "compressed with zstd; decompress it first"},
        {0, "\xfd\x37\x7a\x58", "compressed with xz; decompress it first"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (length >= 8 && memcmp(bytes + known[i].offset, known[i].mark, 4) == 0)
            return error_set(err, EBADMSG, "not a vmm snapshot: it is %s", known[i].what);
    return error_set(err, EBADMSG, "not a vmm snapshot");
}

int format_read_header(const uint8_t *bytes, size_t length, struct snapshot_header *header,
                       struct vmm_error *err)
{
    bool ours = memcmp(bytes, MAGIC, min_u64(length, MAGIC_BYTES)) == 0;
    struct codec codec = codec_reader(bytes, length);
    uint64_t expected, checksum;

    if (length < SNAPSHOT_HEADER_BYTES)
        return ours ? error_set(err, EBADMSG, "truncated: it has only %zu bytes", length)
                    : refuse_foreign(bytes, length, err);
    expected = code_header(&codec, header);
    codec_u64(&codec, &checksum);
    if (!ours && checksum != expected)
        return refuse_foreign(bytes, length, err);
    if (ours && header->version > SNAPSHOT_FORMAT_VERSION)
        return error_set(err, ENOTSUP,
                         "%sits format version is %u, and this vmm reads up to %u; use a newer vmm",
                         checksum == expected ? "" : "it may be damaged, but ", header->version,
                         SNAPSHOT_FORMAT_VERSION);
    if (!ours || checksum != expected || header->version == 0)
        return error_set(err, EBADMSG, "damaged: its header fails its checksum");
    if (header->metadata_bytes > STATE_MAX_BYTES ||
        header->metadata_offset > 2 * DISK_SET_MAX_BYTES)
        return error_set(err, EBADMSG, "damaged: its header gives impossible sizes");
    return 0;
}

static int code_blob(struct state *state, const char type[4], struct blob *blob,
                     struct vmm_error *err)
{
    struct codec *codec = state_begin(state, type, 0, 1);

    if (codec->reading) {
        *blob = (struct blob){codec->data, codec->capacity};
        codec->position = codec->capacity;
    } else {
        codec_bytes(codec, (void *)blob->data, blob->length);
    }
    return state_end(state, err);
}

static int code_packing(struct state *state, struct snapshot_metadata *metadata,
                        struct vmm_error *err)
{
    if (state_reading(state)) {
        metadata->packed = state_has(state, "PACK", 0);
        metadata->all_pages = metadata->pages;
    }
    if (!metadata->packed)
        return 0;

    struct codec *codec = state_begin(state, "PACK", 0, 1);

    codec_u64(codec, &metadata->all_pages);
    codec_u64(codec, &metadata->packed_pages);
    codec_u64(codec, &metadata->records);
    codec_require(codec,
                  metadata->all_pages >= metadata->pages &&
                      metadata->all_pages <= DISK_SET_MAX_BYTES / metadata->page_bytes &&
                      metadata->records <= metadata->all_pages &&
                      metadata->packed_pages <= metadata->records,
                  "the size of its disks is impossible");

    int ret = state_end(state, err);

    return ret ? ret : code_blob(state, "TEND", &metadata->ends, err);
}

int format_code_metadata(struct state *state, struct snapshot_metadata *metadata,
                         struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "SNAP", 0, 1);
    int ret;

    codec_bytes(codec, &metadata->id, sizeof(metadata->id));
    codec_bytes(codec, &metadata->base_id, sizeof(metadata->base_id));
    codec_string(codec, metadata->base_path, sizeof(metadata->base_path));
    codec_u64(codec, &metadata->created_unix_ms);
    codec_u64(codec, &metadata->seed);
    codec_u32(codec, &metadata->page_bytes);
    codec_u64(codec, &metadata->pages);
    codec_u64(codec, &metadata->stored_pages);
    codec_bool(codec, &metadata->separate_memory);
    codec_bool(codec, &metadata->has_record);
    codec_require(codec,
                  metadata->page_bytes >= 4 * KIB && metadata->page_bytes <= 64 * KIB &&
                      metadata->pages <= MACHINE_MAX_MEMORY_BYTES / metadata->page_bytes &&
                      metadata->stored_pages <= DISK_SET_MAX_BYTES / metadata->page_bytes,
                  "its memory size is impossible");
    codec_require(codec, !id_equal(&metadata->id, &(struct snapshot_id){0}), "it has no ID");
    codec_require(codec, !metadata->separate_memory || !metadata->base_path[0],
                  "a diff cannot keep its memory apart");
    ret = state_end(state, err);
    if (!ret)
        ret = code_packing(state, metadata, err);
    if (!ret)
        ret = code_blob(state, "SHAP", &metadata->shape, err);
    if (!ret)
        ret = code_blob(state, "STAT", &metadata->state, err);
    return ret ? ret : code_blob(state, "TDIR", &metadata->directory, err);
}
