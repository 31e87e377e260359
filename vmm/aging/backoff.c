#include "vmm/aging/backoff.h"

#include <inttypes.h>

/* At BACKOFF_REFAULT_NS each, these cost one vCPU a hundredth of its time. */
#define TOLERATED_PER_SECOND 100
#define TOLERATED_PER_PASS   16
#define MAX_LEVEL            5
/* How many idle times without a burst of refaults it takes to come down a level. */
#define CALM_IDLE_TIMES 8

bool backoff_is_burst(uint64_t faults, const struct aging_settings *settings)
{
    return faults > TOLERATED_PER_PASS &&
           faults * 1000 > TOLERATED_PER_SECOND * settings->period_ms;
}

void backoff_update(struct backoff *backoff, uint64_t refaults,
                    const struct aging_settings *settings)
{
    uint64_t idle_ms = settings->reclaim_after_ms << backoff->level;

    backoff->busy = backoff_is_burst(refaults - backoff->refaults, settings);
    backoff->refaults = refaults;
    backoff->since_raise_ms += settings->period_ms;
    backoff->calm_ms += settings->period_ms;
    if (!idle_ms)
        return;
    if (backoff->busy) {
        backoff->calm_ms = 0;
        /* Refaults soon after a raise come from what was evicted before it. */
        if (backoff->level < MAX_LEVEL && backoff->since_raise_ms >= idle_ms) {
            backoff->level++;
            backoff->since_raise_ms = 0;
            log_info(settings->log, "refaults are up, so pages must now be idle for %" PRIu64 " ms",
                     2 * idle_ms);
        }
    } else if (backoff->level && backoff->calm_ms >= CALM_IDLE_TIMES * idle_ms) {
        backoff->level--;
        backoff->calm_ms = 0;
    }
}
