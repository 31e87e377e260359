/* Every file and device of the host that the library uses is opened here. Control threads only. */
#pragma once

#include "vmm/base/error.h"

enum host_resource {
    HOST_KVM,
    HOST_USERFAULTFD,
    HOST_PAGEMAP,
    HOST_TUN,
};

/* These three are as open(). No child inherits the result, and a file that is made is private. */
int host_open(enum host_resource resource);
int host_open_path(const char *path, int flags);
int host_open_in(int folder_fd, const char *name, int flags);

/* The same for a file in `folder` that has no name, and for a folder with its parents. */
int host_open_temporary(const char *folder);
int host_make_folders(const char *path);

/* The same for the file that `fd` has open, with an offset and locks of its own. */
int host_reopen(int fd, int flags);

/* For the name of a temporary file. */
uint64_t host_nonce(void);

/* Opens a regular file for reading, and nothing else. Returns it or a negative errno. */
int host_open_regular(const char *path, uint64_t *size_bytes, struct vmm_error *err);

/* A line of /proc/meminfo, such as "MemAvailable:", or 0. */
uint64_t host_memory_bytes(const char *key);

/* Whether memory can be spent on speed alone: half is available, and no cgroup sets a limit. */
bool host_has_memory_to_spare(void);
