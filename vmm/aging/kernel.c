#include "vmm/aging/kernel.h"

#include <stdlib.h>
#include <sys/sysinfo.h>

#include "vmm/aging/backoff.h"
#include "vmm/aging/mglru.h"
#include "vmm/base/util.h"

/* After a pass the youngest generation is new, and the next has what was used in the period. */
#define HOT_GENERATIONS 2
/* Without MGLRU, the share of the cgroup's memory that goes in each reclaim_after_ms. */
#define SQUEEZE_SHARE 8
/* Between looks at `stopping`. */
#define STEP_BYTES (64 * MIB)

struct kernel_aging {
    struct aging_method method;
    struct aging_settings settings;
    const struct cgroup *cgroup;
    struct mglru *mglru; /* or NULL */
    struct mglru_view view;
    struct backoff backoff;
    uint64_t passes, trimmed_at;
};

static struct kernel_aging *aging_of(struct aging_method *method)
{
    return CONTAINER_OF(method, struct kernel_aging, method);
}

int kernel_aging_check_swap(struct vmm_error *err)
{
    struct sysinfo host;

    if (sysinfo(&host) == 0 && host.totalswap)
        return 0;
    return error_set(err, ENOTSUP,
                     "the host has no swap, so the kernel cannot reclaim guest memory; add swap or "
                     "zram, or reclaim page by page to the cold store");
}

static int age(struct aging_method *method, struct vmm_error *err)
{
    struct kernel_aging *aging = aging_of(method);
    uint64_t hot_pages = 0;
    int ret;

    if (aging->settings.reclaim_after_ms)
        backoff_update(&aging->backoff, cgroup_stat(aging->cgroup, "workingset_refault_anon"),
                       &aging->settings);
    aging->passes++;
    if (!aging->mglru)
        return 0;
    ret = mglru_read(aging->mglru, &aging->view, err);
    if (!ret)
        ret = mglru_age(aging->mglru, &aging->view, err);
    if (!ret)
        ret = mglru_read(aging->mglru, &aging->view, err);
    if (ret)
        return ret;
    for (unsigned node = 0; node < aging->view.node_count; node++)
        for (unsigned i = 0; i < HOT_GENERATIONS; i++)
            hot_pages += aging->view.nodes[node].pages[i];
    aging->settings.gauges->working_set_bytes = hot_pages * host_page_bytes();
    aging->settings.gauges->looked_ns = UINT64_MAX;
    aging->settings.gauges->known = true;
    return 0;
}

static int squeeze(struct kernel_aging *aging, uint64_t bytes, struct vmm_error *err)
{
    uint64_t usage = cgroup_usage_bytes(aging->cgroup);
    int ret = 0;

    while (!ret && bytes && !aging->settings.gauges->stopping) {
        uint64_t step = min_u64(bytes, STEP_BYTES), before = usage;

        ret = cgroup_reclaim(aging->cgroup, step, err);
        usage = cgroup_usage_bytes(aging->cgroup);
        bytes = usage < before ? bytes - step : 0;
    }
    return ret;
}

static int trim(struct aging_method *method, uint64_t deadline_ns, struct vmm_error *err)
{
    struct kernel_aging *aging = aging_of(method);
    const struct aging_settings *settings = &aging->settings;
    uint64_t idle_passes =
        div_round_up(settings->reclaim_after_ms << aging->backoff.level, settings->period_ms);
    unsigned kept = (unsigned)min_u64(idle_passes + 1, MGLRU_MAX_GENERATIONS - 1);

    (void)deadline_ns;
    if (!idle_passes || aging->backoff.busy)
        return 0;
    /* The kernel has too few generations to tell longer idle times apart, so evict less often. */
    if ((aging->backoff.level || !aging->mglru) && aging->passes - aging->trimmed_at < idle_passes)
        return 0;
    aging->trimmed_at = aging->passes;
    if (aging->mglru)
        return mglru_evict(aging->mglru, &aging->view, kept, err);
    return squeeze(aging, cgroup_usage_bytes(aging->cgroup) / SQUEEZE_SHARE >> aging->backoff.level,
                   err);
}

static int reclaim(struct aging_method *method, uint64_t bytes, uint64_t *reclaimed_bytes,
                   struct vmm_error *err)
{
    struct kernel_aging *aging = aging_of(method);
    uint64_t before = cgroup_usage_bytes(aging->cgroup);
    int ret = kernel_aging_check_swap(err);

    if (ret)
        return ret;
    if (bytes)
        ret = squeeze(aging, bytes, err);
    else if (aging->mglru)
        ret = mglru_evict(aging->mglru, &aging->view, HOT_GENERATIONS, err);
    else
        ret = error_set(err, EINVAL, "this VM's idle memory is not known; say how much to reclaim");
    *reclaimed_bytes = before - min_u64(before, cgroup_usage_bytes(aging->cgroup));
    return ret;
}

static void destroy(struct aging_method *method)
{
    struct kernel_aging *aging = aging_of(method);

    mglru_close(aging->mglru);
    free(aging);
}

int kernel_aging_create(const struct cgroup *cgroup, const struct aging_settings *settings,
                        struct aging_method **method, struct vmm_error *err)
{
    int ret = settings->reclaim_after_ms ? kernel_aging_check_swap(err) : 0;
    struct kernel_aging *aging;
    struct vmm_error error;

    if (ret)
        return ret;
    aging = malloc(sizeof(*aging));
    if (!aging)
        return error_no_memory(err);
    *aging = (struct kernel_aging){
        .method = {age, trim, reclaim, destroy, NULL}, .settings = *settings, .cgroup = cgroup};
    if (settings->period_ms && mglru_open(cgroup, &aging->mglru, &error)) {
        if (!settings->reclaim_after_ms) {
            destroy(&aging->method);
            return error_copy(err, &error);
        }
        log_warning(settings->log, "reclaiming through memory.reclaim, with no working set: %s",
                    error.message);
    }
    *method = &aging->method;
    return 0;
}
