/* Opening and locking an image's file, and the volume whose bytes are simply that file's. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "devices/block/qcow2.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

static bool on_local_file_system(int fd)
{
    static const uint32_t local[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC, TMPFS_MAGIC,     OVERLAYFS_SUPER_MAGIC};
    struct statfs status;

    if (fstatfs(fd, &status) < 0)
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(local); i++)
        if ((uint32_t)status.f_type == local[i])
            return true;
    return false;
}

static int find(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err)
{
    (void)volume, (void)err;
    volume_file_piece(offset, effort, piece);
    return 0;
}

static int write_range(struct volume *volume, const uint8_t *data, uint64_t offset, uint64_t length,
                       struct vmm_error *err)
{
    return volume_put(volume, data, offset, length, err);
}

int volume_adopt(int fd, const char *path, enum vmm_disk_format format, bool read_only,
                 struct volume **volume, struct vmm_error *err)
{
    static const struct volume_ops ops = {.find = find, .write = write_range};
    struct volume *image = *volume =
        format == VMM_DISK_QCOW2 ? qcow2_new(fd) : volume_new(sizeof(*image), &ops, fd, 0);
    struct stat status;
    off_t end;

    if (!image || (path && !(image->path = strdup(path))))
        return error_no_memory(err);
    path = volume_name(image);
    if (fstat(fd, &status) < 0 || fcntl(fd, F_SETFL, 0) < 0)
        return error_errno(err, "cannot examine disk image %s", path);
    if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode))
        return error_set(err, EINVAL, "disk image %s is neither a file nor a block device", path);
    end = lseek(fd, 0, SEEK_END);
    if (end < 0)
        return error_errno(err, "cannot find the size of disk image %s", path);
    image->size_bytes = align_down((uint64_t)end, SECTOR_BYTES);
    image->format = format;
    image->read_only = read_only;
    image->shared = S_ISBLK(status.st_mode) || !on_local_file_system(fd);
    return image->ops->reload ? image->ops->reload(image, err) : 0;
}

int volume_open(const char *path, enum vmm_disk_format format, bool read_only,
                struct volume **volume, struct vmm_error *err)
{
    /* Non-blocking at first, in case it is a FIFO. */
    int fd = host_open_path(path, (read_only ? O_RDONLY : O_RDWR) | O_NONBLOCK);

    if (fd < 0)
        return error_errno(err, "cannot open disk image %s%s", path,
                           !read_only && (errno == EACCES || errno == EROFS)
                               ? " for writing (a read-only disk takes ',ro')"
                               : "");
    return volume_adopt(fd, path, format, read_only, volume, err);
}

/* QEMU takes a shared lock on one byte for each thing that it does, or that it forbids others. */
enum {
    DOES_READ = 100,
    DOES_WRITE = 101,
    FORBIDS_WRITE = 201,
    FORBIDS_RESIZE = 203
};

/* The lock belongs to the open file, so it also keeps two VMs of one process apart. */
static int set_lock(const struct volume *image, short type, off_t start, off_t length)
{
    return fcntl(image->fd, F_OFD_SETLK,
                 &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

/* A writer locks the whole file. So does the first release's reader, which is no obstacle. */
static int lock_for_reading(const struct volume *image)
{
    struct flock other = {.l_type = F_WRLCK, .l_start = DOES_WRITE, .l_len = 1};

    if (set_lock(image, F_RDLCK, DOES_READ, 1) || set_lock(image, F_RDLCK, FORBIDS_WRITE, 1) ||
        set_lock(image, F_RDLCK, FORBIDS_RESIZE, 1) || fcntl(image->fd, F_OFD_GETLK, &other))
        return -1;
    errno = EAGAIN;
    return other.l_type == F_UNLCK || (other.l_type == F_RDLCK && !other.l_len) ? 0 : -1;
}

int volume_claim(struct volume *image, struct vmm_error *err)
{
    const char *path = image->path;

    if (image->locked || !path)
        return 0;
    if ((image->read_only ? lock_for_reading(image) : set_lock(image, F_WRLCK, 0, 0)) < 0) {
        int code = errno;

        set_lock(image, F_UNLCK, 0, 0);
        if (code != EAGAIN && code != EACCES)
            return error_code(err, code, "cannot lock disk image %s", path);
        return error_set(err, EBUSY,
                         "disk image %s is locked by another VM or program; stop that, use a "
                         "copy, or make every use read-only",
                         path);
    }
    image->locked = true;
    /* Another host may have written it since this one last read it. */
    if (image->shared)
        posix_fadvise(image->fd, 0, 0, POSIX_FADV_DONTNEED);
    return image->ops->reload ? image->ops->reload(image, err) : 0;
}

void volume_release(struct volume *image)
{
    if (image->locked)
        set_lock(image, F_UNLCK, 0, 0);
    image->locked = false;
}
