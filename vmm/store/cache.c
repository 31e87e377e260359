#include "vmm/store/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define DEFAULT_LIMIT_BYTES (4 * GIB)
#define TRIM_SHARE          16 /* it is trimmed to this much below its limit, when that much has come */

static struct {
    int folder;
    uint64_t limit_bytes;
    int64_t allowance_bytes;
    pthread_mutex_t trim_lock;
} cache = {.folder = -1, .trim_lock = PTHREAD_MUTEX_INITIALIZER};

int cache_open(struct vmm_error *err)
{
    const char *base = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    const char *size = getenv("VMM_STORE_CACHE_SIZE");
    char path[PATH_MAX] = "";

    cache.limit_bytes = DEFAULT_LIMIT_BYTES;
    if (size && *size && vmm_parse_size(size, 0, &cache.limit_bytes, err)) {
        error_prefix(err, "VMM_STORE_CACHE_SIZE");
        return err->code;
    }
    if (base && *base == '/')
        snprintf(path, sizeof(path), "%s/vmm/store", base);
    else if (home && *home == '/')
        snprintf(path, sizeof(path), "%s/.cache/vmm/store", home);
    else
        snprintf(path, sizeof(path), "/var/tmp/vmm-store-%u", geteuid());

    struct stat status;

    if (cache.limit_bytes && !host_make_folders(path) && !lstat(path, &status) &&
        status.st_uid == geteuid())
        cache.folder = host_open_path(path, O_RDONLY | O_DIRECTORY);
    return 0;
}

static int open_entry(const char *name, int flags)
{
    char flat[OBJECT_NAME_BYTES];

    snprintf(flat, sizeof(flat), "%.1s%s", name, basename(name));
    return host_open_in(cache.folder, flat, flags | O_NOFOLLOW);
}

bool cache_has(const char *name, uint64_t offset, uint64_t length)
{
    int fd = open_entry(name, O_RDONLY);
    bool has = fd >= 0 && lseek(fd, (off_t)offset, SEEK_HOLE) >= (off_t)(offset + length);

    if (has)
        futimens(fd, NULL);
    close_fd(&fd);
    return has;
}

bool cache_read(const char *name, uint64_t offset, struct bytes into)
{
    int fd = open_entry(name, O_RDONLY);
    bool found = fd >= 0 && !pread_exact(fd, into.data, into.length, offset);

    close_fd(&fd);
    return found;
}

struct entry {
    uint64_t used_ns, bytes;
    char name[OBJECT_NAME_BYTES];
};

static int newest_first(const void *one, const void *other)
{
    uint64_t ours = ((const struct entry *)one)->used_ns,
             theirs = ((const struct entry *)other)->used_ns;

    return (ours < theirs) - (ours > theirs);
}

static void trim(uint64_t room_bytes)
{
    struct dirent **names = NULL;
    int count = scandirat(cache.folder, ".", &names, NULL, NULL);
    struct entry *entries = count > 0 ? calloc((size_t)count, sizeof(*entries)) : NULL;
    struct stat status;

    for (int i = 0; i < count; i++) {
        if (entries && !fstatat(cache.folder, names[i]->d_name, &status, 0) &&
            S_ISREG(status.st_mode)) {
            entries[i].used_ns =
                (uint64_t)status.st_mtim.tv_sec * NS_PER_SEC + (uint64_t)status.st_mtim.tv_nsec;
            entries[i].bytes = (uint64_t)status.st_blocks * 512;
            snprintf(entries[i].name, OBJECT_NAME_BYTES, "%.*s", OBJECT_NAME_BYTES - 1,
                     names[i]->d_name);
        }
        free(names[i]);
    }
    if (entries)
        qsort(entries, (size_t)count, sizeof(*entries), newest_first);
    for (int i = 0; entries && i < count; i++) {
        if (entries[i].bytes > room_bytes)
            unlinkat(cache.folder, entries[i].name, 0);
        room_bytes -= min_u64(room_bytes, entries[i].bytes);
    }
    free(entries);
    free(names);
}

void cache_write(const char *name, uint64_t offset, struct bytes bytes)
{
    uint64_t cost = bytes.length + 2 * host_page_bytes();
    uint64_t step = max_u64(cache.limit_bytes / TRIM_SHARE, cost);

    if (cache.folder < 0 || step > cache.limit_bytes / 2)
        return;
    pthread_mutex_lock(&cache.trim_lock);
    if (cache.allowance_bytes < (int64_t)cost) {
        trim(cache.limit_bytes - step);
        cache.allowance_bytes = (int64_t)step;
    }
    cache.allowance_bytes -= (int64_t)cost;
    pthread_mutex_unlock(&cache.trim_lock);

    int fd = open_entry(name, O_WRONLY | O_CREAT);

    if (fd >= 0)
        pwrite_all(fd, bytes.data, bytes.length, offset);
    close_fd(&fd);
}
