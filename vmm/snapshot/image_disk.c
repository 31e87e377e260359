#include "vmm/snapshot/image_disk.h"

#include <stdlib.h>

struct image_disk {
    struct volume volume;
    struct image *image;
    uint64_t first;
};

static int find(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err)
{
    struct image_disk *disk = CONTAINER_OF(volume, struct image_disk, volume);
    uint64_t size = host_page_bytes(), first = offset / size;
    struct extent extent;
    int ret;

    if (effort == FIND_NOW)
        return -EAGAIN;
    ret = image_extent(disk->image, disk->first + first,
                       disk->first + div_round_up(offset + piece->length, size), &extent, err);
    piece->kind = extent.zero ? PIECE_ZEROS : PIECE_OTHER;
    piece->length = min_u64(piece->length, (first + extent.count) * size - offset);
    return ret;
}

/* Only whole blocks can be checked. */
static int read_checked(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                        struct vmm_error *err)
{
    struct image_disk *disk = CONTAINER_OF(volume, struct image_disk, volume);
    uint64_t size = host_page_bytes(), first = offset / size;
    uint64_t count = div_round_up(offset + length, size) - first;
    uint8_t *blocks = count * size == length ? data : malloc(count * size);
    struct extent extent;
    int ret = blocks ? image_extent(disk->image, disk->first + first, disk->first + first + 1,
                                    &extent, err)
                     : error_no_memory(err);

    if (!ret)
        ret = layer_read(extent.layer, extent.first, count, blocks, err);
    if (!ret && blocks != data)
        memcpy(data, blocks + offset % size, length);
    if (blocks != data)
        free(blocks);
    return ret;
}

static void release(struct volume *volume)
{
    image_put(CONTAINER_OF(volume, struct image_disk, volume)->image);
}

struct volume *image_disk(struct image *image, const struct placed_disk *placed)
{
    static const struct volume_ops ops = {.find = find, .read = read_checked, .close = release};
    struct image_disk *disk =
        volume_new(sizeof(*disk), &ops, -1, placed->blocks * host_page_bytes());

    if (!disk)
        return NULL;
    disk->image = image_get(image);
    disk->first = placed->first;
    return &disk->volume;
}
