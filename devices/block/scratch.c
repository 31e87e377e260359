/* The layer of a copy-on-write disk: a sparse file, and in memory which blocks it holds. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "devices/block/volume.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define BLOCK_BYTES (4 * KIB)

struct scratch {
    struct volume volume;
    uint64_t *own;
};

static uint64_t *own_of(struct volume *volume)
{
    return CONTAINER_OF(volume, struct scratch, volume)->own;
}

static int find(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err)
{
    uint64_t first = offset / BLOCK_BYTES, end = div_round_up(offset + piece->length, BLOCK_BYTES);
    bool own = bitmap_test(own_of(volume), first);

    (void)err;
    end = bitmap_find(own_of(volume), first, end, !own);
    piece->length = min_u64(piece->length, end * BLOCK_BYTES - offset);
    piece->kind = PIECE_BELOW;
    if (own)
        volume_file_piece(offset, effort, piece);
    return 0;
}

/* Before a write that begins or ends at `edge`, within a block. */
static int copy_up(struct volume *volume, uint64_t edge, struct vmm_error *err)
{
    uint64_t start = align_down(edge, BLOCK_BYTES);
    uint8_t block[BLOCK_BYTES];
    int ret;

    if (edge == start || bitmap_test(own_of(volume), start / BLOCK_BYTES))
        return 0;
    ret = volume_read(volume->below, block, start, sizeof(block), err);
    if (!ret)
        ret = volume_put(volume, block, start, sizeof(block), err);
    if (!ret)
        bitmap_set(own_of(volume), start / BLOCK_BYTES, 1);
    return ret;
}

static int write_range(struct volume *volume, const uint8_t *data, uint64_t offset, uint64_t length,
                       struct vmm_error *err)
{
    uint64_t first = offset / BLOCK_BYTES;
    int ret = copy_up(volume, offset, err);

    if (!ret)
        ret = copy_up(volume, offset + length, err);
    if (!ret)
        ret = volume_put(volume, data, offset, length, err);
    if (!ret)
        bitmap_set(own_of(volume), first, div_round_up(offset + length, BLOCK_BYTES) - first);
    return ret;
}

static void close_scratch(struct volume *volume)
{
    free(own_of(volume));
}

int scratch_create(int fd, uint64_t size_bytes, struct volume **volume, struct vmm_error *err)
{
    static const struct volume_ops ops = {
        .find = find, .write = write_range, .close = close_scratch};
    struct scratch *scratch = volume_new(sizeof(*scratch), &ops, fd, size_bytes);

    *volume = (struct volume *)scratch;
    if (!scratch || !(scratch->own = bitmap_new(div_round_up(size_bytes, BLOCK_BYTES))))
        return error_no_memory(err);
    return ftruncate(fd, (off_t)align_up(size_bytes, BLOCK_BYTES))
               ? error_errno(err, "cannot make %s as long as the disk", volume_name(*volume))
               : 0;
}
