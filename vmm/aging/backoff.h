/* Refaults show that reclaim takes pages too early. While they do, it waits longer and longer. */
#pragma once

#include "vmm/aging/method.h"

/* What a refault is taken to cost. Slower ones should be counted as several. */
#define BACKOFF_REFAULT_NS 100000

/* Starts zeroed. */
struct backoff {
    unsigned level; /* pages must be idle for reclaim_after_ms << level */
    bool busy;      /* pages came back fast in the last period, so nothing should go in this one */
    uint64_t refaults;
    uint64_t calm_ms, since_raise_ms;
};

/* Whether this many slow faults in one period hold a guest up. */
bool backoff_is_burst(uint64_t faults, const struct aging_settings *settings);

/* Takes the total of refaults so far, once a period. */
void backoff_update(struct backoff *backoff, uint64_t refaults,
                    const struct aging_settings *settings);
