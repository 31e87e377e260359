#include "guest/linux/image.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

static char *settings = "";
static int busybox = -1;

static bool read_settings(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;

    if (fd < 0)
        return false;

    char *words = fstat(fd, &status) ? NULL : calloc((size_t)status.st_size + 2, 1);

    if (words)
        settings = words;

    bool whole = words && read(fd, words, (size_t)status.st_size) == status.st_size;

    close(fd);
    return whole;
}

static bool mount_at(const char *source, const char *path, const char *type, unsigned long flags,
                     const char *options)
{
    return !mkdir(path, 0755) && !mount(source, path, type, flags, options);
}

/* The overlay's root has the owner and mode of the upper folder. */
static bool make_upper(void)
{
    struct stat root;

    return !stat("/lower/root", &root) && !mkdir("/upper/work", 0700) &&
           !mkdir("/upper/root", 0700) && !chown("/upper/root", root.st_uid, root.st_gid) &&
           !chmod("/upper/root", root.st_mode & ALLPERMS);
}

bool image_enter(void)
{
    busybox = open("/bin/busybox", O_PATH | O_CLOEXEC);
    return busybox >= 0 && mount_at("/dev/vda", "/lower", "squashfs", MS_RDONLY, NULL) &&
           read_settings("/lower/settings") &&
           mount_at("/dev/vdb", "/upper", "ext4", MS_NOATIME, "noinit_itable,discard") &&
           make_upper() &&
           mount_at("image", "/image", "overlay", 0,
                    "lowerdir=/lower/root,upperdir=/upper/root,workdir=/upper/work,"
                    "redirect_dir=on,index=on") &&
           !chdir("/image") && !mount(".", "/", NULL, MS_MOVE, NULL) && !chroot(".");
}

char *image_settings(void)
{
    return settings;
}

int image_busybox(void)
{
    return busybox;
}
