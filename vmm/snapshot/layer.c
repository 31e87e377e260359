#include "vmm/snapshot/layer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/common/gunzip.h"

struct unpacking {
    int fd;
    uint64_t size_bytes;
    struct snapshot_header header;
    struct vmm_error error;
};

/* Leaves holes for zeros, and stops at the size that the snapshot's own header gives. */
static int unpack_piece(void *opaque, const void *piece, size_t length)
{
    struct unpacking *to = opaque;
    int ret = to->size_bytes ? 0 : format_read_header(piece, length, &to->header, &to->error);

    if (!ret && to->size_bytes > to->header.metadata_offset + to->header.metadata_bytes)
        ret = error_set(&to->error, EBADMSG, "damaged: it is longer than its header says");
    if (!ret && !is_all_zero(piece, length))
        ret = pwrite_all(to->fd, piece, length, to->size_bytes);
    to->size_bytes += length;
    return ret;
}

/* Replaces a gzipped file by its contents. */
static int unpack(struct layer *layer, uint64_t *size_bytes, struct vmm_error *err)
{
    struct unpacking to = {.fd = memfd_create("vmm-snapshot", MFD_CLOEXEC)};
    int ret = to.fd < 0 ? error_negative(errno) : gunzip(layer->fd, unpack_piece, &to);

    if (!ret && ftruncate(to.fd, (off_t)to.size_bytes) < 0)
        ret = error_negative(errno);
    close_fd(&layer->fd);
    layer->fd = to.fd;
    *size_bytes = to.size_bytes;
    if (to.error.code)
        return error_copy(err, &to.error);
    if (ret == -ENODATA || ret == -EBADMSG)
        return error_set(err, EBADMSG, "%s: gzip cannot decompress it",
                         ret == -ENODATA ? "truncated" : "damaged");
    return ret ? error_code(err, ret, "cannot decompress it into memory") : 0;
}

static size_t table_bytes(const struct layer *layer)
{
    return layer->layout.table_blocks * TABLE_BLOCK_PAGES * (sizeof(uint64_t) + sizeof(uint32_t));
}

static int read_header(struct layer *layer, uint64_t size_bytes, struct snapshot_header *header,
                       struct vmm_error *err)
{
    uint8_t bytes[SNAPSHOT_HEADER_BYTES] = {0};
    uint64_t expected_bytes;
    int ret = pread_exact(layer->fd, bytes, min_u64(size_bytes, sizeof(bytes)), 0);

    if (!ret && memcmp(bytes, "\x1f\x8b\x08", 3) == 0) {
        ret = unpack(layer, &size_bytes, err);
        if (ret)
            return ret;
        ret = pread_exact(layer->fd, bytes, min_u64(size_bytes, sizeof(bytes)), 0);
    }
    if (ret)
        return error_code(err, ret, "cannot read it");
    ret = format_read_header(bytes, min_u64(size_bytes, sizeof(bytes)), header, err);
    if (ret)
        return ret;
    expected_bytes = header->metadata_offset + header->metadata_bytes;
    if (size_bytes != expected_bytes)
        return error_set(err, EBADMSG, "%s: it has %" PRIu64 " bytes instead of %" PRIu64,
                         size_bytes < expected_bytes ? "truncated" : "damaged", size_bytes,
                         expected_bytes);
    return 0;
}

static int read_metadata(struct layer *layer, const struct snapshot_header *header,
                         struct vmm_error *err)
{
    void *bytes = malloc(header->metadata_bytes + 1);
    int ret = bytes ? pread_exact(layer->fd, bytes, header->metadata_bytes, header->metadata_offset)
                    : -ENOMEM;

    if (ret)
        ret = error_code(err, ret, "cannot read it");
    else if (format_checksum(bytes, header->metadata_bytes, 0) != header->metadata_checksum)
        ret = error_set(err, EBADMSG, "damaged: its saved state fails its checksum");
    else
        ret = state_parse(bytes, header->metadata_bytes, &layer->sections, err);
    free(bytes);
    if (!ret)
        ret = format_code_metadata(layer->sections, &layer->metadata, err);
    return ret ? ret : state_check_all_read(layer->sections, err);
}

static int load(struct layer *layer, uint64_t size_bytes, struct vmm_error *err)
{
    const struct snapshot_metadata *metadata = &layer->metadata;
    struct snapshot_header header;
    struct state *shape = NULL;
    int ret = read_header(layer, size_bytes, &header, err);

    if (!ret)
        ret = read_metadata(layer, &header, err);
    if (!ret)
        ret = state_parse(metadata->shape.data, metadata->shape.length, &shape, err);
    if (!ret)
        ret = machine_read_shape(shape, &layer->shape, err);
    state_free(shape);
    if (ret)
        return ret;

    layer->version = header.version;
    layer->layout = format_layout(metadata);
    if (layer->layout.metadata_offset != header.metadata_offset ||
        layer->layout.table_blocks * sizeof(uint64_t) != metadata->directory.length ||
        metadata->packed != (header.version > 1) ||
        (metadata->packed &&
         layer->layout.table_blocks * sizeof(uint32_t) != metadata->ends.length) ||
        layer->layout.memory_bytes != layer->shape.memory_bytes ||
        metadata->page_bytes != layer->shape.page_bytes)
        return error_set(err, EBADMSG, "damaged: its parts disagree about the size of memory");
    layer->table = reserve_memory(table_bytes(layer));
    layer->checked = bitmap_new(layer->layout.table_blocks);
    if (layer->table) {
        madvise(layer->table, table_bytes(layer), MADV_NOHUGEPAGE);
        layer->slots = (uint32_t *)(layer->table + layer->layout.table_blocks * TABLE_BLOCK_PAGES);
    }
    if (!metadata->separate_memory) {
        layer->memory_path = layer->path;
        layer->memory_fd = layer->fd;
        layer->memory_offset = SNAPSHOT_MEMORY_OFFSET;
    }
    return layer->table && layer->checked ? 0 : error_no_memory(err);
}

int layer_open(const char *path, struct layer **out, struct vmm_error *err)
{
    struct layer *layer = calloc(1, sizeof(*layer));
    uint64_t size_bytes = 0;
    int ret;

    if (!layer)
        return error_no_memory(err);
    layer->memory_fd = -1;
    pthread_mutex_init(&layer->lock, NULL);
    layer->path = strdup(path);
    layer->fd = layer->path ? host_open_regular(path, &size_bytes, err) : error_no_memory(err);
    ret = layer->fd < 0 ? layer->fd : 0;
    if (!ret && (ret = load(layer, size_bytes, err)))
        error_prefix(err, "%s", path);
    if (ret)
        layer_close(layer);
    else
        *out = layer;
    return ret;
}

void layer_close(struct layer *layer)
{
    if (!layer)
        return;
    if (layer->table)
        munmap(layer->table, table_bytes(layer));
    free(layer->checked);
    state_free(layer->sections);
    close_fd(&layer->fd);
    free(layer->path);
    free(layer);
}

int read_part(const char *path, int fd, void *buffer, size_t length, uint64_t offset,
              struct vmm_error *err)
{
    int ret = pread_exact(fd, buffer, length, offset);

    if (ret == -ENODATA)
        return error_set(err, EBADMSG, "%s: truncated while in use", path);
    return ret ? error_code(err, ret, "cannot read %s", path) : 0;
}

union block_copy {
    uint64_t entries[TABLE_BLOCK_PAGES];
    struct table_record records[TABLE_BLOCK_PAGES];
};

/* Where a block is in the table. One that makes no sense is empty, and so fails its checksum. */
static size_t find_block(const struct layer *layer, uint64_t block, uint64_t *offset)
{
    const uint8_t *ends = layer->metadata.ends.data;
    uint32_t start = 0, end;

    *offset = block * TABLE_BLOCK_BYTES;
    if (!layer->metadata.packed)
        return TABLE_BLOCK_BYTES;
    if (block)
        memcpy(&start, ends + (block - 1) * sizeof(start), sizeof(start));
    memcpy(&end, ends + block * sizeof(end), sizeof(end));
    *offset = start * sizeof(struct table_record);
    return end - start <= TABLE_BLOCK_PAGES && end <= layer->metadata.records
               ? (end - start) * sizeof(struct table_record)
               : 0;
}

/* A slot that is wrong leads to a page that fails its checksum. */
static void enter_block(struct layer *layer, uint64_t block, const union block_copy *copy,
                        size_t length)
{
    uint64_t first = block * TABLE_BLOCK_PAGES;

    if (!layer->metadata.packed)
        memcpy(layer->table + first, copy->entries, length);
    for (size_t i = 0; layer->metadata.packed && i < length / sizeof(*copy->records); i++) {
        uint64_t page = first + copy->records[i].index % TABLE_BLOCK_PAGES;

        layer->table[page] = copy->records[i].entry;
        layer->slots[page] = copy->records[i].slot;
    }
}

/* Threads that race here each read a copy of their own, and only the first puts it in its place. */
int layer_block(struct layer *layer, uint64_t block, const uint64_t **out, struct vmm_error *err)
{
    uint64_t *entries = layer->table + block * TABLE_BLOCK_PAGES, checksum, offset;
    union block_copy copy;
    size_t length;
    int ret;

    *out = NULL;
    if (block >= layer->layout.table_blocks)
        return 0;
    memcpy(&checksum, (const uint8_t *)layer->metadata.directory.data + block * sizeof(checksum),
           sizeof(checksum));
    *out = checksum ? entries : NULL;
    if (!checksum ||
        __atomic_load_n(&layer->checked[block / 64], __ATOMIC_ACQUIRE) >> block % 64 & 1)
        return 0;
    length = find_block(layer, block, &offset);
    ret =
        read_part(layer->path, layer->fd, &copy, length, layer->layout.table_offset + offset, err);
    if (ret)
        return ret;
    if (format_checksum(&copy, length, 0) != checksum)
        return error_set(err, EBADMSG,
                         "%s: damaged: block %" PRIu64 " of its page table fails its checksum",
                         layer->path, block);
    pthread_mutex_lock(&layer->lock);
    if (!bitmap_test(layer->checked, block))
        enter_block(layer, block, &copy, length);
    bitmap_set(layer->checked, block, 1);
    pthread_mutex_unlock(&layer->lock);
    return 0;
}

static int refuse_page(const struct layer *layer, uint64_t offset, struct vmm_error *err)
{
    if (offset >= layer->layout.memory_bytes)
        return error_set(err, EBADMSG, "%s: damaged: a block of a disk fails its checksum",
                         layer->path);
    if (layer->memory_fd == layer->fd)
        return error_set(err, EBADMSG,
                         "%s: damaged: the page at offset %#" PRIx64
                         " of memory fails its checksum",
                         layer->path, offset);
    return error_set(err, EBADMSG,
                     "%s: the page at offset %#" PRIx64 " fails its checksum, so this memory is "
                     "damaged, an unmerged diff, or not that of %s",
                     layer->memory_path, offset, layer->path);
}

int layer_check(struct layer *layer, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err)
{
    size_t page_bytes = layer->metadata.page_bytes;

    for (uint64_t page = first; page < first + count; page++, data += page_bytes) {
        const uint64_t *entries;
        int ret = layer_block(layer, page / TABLE_BLOCK_PAGES, &entries, err);

        if (ret)
            return ret;
        if (!entries || entries[page % TABLE_BLOCK_PAGES] !=
                            format_checksum(data, page_bytes, layer->metadata.seed))
            return refuse_page(layer, page * page_bytes, err);
    }
    return 0;
}

int layer_place(const struct layer *layer, uint64_t page, uint64_t *offset)
{
    bool flat = page < layer->layout.flat_pages;

    *offset = (flat ? layer->memory_offset : layer->layout.packed_offset) +
              (flat ? page : layer->slots[page]) * layer->metadata.page_bytes;
    return flat ? layer->memory_fd : layer->fd;
}

int layer_read(struct layer *layer, uint64_t first, uint64_t count, uint8_t *data,
               struct vmm_error *err)
{
    size_t page_bytes = layer->metadata.page_bytes;
    bool flat = first < layer->layout.flat_pages;
    int ret = 0;

    if (flat && layer->page_source &&
        (ret = layer->page_source(layer->page_source_opaque, first * page_bytes, data,
                                  count * page_bytes)))
        return error_code(err, ret, "the page source failed at offset %#" PRIx64,
                          first * page_bytes);
    for (uint64_t i = 0, run, offset; !ret && i < count && !(flat && layer->page_source);
         i += run) {
        int fd = layer_place(layer, first + i, &offset);

        for (run = flat ? count : 1;
             i + run < count && layer->slots[first + i + run] == layer->slots[first + i] + run;)
            run++;
        ret = read_part(flat ? layer->memory_path : layer->path, fd, data + i * page_bytes,
                        run * page_bytes, offset, err);
    }
    return ret ? ret : layer_check(layer, first, count, data, err);
}

int layer_parse(const struct layer *layer, const struct blob *blob, struct state **state,
                struct vmm_error *err)
{
    int ret = state_parse(blob->data, blob->length, state, err);

    if (ret)
        error_prefix(err, "%s", layer->path);
    return ret;
}
