/*
 * The jail's folder may have been a monitor's before, so nothing is made in it until it is the
 * root, when no link can lead out.
 */
#include "vmm/jailer/jail.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* <linux/mount.h> clashes with the header of some C libraries, and others lack these. */
#define TREE_CLONE      1
#define FROM_EMPTY_PATH 4

static const char *const folders[] = {"/", "/dev", "/dev/net", "/run"};
static const char *const devices[] = {"/dev/kvm", "/dev/net/tun", "/dev/urandom",
                                      "/dev/userfaultfd"};
/* Unlike Firecracker, vmm has shared libraries. */
static const char *const libraries[] = {"/lib", "/lib64", "/usr/lib", "/usr/lib64"};

static void make_folders(const char *path)
{
    char part[PATH_MAX];

    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        snprintf(part, sizeof(part), "%.*s", (int)(end - path), path);
        if (mkdir(part, 0755) && errno != EEXIST)
            err(EXIT_FAILURE, "cannot make %s", part);
    }
}

/* A mount of a folder that is attached nowhere, or -1. */
static int clone_mount(const char *path)
{
    return (int)syscall(SYS_open_tree, AT_FDCWD, path, TREE_CLONE | O_CLOEXEC);
}

static void attach(int tree, const char *path, unsigned long flags)
{
    make_folders(path);
    if (syscall(SYS_move_mount, tree, "", AT_FDCWD, path, FROM_EMPTY_PATH) ||
        mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | flags,
              NULL))
        err(EXIT_FAILURE, "cannot mount the jail's %s", path);
    close(tree);
}

static void copy_program(const struct jail *jail, int from)
{
    int to = unlink(jail->name) && errno != ENOENT
                 ? -1
                 : open(jail->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0755);
    ssize_t copied = to;

    while (copied > 0)
        copied = sendfile(to, from, NULL, INT_MAX);
    if (copied < 0 || close(to))
        err(EXIT_FAILURE, "cannot copy %s into the jail", jail->program);
}

static void pivot(const char *root)
{
    if (mount(root, root, NULL, MS_BIND | MS_REC, NULL) || chdir(root) ||
        syscall(SYS_pivot_root, ".", ".") || umount2(".", MNT_DETACH) || chdir("/"))
        err(EXIT_FAILURE, "cannot make %s the root", root);
}

void jail_enter_root(const struct jail *jail)
{
    int program = open(jail->program, O_RDONLY | O_CLOEXEC), trees[COUNT(libraries)];
    struct stat nodes[COUNT(devices)] = {0};
    char root[PATH_MAX];
    mode_t mask = umask(022);

    if (program < 0)
        err(EXIT_FAILURE, "cannot read %s", jail->program);
    if (snprintf(root, sizeof(root), "%s/%s/%s/root", jail->base, jail->name, jail->id) >= PATH_MAX)
        errx(EXIT_FAILURE, "--chroot-base-dir is too long");
    make_folders(root);
    /* As a slave, it still sees what the launcher mounts in the jail later. */
    if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_SLAVE | MS_REC, NULL))
        err(EXIT_FAILURE, "cannot make a mount namespace; run the jailer as root");
    for (size_t i = 0; i < COUNT(devices); i++)
        stat(devices[i], &nodes[i]);
    for (size_t i = 0; i < COUNT(libraries); i++)
        trees[i] = clone_mount(libraries[i]);

    int own_proc = clone_mount("/proc/self");

    pivot(root);
    for (size_t i = 0; i < COUNT(folders); i++) {
        make_folders(folders[i]);
        if (chmod(folders[i], 0700) || chown(folders[i], jail->uid, jail->gid))
            err(EXIT_FAILURE, "cannot give the jail's %s to its user", folders[i]);
    }
    for (size_t i = 0; i < COUNT(devices); i++) {
        unlink(devices[i]);
        if (S_ISCHR(nodes[i].st_mode) && (mknod(devices[i], S_IFCHR | 0600, nodes[i].st_rdev) ||
                                          lchown(devices[i], jail->uid, jail->gid)))
            err(EXIT_FAILURE, "cannot make the jail's %s", devices[i]);
    }
    for (size_t i = 0; i < COUNT(libraries); i++)
        if (trees[i] >= 0)
            attach(trees[i], libraries[i], 0);
    /* For its page map, and for naming a file that it has open. */
    attach(own_proc, "/proc/self", MS_NOEXEC);
    copy_program(jail, program);
    umask(mask);
}
