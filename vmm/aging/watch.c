/* Scanning and arming pages, for their ages. */
#include <string.h>

#include "vmm/aging/page_aging.h"
#include "vmm/aging/wake.h"

void watch_adopt(struct page_aging *aging, uint64_t block)
{
    struct heat *heat = &aging->memory->heat;
    struct extent extent = extent_of(aging, block);

    for (uint64_t word = extent.word; word < extent.end_word; word++) {
        if (!__atomic_load_n(&heat->arrived[word], __ATOMIC_RELAXED))
            continue;

        uint64_t pages = __atomic_exchange_n(&heat->arrived[word], 0, __ATOMIC_ACQUIRE);

        ages_adopt(&aging->ages, word, pages,
                   passes_in(aging, heat_idle_ms(heat, word * AGES_WORD_PAGES)));
    }
}

void watch_note_cooling(struct page_aging *aging, uint64_t word, uint64_t hot, uint64_t idle_ms)
{
    struct heat *heat = &aging->memory->heat;

    if (hot & ~ages_hot(&aging->ages, word))
        heat->used_ms[word] = heat->now_ms - (int64_t)idle_ms;
}

int watch_scan(struct page_aging *aging, uint64_t block, struct vmm_error *err)
{
    struct extent extent = extent_of(aging, block);

    memset(aging->accessed + extent.word, 0, (extent.end_word - extent.word) * sizeof(uint64_t));
    return pager_watch_scan(aging->pager, extent.first, extent.end - extent.first, aging->accessed,
                            err);
}

/*
 * Arming a page that is armed already costs the guest nothing, so one call can span those. A
 * settled page that has arrived since the scan must stay accessed, or it would never be looked at
 * again.
 */
int watch_arm(struct page_aging *aging, uint64_t word, uint64_t pages, struct vmm_error *err)
{
    if (aging->thrift.keeping)
        pages &= ~wake_pages(aging->wake, word);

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

void watch_observe(struct page_aging *aging, uint64_t block, uint64_t *to_arm)
{
    struct extent extent = extent_of(aging, block);

    for (uint64_t word = extent.word; word < extent.end_word; word++) {
        uint64_t hot = ages_hot(&aging->ages, word);
        uint64_t back = aging->accessed[word] & aging->ages.words[word].armed;

        if (aging->thrift.idle && back)
            wake_note_use(aging->wake, word, back);
        *to_arm++ = ages_observe(&aging->ages, word, aging->accessed[word]);
        watch_note_cooling(aging, word, hot, aging->settings.window_ms);
    }
}

int watch_arm_all(struct page_aging *aging, uint64_t block, const uint64_t *to_arm,
                  struct vmm_error *err)
{
    struct extent extent = extent_of(aging, block);
    int ret = 0;

    for (uint64_t word = extent.word; !ret && word < extent.end_word; word++)
        ret = watch_arm(aging, word, *to_arm++, err);
    return ret;
}
