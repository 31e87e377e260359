/* What Firecracker's jailer does to a monitor before it runs. Every failure ends the program. */
#pragma once

#include <stdbool.h>
#include <sys/resource.h>
#include <sys/types.h>

#define MAX_SETTINGS 64

struct jail {
    const char *id, *program, *name, *base, *netns;
    uid_t uid;
    gid_t gid;
    const char *parent_cgroup;    /* NULL for the default */
    char *settings[MAX_SETTINGS]; /* of its cgroup, as FILE=VALUE */
    unsigned setting_count;
    bool cgroup_v2, daemonize, new_pid_ns;
    rlim_t max_files, max_file_bytes;
};

void jail_enter_cgroup(const struct jail *jail);

/* Makes the jail's folder the root of the process that will be the monitor, and its folder. */
void jail_enter_root(const struct jail *jail);
