#include "vmm/base/file.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "vmm/base/util.h"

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

int read_text_file(const char *path, char *buffer, size_t capacity)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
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
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    int ret;

    if (fd < 0)
        return error_negative(errno);
    ret = write_all(fd, text, strlen(text));
    close_fd(&fd);
    return ret;
}

static int unix_socket(const char *path, int flags, struct sockaddr_un *address,
                       struct vmm_error *err)
{
    size_t length = strlen(path);
    int fd;

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (length == 0 || length >= sizeof(address->sun_path))
        return error_set(err, ENAMETOOLONG, "a socket path must have 1 to %zu bytes: '%s'",
                         sizeof(address->sun_path) - 1, path);
    memcpy(address->sun_path, path, length);
    fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    return fd < 0 ? error_errno(err, "cannot make a socket") : fd;
}

int unix_connect(const char *path, int flags, struct vmm_error *err)
{
    struct sockaddr_un address;
    int fd = unix_socket(path, flags, &address, err);

    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0) {
        close_fd(&fd);
        return error_errno(err, "cannot connect to %s", path);
    }
    return fd;
}

static int remove_stale_socket(const char *path, struct vmm_error *err)
{
    struct stat status;
    int probe;

    if (lstat(path, &status) < 0)
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return error_set(err, EEXIST, "%s exists and is not a socket; choose another path", path);
    probe = unix_connect(path, SOCK_NONBLOCK, NULL);
    if (probe != -ECONNREFUSED) {
        close_fd(&probe);
        return error_set(err, EADDRINUSE, "socket %s is in use; choose another path", path);
    }
    return unlink(path) < 0 ? error_errno(err, "cannot remove the stale socket %s", path) : 0;
}

int unix_listen(const char *path, struct vmm_error *err)
{
    struct sockaddr_un address;
    int fd = unix_socket(path, SOCK_NONBLOCK, &address, err);
    int ret;

    if (fd < 0)
        return fd;
    ret = remove_stale_socket(path, err);
    /* bind() gives the file the socket's own mode, so it is never open to others. */
    if (!ret &&
        (fchmod(fd, 0600) < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 ||
         listen(fd, SOMAXCONN) < 0))
        ret = error_errno(err, "cannot listen on %s", path);
    if (ret)
        close_fd(&fd);
    return ret ? ret : fd;
}
