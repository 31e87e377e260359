#include "vmm/aging/plan.h"

#include "vmm/base/util.h"

#define DEFAULT_PERIOD_MS UINT64_C(5000)
#define MAX_DURATION_MS   (UINT64_C(30) * 24 * 3600 * 1000)
/* Unless a period is given, the passes in reclaim_after_ms. */
#define PAGE_PASSES   4
#define KERNEL_PASSES 2
/* Otherwise, the passes for which a page stays in the working set. */
#define WINDOW_PASSES 2
/* With neither, when reclaiming by need: the period for each so much memory, and the window. */
#define NEED_PERIOD_MS     UINT64_C(500)
#define NEED_PERIOD_BYTES  (2 * GIB)
#define NEED_WINDOW_PASSES 4

int plan_aging(const struct vmm_config *config, struct aging_settings *settings,
               struct vmm_error *err)
{
    uint64_t reclaim_ms = config->reclaim_after_ms, period_ms = config->aging_period_ms;

    if (period_ms > MAX_DURATION_MS || reclaim_ms > MAX_DURATION_MS)
        return error_set(err, EINVAL, "an aging period or an idle time can be 30 days at most");
    if (config->kernel_aging && config->cold_store)
        return error_set(
            err, EINVAL,
            "the kernel's aging reclaims to swap, not to a cold store; choose one or the other");
    if (config->kernel_aging && plan_by_need(config))
        return error_set(err, EINVAL,
                         "the kernel reclaims by need already; leave out --kernel-aging or "
                         "--reclaim auto");

    if (!period_ms && !plan_evicts(config) && (config->kernel_aging || config->cold_store))
        period_ms = DEFAULT_PERIOD_MS;
    settings->window_ms = period_ms ? WINDOW_PASSES * period_ms : reclaim_ms;
    /* The kernel's oldest generation has been idle for two passes, and it keeps no older one. */
    if (config->kernel_aging)
        period_ms = max_u64(period_ms, div_round_up(reclaim_ms, KERNEL_PASSES));
    settings->period_ms = period_ms ? period_ms : div_round_up(reclaim_ms, PAGE_PASSES);
    if (!settings->period_ms && plan_by_need(config))
        settings->period_ms = NEED_PERIOD_MS;
    settings->reclaim_after_ms = reclaim_ms;
    return 0;
}

void plan_for_size(struct aging_settings *settings, uint64_t memory_bytes)
{
    if (settings->window_ms)
        return;
    settings->period_ms = NEED_PERIOD_MS * div_round_up(memory_bytes, NEED_PERIOD_BYTES);
    settings->window_ms = NEED_WINDOW_PASSES * settings->period_ms;
}
