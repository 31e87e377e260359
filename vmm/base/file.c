#include "vmm/base/file.h"

#include <fcntl.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/common/unix_socket.h"

#define AT_FILE_POSITION ((off_t)-1)

static int transfer(int fd, uint8_t *buffer, size_t length, off_t offset, bool writing)
{
    for (size_t done = 0; done < length;) {
        uint8_t *at = buffer + done;
        size_t left = length - done;
        ssize_t n;

        if (offset == AT_FILE_POSITION)
            n = writing ? write(fd, at, left) : read(fd, at, left);
        else if (writing)
            n = pwrite(fd, at, left, offset + (off_t)done);
        else
            n = pread(fd, at, left, offset + (off_t)done);
        if (n == 0)
            return writing ? -ENOSPC : -ENODATA;
        if (n < 0 && errno != EINTR)
            return -errno;
        done += n > 0 ? (size_t)n : 0;
    }
    return 0;
}

int read_exact(int fd, void *buffer, size_t length)
{
    return transfer(fd, buffer, length, AT_FILE_POSITION, false);
}

int pread_exact(int fd, void *buffer, size_t length, uint64_t offset)
{
    if (!range_within(offset, length, INT64_MAX))
        return -EOVERFLOW;
    return transfer(fd, buffer, length, (off_t)offset, false);
}

int write_all(int fd, const void *buffer, size_t length)
{
    return transfer(fd, (void *)buffer, length, AT_FILE_POSITION, true);
}

int pwrite_all(int fd, const void *buffer, size_t length, uint64_t offset)
{
    if (!range_within(offset, length, INT64_MAX))
        return -EOVERFLOW;
    return transfer(fd, (void *)buffer, length, (off_t)offset, true);
}

int pwrite_zeros(int fd, uint64_t length, uint64_t offset)
{
    static const uint8_t zeros[4 * KIB];
    int ret = 0;

    if (!fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
        return 0;
    for (uint64_t done = 0; !ret && done < length; done += sizeof(zeros))
        ret = pwrite_all(fd, zeros, min_u64(sizeof(zeros), length - done), offset + done);
    return ret;
}

int read_text_file(const char *path, char *buffer, size_t capacity)
{
    int fd = host_open_path(path, O_RDONLY);
    size_t length = 0;
    ssize_t n = 0;

    buffer[0] = '\0';
    if (fd < 0)
        return error_negative(errno);
    while (length + 1 < capacity && (n = read(fd, buffer + length, capacity - 1 - length)) > 0)
        length += (size_t)n;
    buffer[length] = '\0';
    close_fd(&fd);
    return n < 0 ? error_negative(errno) : 0;
}

int write_text_file(const char *path, const char *text)
{
    int fd = host_open_path(path, O_WRONLY);
    int ret;

    if (fd < 0)
        return error_negative(errno);
    ret = write_all(fd, text, strlen(text));
    close_fd(&fd);
    return ret;
}

static int check_socket_path(const char *path, struct vmm_error *err)
{
    size_t most = sizeof((struct sockaddr_un){0}.sun_path) - 1;

    if (!*path || strlen(path) > most)
        return error_set(err, ENAMETOOLONG, "a socket path must have 1 to %zu bytes: '%s'", most,
                         path);
    return 0;
}

int unix_connect(const char *path, int flags, struct vmm_error *err)
{
    int fd = check_socket_path(path, err);

    if (!fd && (fd = socket_connect(path, flags)) < 0)
        return error_code(err, fd, "cannot connect to %s", path);
    return fd;
}

int unix_listen(const char *path, struct vmm_error *err)
{
    int fd = check_socket_path(path, err);

    if (fd || (fd = socket_listen(path)) >= 0)
        return fd;
    if (fd == -EEXIST)
        return error_set(err, fd, "%s exists and is not a socket; choose another path", path);
    if (fd == -EADDRINUSE)
        return error_set(err, fd, "socket %s is in use; choose another path", path);
    return error_code(err, fd, "cannot listen on %s", path);
}
