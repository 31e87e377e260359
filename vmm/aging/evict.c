/* Choosing pages by their age, and sending them to the cold store. */
#include "vmm/aging/page_aging.h"

/* The most page cache that eviction may fill. */
#define FLUSH_BYTES (16 * MIB)
/* Refaults may take one part in this many of the time from one raid to the next. */
#define RAID_SHARE 8
/* The store's pages are worth keeping in the page cache if they compress this well. */
#define CACHED_RATIO 2

uint64_t evict_refault_cost_ns(const struct page_aging *aging)
{
    struct pager_stats stats;

    pager_get_stats(aging->pager, &stats, NULL);
    return max_u64(stats.refaults * BACKOFF_REFAULT_NS, stats.refault_ns);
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
                                settings->limit_bytes, aging->wake, &aging->store, err);
    return ret ? ret : pager_use_store(aging->pager, cold_store_interface(aging->store), err);
}

/* The cache is clean, so the kernel can take it at any time. */
static bool cache_pays(const struct page_aging *aging)
{
    struct pager_stats stats;

    pager_get_stats(aging->pager, &stats, NULL);
    return aging->settings.need && !aging->thrift.idle &&
           stats.evicted_pages * aging->memory->layout.page_bytes >=
               CACHED_RATIO * cold_store_bytes(aging->store);
}

static int flush(struct page_aging *aging, struct vmm_error *err)
{
    if (!aging->store || aging->store_failure.code)
        return 0;
    if (cold_store_flush(aging->store, cache_pays(aging), &aging->store_failure) == 0)
        return 0;
    /* What the disk did not take is still in the page cache, for now. */
    pager_recall(aging->pager, 0, aging->ages.pages, NULL);
    return error_copy(err, &aging->store_failure);
}

/* After an attempt to evict a run, of which some may be resident still because they are held. */
static void settle(struct page_aging *aging, uint64_t page, uint64_t count, bool all_gone)
{
    for (uint64_t end = page + count; page < end; page += count) {
        uint64_t word = page / AGES_WORD_PAGES, hot = ages_hot(&aging->ages, word), run;
        enum page_kind kind = PAGE_ELSEWHERE;

        count = min_u64(end, (word + 1) * AGES_WORD_PAGES) - page;
        if (!all_gone)
            count = pager_classify(aging->pager, page, count, &kind);
        run = word_mask(page % AGES_WORD_PAGES, (unsigned)count);
        ages_settle(&aging->ages, word, run, kind == PAGE_RESIDENT ? run : 0);
        watch_note_cooling(aging, word, hot, 0);
    }
}

/* Sets the bits, from bit 0, of a block's pages that the sweep may take. Returns how many. */
static int64_t find_victims(struct page_aging *aging, const struct sweep *sweep, uint64_t *victims,
                            struct vmm_error *err)
{
    const struct block_age *block = aging->huge.blocks ? &aging->huge.blocks[aging->hand] : NULL;
    struct extent extent = extent_of(aging, aging->hand);
    uint64_t words = extent.end_word - extent.word, pages = extent.end - extent.first, count;
    bool unwatched = block && (block->state == BLOCK_HUGE || block->state == BLOCK_PROBED);
    int ret;

    if (!sweep->forced && block && block->state != BLOCK_HUGE && block->ever_opened &&
        !ages_older(&aging->ages, block->opened, sweep->idle_passes))
        return 0;
    watch_adopt(aging, aging->hand);
    for (uint64_t i = 0; i < words; i++)
        victims[i] = ages_idle(&aging->ages, extent.word + i, sweep->idle_passes);
    count = bitmap_count(victims, 0, pages);
    if (sweep->idle_passes && (!count || (unwatched && !sweep->forced && count < pages)))
        return 0;

    /* The last pass may be a period old, and the guest has since used pages and brought some in. */
    ret = watch_scan(aging, aging->hand, err);
    for (uint64_t i = 0; i < words; i++) {
        uint64_t word = extent.word + i, used = aging->accessed[word];

        if (used && unwatched && sweep->forced && block->known)
            used &= aging->huge.pattern[word];
        victims[i] = sweep->idle_passes ? victims[i] & ~used : victims[i] | aging->accessed[word];
    }
    return ret ? ret : (int64_t)bitmap_count(victims, 0, pages);
}

static int evict_block(struct page_aging *aging, struct sweep *sweep, struct vmm_error *err)
{
    struct extent extent = extent_of(aging, aging->hand);
    uint64_t victims[MAX_BLOCK_WORDS], pages = extent.end - extent.first;
    /* Other memory is copied on its way out, and the room for that is kept. */
    uint64_t batch_pages = aging->huge.blocks ? pages : AGES_WORD_PAGES;
    uint64_t unit_pages = aging->memory->layout.unit_pages;
    uint64_t before = sweep->evicted_pages;
    int64_t found = find_victims(aging, sweep, victims, err);
    int ret = 0;

    if (found <= 0)
        return (int)found;
    if (aging->huge.blocks &&
        ((uint64_t)found < pages ||
         (sweep->forced && sweep->wanted_pages - sweep->evicted_pages < pages)))
        ret = huge_split(aging, aging->hand, err);
    for (uint64_t i = 0, count; !ret && (count = bitmap_next_run(victims, &i, pages));) {
        uint64_t first = extent.first + i, evicted = 0;

        if (sweep->forced)
            count = min_u64(count, sweep->wanted_pages -
                                       min_u64(sweep->wanted_pages, sweep->evicted_pages));
        count = align_up(min_u64(count, batch_pages), unit_pages);
        if (!count)
            break;
        /* Of larger units, only an armed one can go. */
        if (unit_pages > 1 && bitmap_count(aging->accessed, first, first + count))
            ret = pager_watch_arm(aging->pager, first, count, err);
        if (!ret)
            ret = pager_evict(aging->pager, first, count, &evicted, err);
        sweep->evicted_pages += evicted;
        if (ret == -ENOSPC && count > AGES_WORD_PAGES) {
            batch_pages = AGES_WORD_PAGES;
            ret = 0;
        } else if (!ret) {
            settle(aging, first, count, evicted == count);
            i += count;
        }
    }
    /* What comes back may be used in another way. */
    if (aging->huge.blocks && sweep->evicted_pages - before == pages)
        aging->huge.blocks[aging->hand] = (struct block_age){BLOCK_SMALL, .returning = true};
    return ret;
}

int evict_sweep(struct page_aging *aging, struct sweep *sweep, struct vmm_error *err)
{
    int ret = page_aging_open_store(&aging->method, err);

    for (uint64_t i = 0; !ret && i < aging->blocks; i++) {
        ret = evict_block(aging, sweep, err);
        if (!ret && cold_store_unflushed_bytes(aging->store) >= FLUSH_BYTES)
            ret = flush(aging, err);
        if (sweep->evicted_pages >= sweep->wanted_pages)
            break;
        aging->hand = (aging->hand + 1) % aging->blocks;
        if (aging->settings.gauges->stopping || monotonic_ns() >= sweep->deadline_ns)
            break;
    }
    return ret;
}

int evict_coldest(struct page_aging *aging, struct sweep *sweep, uint32_t least_passes,
                  struct vmm_error *err)
{
    int ret = evict_sweep(aging, sweep, err);

    while (!ret && sweep->evicted_pages < sweep->wanted_pages &&
           sweep->idle_passes > least_passes) {
        sweep->idle_passes = (uint32_t)max_u64(sweep->idle_passes * UINT64_C(2) / 3, least_passes);
        ret = evict_sweep(aging, sweep, err);
    }
    return ret;
}

static int finish(struct page_aging *aging, const struct sweep *sweep, int result,
                  struct vmm_error *err)
{
    int ret = flush(aging, err);

    if (sweep->evicted_pages)
        huge_estimate(aging);
    aging->settings.gauges->cold_store_bytes = aging->store ? cold_store_bytes(aging->store) : 0;
    return ret ? ret : result;
}

bool evict_is_resting(const struct page_aging *aging)
{
    return aging->refused && aging->ages.now - aging->refused_at < aging->ages.window;
}

void evict_conclude(struct page_aging *aging, const struct sweep *sweep, int result,
                    struct vmm_error *err)
{
    int ret = finish(aging, sweep, result, err);

    if (ret == -EBUSY || aging->settings.gauges->stopping)
        return;
    if (ret && !aging->refused)
        log_warning(aging->settings.log, "eviction has stopped: %s", err->message);
    if (ret)
        aging->refused_at = aging->ages.now;
    if (ret || sweep->evicted_pages)
        aging->refused = ret != 0;
}

int evict_trim(struct aging_method *method, uint64_t deadline_ns, struct vmm_error *err)
{
    struct page_aging *aging = aging_of(method);
    uint64_t idle_ms = aging->settings.reclaim_after_ms << aging->backoff.level;
    struct sweep sweep = {passes_in(aging, idle_ms), UINT64_MAX, .deadline_ns = deadline_ns};
    bool due = idle_ms && !evict_is_resting(aging) && !aging->backoff.busy;

    evict_conclude(aging, &sweep, due ? evict_sweep(aging, &sweep, err) : 0, err);
    return 0;
}

/* The oldest go first, and none that has been idle for less than `least_passes`. */
static int take(struct page_aging *aging, uint64_t bytes, uint32_t least_passes,
                uint64_t *reclaimed_bytes, struct vmm_error *err)
{
    size_t page_bytes = aging->memory->layout.page_bytes;
    struct sweep sweep = {.idle_passes = bytes
                                             ? (uint32_t)max_u64(aging->ages.now + 1, least_passes)
                                             : aging->ages.window,
                          .wanted_pages = bytes ? bytes / page_bytes : UINT64_MAX,
                          .deadline_ns = DEADLINE_NEVER,
                          .forced = true};
    struct raid raid = {monotonic_ns(), evict_refault_cost_ns(aging), aging->ages.now};
    int ret = evict_coldest(aging, &sweep, bytes ? least_passes : aging->ages.window, err);

    if (sweep.evicted_pages && sweep.idle_passes < aging->ages.window)
        aging->raid = raid;
    *reclaimed_bytes = sweep.evicted_pages * page_bytes;
    return finish(aging, &sweep, ret, err);
}

int evict_reclaim(struct aging_method *method, uint64_t bytes, uint64_t *reclaimed_bytes,
                  struct vmm_error *err)
{
    return take(aging_of(method), bytes, 0, reclaimed_bytes, err);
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
    uint64_t cost_ns = evict_refault_cost_ns(aging) - raid->refault_cost_ns;
    uint32_t least_passes = 0;

    if (raid->time_ns && cost_ns * RAID_SHARE > monotonic_ns() - raid->time_ns)
        least_passes = (uint32_t)max_u64(aging->ages.window, aging->ages.now + 1 - raid->pass);
    return take(aging, bytes, least_passes, reclaimed_bytes, err);
}
