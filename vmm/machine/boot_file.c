#include "vmm/machine/boot_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ZLIB_CONST
#include <zlib.h>

#include "vmm/base/util.h"

#define GZIP_WINDOW_BITS (16 + MAX_WBITS)

/* Address space for contents of unknown size. Only what is written costs memory. */
static uint8_t *reserve(uint64_t size_bytes)
{
    void *area = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    return area == MAP_FAILED ? NULL : area;
}

/* Gives `file` the first `used_bytes` of a reserved area, and the host the rest. */
static void adopt(struct boot_file *file, uint8_t *area, uint64_t size_bytes, uint64_t used_bytes)
{
    uint64_t kept_bytes = align_up(used_bytes, host_page_bytes());

    if (kept_bytes < size_bytes)
        munmap(area + kept_bytes, size_bytes - kept_bytes);
    file->data = used_bytes ? area : NULL;
    file->size_bytes = used_bytes;
}

static int read_stream(struct boot_file *file, int fd, uint64_t limit_bytes)
{
    uint8_t *area = reserve(limit_bytes);
    uint64_t used_bytes = 0;
    ssize_t n = 1;
    int ret = 0;

    if (!area)
        return -ENOMEM;
    while (!ret && n) {
        n = read(fd, area + used_bytes, limit_bytes - used_bytes);
        if (n < 0 && errno != EINTR)
            ret = error_negative(errno);
        used_bytes += n > 0 ? (uint64_t)n : 0;
        if (used_bytes == limit_bytes)
            ret = -EFBIG;
    }
    adopt(file, area, limit_bytes, used_bytes);
    return ret;
}

static int read_contents(struct boot_file *file, int fd, uint64_t limit_bytes)
{
    struct stat status;
    void *data = MAP_FAILED;

    if (fstat(fd, &status) < 0)
        return error_negative(errno);
    if (S_ISREG(status.st_mode) && status.st_size > 0)
        data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (data == MAP_FAILED)
        return read_stream(file, fd, limit_bytes);
    file->data = data;
    file->size_bytes = (size_t)status.st_size;
    return 0;
}

int boot_file_open(struct boot_file *file, const char *what, const char *path, uint64_t limit_bytes,
                   struct vmm_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int ret;

    *file = (struct boot_file){.name = path};
    if (fd < 0)
        return error_errno(err, "cannot open the %s %s", what, path);
    ret = read_contents(file, fd, limit_bytes);
    close_fd(&fd);
    if (ret)
        return error_code(err, ret, "cannot read the %s %s", what, path);
    if (!file->size_bytes)
        return error_set(err, ENOEXEC, "the %s %s is empty", what, path);
    return 0;
}

int boot_file_gunzip(struct boot_file *file, uint64_t limit_bytes, struct vmm_error *err)
{
    z_stream stream = {.next_in = file->data, .avail_in = min_u64(file->size_bytes, UINT_MAX)};
    uint8_t *area;
    int status;

    if (file->size_bytes < 2 || file->data[0] != 0x1f || file->data[1] != 0x8b)
        return 0;
    limit_bytes = min_u64(limit_bytes, 2 * GIB);
    area = reserve(limit_bytes);
    if (!area)
        return error_no_memory(err);
    stream.next_out = area;
    stream.avail_out = (uInt)limit_bytes;
    status = inflateInit2(&stream, GZIP_WINDOW_BITS);
    if (status == Z_OK)
        status = inflate(&stream, Z_FINISH);
    inflateEnd(&stream);
    boot_file_close(file);
    adopt(file, area, limit_bytes, stream.total_out);

    if (status == Z_STREAM_END && file->size_bytes)
        return 0;
    if (stream.avail_out == 0)
        return error_set(err, EFBIG,
                         "%s unpacks to more than %" PRIu64 " MiB; give the VM more "
                         "memory",
                         file->name, limit_bytes / MIB);
    return error_set(err, ENOEXEC, "%s is gzipped, but %s", file->name,
                     status == Z_STREAM_END  ? "empty"
                     : status == Z_BUF_ERROR ? "truncated"
                                             : "damaged");
}

void boot_file_close(struct boot_file *file)
{
    if (file->data)
        munmap((void *)file->data, file->size_bytes);
    file->data = NULL;
}
