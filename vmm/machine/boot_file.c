#include "vmm/machine/boot_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/common/gunzip.h"

/* Contents of unknown size. */
struct stream {
    uint8_t *area;
    uint64_t limit_bytes, used_bytes;
};

static int append(void *opaque, const void *piece, size_t length)
{
    struct stream *stream = opaque;

    if (length > stream->limit_bytes - stream->used_bytes)
        return -EFBIG;
    memcpy(stream->area + stream->used_bytes, piece, length);
    stream->used_bytes += length;
    return 0;
}

static int read_stream(struct boot_file *file, int fd, bool unpack, uint64_t limit_bytes)
{
    struct stream stream = {reserve_memory(limit_bytes), limit_bytes, 0};
    char piece[GUNZIP_PIECE_BYTES];
    uint64_t kept_bytes;
    int ret;

    if (!stream.area)
        return -ENOMEM;
    ret = unpack ? gunzip(fd, append, &stream) : 0;
    for (ssize_t n; !unpack && !ret && (n = TEMP_FAILURE_RETRY(read(fd, piece, sizeof(piece))));)
        ret = n < 0 ? error_negative(errno) : append(&stream, piece, (size_t)n);
    kept_bytes = align_up(stream.used_bytes, host_page_bytes());
    if (kept_bytes < limit_bytes)
        munmap(stream.area + kept_bytes, limit_bytes - kept_bytes);
    file->data = kept_bytes ? stream.area : NULL;
    file->size_bytes = stream.used_bytes;
    return ret;
}

int boot_file_open(struct boot_file *file, const char *what, const char *path, bool unpack,
                   uint64_t limit_bytes, struct vmm_error *err)
{
    int fd = host_open_path(path, O_RDONLY), ret = 0;
    void *data = MAP_FAILED;
    struct stat status;
    char magic[2] = {0};
    bool gzipped;

    *file = (struct boot_file){.name = path};
    if (fd < 0)
        return error_errno(err, "cannot open the %s %s", what, path);
    gzipped = unpack && pread(fd, magic, 2, 0) == 2 && !memcmp(magic, "\x1f\x8b", 2);
    if (!gzipped && !fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_size > 0)
        data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (data == MAP_FAILED)
        ret = read_stream(file, fd, unpack, gzipped ? min_u64(limit_bytes, 2 * GIB) : limit_bytes);
    else
        *file = (struct boot_file){path, data, (size_t)status.st_size};
    close_fd(&fd);
    if (ret == -EFBIG && gzipped)
        return error_set(err, ret,
                         "%s unpacks to more than %" PRIu64 " MiB; give the VM more memory", path,
                         min_u64(limit_bytes, 2 * GIB) / MIB);
    if (ret == -ENODATA || ret == -EBADMSG || (gzipped && !ret && !file->size_bytes))
        return error_set(err, ENOEXEC, "%s is gzipped, but %s", path,
                         ret == -ENODATA ? "truncated"
                         : ret           ? "damaged"
                                         : "empty");
    if (ret)
        return error_code(err, ret, "cannot read the %s %s", what, path);
    return file->size_bytes ? 0 : error_set(err, ENOEXEC, "the %s %s is empty", what, path);
}

void boot_file_close(struct boot_file *file)
{
    if (file->data)
        munmap((void *)file->data, file->size_bytes);
    file->data = NULL;
}
