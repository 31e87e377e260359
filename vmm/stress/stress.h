/* Measures the pager with real vCPUs. The calling thread controls the machine. */
#pragma once

#include "vmm/machine/machine.h"

/* Fills in the defaults, and names whatever is impossible as asked or on this host. */
int stress_check(struct vmm_stress *options, struct vmm_error *err);

enum vmm_backend stress_backend(const struct vmm_stress *options);

/* One pass of the built-in guest over absent memory. `options` has been through stress_check(). */
int stress_paging(const struct vmm_stress *options, struct vmm_stress_result *result,
                  struct vmm_error *err);

struct ager;
struct stress_guest;

struct aging_passes {
    uint64_t count, total_ns;
    int thread_id; /* that makes them */
};

/* The ager is this layer's neighbour, so the layer above hands it in. */
struct stress_ager {
    struct ager *ager;
    void (*hold)(struct ager *ager, bool held);
    struct aging_passes (*passes)(struct ager *ager);
};

/* Boots `guest`, and takes its rate over resident memory: alone, then while aging passes run. */
int stress_aging(struct stress_guest *guest, const struct stress_ager *ager,
                 struct vmm_stress_result *result, struct vmm_error *err);

/* The bytes that the guest touches pages in. */
static inline uint64_t stress_span_bytes(const struct vmm_stress *options)
{
    return options->bytes_per_vcpu * (options->overlap ? 1 : options->vcpus);
}
