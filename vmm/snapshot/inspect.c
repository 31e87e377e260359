/* Describes a snapshot, and checks every byte of it and of its bases. It needs no KVM. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "devices/devices.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/parallel.h"
#include "vmm/snapshot/image.h"
#include "vmm/snapshot/record.h"
#include "vmm/snapshot/snapshot.h"

#define ZERO_STEP_BYTES (256 * KIB)

/* A mapped load trusts that what is not stored reads as zeros. */
static int verify_zeros(const char *path, int fd, uint64_t offset, uint64_t end, uint8_t *buffer,
                        struct vmm_error *err)
{
    while (offset < end) {
        off_t data = lseek(fd, (off_t)offset, SEEK_DATA);
        size_t length;
        int ret;

        if (data < 0 && errno == ENXIO)
            break;
        offset = data < 0 ? offset : (uint64_t)data;
        if (offset >= end)
            break;
        length = min_u64(end - offset, ZERO_STEP_BYTES);
        ret = read_part(path, fd, buffer, length, offset, err);
        if (ret)
            return ret;
        if (!is_all_zero(buffer, length))
            return error_set(err, EBADMSG,
                             "%s: damaged: it has data near byte %" PRIu64 " where zeros belong",
                             path, offset);
        offset += length;
    }
    return 0;
}

static int verify_pages(struct layer *layer, uint64_t first, uint64_t count,
                        const uint64_t *entries, uint8_t *buffer, struct vmm_error *err)
{
    size_t page_bytes = layer->metadata.page_bytes;
    int ret = 0;

    for (uint64_t i = 0, end; i < count && !ret; i = end) {
        bool stored = entries && entries[i] > ENTRY_ZERO;

        end = entries ? i + 1 : count;
        while (end < count && (entries[end] > ENTRY_ZERO) == stored)
            end++;
        if (!stored && first >= layer->layout.flat_pages)
            continue;
        ret = stored ? layer_read(layer, first + i, end - i, buffer, err)
                     : verify_zeros(layer->memory_path, layer->memory_fd,
                                    layer->memory_offset + (first + i) * page_bytes,
                                    layer->memory_offset + (first + end) * page_bytes, buffer, err);
    }
    return ret;
}

struct verification {
    struct layer *layer;
    uint8_t *buffers; /* a table block's pages for each thread */
};

static int verify_block(void *opaque, uint64_t first, uint64_t count, unsigned thread,
                        struct vmm_error *err)
{
    const struct verification *verification = opaque;
    struct layer *layer = verification->layer;
    uint8_t *buffer =
        verification->buffers + thread * TABLE_BLOCK_PAGES * layer->metadata.page_bytes;
    uint64_t block = first / TABLE_BLOCK_PAGES;
    uint64_t offset = layer->layout.table_offset + block * TABLE_BLOCK_BYTES;
    const uint64_t *entries;
    int ret = layer_block(layer, block, &entries, err);

    if (!ret && !entries && !layer->metadata.packed)
        ret = verify_zeros(layer->path, layer->fd, offset, offset + TABLE_BLOCK_BYTES, buffer, err);
    if (!ret && first == 0)
        ret = verify_zeros(layer->path, layer->fd, SNAPSHOT_HEADER_BYTES, SNAPSHOT_MEMORY_OFFSET,
                           buffer, err);
    if (ret || (first < layer->layout.flat_pages && layer->memory_fd < 0))
        return ret;
    if (first < layer->layout.flat_pages)
        count = min_u64(count, layer->layout.flat_pages - first);
    return verify_pages(layer, first, count, entries, buffer, err);
}

static int verify_layer(struct layer *layer, struct vmm_error *err)
{
    struct verification verification = {.layer = layer};
    struct parallel_work work = {
        .threads = parallel_threads(),
        .pages = layer->metadata.all_pages,
        .chunk_pages = TABLE_BLOCK_PAGES,
        .run = verify_block,
        .opaque = &verification,
    };
    uint64_t *record = record_read_carried(layer);
    bool sound = record || !layer->metadata.has_record;

    free(record);
    if (!sound)
        return error_set(err, EBADMSG,
                         "%s: damaged: its prefetch record fails its checksum, so a restore will "
                         "ignore that",
                         layer->path);
    verification.buffers = malloc(MAX_THREADS * TABLE_BLOCK_PAGES * layer->metadata.page_bytes);

    int ret = verification.buffers ? parallel_run(&work, err) : error_no_memory(err);

    free(verification.buffers);
    return ret;
}

static void describe(const struct layer *layer, struct vmm_snapshot_info *info)
{
    const struct snapshot_metadata *metadata = &layer->metadata;
    char path[PATH_MAX];
    uint64_t *record = record_load(layer, realpath(layer->path, path) ? path : layer->path);

    *info = (struct vmm_snapshot_info){
        .size = sizeof(*info),
        .format_version = layer->version,
        .created_unix_ms = metadata->created_unix_ms,
        .cpus = layer->shape.cpus,
        .page_bytes = metadata->page_bytes,
        .memory_bytes = layer->layout.memory_bytes,
        .stored_bytes = metadata->stored_pages * metadata->page_bytes,
        .separate_memory = metadata->separate_memory,
    };
    id_format(&metadata->id, info->id);
    if (metadata->base_path[0])
        id_format(&metadata->base_id, info->base_id);
    snprintf(info->base_path, sizeof(info->base_path), "%s", metadata->base_path);
    text_sanitize(info->base_path);
    snprintf(info->arch, sizeof(info->arch), "%s", layer->shape.arch);
    if (record)
        info->prefetch_bytes = bitmap_count(record, 0, metadata->pages) * metadata->page_bytes;
    free(record);
}

int snapshot_verify(const char *path, const char *memory_path, struct vmm_error *err)
{
    struct image *image = NULL;
    int ret = image_open(path, &image, err);

    /* First, since a memory file takes the place of any memory that the snapshot holds itself. */
    for (unsigned i = 0; !ret && i < image->depth; i++)
        ret = verify_layer(image->layers[i], err);
    if (!ret && memory_path) {
        ret = image_set_memory(image, &(struct vmm_restore){.memory_path = memory_path}, err);
        ret = ret ? ret : verify_layer(image_root(image), err);
    } else if (!ret && image_root(image)->metadata.separate_memory) {
        ret =
            error_set(err, ENOMEDIUM, "%s keeps its memory in a separate file, which was not given",
                      image_root(image)->path);
    }
    image_put(image);
    return ret;
}

int snapshot_inspect(const char *path, struct vmm_snapshot_info *info, vmm_device_fn report,
                     void *opaque, struct vmm_error *err)
{
    struct state *shape = NULL, *state = NULL;
    struct layer *layer;
    int ret = layer_open(path, &layer, err);

    if (ret)
        return ret;
    describe(layer, info);
    ret = layer_parse(layer, &layer->metadata.shape, &shape, err);
    if (!ret)
        ret = layer_parse(layer, &layer->metadata.state, &state, err);
    if (!ret && report)
        ret = devices_describe_shape(shape, report, opaque, err);
    state_free(shape);
    state_free(state);
    layer_close(layer);
    return ret;
}
