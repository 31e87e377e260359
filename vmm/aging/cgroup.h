/* A memory cgroup (version 2) of the process's own. One thread at a time may use one. */
#pragma once

#include <limits.h>

#include "vmm/base/error.h"

#define CGROUP_MOUNT      "/sys/fs/cgroup"
#define CGROUP_NAME_BYTES 48

/* Where a new cgroup would go. */
struct cgroup_place {
    char origin[PATH_MAX]; /* the process's cgroup now */
    char parent[PATH_MAX]; /* the origin, or its parent if that has others than this one's children
                            */
    bool root;             /* the origin is the top of the whole hierarchy */
};

struct cgroup {
    struct cgroup_place place;
    char name[CGROUP_NAME_BYTES];
    char path[PATH_MAX + CGROUP_NAME_BYTES]; /* empty unless it has been made */
    int reclaim_fd, usage_fd, stat_fd; /* with `path`; opened before privileges can be dropped */
    bool enabled; /* the origin's memory controller is to be turned off again */
};

/* The folder of the cgroup that the process is in. */
int cgroup_find_own(char origin[PATH_MAX], struct vmm_error *err);

/* Changes nothing. Fails with what is missing and the remedy. */
int cgroup_find_place(struct cgroup_place *place, struct vmm_error *err);

/* Moves the process into a new cgroup, and removes any that killed processes left beside it. */
int cgroup_enter(struct cgroup *cgroup, uint64_t limit_bytes, struct vmm_error *err);

/* Makes an empty cgroup beside this one, with a name that no other on the host has. */
int cgroup_make_marker(const struct cgroup *cgroup, char name[CGROUP_NAME_BYTES],
                       struct vmm_error *err);
void cgroup_remove_marker(const struct cgroup *cgroup, const char *name);

/* Above this much, the kernel delays whoever asks for more. */
int cgroup_throttle(const struct cgroup *cgroup, uint64_t bytes, struct vmm_error *err);

/* Moves the process back and removes the cgroup. A zeroed one is allowed. */
void cgroup_leave(struct cgroup *cgroup);

/* Any thread. The memory charged to it, or 0 if that cannot be read. */
uint64_t cgroup_usage_bytes(const struct cgroup *cgroup);

/* Any thread. A counter of memory.stat, or 0. */
uint64_t cgroup_stat(const struct cgroup *cgroup, const char *key);

/* Asks the kernel to reclaim this much. Falling short is no error. */
int cgroup_reclaim(const struct cgroup *cgroup, uint64_t bytes, struct vmm_error *err);
