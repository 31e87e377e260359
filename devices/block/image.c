#include "devices/block/image.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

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

static int examine(struct disk_image *image, const char *path, struct vmm_error *err)
{
    struct stat status;
    off_t end;

    if (fstat(image->fd, &status) < 0 || fcntl(image->fd, F_SETFL, 0) < 0)
        return error_errno(err, "cannot examine disk image %s", path);
    if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode))
        return error_set(err, EINVAL, "disk image %s is neither a file nor a block device", path);
    end = lseek(image->fd, 0, SEEK_END);
    if (end < 0)
        return error_errno(err, "cannot find the size of disk image %s", path);
    image->size_bytes = align_down((uint64_t)end, SECTOR_BYTES);
    image->device = status.st_dev;
    image->inode = status.st_ino;
    image->shared = S_ISBLK(status.st_mode) || !on_local_file_system(image->fd);
    return 0;
}

int disk_image_open(struct disk_image *image, const char *path, bool read_only,
                    struct vmm_error *err)
{
    /* Non-blocking at first, in case it is a FIFO. */
    int flags = (read_only ? O_RDONLY : O_RDWR) | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    int ret;

    *image = (struct disk_image){.fd = open(path, flags), .read_only = read_only};
    if (image->fd < 0)
        return error_errno(err, "cannot open disk image %s%s", path,
                           !read_only && (errno == EACCES || errno == EROFS)
                               ? " for writing (a read-only disk takes ',ro')"
                               : "");
    ret = examine(image, path, err);
    if (ret)
        close_fd(&image->fd);
    return ret;
}

void disk_image_close(struct disk_image *image)
{
    disk_image_unlock(image);
    close_fd(&image->fd);
}

/* The lock belongs to the open file, so it also keeps two VMs of one process apart. */
static int set_lock(const struct disk_image *image, short type)
{
    struct flock whole = {.l_type = type, .l_whence = SEEK_SET};

    return fcntl(image->fd, F_OFD_SETLK, &whole);
}

int disk_image_lock(struct disk_image *image, const char *path, struct vmm_error *err)
{
    if (image->locked)
        return 0;
    if (set_lock(image, image->read_only ? F_RDLCK : F_WRLCK) < 0) {
        if (errno != EAGAIN && errno != EACCES)
            return error_errno(err, "cannot lock disk image %s", path);
        return error_set(err, EBUSY,
                         "disk image %s is locked by another VM or program; stop that, use a "
                         "copy, or make every use read-only",
                         path);
    }
    image->locked = true;
    /* Another host may have written it since this one last read it. */
    if (image->shared)
        posix_fadvise(image->fd, 0, 0, POSIX_FADV_DONTNEED);
    return 0;
}

void disk_image_unlock(struct disk_image *image)
{
    if (image->locked)
        set_lock(image, F_UNLCK);
    image->locked = false;
}
