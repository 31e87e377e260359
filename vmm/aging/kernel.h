/*
 * Aging by the kernel, and reclaim to the host's swap. With MGLRU at hand it opens a generation
 * each period and evicts the old ones. Without, it can only squeeze the cgroup a little each
 * period, for as long as refaults stay low, and the working set stays unknown.
 */
#pragma once

#include "vmm/aging/cgroup.h"
#include "vmm/aging/method.h"

/* `cgroup` must outlive the method. A period of 0 gives one that only reclaims on demand. */
int kernel_aging_create(const struct cgroup *cgroup, const struct aging_settings *settings,
                        struct aging_method **method, struct vmm_error *err);

/* Fails, with the remedy, unless the host has swap. */
int kernel_aging_check_swap(struct vmm_error *err);
