#include "vmm/api/sockets.h"

#include "vmm/api/support.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static struct {
    _Atomic(char *) path;
    dev_t device;
    ino_t inode;
} owned[6];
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
    bool plain = length && length <= VMM_MAX_NAME && name[0] != '.' && name[0] != '-';

    for (size_t i = 0; i < length; i++)
        plain = plain && name[i] != '/' && (unsigned char)name[i] >= ' ' && name[i] != 0x7f;
    if (!plain)
        return fail(err, -EINVAL,
                    "'%s' cannot name a VM: use 1 to %d bytes, with no slash and no dot or dash "
                    "in front",
                    name, VMM_MAX_NAME);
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

int sockets_listen(const char *path, struct vmm_error *err)
{
    int fd = socket_listen(path);

    if (fd == -EADDRINUSE || fd == -EEXIST)
        return fail(err, -EADDRINUSE, "%s %s; choose another --name or --api-sock", path,
                    fd == -EEXIST ? "exists and is not a socket"
                                  : "is in use by a running program");
    if (fd < 0)
        return fail(err, fd, "cannot listen on %s: %s", path, strerror(-fd));
    sockets_own(path);
    return fd;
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
