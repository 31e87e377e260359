#include "vmm/cli/grants.h"

#include "vmm/api/support.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_PATHS     512
#define MAX_NAMES     1024
#define MAX_SNAPSHOTS 4

static struct {
    struct {
        char *path;
        unsigned rights;
    } paths[MAX_PATHS];
    struct {
        dev_t device; /* of the folder */
        ino_t inode;
        char *name;
        unsigned rights;
    } names[MAX_NAMES];
    int snapshots[MAX_SNAPSHOTS];
    size_t path_count, name_count, snapshot_count; /* the last two go on past their rings */
} self;

int open_place(int at, const char *path, char name[NAME_MAX + 1])
{
    const char *last = basename(path);
    size_t length = (size_t)(last - path);
    char folder[PATH_MAX];

    if (strlen(last) > NAME_MAX || length + 2 > sizeof(folder)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    memcpy(name, last, strlen(last) + 1);
    memcpy(folder, path, length);
    memcpy(folder + length, ".", 2);
    return openat(at, folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

void grants_add_path(const char *path, unsigned rights)
{
    if (path && self.path_count < MAX_PATHS && (self.paths[self.path_count].path = strdup(path)))
        self.paths[self.path_count++].rights = rights;
}

void grants_add(int folder, const char *name, unsigned rights)
{
    size_t slot = self.name_count % MAX_NAMES;
    char *copy = strdup(name);
    struct stat status;

    if (!copy || fstat(folder, &status)) {
        free(copy);
        return;
    }
    free(self.names[slot].name);
    self.names[slot].device = status.st_dev;
    self.names[slot].inode = status.st_ino;
    self.names[slot].name = copy;
    self.names[slot].rights = rights;
    self.name_count++;
}

static bool is_same(const struct stat *one, const struct stat *other)
{
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

static bool leads_to(const char *path, const struct stat *folder, const char *name)
{
    char last[NAME_MAX + 1];
    struct stat status;

    if (name && strcmp(basename(path), name) != 0)
        return false;

    int place = open_place(AT_FDCWD, path, last);
    bool same = place >= 0 && !fstat(place, &status) && is_same(&status, folder);

    if (place >= 0)
        close(place);
    return same;
}

unsigned grants_find(int folder, const char *name)
{
    struct stat place, status;
    char real[PATH_MAX];
    unsigned rights = 0;

    if (fstat(folder, &place))
        return 0;
    for (size_t i = 0; i < self.path_count; i++) {
        const char *path = self.paths[i].path;

        bool is_folder = self.paths[i].rights == RIGHT_FOLDER;

        if (!name && !stat(path, &status) && is_same(&status, &place))
            rights |= is_folder ? RIGHT_FOLDER : RIGHT_LIST;
        else if (!is_folder && (leads_to(path, &place, name) ||
                                (realpath(path, real) && leads_to(real, &place, name))))
            rights |= self.paths[i].rights;
    }
    for (size_t i = 0; i < self.name_count && i < MAX_NAMES; i++)
        if (self.names[i].device == place.st_dev && self.names[i].inode == place.st_ino &&
            (!name || !strcmp(self.names[i].name, name)))
            rights |= self.names[i].rights;
    return rights;
}

bool grants_lead_to_folder(const char *path)
{
    size_t length = strlen(path);

    for (size_t i = 0; i < self.path_count; i++)
        if (self.paths[i].rights == RIGHT_FOLDER && !strncmp(self.paths[i].path, path, length) &&
            strchr("/", self.paths[i].path[length]))
            return true;
    return false;
}

/* It is kept only as a place, so that it holds no lock. */
void grants_note_snapshot(int file)
{
    int *slot = &self.snapshots[self.snapshot_count++ % MAX_SNAPSHOTS];
    char path[32];

    if (self.snapshot_count > MAX_SNAPSHOTS)
        close(*slot);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
    *slot = open(path, O_PATH | O_CLOEXEC);
}

static int inspect(const char *path, int file, struct vmm_snapshot_info *info,
                   struct vmm_error *err)
{
    char own[32];

    snprintf(own, sizeof(own), "/proc/self/fd/%d", file);
    *info = (struct vmm_snapshot_info){.size = sizeof(*info)};
    return vmm_inspect(path ? path : own, info, NULL, NULL, err);
}

bool grants_want_base(int file, struct vmm_error *why)
{
    struct vmm_snapshot_info candidate, diff;
    char link[32], path[PATH_MAX];

    snprintf(link, sizeof(link), "/proc/self/fd/%d", file);
    for (size_t i = 0; i < self.snapshot_count && i < MAX_SNAPSHOTS; i++) {
        if (inspect(NULL, self.snapshots[i], &diff, NULL) || !*diff.base_id)
            continue;
        /* By its path, which can change, only for the message. */
        if (inspect(NULL, file, &candidate, why))
            inspect(realpath(link, path), file, &candidate, why);
        else if (!strcmp(diff.base_id, candidate.id))
            return true;
        else if (realpath(link, path))
            fail(why, 0, "%s is the wrong base: it is not snapshot %s", path, diff.base_id);
    }
    return false;
}
