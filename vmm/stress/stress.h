/* Measures the pager with real vCPUs. Each call makes its own machine, on the calling thread. */
#pragma once

#include "vmm/machine/machine.h"

/* Fills in the defaults, and names whatever is impossible as asked or on this host. */
int stress_check(struct vmm_stress *options, struct vmm_error *err);

/* One pass of the built-in guest over absent memory. `options` has been through stress_check(). */
int stress_paging(const struct vmm_stress *options, struct vmm_stress_result *result,
                  struct vmm_error *err);

/* The bytes that the guest touches pages in. */
static inline uint64_t stress_span_bytes(const struct vmm_stress *options)
{
    return options->bytes_per_vcpu * (options->overlap ? 1 : options->vcpus);
}
