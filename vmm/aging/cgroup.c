#include "vmm/aging/cgroup.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define PREFIX          "libvmm-"
#define SIDE_PATH_BYTES (PATH_MAX + CGROUP_NAME_BYTES)
#define DELEGATE                                                                                   \
    "run as root, or in a delegated cgroup as with systemd-run --user --scope -p Delegate=yes"

struct file_path {
    char text[PATH_MAX + 320];
};

static const char *join(struct file_path *path, const char *folder, const char *file)
{
    snprintf(path->text, sizeof(path->text), "%s/%s", folder, file);
    return path->text;
}

static int get(const char *folder, const char *file, char *text, size_t capacity)
{
    struct file_path path;

    return read_text_file(join(&path, folder, file), text, capacity);
}

static int put(const char *folder, const char *file, const char *text)
{
    struct file_path path;

    return write_text_file(join(&path, folder, file), text);
}

static int put_number(const char *folder, const char *file, uint64_t value)
{
    char text[24];

    snprintf(text, sizeof(text), "%" PRIu64, value);
    return put(folder, file, text);
}

static bool allows(const char *folder, const char *file, int mode)
{
    struct file_path path;

    return faccessat(AT_FDCWD, join(&path, folder, file), mode, AT_EACCESS) == 0;
}

static bool lists_memory(const char *folder, const char *file)
{
    char text[256];

    return get(folder, file, text, sizeof(text)) == 0 && strstr(text, "memory");
}

static bool is_child(const char *pid)
{
    char folder[32], text[256];

    snprintf(folder, sizeof(folder), "/proc/%.20s", pid);

    const char *end = get(folder, "stat", text, sizeof(text)) ? NULL : strrchr(text, ')');

    return end && strlen(end) > strlen(") S ") &&
           strtol(end + strlen(") S "), NULL, 10) == getpid();
}

/*
 * Returns how many other processes it has, which must all be this one's children, or else -1.
 * They move to `to`, if that is given.
 */
static int count_children_in(const char *folder, const char *to)
{
    char text[256], *rest = text;
    int count = 0;

    if (get(folder, "cgroup.procs", text, sizeof(text)) || strlen(text) == sizeof(text) - 1)
        return -1;
    for (const char *pid; (pid = strsep(&rest, "\n")) && *pid;) {
        if (strtol(pid, NULL, 10) == getpid())
            continue;
        if (!is_child(pid) || (to && put(to, "cgroup.procs", pid)))
            return -1;
        count++;
    }
    return count;
}

/* Where the process's children go, so that they neither fill the origin nor count as the VM. */
static const char *side_path(const struct cgroup *cgroup, char path[SIDE_PATH_BYTES])
{
    snprintf(path, SIDE_PATH_BYTES, "%s/" PREFIX "8%010d", cgroup->place.parent, getpid());
    return path;
}

int cgroup_find_own(char origin[PATH_MAX], struct vmm_error *err)
{
    char text[PATH_MAX];
    struct statfs status;
    const char *line;

    read_text_file("/proc/self/cgroup", text + 1, sizeof(text) - 1);
    text[0] = '\n';
    line = strstr(text, "\n0::/");
    if (!line || statfs(CGROUP_MOUNT, &status) < 0 || status.f_type != CGROUP2_SUPER_MAGIC)
        return error_set(err, ENOTSUP,
                         "cgroup v2 is not mounted at " CGROUP_MOUNT
                         "; boot the host with the unified cgroup hierarchy");
    line += strlen("\n0::");
    snprintf(origin, PATH_MAX, CGROUP_MOUNT "%.*s", line[1] == '\n' ? 0 : (int)strcspn(line, "\n"),
             line);
    return 0;
}

int cgroup_find_place(struct cgroup_place *place, struct vmm_error *err)
{
    int ret = cgroup_find_own(place->origin, err);

    if (ret)
        return ret;
    if (!lists_memory(place->origin, "cgroup.controllers"))
        return error_set(err, ENOTSUP,
                         "cgroup %s has no memory controller; enable it in the parent's "
                         "cgroup.subtree_control",
                         place->origin);
    place->root = !allows(place->origin, "cgroup.type", F_OK);
    memcpy(place->parent, place->origin, sizeof(place->parent));
    /* Only the root may have both processes and children with controllers. */
    if (!place->root && count_children_in(place->origin, NULL) < 0) {
        if (strcmp(place->origin, CGROUP_MOUNT) == 0)
            return error_set(err, EBUSY,
                             "other processes share the container's top cgroup; move them to one "
                             "below it");
        *strrchr(place->parent, '/') = '\0';
    }
    if (!allows(place->parent, ".", W_OK) || !allows(place->parent, "cgroup.procs", W_OK))
        return error_set(err, EACCES, "cannot make a cgroup in %s; " DELEGATE, place->parent);
    return 0;
}

/* A cgroup that still has a process cannot be removed, whatever its name says. */
static void remove_abandoned(const char *parent)
{
    DIR *folder = opendir(parent);

    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        const char *pid = entry->d_name + strlen(PREFIX);

        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) == 0 && *pid &&
            !pid[strspn(pid, "0123456789")] &&
            (!allows("/proc", pid, F_OK) || strtol(pid, NULL, 10) == getpid()))
            unlinkat(dirfd(folder), entry->d_name, AT_REMOVEDIR);
    }
    if (folder)
        closedir(folder);
}

static int move_in(struct cgroup *cgroup, uint64_t limit_bytes, struct vmm_error *err)
{
    const char *parent = cgroup->place.parent;
    int ret = put(cgroup->path, "cgroup.procs", "0");

    if (ret)
        return error_set(err, ret, "cannot enter cgroup %s: %s; " DELEGATE, cgroup->path,
                         strerrordesc_np(-ret));
    if (!lists_memory(parent, "cgroup.subtree_control")) {
        char side[SIDE_PATH_BYTES];

        if (!cgroup->place.root && count_children_in(parent, NULL) > 0 &&
            !mkdir(side_path(cgroup, side), 0755))
            count_children_in(parent, side);
        ret = put(parent, "cgroup.subtree_control", "+memory");
        if (ret)
            return error_code(err, ret, "cannot enable the memory controller in %s", parent);
        /* In the root it is no obstacle to going back, and others may come to rely on it. */
        cgroup->enabled = !cgroup->place.root;
    }
    if (limit_bytes)
        ret = put_number(cgroup->path, "memory.max", limit_bytes);
    return ret ? error_code(err, ret, "cannot set the memory limit of %s", cgroup->path) : 0;
}

int cgroup_enter(struct cgroup *cgroup, uint64_t limit_bytes, struct vmm_error *err)
{
    int ret = cgroup_find_place(&cgroup->place, err);
    struct file_path path;

    if (ret)
        return ret;
    snprintf(cgroup->name, sizeof(cgroup->name), PREFIX "%d", getpid());
    if (strcmp(strrchr(cgroup->place.origin, '/') + 1, cgroup->name) == 0)
        return error_set(err, EBUSY,
                         "another VM has put this process in a memory cgroup; give each VM that "
                         "needs one a process of its own");
    remove_abandoned(cgroup->place.parent);
    snprintf(cgroup->path, sizeof(cgroup->path), "%s/%s", cgroup->place.parent, cgroup->name);
    if (mkdir(cgroup->path, 0755) < 0) {
        ret = error_errno(err, "cannot make cgroup %s", cgroup->path);
        cgroup->path[0] = '\0';
        return ret;
    }
    ret = move_in(cgroup, limit_bytes, err);
    cgroup->reclaim_fd = host_open_path(join(&path, cgroup->path, "memory.reclaim"), O_WRONLY);
    cgroup->usage_fd = host_open_path(join(&path, cgroup->path, "memory.current"), O_RDONLY);
    cgroup->stat_fd = host_open_path(join(&path, cgroup->path, "memory.stat"), O_RDONLY);
    if (ret)
        cgroup_leave(cgroup);
    return ret;
}

/* Its number is no process's, so one that is left behind is removed as abandoned. */
int cgroup_make_marker(const struct cgroup *cgroup, char name[CGROUP_NAME_BYTES],
                       struct vmm_error *err)
{
    struct file_path path;
    uint64_t number;
    int ret = random_bytes(&number, sizeof(number));

    if (ret)
        return error_code(err, ret, "cannot name a cgroup");
    snprintf(name, CGROUP_NAME_BYTES, PREFIX "9%020" PRIu64, number);
    if (mkdir(join(&path, cgroup->place.parent, name), 0755) < 0)
        return error_errno(err, "cannot make cgroup %s", path.text);
    return 0;
}

void cgroup_remove_marker(const struct cgroup *cgroup, const char *name)
{
    struct file_path path;

    rmdir(join(&path, cgroup->place.parent, name));
}

int cgroup_throttle(const struct cgroup *cgroup, uint64_t bytes, struct vmm_error *err)
{
    int ret = put_number(cgroup->path, "memory.high", bytes);

    return ret ? error_code(err, ret, "cannot set memory.high in %s", cgroup->path) : 0;
}

/* If privileges have been dropped this fails, and the next cgroup_enter() clears up instead. */
void cgroup_leave(struct cgroup *cgroup)
{
    char side[SIDE_PATH_BYTES];

    if (!cgroup->path[0])
        return;
    close_fd(&cgroup->reclaim_fd);
    close_fd(&cgroup->usage_fd);
    close_fd(&cgroup->stat_fd);
    if (cgroup->enabled)
        put(cgroup->place.origin, "cgroup.subtree_control", "-memory");
    put(cgroup->place.origin, "cgroup.procs", "0");
    rmdir(cgroup->path);
    if (count_children_in(side_path(cgroup, side), cgroup->place.origin) >= 0)
        rmdir(side);
    cgroup->path[0] = '\0';
    cgroup->enabled = false;
}

uint64_t cgroup_usage_bytes(const struct cgroup *cgroup)
{
    char text[32] = "";

    return pread(cgroup->usage_fd, text, sizeof(text) - 1, 0) > 0 ? strtoull(text, NULL, 10) : 0;
}

uint64_t cgroup_stat(const struct cgroup *cgroup, const char *key)
{
    char text[8192] = "\n", wanted[64];
    const char *line;

    if (pread(cgroup->stat_fd, text + 1, sizeof(text) - 2, 0) <= 0)
        return 0;
    snprintf(wanted, sizeof(wanted), "\n%s ", key);
    line = strstr(text, wanted);
    return line ? strtoull(line + strlen(wanted), NULL, 10) : 0;
}

int cgroup_reclaim(const struct cgroup *cgroup, uint64_t bytes, struct vmm_error *err)
{
    char text[24];
    int length = snprintf(text, sizeof(text), "%" PRIu64, bytes);

    if (cgroup->reclaim_fd < 0)
        return error_set(err, ENOTSUP,
                         "this kernel has no memory.reclaim; use Linux 5.19 or later");
    if (write(cgroup->reclaim_fd, text, (size_t)length) < 0 && errno != EAGAIN)
        return error_errno(err, "cannot reclaim from cgroup %s", cgroup->path);
    return 0;
}
