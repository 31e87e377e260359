/* CPU baselines as users name them, and the file that describes a host's CPU (docs/cpus.md). */
#pragma once

#include "vmm/core/arch.h"

/* What the levels and files have in common, or NULL if there are none. free() it, even so. */
int baseline_read(const char *const *names, size_t count, struct cpu_baseline **baseline,
                  struct vmm_error *err);

/* Narrows `*baseline` by the contents of a file, which are untrusted. */
int baseline_parse(const char *text, size_t length, struct cpu_baseline **baseline,
                   struct vmm_error *err);

/* The file for the host of `kvm_fd`. free() it. */
int baseline_describe_host(int kvm_fd, char **text, struct vmm_error *err);
