#include "vmm/common/gunzip.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

int gunzip(int fd, gunzip_fn take, void *opaque)
{
    int own_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0), length, status, ret = 0;
    gzFile file = own_fd < 0 ? NULL : gzdopen(own_fd, "rb");
    _Alignas(8) char piece[GUNZIP_PIECE_BYTES];

    if (!file) {
        ret = -errno;
        if (own_fd >= 0)
            close(own_fd);
        return ret;
    }
    while (!ret && (length = gzread(file, piece, sizeof(piece))) > 0)
        ret = take(opaque, piece, (size_t)length);
    gzerror(file, &status);
    if (!ret && status != Z_OK)
        ret = status == Z_ERRNO ? -errno : status == Z_BUF_ERROR ? -ENODATA : -EBADMSG;
    gzclose(file);
    return ret;
}
