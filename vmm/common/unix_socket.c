#include "vmm/common/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define LOCK_PATIENCE_MS   1000
#define CONNECT_PATIENCE_S 10
#define MARK               "\0vmm-client"
#define MARK_NONCE_BYTES   16

static int open_parent(const char *path, int flags)
{
    char copy[PATH_MAX];

    snprintf(copy, sizeof(copy), "%s", path);
    return open(dirname(copy), flags | O_DIRECTORY | O_CLOEXEC, 0);
}

/* Binds or connects. A path too long for a socket address is reached through its folder. */
static int attach(int fd, const char *path, bool server)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const size_t room = sizeof(address.sun_path);
    const char *slash = strrchr(path, '/');
    size_t length = (size_t)snprintf(address.sun_path, room, "%s", path);
    int parent = -1, result = -ENAMETOOLONG;

    if (!length)
        return -ENOENT;
    if (length >= room && slash) {
        parent = open_parent(path, O_PATH);
        if (parent < 0)
            return -errno;
        length = (size_t)snprintf(address.sun_path, room, "/proc/self/fd/%d%s", parent, slash);
    }
    if (length < room) {
        const struct sockaddr *any = (const struct sockaddr *)&address;

        result = server ? bind(fd, any, sizeof(address)) : connect(fd, any, sizeof(address));
        result = result ? -errno : 0;
    }
    if (parent >= 0)
        close(parent);
    return result;
}

/* An abstract address of its own, by which the other end can tell it. */
static bool mark(int fd)
{
    struct sockaddr_un address = {AF_UNIX, MARK};

    return getrandom(address.sun_path + sizeof(MARK), MARK_NONCE_BYTES, 0) == MARK_NONCE_BYTES &&
           !bind(fd, (struct sockaddr *)&address, sizeof(address));
}

bool socket_is_marked(int connection)
{
    struct sockaddr_un address = {0};

    return !getpeername(connection, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}) &&
           !memcmp(address.sun_path, MARK, sizeof(MARK));
}

int socket_connect(const char *path, int flags)
{
    struct timeval patience = {.tv_sec = CONNECT_PATIENCE_S};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | (flags & SOCK_NONBLOCK), 0);

    if (fd < 0)
        return -errno;
    if (flags & SOCKET_MARKED)
        mark(fd);
    if (!(flags & SOCK_NONBLOCK))
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));

    int result = attach(fd, path, false);

    if (!result)
        return fd;
    close(fd);
    return result;
}

/*
 * Between bind() and listen() a new socket looks stale, so making and removing exclude each other.
 * Anyone can lock a shared folder such as /tmp, hence the wait is bounded. Returns an fd or -1.
 */
static int lock_parent(const char *path)
{
    int parent = open_parent(path, O_RDONLY);

    for (int ms = 0; parent >= 0 && flock(parent, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK &&
                     ms < LOCK_PATIENCE_MS;
         ms++)
        usleep(1000);
    return parent;
}

static bool is_socket(const char *path)
{
    struct stat status;

    return !lstat(path, &status) && S_ISSOCK(status.st_mode);
}

static bool remove_stale(const char *path)
{
    int fd = socket_connect(path, SOCK_NONBLOCK | SOCKET_MARKED);

    if (fd >= 0)
        close(fd);
    return fd == -ENOENT || (fd == -ECONNREFUSED && is_socket(path) && !unlink(path));
}

void socket_remove_if_stale(const char *path)
{
    int lock = lock_parent(path);

    remove_stale(path);
    if (lock >= 0)
        close(lock);
}

int socket_listen(const char *path)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (fd < 0)
        return -errno;

    /* The file takes the socket's mode, so it is never open to others. */
    int lock = lock_parent(path);
    int result = fchmod(fd, 0600) ? -errno : attach(fd, path, true);

    if (result == -EADDRINUSE && remove_stale(path))
        result = attach(fd, path, true);
    if (!result && listen(fd, SOMAXCONN))
        result = -errno;
    if (lock >= 0)
        close(lock);
    if (!result)
        return fd;
    close(fd);
    return result == -EADDRINUSE && !is_socket(path) ? -EEXIST : result;
}

/* Room for exactly one descriptor, so that the kernel closes any others. */
#define RIGHTS_BYTES CMSG_LEN(sizeof(int))

ssize_t socket_send_fd(int socket, const void *data, size_t length, int fd)
{
    struct cmsghdr rights[2] = {
        {.cmsg_len = RIGHTS_BYTES, .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)data, length},
                             .msg_iovlen = 1,
                             .msg_control = rights,
                             .msg_controllen = RIGHTS_BYTES};

    memcpy(&rights[1], &fd, sizeof(fd));
    return sendmsg(socket, &message, MSG_NOSIGNAL);
}

ssize_t socket_receive_fd(int socket, void *buffer, size_t length, int *fd)
{
    struct cmsghdr rights[2] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){buffer, length},
                             .msg_iovlen = 1,
                             .msg_control = rights,
                             .msg_controllen = RIGHTS_BYTES};
    ssize_t count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);

    if (count > 0 && rights->cmsg_len == RIGHTS_BYTES && rights->cmsg_type == SCM_RIGHTS)
        memcpy(fd, &rights[1], sizeof(*fd));
    return count;
}
