/* How much a fault brings in. One page, until the pages around it give a reason for more. */
#include "uffd/internal.h"

/* A run of pages that faults brought in is a scan once it is this long, and then grows so fast. */
#define MIN_RUN_UNITS 2
#define RUN_GROWTH    3
#define SCAN_BLOCKS   2 /* a run this long is followed beyond the block that faulted */

/* Pages that were evicted as idle, and holes, cost memory if the guess is wrong. */
#define MAX_GUESS_UNITS 64

/* After so many faults in a block, each takes a group of pages; after so many, the whole block. */
#define GROUP_FAULTS 8
#define GROUP_UNITS  16
#define BLOCK_FAULTS 12

/* Where the source expects scattered faults, it takes this many to fetch the whole block. */
#define SPARSE_BLOCK_FAULTS 128

/* The same for evicted pages that left in one piece. Those that left apart count as scattered. */
#define TOGETHER_FAULTS 4

static uint64_t run_length(const struct pager *pager, uint64_t unit, int step, uint64_t limit)
{
    uint64_t length = 0;

    /* Stepping below zero wraps to beyond the end. */
    for (unit += (uint64_t)step; length < limit && unit < pager->table.units;
         unit += (uint64_t)step) {
        if (!(table_load(&pager->table, unit) & UNIT_FETCHED))
            break;
        length++;
    }
    return length < MIN_RUN_UNITS ? 0 : length;
}

static struct span follow_run(const struct pager *pager, uint64_t unit, uint64_t most)
{
    struct span block = group_of(pager, unit, pager->map.block_units);
    uint64_t limit = div_round_up(most, RUN_GROWTH);
    uint64_t ahead = run_length(pager, unit, -1, limit) * RUN_GROWTH;
    uint64_t behind = ahead ? 0 : run_length(pager, unit, 1, limit) * RUN_GROWTH;

    return (struct span){unit - min_u64(behind, unit - block.first),
                         min_u64(unit + 1 + ahead, block.end)};
}

static struct span window_absent(struct pager *pager, uint64_t unit, struct page_source *source)
{
    struct span window, whole = group_of(pager, unit, pager->map.block_units);
    struct block *block = block_of(pager, unit);
    enum page_hint hint = HINT_NONE;

    if (source->hint)
        hint =
            source->hint(source, pages_in(pager, whole.first), pages_in(pager, span_length(whole)));
    if (hint == HINT_WHOLE ||
        block->faults >= (hint == HINT_SPARSE ? SPARSE_BLOCK_FAULTS : BLOCK_FAULTS))
        return whole;
    window = follow_run(pager, unit, pager->map.block_units);
    if (++block->faults > GROUP_FAULTS && hint == HINT_NONE && span_length(window) < GROUP_UNITS)
        return group_of(pager, unit, GROUP_UNITS);
    return window;
}

struct span prefetch_window(struct pager *pager, uint64_t unit, struct page_source *source)
{
    uint64_t asked = source ? source->block_pages : 0;

    if (asked) {
        uint64_t units = div_round_up(asked, pager->map.layout.unit_pages);

        /* A power of two never straddles a block. */
        units = UINT64_C(1) << (63 - __builtin_clzll(units));
        return group_of(pager, unit, min_u64(units, pager->map.block_units));
    }
    if (pager->config.no_prefetch || pager->map.layout.unit_pages > 1)
        return (struct span){unit, unit + 1};
    return source ? window_absent(pager, unit, source) : follow_run(pager, unit, MAX_GUESS_UNITS);
}

struct span prefetch_evicted(struct pager *pager, uint64_t unit)
{
    struct block *block = block_of(pager, unit);
    struct page_source *source = &pager->store->source;
    struct span whole = group_of(pager, unit, pager->map.block_units);
    enum page_hint hint =
        source->hint ? source->hint(source, whole.first, span_length(whole)) : HINT_NONE;

    if (pager->config.no_prefetch || pager->map.layout.unit_pages > 1 || hint == HINT_SPARSE)
        return (struct span){unit, unit + 1};
    if (block->together ? hint == HINT_WHOLE || block->faults >= TOGETHER_FAULTS
                        : block->faults >= SPARSE_BLOCK_FAULTS)
        return whole;
    block->faults++;
    return follow_run(pager, unit, MAX_GUESS_UNITS);
}

bool prefetch_sees_scan(const struct pager *pager, uint64_t unit, const struct page_source *source)
{
    uint64_t units = SCAN_BLOCKS * pager->map.block_units;

    return !pager->config.no_prefetch && !source->block_pages &&
           unit % pager->map.block_units == 0 && run_length(pager, unit, -1, units) == units;
}
