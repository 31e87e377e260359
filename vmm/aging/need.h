/* How short of memory the host is, and the cgroups that the process is in. One thread. */
#pragma once

#include "vmm/base/error.h"

struct need;

struct shortage {
    double pressure;     /* 0 with memory to spare, up to 1 just before the kernel must act */
    uint64_t step_bytes; /* worth giving before looking again, if many give at once */
};

/* Comes after the process has entered its cgroup. free() the result. */
int need_create(struct need **need, struct vmm_error *err);

/* Of whichever is the worst off. */
struct shortage need_read(struct need *need);

/* What is known of the host or of one cgroup. */
struct supply {
    uint64_t total_bytes;
    uint64_t free_bytes;
    uint64_t available_bytes; /* with the page cache */
    double stall_share;       /* of the time in which some task waited for memory */
};

struct shortage need_judge(const struct supply *supply);
