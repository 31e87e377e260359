#include "devices/block/volume.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"

/* Finding where data ends can take as long as the data is, so it is not done for small steps. */
#define SEEK_HOLE_BYTES (4 * MIB)

void *volume_new(size_t size, const struct volume_ops *ops, int fd, uint64_t size_bytes)
{
    struct volume *volume = calloc(1, size);

    if (volume)
        *volume = (struct volume){.ops = ops, .fd = fd, .size_bytes = size_bytes};
    else
        close_fd(&fd);
    return volume;
}

void volume_close(struct volume *volume)
{
    for (struct volume *below; volume; volume = below) {
        below = volume->below;
        if (volume->ops->close)
            volume->ops->close(volume);
        volume_release(volume);
        close_fd(&volume->fd);
        free(volume->path);
        free(volume);
    }
}

const char *volume_name(const struct volume *volume)
{
    return volume->path ? volume->path : "a disk's file under --disk-dir";
}

int volume_find(struct volume *volume, uint64_t offset, uint64_t length, enum effort effort,
                struct piece *piece, struct vmm_error *err)
{
    for (; volume && offset < volume->size_bytes; volume = volume->below) {
        *piece = (struct piece){.length = min_u64(length, volume->size_bytes - offset),
                                .volume = volume};

        int ret = volume->ops->find(volume, offset, effort, piece, err);

        if (ret || piece->kind != PIECE_BELOW)
            return ret;
        length = piece->length;
    }
    *piece = (struct piece){.kind = PIECE_ZEROS, .length = length};
    return 0;
}

int volume_read(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                struct vmm_error *err)
{
    struct piece piece;
    int ret = 0;

    for (size_t done = 0; !ret && done < length; done += piece.length) {
        ret = volume_find(volume, offset + done, length - done, FIND_WAIT, &piece, err);
        if (ret)
            break;
        if (piece.kind == PIECE_ZEROS)
            memset(data + done, 0, piece.length);
        else if (piece.kind == PIECE_OTHER)
            ret = piece.volume->ops->read(piece.volume, data + done, offset + done, piece.length,
                                          err);
        else if ((ret = pread_exact(piece.volume->fd, data + done, piece.length, piece.offset)))
            ret = ret == -ENODATA
                      ? error_set(err, EIO, "%s has been cut short", volume_name(piece.volume))
                      : error_code(err, ret, "cannot read %s", volume_name(piece.volume));
    }
    return ret;
}

int volume_put(struct volume *volume, const void *data, uint64_t offset, uint64_t length,
               struct vmm_error *err)
{
    int ret = data ? pwrite_all(volume->fd, data, length, offset)
                   : pwrite_zeros(volume->fd, length, offset);

    return ret ? error_code(err, ret, "cannot write %s", volume_name(volume)) : 0;
}

void volume_file_piece(uint64_t offset, enum effort effort, struct piece *piece)
{
    int fd = piece->volume->fd;
    off_t start = (off_t)offset, next;

    piece->kind = PIECE_FILE;
    piece->offset = offset;
    if (effort != FIND_HOLES)
        return;
    next = lseek(fd, start, SEEK_DATA);
    if (next < 0 && errno == ENXIO)
        next = lseek(fd, 0, SEEK_END);
    if (next > start)
        piece->kind = PIECE_ZEROS;
    else if (piece->length > SEEK_HOLE_BYTES)
        next = lseek(fd, start, SEEK_HOLE);
    if (next > start)
        piece->length = min_u64(piece->length, (uint64_t)(next - start));
}
