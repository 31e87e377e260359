/* The VM generation ID, by which a restored guest learns to reseed its random numbers. */
#pragma once

#include "vmm/base/state.h"
#include "vmm/core/device.h"

struct generation {
    const struct device_slot *slot;
    bool stale;  /* the guest needs a new ID */
    bool notify; /* and to be told */
    uint64_t notified_ns;
};

int generation_init(struct generation *generation, struct device_env *env, struct vmm_error *err);

/* On the loop, as the guest starts to run. */
void generation_resume(struct generation *generation, struct device_env *env);

/* Saves or loads. The ID itself is in guest memory. */
int generation_code(struct generation *generation, struct state *state, struct vmm_error *err);

void generation_wake(struct generation *generation, enum wake_reason wake);
