/* Refaults show that reclaim takes pages too early. While they do, it waits longer and longer. */
#pragma once

#include "vmm/aging/method.h"

/* Starts zeroed. */
struct backoff {
    unsigned level; /* pages must be idle for reclaim_after_ms << level */
    uint64_t refaults;
    uint64_t calm_ms, since_raise_ms;
};

/* Takes the total of refaults so far, once a period. */
void backoff_update(struct backoff *backoff, uint64_t refaults,
                    const struct aging_settings *settings);
