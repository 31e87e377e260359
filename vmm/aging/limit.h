/*
 * Staying under a memory limit. A cgroup without swap is killed at its limit, so the coldest pages
 * go early, idle or not, and a guest that fills memory faster than that is held up by the kernel.
 * Any thread.
 */
#pragma once

#include "vmm/aging/cgroup.h"

/* Where the kernel is to start holding the guest up. */
uint64_t limit_throttle_bytes(uint64_t limit_bytes);

/* How much must be evicted before `bytes` more are taken. */
uint64_t limit_excess_bytes(const struct cgroup *cgroup, uint64_t limit_bytes, uint64_t bytes);

/* Whether the kernel can swap the guest out. */
bool limit_has_swap(void);

/* -ENOMEM unless `bytes` more fit below `ceiling_bytes`. */
int limit_check(const struct cgroup *cgroup, uint64_t limit_bytes, uint64_t ceiling_bytes,
                uint64_t bytes, struct vmm_error *err);
