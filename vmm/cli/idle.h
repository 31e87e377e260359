/* Whether a guest has anything to do. */
#pragma once

#include <libvmm.h>

/* Starts zeroed. */
struct idle {
    uint64_t since_ms, looked_ms, run_ns, bytes;
};

/*
 * Call it often. For how long the vCPUs have used less than a twentieth of one CPU in each second,
 * and the devices have moved next to nothing.
 */
uint64_t idle_for_ms(struct idle *idle, struct vmm *vm);
