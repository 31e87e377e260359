#include "vmm/base/host.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"

int host_open_in(int folder_fd, const char *name, int flags)
{
    return openat(folder_fd, name, flags | O_CLOEXEC | O_NOCTTY, 0600);
}

int host_open_path(const char *path, int flags)
{
    return host_open_in(AT_FDCWD, path, flags);
}

int host_open(enum host_resource resource)
{
    static const struct {
        const char *path;
        int flags;
    } resources[] = {
        [HOST_KVM] = {"/dev/kvm", O_RDWR},
        [HOST_USERFAULTFD] = {"/dev/userfaultfd", O_RDWR},
        [HOST_PAGEMAP] = {"/proc/self/pagemap", O_RDONLY},
        [HOST_TUN] = {"/dev/net/tun", O_RDWR | O_NONBLOCK},
    };

    return host_open_path(resources[resource].path, resources[resource].flags);
}

uint64_t host_nonce(void)
{
    uint64_t nonce;

    return random_bytes(&nonce, sizeof(nonce)) ? realtime_ns() : nonce;
}

int host_open_temporary(const char *folder)
{
    int fd = host_open_path(folder, O_TMPFILE | O_EXCL | O_RDWR);
    char path[PATH_MAX];

    if (fd >= 0 || errno != EOPNOTSUPP)
        return fd;
    snprintf(path, sizeof(path), "%s/.vmm-%016" PRIx64 ".tmp", folder, host_nonce());
    fd = host_open_path(path, O_CREAT | O_EXCL | O_RDWR);
    if (fd >= 0)
        unlink(path);
    return fd;
}

int host_reopen(int fd, int flags)
{
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return host_open_path(path, flags);
}

int host_make_folders(const char *path)
{
    char part[PATH_MAX];

    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        snprintf(part, sizeof(part), "%.*s", (int)(end - path), path);
        if (mkdir(part, 0700) && access(part, F_OK))
            return -1;
    }
    return 0;
}

int host_open_regular(const char *path, uint64_t *size_bytes, struct vmm_error *err)
{
    struct stat status;
    int fd;

    /* Look first: opening a device can act on it. */
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return error_set(err, EINVAL, "%s is not a regular file", path);
    fd = host_open_path(path, O_RDONLY | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &status) < 0 || fcntl(fd, F_SETFL, 0) < 0) {
        close_fd(&fd);
        return error_errno(err, "cannot open %s", path);
    }
    *size_bytes = (uint64_t)status.st_size;
    return fd;
}

uint64_t host_memory_bytes(const char *key)
{
    char text[1024];
    const char *line =
        read_text_file("/proc/meminfo", text, sizeof(text)) ? NULL : strstr(text, key);

    return line ? strtoull(line + strlen(key), NULL, 10) * KIB : 0;
}

/* Looks at the process's cgroup in one hierarchy, and at all above it that can be seen. */
static bool is_limited(const char *entry, const char *mount, const char *file, uint64_t total_bytes)
{
    char groups[PATH_MAX], path[2 * PATH_MAX], limit[32];
    char *own =
        read_text_file("/proc/self/cgroup", groups, sizeof(groups)) ? NULL : strstr(groups, entry);

    if (!own)
        return false;
    own += strlen(entry) - 1;
    for (char *end = own + strcspn(own, "\n"); end; end = strrchr(own, '/')) {
        *end = '\0';
        snprintf(path, sizeof(path), "%s%s/%s", mount, own, file);
        read_text_file(path, limit, sizeof(limit));
        if (strtoull(limit, NULL, 10) - 1 < total_bytes)
            return true;
    }
    return false;
}

bool host_has_memory_to_spare(void)
{
    uint64_t total_bytes = host_memory_bytes("MemTotal:");

    return host_memory_bytes("MemAvailable:") > total_bytes / 2 &&
           !is_limited("0::/", "/sys/fs/cgroup", "memory.max", total_bytes) &&
           !is_limited(":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", total_bytes);
}
