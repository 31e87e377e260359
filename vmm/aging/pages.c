#include "vmm/aging/pages.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "vmm/aging/ages.h"
#include "vmm/aging/backoff.h"
#include "vmm/aging/store.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

/* Short, because an access between a page's scan and its arming goes unseen. */
#define SCAN_WORDS 32
/* The most page cache that eviction may fill. */
#define FLUSH_BYTES (16 * MIB)
/* Refaults may take one part in this many of the time from one raid to the next. */
#define RAID_SHARE 8

struct cpu_time {
    int64_t user_us, system_us;
};

/* The last time that reclaim took pages of the working set. */
struct raid {
    uint64_t time_ns, refault_cost_ns;
    uint32_t pass;
};

struct page_aging {
    struct aging_method method;
    struct aging_settings settings;
    struct guest_memory *memory;
    struct pager *pager;
    struct ages ages;
    uint64_t words;
    uint64_t *accessed;

    struct cold_store_settings store_settings;
    int own_store_fd;
    struct cold_store *store;
    struct vmm_error store_failure; /* its disk has failed, and it is not used again */
    bool refused;                   /* it was full at the last attempt */
    uint32_t refused_at;
    uint64_t hand; /* the word at which the next sweep starts */
    struct backoff backoff;
    struct raid raid;
    struct cpu_time cpu_time; /* at the last pass */
};

/* One round of eviction. */
struct sweep {
    uint32_t idle_passes;
    uint64_t wanted_pages, evicted_pages;
    uint64_t word, deadline_ns;
};

static struct page_aging *aging_of(struct aging_method *method)
{
    return CONTAINER_OF(method, struct page_aging, method);
}

static uint32_t passes_in(const struct aging_settings *settings, uint64_t ms)
{
    return (uint32_t)min_u64(div_round_up(ms, settings->period_ms), INT32_MAX);
}

static void update_gauges(struct page_aging *aging)
{
    struct aging_gauges *gauges = aging->settings.gauges;

    gauges->working_set_bytes =
        bitmap_count(aging->ages.hot, 0, aging->ages.pages) * aging->memory->layout.page_bytes;
    gauges->cold_store_bytes = aging->store ? cold_store_bytes(aging->store) : 0;
}

/* Takes over what a migration has brought to a word, and returns the word's hot pages. */
static uint64_t look_at(struct page_aging *aging, uint64_t word)
{
    struct heat *heat = &aging->memory->heat;

    if (__atomic_load_n(&heat->arrived[word], __ATOMIC_RELAXED)) {
        uint64_t pages = __atomic_exchange_n(&heat->arrived[word], 0, __ATOMIC_ACQUIRE);

        ages_adopt(&aging->ages, word, pages,
                   passes_in(&aging->settings, heat_idle_ms(heat, word * AGES_WORD_PAGES)));
    }
    return __atomic_load_n(&heat->hot[word], __ATOMIC_RELAXED);
}

/* Keeps the word's age, if any page that was `hot` is no longer. */
static void note_cooling(struct page_aging *aging, uint64_t word, uint64_t hot, uint64_t idle_ms)
{
    struct heat *heat = &aging->memory->heat;

    if (hot & ~__atomic_load_n(&heat->hot[word], __ATOMIC_RELAXED))
        heat->used_ms[word] = heat->now_ms - (int64_t)idle_ms;
}

static int scan(struct page_aging *aging, uint64_t word, uint64_t words, struct vmm_error *err)
{
    uint64_t first = word * AGES_WORD_PAGES;

    memset(aging->accessed + word, 0, words * sizeof(*aging->accessed));
    return pager_watch_scan(aging->pager, first,
                            min_u64(words * AGES_WORD_PAGES, aging->ages.pages - first),
                            aging->accessed, err);
}

/*
 * Arming a page that is armed already costs the guest nothing, so one call can span those. A
 * settled page that has arrived since the scan must stay accessed, or it would never be looked at
 * again.
 */
static int arm(struct page_aging *aging, uint64_t word, uint64_t pages, struct vmm_error *err)
{
    uint64_t harmless = pages | ~(aging->accessed[word] | aging->ages.words[word].settled);

    while (pages) {
        unsigned first = (unsigned)__builtin_ctzll(pages);
        uint64_t batch = pages & word_mask(first, word_run(harmless, first));
        unsigned end = AGES_WORD_PAGES - (unsigned)__builtin_clzll(batch);
        int ret = pager_watch_arm(aging->pager, word * AGES_WORD_PAGES + first, end - first, err);

        if (ret)
            return ret;
        ages_armed(&aging->ages, word, batch);
        pages &= ~batch;
    }
    return 0;
}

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

static uint64_t refault_cost_ns(const struct page_aging *aging)
{
    struct pager_stats stats;

    pager_get_stats(aging->pager, &stats, NULL);
    return max_u64(stats.refaults * BACKOFF_REFAULT_NS, stats.refault_ns);
}

static int age(struct aging_method *method, struct vmm_error *err)
{
    struct page_aging *aging = aging_of(method);
    struct aging_gauges *gauges = aging->settings.gauges;
    int ret = 0;

    ages_begin(&aging->ages);
    for (uint64_t word = 0; !ret && word < aging->words && !gauges->stopping; word++) {
        uint64_t hot = look_at(aging, word);

        if (word % SCAN_WORDS == 0)
            ret = scan(aging, word, min_u64(SCAN_WORDS, aging->words - word), err);
        if (!ret)
            ret = arm(aging, word, ages_observe(&aging->ages, word, aging->accessed[word]), err);
        note_cooling(aging, word, hot, aging->settings.window_ms);
    }
    if (ret)
        return ret;
    ages_end(&aging->ages, measure_progress(aging));
    backoff_update(&aging->backoff, refault_cost_ns(aging) / BACKOFF_REFAULT_NS, &aging->settings);
    update_gauges(aging);
    aging->memory->heat.now_ms = (int64_t)(aging->ages.now * aging->settings.period_ms);
    aging->memory->heat.known = gauges->known = true;
    return 0;
}

int page_aging_open_store(struct aging_method *method, struct vmm_error *err)
{
    struct page_aging *aging = aging_of(method);
    struct cold_store_settings *settings = &aging->store_settings;
    int ret = 0;

    if (aging->store_failure.code)
        return error_copy(err, &aging->store_failure);
    if (settings->fd < 0)
        settings->fd = aging->own_store_fd = cold_store_open(COLD_STORE_DEFAULT_FOLDER, err);
    if (settings->fd < 0)
        return settings->fd;
    if (!aging->store)
        ret = cold_store_create(settings->fd, aging->ages.pages, aging->memory->layout.page_bytes,
                                settings->limit_bytes, &aging->store, err);
    return ret ? ret : pager_use_store(aging->pager, cold_store_interface(aging->store), err);
}

/* What the disk did not take is still in the page cache, for now, so it is fetched at once. */
static void rescue_evicted_pages(struct page_aging *aging)
{
    for (uint64_t page = 0; page < aging->ages.pages && cold_store_bytes(aging->store);) {
        enum page_kind kind;
        uint64_t count = pager_classify(aging->pager, page,
                                        min_u64(AGES_WORD_PAGES, aging->ages.pages - page), &kind);

        if (kind == PAGE_ELSEWHERE && pager_hold(aging->pager, page, count) == 0)
            pager_release(aging->pager, page, count);
        page += count;
    }
}

static int flush(struct page_aging *aging, struct vmm_error *err)
{
    if (!aging->store || aging->store_failure.code)
        return 0;
    if (cold_store_flush(aging->store, &aging->store_failure) == 0)
        return 0;
    rescue_evicted_pages(aging);
    return error_copy(err, &aging->store_failure);
}

/* Of a run within one word, the pages that are still resident, because someone holds them. */
static uint64_t find_kept(struct page_aging *aging, uint64_t page, uint64_t count)
{
    uint64_t kept = 0;

    for (uint64_t end = page + count; page < end; page += count) {
        enum page_kind kind;

        count = pager_classify(aging->pager, page, end - page, &kind);
        if (kind == PAGE_RESIDENT)
            kept |= word_mask(page % AGES_WORD_PAGES, (unsigned)count);
    }
    return kept;
}

static int evict_word(struct page_aging *aging, struct sweep *sweep, struct vmm_error *err)
{
    uint64_t hot = look_at(aging, sweep->word), unit_pages = aging->memory->layout.unit_pages;
    uint64_t idle = ages_idle(&aging->ages, sweep->word, sweep->idle_passes);
    int ret = 0;

    /* The last pass may be a period old, and the guest has since used pages and brought some in. */
    if (idle || !sweep->idle_passes) {
        ret = scan(aging, sweep->word, 1, err);
        idle = sweep->idle_passes ? idle & ~aging->accessed[sweep->word]
                                  : idle | aging->accessed[sweep->word];
    }
    /* A larger unit is a word, which has one age, and only an armed one can go. */
    if (!ret && unit_pages > 1 && idle & aging->accessed[sweep->word])
        ret = pager_watch_arm(aging->pager, sweep->word * AGES_WORD_PAGES, unit_pages, err);
    while (!ret && idle && sweep->evicted_pages < sweep->wanted_pages) {
        unsigned bit = (unsigned)__builtin_ctzll(idle);
        uint64_t count = align_up(
            min_u64(word_run(idle, bit), sweep->wanted_pages - sweep->evicted_pages), unit_pages);
        uint64_t first = sweep->word * AGES_WORD_PAGES + bit, evicted = 0;
        uint64_t run = word_mask(bit, (unsigned)count);

        ret = pager_evict(aging->pager, first, count, &evicted, err);
        if (!ret)
            ages_settle(&aging->ages, sweep->word, run,
                        evicted < count ? find_kept(aging, first, count) : 0);
        sweep->evicted_pages += evicted;
        idle &= ~run;
    }
    note_cooling(aging, sweep->word, hot, 0);
    return ret;
}

/* Goes on from sweep->word, once round at most. */
static int run_sweep(struct page_aging *aging, struct sweep *sweep, struct vmm_error *err)
{
    int ret = page_aging_open_store(&aging->method, err);

    for (uint64_t i = 1; !ret && i <= aging->words && sweep->evicted_pages < sweep->wanted_pages;
         i++) {
        ret = evict_word(aging, sweep, err);
        sweep->word = (sweep->word + 1) % aging->words;
        if (!ret && cold_store_unflushed_bytes(aging->store) >= FLUSH_BYTES)
            ret = flush(aging, err);
        if (i % SCAN_WORDS == 0 &&
            (aging->settings.gauges->stopping || monotonic_ns() >= sweep->deadline_ns))
            break;
    }
    return ret;
}

static int finish_eviction(struct page_aging *aging, int result, struct vmm_error *err)
{
    int ret = flush(aging, err);

    update_gauges(aging);
    return ret ? ret : result;
}

/* A store that is full or broken stops eviction, and aging goes on. */
static int trim(struct aging_method *method, uint64_t deadline_ns, struct vmm_error *err)
{
    struct page_aging *aging = aging_of(method);
    const struct aging_settings *settings = &aging->settings;
    struct sweep sweep = {
        .idle_passes = passes_in(settings, settings->reclaim_after_ms << aging->backoff.level),
        .wanted_pages = UINT64_MAX,
        .word = aging->hand,
        .deadline_ns = deadline_ns,
    };
    bool resting = aging->refused && aging->ages.now - aging->refused_at < aging->ages.window;
    int ret = 0;

    if (settings->reclaim_after_ms && !resting && !aging->backoff.busy)
        ret = run_sweep(aging, &sweep, err);
    ret = finish_eviction(aging, ret, err);
    aging->hand = sweep.word;
    if (ret == -EBUSY || settings->gauges->stopping)
        return 0;
    if (ret && !aging->refused)
        log_warning(settings->log, "eviction has stopped: %s", err->message);
    if (ret)
        aging->refused_at = aging->ages.now;
    if (ret || sweep.evicted_pages)
        aging->refused = ret != 0;
    return 0;
}

/* The oldest go first, and none that has been idle for less than `least_passes`. */
static int take_coldest(struct page_aging *aging, uint64_t bytes, uint32_t least_passes,
                        uint64_t *reclaimed_bytes, struct vmm_error *err)
{
    size_t page_bytes = aging->memory->layout.page_bytes;
    struct sweep sweep = {.idle_passes = bytes
                                             ? (uint32_t)max_u64(aging->ages.now + 1, least_passes)
                                             : aging->ages.window,
                          .wanted_pages = bytes ? bytes / page_bytes : UINT64_MAX,
                          .word = aging->hand,
                          .deadline_ns = DEADLINE_NEVER};
    struct raid raid = {monotonic_ns(), refault_cost_ns(aging), aging->ages.now};
    int ret = run_sweep(aging, &sweep, err);

    while (!ret && bytes && sweep.evicted_pages < sweep.wanted_pages &&
           sweep.idle_passes > least_passes) {
        sweep.idle_passes = (uint32_t)max_u64(sweep.idle_passes * UINT64_C(2) / 3, least_passes);
        ret = run_sweep(aging, &sweep, err);
    }
    if (sweep.evicted_pages && sweep.idle_passes < aging->ages.window)
        aging->raid = raid;
    aging->hand = sweep.word;
    *reclaimed_bytes = sweep.evicted_pages * page_bytes;
    return finish_eviction(aging, ret, err);
}

static int reclaim(struct aging_method *method, uint64_t bytes, uint64_t *reclaimed_bytes,
                   struct vmm_error *err)
{
    return take_coldest(aging_of(method), bytes, 0, reclaimed_bytes, err);
}

/*
 * Eviction is faster than faults, so a guest that loses its working set at every request never has
 * all the pages for its next step. What it has used since a raid is safe until that is paid for.
 */
int page_aging_reclaim_sparingly(struct aging_method *method, uint64_t bytes,
                                 uint64_t *reclaimed_bytes, struct vmm_error *err)
{
    struct page_aging *aging = aging_of(method);
    const struct raid *raid = &aging->raid;
    uint64_t cost_ns = refault_cost_ns(aging) - raid->refault_cost_ns;
    uint32_t least_passes = 0;

    if (raid->time_ns && cost_ns * RAID_SHARE > monotonic_ns() - raid->time_ns)
        least_passes = (uint32_t)max_u64(aging->ages.window, aging->ages.now + 1 - raid->pass);
    return take_coldest(aging, bytes, least_passes, reclaimed_bytes, err);
}

static void destroy(struct aging_method *method)
{
    struct page_aging *aging = aging_of(method);

    ages_free(&aging->ages);
    free(aging->accessed);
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
        .method = {age, trim, reclaim, destroy},
        .settings = *settings,
        .memory = memory,
        .pager = memory->pager,
        .words = bitmap_words(pages),
        .accessed = bitmap_new(pages),
        .store_settings = *store,
        .own_store_fd = -1,
    };
    ret = ages_init(&aging->ages, pages, settings->period_ms * NS_PER_MS,
                    passes_in(settings, settings->window_ms), memory->heat.hot, err);
    if (!ret && !aging->accessed)
        ret = error_no_memory(err);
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
