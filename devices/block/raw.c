/* A disk whose blocks are those of a file or a block device. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "devices/block/disk.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

struct raw {
    struct disk disk;
    struct io *io;
    int fd;
    bool read_only, locked;
    bool shared; /* another host may reach it without going through this one's page cache */
};

static struct raw *raw_of(struct disk *disk)
{
    return CONTAINER_OF(disk, struct raw, disk);
}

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

static int examine(struct raw *image, const char *path, struct vmm_error *err)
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
    image->disk.size_bytes = align_down((uint64_t)end, SECTOR_BYTES);
    image->disk.device = status.st_dev;
    image->disk.inode = status.st_ino;
    image->shared = S_ISBLK(status.st_mode) || !on_local_file_system(image->fd);
    return 0;
}

static void queue(struct disk *disk, struct io_operation *operation)
{
    operation->fd = raw_of(disk)->fd;
    io_queue(raw_of(disk)->io, operation);
}

static bool submit(struct disk *disk)
{
    return io_submit(raw_of(disk)->io);
}

static struct io_operation *take(struct disk *disk)
{
    return io_take(raw_of(disk)->io);
}

/* QEMU takes a shared lock on one byte for each thing that it does, or that it forbids others. */
enum {
    DOES_READ = 100,
    DOES_WRITE = 101,
    FORBIDS_WRITE = 201,
    FORBIDS_RESIZE = 203
};

/* The lock belongs to the open file, so it also keeps two VMs of one process apart. */
static int set_lock(const struct raw *image, short type, off_t start, off_t length)
{
    return fcntl(image->fd, F_OFD_SETLK,
                 &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

/* A writer locks the whole file. So does the first release's reader, which is no obstacle. */
static int lock_for_reading(const struct raw *image)
{
    struct flock other = {.l_type = F_WRLCK, .l_start = DOES_WRITE, .l_len = 1};

    if (set_lock(image, F_RDLCK, DOES_READ, 1) || set_lock(image, F_RDLCK, FORBIDS_WRITE, 1) ||
        set_lock(image, F_RDLCK, FORBIDS_RESIZE, 1) || fcntl(image->fd, F_OFD_GETLK, &other))
        return -1;
    errno = EAGAIN;
    return other.l_type == F_UNLCK || (other.l_type == F_RDLCK && !other.l_len) ? 0 : -1;
}

static int claim(struct disk *disk, const char *path, struct vmm_error *err)
{
    struct raw *image = raw_of(disk);

    if (image->locked)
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
    return 0;
}

static int share(struct disk *disk)
{
    const struct raw *image = raw_of(disk);

    return image->shared && !image->read_only && fdatasync(image->fd) < 0 ? -errno : 0;
}

static void release(struct disk *disk)
{
    if (raw_of(disk)->locked)
        set_lock(raw_of(disk), F_UNLCK, 0, 0);
    raw_of(disk)->locked = false;
}

static void raw_close(struct disk *disk)
{
    io_destroy(raw_of(disk)->io);
    release(disk);
    close_fd(&raw_of(disk)->fd);
    free(raw_of(disk));
}

int disk_open(const struct device_spec *spec, const char *path, const struct spawner *spawner,
              struct disk **disk, struct vmm_error *err)
{
    static const struct disk_ops ops = {queue, submit, take, claim, share, release, raw_close};
    struct raw *image = malloc(sizeof(*image));
    int ret;

    if (!image)
        return error_no_memory(err);
    /* Non-blocking at first, in case it is a FIFO. */
    *image = (struct raw){
        .disk.ops = &ops,
        .read_only = spec->read_only,
        .fd = host_open_path(path, (spec->read_only ? O_RDONLY : O_RDWR) | O_NONBLOCK)};
    *disk = &image->disk;
    if (image->fd < 0)
        return error_errno(err, "cannot open disk image %s%s", path,
                           !spec->read_only && (errno == EACCES || errno == EROFS)
                               ? " for writing (a read-only disk takes ',ro')"
                               : "");
    ret = examine(image, path, err);
    if (!ret)
        ret = io_create(spec->no_io_uring, spawner, &image->io, err);
    image->disk.event_fd = ret ? -1 : io_fd(image->io);
    return ret;
}
