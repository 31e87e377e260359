#include "vmm/jailer/jail.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns -1 if there is none. */
static int open_hierarchy(void)
{
    FILE *mounts = setmntent("/proc/mounts", "re");
    int folder = -1;

    for (struct mntent *each; mounts && folder < 0 && (each = getmntent(mounts));)
        if (!strcmp(each->mnt_type, "cgroup2"))
            folder = open(each->mnt_dir, O_PATH | O_CLOEXEC);
    if (mounts)
        endmntent(mounts);
    return folder;
}

static void set(int folder, const char *file, const char *value)
{
    int fd = openat(folder, file, O_WRONLY | O_CLOEXEC);

    if (fd < 0 || write(fd, value, strlen(value)) < 0)
        err(EXIT_FAILURE, "cannot set the cgroup's %s to %s", file, value);
    close(fd);
}

/* Each level must pass the controllers on. */
static int descend(const struct jail *jail, int folder, const char *name)
{
    for (unsigned i = 0; i < jail->setting_count; i++) {
        char controller[NAME_MAX];

        snprintf(controller, sizeof(controller), "+%.*s", (int)strcspn(jail->settings[i], ".="),
                 jail->settings[i]);
        if (strcmp(controller, "+cgroup") != 0)
            set(folder, "cgroup.subtree_control", controller);
    }

    int child = mkdirat(folder, name, 0755) && errno != EEXIST
                    ? -1
                    : openat(folder, name, O_PATH | O_CLOEXEC);

    if (child < 0)
        err(EXIT_FAILURE, "cannot make the cgroup %s", name);
    close(folder);
    return child;
}

void jail_enter_cgroup(const struct jail *jail)
{
    const char *parent = jail->parent_cgroup ? jail->parent_cgroup : jail->name;
    int folder = jail->cgroup_v2 ? open_hierarchy() : -1;
    char path[PATH_MAX], *rest = path;

    /* With nothing to set, the parent is one that the caller may have prepared. */
    if (!jail->setting_count) {
        if (folder >= 0 && (folder = openat(folder, parent, O_PATH | O_CLOEXEC)) >= 0)
            set(folder, "cgroup.procs", "0");
        return;
    }
    if (folder < 0)
        errx(EXIT_FAILURE, "--cgroup needs --cgroup-version 2, and a host that has mounted that");
    snprintf(path, sizeof(path), "%s/%s", parent, jail->id);
    for (const char *name; (name = strsep(&rest, "/"));)
        folder = *name ? descend(jail, folder, name) : folder;
    for (unsigned i = 0; i < jail->setting_count; i++) {
        char *value = jail->settings[i];
        const char *file = strsep(&value, "=");

        set(folder, file, value);
    }
    set(folder, "cgroup.procs", "0");
}
