#include "vmm/api/sockets.h"

#include "vmm/api/support.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define LONGEST_NAME       64
#define LOCK_PATIENCE_MS   1000
#define CONNECT_PATIENCE_S 10

static struct {
    _Atomic(char *) path;
    dev_t device;
    ino_t inode;
} owned[4];
static atomic_uint owned_count;

int sockets_folder(char folder[PATH_MAX], bool create, struct vmm_error *err)
{
    const char *chosen = getenv("VMM_RUNTIME_DIR"), *runtime = getenv("XDG_RUNTIME_DIR");
    struct stat status;

    /* After su or sudo, XDG_RUNTIME_DIR may still be another user's. */
    if (chosen && *chosen)
        snprintf(folder, PATH_MAX, "%s", chosen);
    else if (runtime && !stat(runtime, &status) && status.st_uid == geteuid())
        snprintf(folder, PATH_MAX, "%s/vmm", runtime);
    else
        snprintf(folder, PATH_MAX, "/tmp/vmm-%u", geteuid());

    if (create && mkdir(folder, 0700) && errno != EEXIST)
        return fail_errno(err, "cannot make the runtime folder %s (set VMM_RUNTIME_DIR)", folder);
    if (lstat(folder, &status))
        return errno == ENOENT ? 0 : fail_errno(err, "cannot use the runtime folder %s", folder);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 022))
        return fail(err, -EPERM,
                    "%s is not a folder that only you can write to; mend that or set "
                    "VMM_RUNTIME_DIR",
                    folder);
    return 0;
}

int sockets_check_name(const char *name, struct vmm_error *err)
{
    size_t length = strlen(name);
    bool plain = length && length <= LONGEST_NAME && name[0] != '.' && name[0] != '-';

    for (size_t i = 0; i < length; i++)
        plain = plain && name[i] != '/' && (unsigned char)name[i] >= ' ' && name[i] != 0x7f;
    if (!plain)
        return fail(err, -EINVAL,
                    "'%s' cannot name a VM: use 1 to %d bytes, with no slash and no dot or dash "
                    "in front",
                    name, LONGEST_NAME);
    return 0;
}

int sockets_path_of(const char *name, bool create, char path[PATH_MAX], struct vmm_error *err)
{
    char folder[PATH_MAX];

    if (sockets_check_name(name, err) || sockets_folder(folder, create, err))
        return err->code;
    if (snprintf(path, PATH_MAX, "%s/%s" SOCKET_SUFFIX, folder, name) >= PATH_MAX)
        return fail(err, -ENAMETOOLONG, "the path in VMM_RUNTIME_DIR is too long");
    return 0;
}

static int open_parent(const char *path, int flags)
{
    char copy[PATH_MAX];

    snprintf(copy, sizeof(copy), "%s", path);
    return open(dirname(copy), flags | O_DIRECTORY | O_CLOEXEC);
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

static int connect_with(const char *path, int flags)
{
    struct timeval patience = {.tv_sec = CONNECT_PATIENCE_S};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);

    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));

    int result = attach(fd, path, false);

    if (!result)
        return fd;
    close(fd);
    return result;
}

int sockets_connect(const char *path)
{
    return connect_with(path, 0);
}

/*
 * Between bind() and listen() a new socket looks stale, so making and removing exclude each other.
 * Anyone can lock a shared folder such as /tmp, hence the wait is bounded. Returns an fd or -1.
 */
static int lock_parent(const char *path)
{
    int parent = open_parent(path, O_RDONLY);
    uint64_t deadline = now_ms() + LOCK_PATIENCE_MS;

    while (parent >= 0 && flock(parent, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK &&
           now_ms() < deadline)
        usleep(500);
    return parent;
}

static bool is_socket(const char *path)
{
    struct stat status;

    return !lstat(path, &status) && S_ISSOCK(status.st_mode);
}

static bool remove_stale(const char *path)
{
    int fd = connect_with(path, SOCK_NONBLOCK);

    if (fd >= 0)
        close(fd);
    return fd == -ENOENT || (fd == -ECONNREFUSED && is_socket(path) && !unlink(path));
}

void sockets_remove_if_stale(const char *path)
{
    int lock = lock_parent(path);

    remove_stale(path);
    if (lock >= 0)
        close(lock);
}

int sockets_listen(const char *path, struct vmm_error *err)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (fd < 0)
        return fail_errno(err, "cannot make the control socket");

    /* The file takes the socket's mode, so it is never open to others. */
    int lock = lock_parent(path);
    int result = fchmod(fd, 0600) ? -errno : attach(fd, path, true);

    if (result == -EADDRINUSE && remove_stale(path))
        result = attach(fd, path, true);
    if (!result) {
        sockets_own(path);
        result = listen(fd, SOMAXCONN) ? -errno : 0;
    }
    if (lock >= 0)
        close(lock);
    if (!result)
        return fd;

    close(fd);
    if (result != -EADDRINUSE)
        return fail(err, result, "cannot listen on %s: %s", path, strerror(-result));
    return fail(err, result, "%s %s; choose another --name or --api-sock", path,
                is_socket(path) ? "is in use by a running program" : "exists and is not a socket");
}

void sockets_own(const char *path)
{
    /* The descriptor stays open, so that a later socket there cannot get the same inode number. */
    int pin = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;

    if (pin < 0)
        return;

    unsigned slot = atomic_fetch_add(&owned_count, 1);

    if (slot >= COUNT(owned) || fstat(pin, &status) || !S_ISSOCK(status.st_mode)) {
        close(pin);
        return;
    }
    owned[slot].device = status.st_dev;
    owned[slot].inode = status.st_ino;
    owned[slot].path = strdup(path);
}

void sockets_remove_owned(void)
{
    for (size_t i = 0; i < COUNT(owned); i++) {
        const char *path = owned[i].path;
        struct stat status;

        if (path && !lstat(path, &status) && status.st_dev == owned[i].device &&
            status.st_ino == owned[i].inode)
            unlink(path);
    }
}
