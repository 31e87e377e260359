#include "devices/console.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

/* A terminal that polls as writable has room for this much. */
#define POLLED_WRITE_BYTES 255
#define PTY_SLAVE_MAJOR    136

/* Opening some devices again has effects: /dev/ptmx, for one, makes another terminal. */
static bool can_reopen(const struct stat *status)
{
    return S_ISFIFO(status->st_mode) ||
           (S_ISCHR(status->st_mode) && major(status->st_rdev) == PTY_SLAVE_MAJOR);
}

int console_open(struct console_end *end, int fd, int access, struct vmm_error *err)
{
    struct stat status;
    char path[32];
    int granted;

    *end = (struct console_end){.fd = -1, .mode = CONSOLE_DIRECT};
    if (fd < 0)
        return 0;
    if (fstat(fd, &status) < 0)
        return error_errno(err, "cannot use descriptor %d for the console", fd);
    granted = fcntl(fd, F_GETFL) & O_ACCMODE;
    if (granted != O_RDWR && granted != access)
        return 0; /* as nohup leaves stdin */
    if (can_reopen(&status)) {
        snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
        end->fd = host_open_path(path, access | O_NONBLOCK);
        if (end->fd >= 0)
            return 0;
    }
    if (!S_ISREG(status.st_mode))
        end->mode = S_ISSOCK(status.st_mode) ? CONSOLE_SOCKET : CONSOLE_POLLED;
    end->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return end->fd < 0 ? error_errno(err, "cannot duplicate the console's descriptor") : 0;
}

static bool would_block(const struct console_end *end, short events)
{
    struct pollfd entry = {.fd = end->fd, .events = events};

    return end->mode == CONSOLE_POLLED && poll(&entry, 1, 0) <= 0;
}

ssize_t console_read(const struct console_end *end, void *buffer, size_t length)
{
    ssize_t n;

    if (would_block(end, POLLIN))
        return -EAGAIN;
    n = end->mode == CONSOLE_SOCKET ? recv(end->fd, buffer, length, MSG_DONTWAIT)
                                    : read(end->fd, buffer, length);
    return n >= 0 ? n : errno == EINTR ? -EAGAIN : -errno;
}

ssize_t console_write(const struct console_end *end, const void *buffer, size_t length)
{
    ssize_t n;

    if (would_block(end, POLLOUT))
        return -EAGAIN;
    if (end->mode == CONSOLE_POLLED)
        length = min_u64(length, POLLED_WRITE_BYTES);
    n = end->mode == CONSOLE_SOCKET ? send(end->fd, buffer, length, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : write(end->fd, buffer, length);
    return n >= 0 ? n : errno == EINTR ? -EAGAIN : -errno;
}
