#include "vmm/base/staged.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define FD_PATH_BYTES 32

static void name_fd(int fd, char path[FD_PATH_BYTES])
{
    snprintf(path, FD_PATH_BYTES, "/proc/self/fd/%d", fd);
}

static void pick_temporary_name(struct staged_file *file)
{
    snprintf(file->temporary, sizeof(file->temporary), ".vmm-%016" PRIx64 ".tmp", host_nonce());
}

static int open_folder(struct staged_file *file, const char *path, struct vmm_error *err)
{
    const char *name = basename(path);
    char given[PATH_MAX], folder[PATH_MAX];

    if ((size_t)snprintf(given, sizeof(given), "%.*s.", (int)(name - path), path) >= sizeof(given))
        return error_code(err, ENAMETOOLONG, "cannot write %s", path);
    if (!realpath(given, folder))
        return error_errno(err, "cannot write %s", path);
    if (!*name || strlen(name) > NAME_MAX ||
        (size_t)snprintf(file->path, sizeof(file->path), "%s/%s", folder[1] ? folder : "", name) >=
            sizeof(file->path))
        return error_code(err, *name ? ENAMETOOLONG : EINVAL, "cannot write '%s'", path);
    file->folder_fd = host_open_path(folder, O_RDONLY | O_DIRECTORY);
    return file->folder_fd < 0 ? error_errno(err, "cannot write %s", path) : 0;
}

int staged_open(struct staged_file *file, const char *path, bool follow, struct vmm_error *err)
{
    char target[PATH_MAX], link[FD_PATH_BYTES];
    struct stat status;
    int ret;

    *file = (struct staged_file){.folder_fd = -1, .fd = -1};
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return error_set(err, EEXIST, "%s exists and is not a regular file; choose another path",
                         path);
    ret = open_folder(file, follow && realpath(path, target) ? target : path, err);
    if (ret)
        return ret;

    /* A file with no name leaves nothing behind in a crash, but takes /proc to link. */
    file->fd = host_open_in(file->folder_fd, ".", O_TMPFILE | O_RDWR);
    name_fd(file->fd, link);
    if (file->fd >= 0 && access(link, F_OK) == 0)
        return 0;
    close_fd(&file->fd);
    pick_temporary_name(file);
    file->fd = host_open_in(file->folder_fd, file->temporary, O_CREAT | O_EXCL | O_RDWR);
    if (file->fd >= 0)
        return 0;
    file->temporary[0] = '\0';
    return error_errno(err, "cannot write %s", path);
}

int staged_prepare(struct staged_file *file, bool durable, struct vmm_error *err)
{
    char link[FD_PATH_BYTES];

    if (durable && fsync(file->fd) < 0)
        return error_errno(err, "cannot write %s", file->path);
    if (file->temporary[0])
        return 0;
    pick_temporary_name(file);
    name_fd(file->fd, link);
    if (linkat(AT_FDCWD, link, file->folder_fd, file->temporary, AT_SYMLINK_FOLLOW) == 0)
        return 0;
    file->temporary[0] = '\0';
    return error_errno(err, "cannot write %s", file->path);
}

int staged_publish(struct staged_file *file, struct vmm_error *err)
{
    const char *name = basename(file->path);

    if (file->is_new ? linkat(file->folder_fd, file->temporary, file->folder_fd, name, 0)
                     : renameat(file->folder_fd, file->temporary, file->folder_fd, name))
        return error_errno(err, "cannot %s %s", file->is_new ? "make" : "replace", file->path);
    if (file->is_new)
        unlinkat(file->folder_fd, file->temporary, 0);
    file->temporary[0] = '\0';
    return 0;
}

int staged_sync_folder(struct staged_file *file, struct vmm_error *err)
{
    /* Some file systems have nothing to do for a folder, and say so with EINVAL. */
    if (fsync(file->folder_fd) < 0 && errno != EINVAL)
        return error_errno(err, "%s may not have reached the disk", file->path);
    return 0;
}

void staged_close(struct staged_file *file)
{
    if (!file->path[0])
        return;
    if (file->temporary[0])
        unlinkat(file->folder_fd, file->temporary, 0);
    close_fd(&file->fd);
    close_fd(&file->folder_fd);
    file->path[0] = '\0';
}
