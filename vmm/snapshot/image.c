#include "vmm/snapshot/image.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/host.h"

const char *image_base_reference(const char *path, const char *base)
{
    size_t folder_length = (size_t)(basename(path) - path);

    if (base + folder_length == basename(base) && strncmp(path, base, folder_length) == 0)
        return basename(base);
    return base;
}

static int open_base_at(const struct layer *diff, const char *path, struct layer **base,
                        struct vmm_error *err)
{
    const struct snapshot_metadata *ours = &diff->metadata, *theirs;
    char wanted[33];
    int ret = layer_open(path, base, err);

    if (ret)
        return ret;
    theirs = &(*base)->metadata;
    if (id_equal(&theirs->id, &ours->base_id) && theirs->seed == ours->seed &&
        theirs->pages == ours->pages && theirs->page_bytes == ours->page_bytes)
        return 0;
    layer_close(*base);
    id_format(&ours->base_id, wanted);
    return error_set(err, EINVAL, "%s is the wrong base: it is not snapshot %s", path, wanted);
}

/* A base is only ever used if it has the right random ID, so a diff cannot name just any file. */
static int open_base(const struct layer *diff, struct layer **base, struct vmm_error *err)
{
    const char *reference = diff->metadata.base_path;
    char own[PATH_MAX], beside[2 * PATH_MAX];
    int ret;

    if (!realpath(diff->path, own))
        return error_errno(err, "cannot find the folder of %s", diff->path);
    snprintf(beside, sizeof(beside), "%.*s%s", (int)(basename(own) - own), own,
             basename(reference));
    ret = open_base_at(diff, beside, base, err);
    if (ret == -ENOENT) {
        size_t length = strlen(beside);

        snprintf(beside + length, sizeof(beside) - length, ".gz");
        if (access(beside, F_OK) == 0)
            ret = open_base_at(diff, beside, base, err);
    }
    if (ret && reference[0] == '/')
        ret = open_base_at(diff, reference, base, ret == -ENOENT ? err : NULL) ? ret : 0;
    if (ret)
        error_prefix(err, "%s is a diff, and needs its base beside it or where it was", diff->path);
    return ret;
}

static int check_chain(const struct image *image, struct vmm_error *err)
{
    const struct snapshot_id *next = &image_root(image)->metadata.base_id;

    for (unsigned i = 0; i < image->depth; i++)
        if (id_equal(&image->layers[i]->metadata.id, next))
            return error_set(err, ELOOP, "%s: damaged: it is its own base", image->layers[i]->path);
    if (image->depth == SNAPSHOT_MAX_CHAIN)
        return error_set(err, ELOOP, "%s: its chain is longer than %d snapshots",
                         image->layers[0]->path, SNAPSHOT_MAX_CHAIN);
    return 0;
}

int image_open(const char *path, struct image **out, struct vmm_error *err)
{
    struct image *image = calloc(1, sizeof(*image));
    struct layer *layer;
    int ret;

    if (!image)
        return error_no_memory(err);
    image->references = 1;
    image->memory_fd = -1;
    ret = layer_open(path, &layer, err);
    while (!ret) {
        image->layers[image->depth++] = layer;
        if (!layer->metadata.base_path[0]) {
            *out = image;
            return 0;
        }
        ret = check_chain(image, err);
        if (!ret)
            ret = open_base(image_root(image), &layer, err);
    }
    image_put(image);
    return ret;
}

struct image *image_get(struct image *image)
{
    image->references++;
    return image;
}

void image_put(struct image *image)
{
    if (!image || atomic_fetch_sub(&image->references, 1) != 1)
        return;
    for (unsigned i = 0; i < image->depth; i++)
        layer_close(image->layers[i]);
    close_fd(&image->memory_fd);
    free(image->memory_path);
    free(image);
}

static int use_memory_file(struct image *image, const char *path, struct vmm_error *err)
{
    struct layer *root = image_root(image);
    uint64_t size_bytes = 0;

    image->memory_path = strdup(path);
    if (!image->memory_path)
        return error_no_memory(err);
    image->memory_fd = host_open_regular(path, &size_bytes, err);
    if (image->memory_fd < 0)
        return image->memory_fd;
    if (size_bytes != root->layout.memory_bytes)
        return error_set(err, EBADMSG,
                         "%s: truncated, or not the memory of %s: it has %" PRIu64
                         " bytes instead of %" PRIu64,
                         path, root->path, size_bytes, root->layout.memory_bytes);
    root->memory_path = image->memory_path;
    root->memory_fd = image->memory_fd;
    root->memory_offset = 0;
    return 0;
}

int image_set_memory(struct image *image, const struct vmm_restore *options, struct vmm_error *err)
{
    struct layer *root = image_root(image);

    if (options->memory_path)
        return use_memory_file(image, options->memory_path, err);
    if (options->page_source) {
        root->memory_path = "the page source";
        root->memory_fd = -1;
        root->page_source = options->page_source;
        root->page_source_opaque = options->page_source_opaque;
    } else if (options->uffd_socket && image->depth > 1) {
        return error_set(err, ENOTSUP,
                         "%s is a diff, which an outside handler cannot serve; restore a full "
                         "snapshot",
                         image->layers[0]->path);
    } else if (!options->uffd_socket && root->metadata.separate_memory) {
        return error_set(err, EINVAL,
                         "%s keeps its memory in a separate file; name it with --memory-file",
                         root->path);
    }
    return 0;
}

/* The table blocks that cover one stretch of pages, read from the top down as far as needed. */
struct cursor {
    struct image *image;
    uint64_t block;
    unsigned loaded, count;
    struct found_block {
        struct layer *layer;
        const uint64_t *entries;
    } found[SNAPSHOT_MAX_CHAIN];
};

static void cursor_start(struct cursor *cursor, struct image *image)
{
    cursor->image = image;
    cursor->block = UINT64_MAX;
    cursor->loaded = cursor->count = 0;
}

static int cursor_find(struct cursor *cursor, uint64_t page, struct layer **layer, uint64_t *entry,
                       struct vmm_error *err)
{
    struct image *image = cursor->image;

    if (cursor->block != page / TABLE_BLOCK_PAGES) {
        cursor->block = page / TABLE_BLOCK_PAGES;
        cursor->loaded = cursor->count = 0;
    }
    for (unsigned i = 0;; i++) {
        while (i == cursor->count && cursor->loaded < image->depth) {
            struct layer *next = image->layers[cursor->loaded++];
            const uint64_t *entries;
            int ret = layer_block(next, cursor->block, &entries, err);

            if (ret)
                return ret;
            if (entries)
                cursor->found[cursor->count++] = (struct found_block){next, entries};
        }
        if (i >= cursor->count)
            break;
        *layer = cursor->found[i].layer;
        *entry = cursor->found[i].entries[page % TABLE_BLOCK_PAGES];
        if (*entry != ENTRY_INHERITED)
            return 0;
    }
    *layer = image_root(image);
    *entry = ENTRY_ZERO;
    return 0;
}

int image_entries(struct image *image, uint64_t first, uint64_t count, uint64_t *entries,
                  struct vmm_error *err)
{
    struct cursor cursor;
    struct layer *layer;
    int ret = 0;

    cursor_start(&cursor, image);
    for (uint64_t i = 0; i < count && !ret; i++)
        ret = cursor_find(&cursor, first + i, &layer, &entries[i], err);
    return ret;
}

int image_extent(struct image *image, uint64_t first, uint64_t end, struct extent *extent,
                 struct vmm_error *err)
{
    struct cursor cursor;

    cursor_start(&cursor, image);
    *extent = (struct extent){.first = first, .layer = image_root(image)};
    for (uint64_t page = first; page < end; page++) {
        struct layer *layer;
        uint64_t entry;
        int ret = cursor_find(&cursor, page, &layer, &entry, err);

        if (ret)
            return ret;
        if (page > first && (layer != extent->layer || (entry == ENTRY_ZERO) != extent->zero ||
                             (!extent->zero && page >= layer->layout.flat_pages &&
                              layer->slots[page] != layer->slots[page - 1] + 1)))
            break;
        *extent = (struct extent){first, page - first + 1, layer, entry == ENTRY_ZERO};
    }
    return 0;
}

int image_read(struct image *image, uint64_t first, uint64_t count, uint8_t *data, uint64_t *zero,
               struct vmm_error *err)
{
    size_t page_bytes = image->layers[0]->metadata.page_bytes;
    struct extent extent;
    int ret = 0;

    for (uint64_t done = 0; done < count && !ret; done += extent.count) {
        ret = image_extent(image, first + done, first + count, &extent, err);
        if (!ret && extent.zero)
            bitmap_set(zero, done, extent.count);
        else if (!ret)
            ret =
                layer_read(extent.layer, extent.first, extent.count, data + done * page_bytes, err);
    }
    return ret;
}
