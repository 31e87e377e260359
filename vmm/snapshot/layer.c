#include "vmm/snapshot/layer.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/file.h"

#define INFLATE_BYTES (64 * KIB)

int open_regular(const char *path, uint64_t *size_bytes, struct vmm_error *err)
{
    struct stat status;
    int fd;

    /* Look first: opening a device can act on it. */
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return error_set(err, EINVAL, "%s is not a regular file", path);
    fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &status) < 0 || fcntl(fd, F_SETFL, 0) < 0) {
        close_fd(&fd);
        return error_errno(err, "cannot open %s", path);
    }
    *size_bytes = (uint64_t)status.st_size;
    return fd;
}

/* Leaves holes for zeros, and stops at the size that the snapshot's own header gives. */
static int inflate_to(gzFile packed, int fd, uint8_t *buffer, uint64_t *size_bytes,
                      struct vmm_error *err)
{
    struct snapshot_header header = {0};
    int length, status, ret = 0;

    *size_bytes = 0;
    while (!ret && (length = gzread(packed, buffer, INFLATE_BYTES)) > 0) {
        if (!*size_bytes && (ret = format_read_header(buffer, (size_t)length, &header, err)))
            return ret;
        if (*size_bytes > header.metadata_offset + header.metadata_bytes)
            return error_set(err, EBADMSG, "damaged: it is longer than its header says");
        if (!is_all_zero(buffer, (size_t)length))
            ret = pwrite_all(fd, buffer, (size_t)length, *size_bytes);
        *size_bytes += (uint64_t)length;
    }
    if (ret || ftruncate(fd, (off_t)*size_bytes) < 0)
        return error_code(err, ret ? ret : errno, "cannot decompress it into memory");
    gzerror(packed, &status);
    if (status != Z_OK)
        return error_set(err, EBADMSG, "%s: gzip cannot decompress it",
                         status == Z_BUF_ERROR ? "truncated" : "damaged");
    return 0;
}

/* Replaces a gzipped file by its contents. */
static int gunzip(struct layer *layer, uint64_t *size_bytes, struct vmm_error *err)
{
    uint8_t *buffer = malloc(INFLATE_BYTES);
    gzFile packed = buffer ? gzdopen(layer->fd, "rb") : NULL;
    int ret;

    if (packed) {
        layer->fd = memfd_create("vmm-snapshot", MFD_CLOEXEC);
        ret = layer->fd < 0 ? error_errno(err, "cannot decompress it into memory")
                            : inflate_to(packed, layer->fd, buffer, size_bytes, err);
        gzclose(packed);
    } else {
        ret = error_no_memory(err);
    }
    free(buffer);
    return ret;
}

static int read_header(struct layer *layer, uint64_t size_bytes, struct snapshot_header *header,
                       struct vmm_error *err)
{
    uint8_t bytes[SNAPSHOT_HEADER_BYTES] = {0};
    uint64_t expected_bytes;
    int ret = pread_exact(layer->fd, bytes, min_u64(size_bytes, sizeof(bytes)), 0);

    if (!ret && memcmp(bytes, "\x1f\x8b\x08", 3) == 0) {
        ret = gunzip(layer, &size_bytes, err);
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
        layer->layout.memory_bytes != layer->shape.memory_bytes ||
        metadata->page_bytes != layer->shape.page_bytes)
        return error_set(err, EBADMSG, "damaged: its parts disagree about the size of memory");
    layer->blocks = calloc(layer->layout.table_blocks, sizeof(*layer->blocks));
    if (!metadata->separate_memory) {
        layer->memory_path = layer->path;
        layer->memory_fd = layer->fd;
        layer->memory_offset = SNAPSHOT_MEMORY_OFFSET;
    }
    return layer->blocks ? 0 : error_no_memory(err);
}

int layer_open(const char *path, struct layer **out, struct vmm_error *err)
{
    struct layer *layer = calloc(1, sizeof(*layer));
    uint64_t size_bytes = 0;
    int ret;

    if (!layer)
        return error_no_memory(err);
    layer->memory_fd = -1;
    layer->path = strdup(path);
    layer->fd = layer->path ? open_regular(path, &size_bytes, err) : error_no_memory(err);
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
    for (uint64_t i = 0; layer->blocks && i < layer->layout.table_blocks; i++)
        free(layer->blocks[i]);
    free((void *)layer->blocks);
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

int layer_block(struct layer *layer, uint64_t block, const uint64_t **out, struct vmm_error *err)
{
    uint64_t *entries, *earlier = NULL;
    uint64_t checksum;
    int ret;

    *out = layer->blocks[block];
    memcpy(&checksum, (const uint8_t *)layer->metadata.directory.data + block * sizeof(checksum),
           sizeof(checksum));
    if (*out || !checksum)
        return 0;
    entries = malloc(TABLE_BLOCK_BYTES);
    if (!entries)
        return error_no_memory(err);
    ret = read_part(layer->path, layer->fd, entries, TABLE_BLOCK_BYTES,
                    layer->layout.table_offset + block * TABLE_BLOCK_BYTES, err);
    if (!ret && format_checksum(entries, TABLE_BLOCK_BYTES, 0) != checksum)
        ret = error_set(err, EBADMSG,
                        "%s: damaged: block %" PRIu64 " of its page table fails its checksum",
                        layer->path, block);
    if (ret || !atomic_compare_exchange_strong(&layer->blocks[block], &earlier, entries))
        free(entries);
    *out = layer->blocks[block];
    return ret;
}

static int refuse_page(const struct layer *layer, uint64_t offset, struct vmm_error *err)
{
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

int layer_read(struct layer *layer, uint64_t first, uint64_t count, uint8_t *data,
               struct vmm_error *err)
{
    uint64_t offset = first * layer->metadata.page_bytes;
    size_t length = count * layer->metadata.page_bytes;
    int ret;

    if (!layer->page_source)
        ret = read_part(layer->memory_path, layer->memory_fd, data, length,
                        layer->memory_offset + offset, err);
    else if ((ret = layer->page_source(layer->page_source_opaque, offset, data, length)))
        ret = error_code(err, ret, "the page source failed at offset %#" PRIx64, offset);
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
