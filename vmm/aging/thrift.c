/*
 * Reclaim by need. Every monitor on a host reads the same pressure and turns it into the same age,
 * and gives up only pages that are older. As the pressure rises that age falls, so the one with the
 * coldest memory gives first, and the others never see the pressure that would make them.
 */
#include "vmm/aging/need.h"
#include "vmm/aging/page_aging.h"
#include "vmm/aging/wake.h"

/* The age at the first sign of pressure. It halves this many times on the way to the full. */
#define MAX_AGE_MS UINT64_C(128000)
#define HALVINGS   8

/* Refaults may take one part in this many of the time, and run this far ahead or behind. */
#define STALL_SHARE     100
#define STALL_LEEWAY_NS ((int64_t)(100 * NS_PER_MS))
/* Above this the choice is between our refaults and the kernel's swap, so that budget gives way. */
#define SEVERE_PRESSURE 0.75
#define HIGH_PRESSURE   0.5
#define WANTED_MS       60000 /* after the last pressure */

/* A guest that has used less than this share of a CPU for so long keeps only what it used in it. */
#define IDLE_SHARE 20
#define IDLE_MS    UINT64_C(10000)
/* And what its wakings use, for so long after one that found a page gone. */
#define KEEP_MS UINT64_C(600000)

/* However little the guest runs, it counts as having this share of the time. */
#define LEAST_OWN_SHARE 8
/* Between looks at the pressure, and at whether the guest has woken. */
#define STEP_BYTES    (8 * MIB)
#define POLL_MS       100
#define QUIET_POLL_MS 500

static int64_t clamp(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : value > high ? high : value;
}

static void keep_accounts(struct page_aging *aging, uint64_t guest_cpu_ns)
{
    struct thrift *thrift = &aging->thrift;
    uint64_t now_ns = monotonic_ns(), cost_ns = evict_refault_cost_ns(aging);
    int64_t elapsed_ns = (int64_t)(now_ns - thrift->polled_ns);
    int64_t most_busy_ns = (int64_t)(IDLE_MS * NS_PER_MS / IDLE_SHARE);

    thrift->stall_credit_ns = clamp(thrift->stall_credit_ns + elapsed_ns / STALL_SHARE -
                                        (int64_t)(cost_ns - thrift->refault_cost_ns),
                                    -STALL_LEEWAY_NS, STALL_LEEWAY_NS);
    thrift->busy_ns = thrift->polled_ns
                          ? clamp(thrift->busy_ns + (int64_t)(guest_cpu_ns - thrift->cpu_ns) -
                                      elapsed_ns / IDLE_SHARE,
                                  0, most_busy_ns)
                          : most_busy_ns;
    thrift->idle = !thrift->busy_ns;
    /* What aging may cost is a share of the guest's own time, which a crowded host cuts. */
    if (thrift->polled_ns) {
        uint64_t period_ns = aging->settings.period_ms * NS_PER_MS;
        double own_ns = thrift->idle ? (double)elapsed_ns : (double)(guest_cpu_ns - thrift->cpu_ns);
        double mean_ns = ((double)aging->ages.period_ns + own_ns) * (double)period_ns /
                         (double)((int64_t)period_ns + elapsed_ns);

        aging->ages.period_ns = (uint64_t)clamp(
            (int64_t)mean_ns, (int64_t)(period_ns / LEAST_OWN_SHARE), (int64_t)period_ns);
    }
    thrift->polled_ns = now_ns;
    thrift->cpu_ns = guest_cpu_ns;
    thrift->refault_cost_ns = cost_ns;
}

static uint64_t age_ms_at(double pressure)
{
    unsigned halvings = (unsigned)(pressure * HALVINGS);
    double rest = pressure * HALVINGS - halvings;

    return (uint64_t)((double)(MAX_AGE_MS >> halvings) * (1 - rest / 2));
}

/* Says whether there may be more. */
static bool give(struct page_aging *aging, uint64_t bytes, uint64_t age_ms)
{
    struct thrift *thrift = &aging->thrift;
    uint32_t least_passes = passes_in(aging, age_ms);
    struct vmm_error error;

    if (thrift->pass != aging->ages.now)
        thrift->depth = aging->ages.now + 1;
    thrift->pass = aging->ages.now;
    if (thrift->depth < least_passes || evict_is_resting(aging))
        return false;

    struct sweep sweep = {thrift->depth, div_round_up(bytes, aging->memory->layout.page_bytes),
                          .deadline_ns = DEADLINE_NEVER};
    int ret = evict_coldest(aging, &sweep, least_passes, &error);
    bool more = !ret && sweep.evicted_pages >= sweep.wanted_pages;

    thrift->depth = sweep.idle_passes - !more;
    evict_conclude(aging, &sweep, ret, &error);
    if (thrift->idle && sweep.evicted_pages)
        wake_note_sleep(aging->wake);
    return more;
}

uint64_t thrift_tend(struct aging_method *method, uint64_t guest_cpu_ns)
{
    struct page_aging *aging = aging_of(method);
    struct thrift *thrift = &aging->thrift;
    bool more = false;
    bool woken = wake_recall(aging->wake, aging->pager);

    if (woken)
        thrift->woken_ns = monotonic_ns();
    keep_accounts(aging, guest_cpu_ns);
    huge_advise(aging);

    struct shortage shortage = need_read(aging->settings.need);

    if (shortage.pressure > 0)
        thrift->wanted_until_ns = deadline_after_ms(WANTED_MS);
    if (shortage.pressure >= HIGH_PRESSURE)
        aging->demand = DEMAND_HIGH;
    else if (aging->settings.reclaim_after_ms || thrift->idle ||
             monotonic_ns() < thrift->wanted_until_ns)
        aging->demand = DEMAND_SOME;
    else
        aging->demand = DEMAND_NONE;
    thrift->keeping = aging->demand != DEMAND_HIGH && thrift->woken_ns &&
                      monotonic_ns() - thrift->woken_ns < KEEP_MS * NS_PER_MS;

    if (shortage.pressure > 0 &&
        (thrift->stall_credit_ns >= 0 || shortage.pressure >= SEVERE_PRESSURE))
        more = give(aging, min_u64(shortage.step_bytes, STEP_BYTES), age_ms_at(shortage.pressure));
    if (!more && thrift->idle)
        more = give(aging, STEP_BYTES, IDLE_MS);
    return deadline_after_ms(more ? 0 : thrift->idle && !woken ? QUIET_POLL_MS : POLL_MS);
}
