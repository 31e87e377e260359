/* The method's life, and its passes. */
#include <stdlib.h>
#include <sys/resource.h>

#include "vmm/aging/page_aging.h"
#include "vmm/aging/wake.h"

static uint64_t microseconds_of(struct timeval time)
{
    return (uint64_t)time.tv_sec * 1000000 + (uint64_t)time.tv_usec;
}

/* Of the other threads. Linux counts a guest's own time as user time. */
static struct cpu_time read_cpu_time(void)
{
    struct rusage ager, all;

    getrusage(RUSAGE_THREAD, &ager);
    getrusage(RUSAGE_SELF, &all);
    return (struct cpu_time){
        (int64_t)(microseconds_of(all.ru_utime) - microseconds_of(ager.ru_utime)),
        (int64_t)(microseconds_of(all.ru_stime) - microseconds_of(ager.ru_stime))};
}

/*
 * How much of this period the guest had for reaching its pages. Faults can cost far more than
 * AGES_FAULT_NS, on a host that swaps or is itself a VM, so while they are frequent it is measured.
 */
static double measure_progress(struct page_aging *aging)
{
    struct cpu_time before = aging->cpu_time, now = aging->cpu_time = read_cpu_time();
    int64_t user_us = now.user_us - before.user_us, system_us = now.system_us - before.system_us;

    if (system_us <= 0 || !backoff_is_burst(aging->ages.faults, &aging->settings))
        return 1;
    return user_us > 0 ? (double)user_us / (double)(user_us + system_us) : 0;
}

static int age_block(struct page_aging *aging, uint64_t block, struct vmm_error *err)
{
    uint64_t to_arm[MAX_BLOCK_WORDS];
    int ret;

    watch_adopt(aging, block);
    ret = watch_scan(aging, block, err);
    if (ret)
        return ret;
    if (aging->huge.blocks)
        return huge_age(aging, block, err);
    watch_observe(aging, block, to_arm);
    return watch_arm_all(aging, block, to_arm, err);
}

static int age(struct aging_method *method, struct vmm_error *err)
{
    struct page_aging *aging = aging_of(method);
    struct aging_gauges *gauges = aging->settings.gauges;
    int ret = 0;

    ages_begin(&aging->ages);
    huge_begin(aging);
    for (uint64_t block = 0; !ret && block < aging->blocks && !gauges->stopping; block++)
        ret = age_block(aging, block, err);
    if (ret)
        return ret;
    ages_end(&aging->ages, measure_progress(aging));
    backoff_update(&aging->backoff, evict_refault_cost_ns(aging) / BACKOFF_REFAULT_NS,
                   &aging->settings);
    huge_estimate(aging);
    aging->memory->heat.now_ms = (int64_t)(aging->ages.now * aging->settings.period_ms);
    aging->memory->heat.known = gauges->known = true;
    return 0;
}

static void destroy(struct aging_method *method)
{
    struct page_aging *aging = aging_of(method);

    ages_free(&aging->ages);
    huge_free(aging);
    free(aging->accessed);
    free(aging->wake);
    cold_store_destroy(aging->store);
    close_fd(&aging->own_store_fd);
    free(aging);
}

int page_aging_create(struct guest_memory *memory, const struct aging_settings *settings,
                      const struct cold_store_settings *store, struct aging_method **method,
                      struct vmm_error *err)
{
    uint64_t pages = memory->layout.pages;
    struct page_aging *aging;
    int ret = pager_watch_start(memory->pager, err);

    if (ret)
        return ret;
    aging = malloc(sizeof(*aging));
    if (!aging)
        return error_no_memory(err);
    *aging = (struct page_aging){
        .method = {age, evict_trim, evict_reclaim, destroy, thrift_tend},
        .settings = *settings,
        .memory = memory,
        .pager = memory->pager,
        .blocks = div_round_up(pages, memory->layout.huge_pages),
        .block_words = memory->layout.huge_pages / AGES_WORD_PAGES,
        .demand = settings->reclaim_after_ms ? DEMAND_SOME : DEMAND_NONE,
        .accessed = bitmap_new(pages),
        .store_settings = *store,
        .own_store_fd = -1,
        .wake =
            settings->need ? wake_create(&memory->layout, settings->rouse, settings->opaque) : NULL,
    };
    ret = ages_init(&aging->ages, pages, settings->period_ms * NS_PER_MS,
                    passes_in(aging, settings->window_ms), memory->heat.hot, err);
    if (memory->layout.arms_aside)
        aging->ages.fault_ns = AGES_HANDLED_FAULT_NS;
    if (!ret && (!aging->accessed || (settings->need && !aging->wake)))
        ret = error_no_memory(err);
    if (!ret)
        ret = huge_init(aging, err);
    if (ret)
        destroy(&aging->method);
    else
        *method = &aging->method;
    return ret;
}

void page_aging_heat(struct guest_memory *memory, struct vmm_heat_cell *cells, size_t count)
{
    const uint64_t *hot = heat_working_set(&memory->heat);
    uint64_t page = 0, page_bytes = memory->layout.page_bytes;

    for (size_t i = 0; i < count; i++) {
        uint64_t end = (i + 1) * memory->layout.pages / count;

        cells[i] = (struct vmm_heat_cell){0};
        while (page < end) {
            enum page_kind kind;
            uint64_t run = pager_classify(memory->pager, page, end - page, &kind);

            if (kind == PAGE_RESIDENT) {
                uint64_t used = hot ? bitmap_count(hot, page, page + run) : run;

                cells[i].hot_bytes += used * page_bytes;
                cells[i].cold_bytes += (run - used) * page_bytes;
            } else if (kind == PAGE_ELSEWHERE) {
                cells[i].evicted_bytes += run * page_bytes;
            } else {
                cells[i].unused_bytes += run * page_bytes;
            }
            page += run;
        }
    }
}
