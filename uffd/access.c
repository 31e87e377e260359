/* The monitor's own use of guest memory: discarding and classifying it. */
#include "uffd/internal.h"

/* Callers often want only a short run, so a search starts small. */
#define FIRST_SEARCH_UNITS 64

/* Ends the claim. -EAGAIN means that a capture must have the pages first. */
static int discard_claimed(struct pager *pager, struct span span, enum place place)
{
    struct queue *queue = queue_of(pager, span.first);
    int ret;

    pthread_rwlock_rdlock(&queue->gate);
    if (pager->stopped && place != PLACE_HERE)
        ret = error_stopped(NULL);
    else if (capture_owes(pager, span))
        ret = -EAGAIN;
    else
        ret = drop_span(pager, span);
    pthread_rwlock_unlock(&queue->gate);
    publish(pager, span, place, ret ? place : PLACE_HERE, 0);
    return ret;
}

int pager_discard(struct pager *pager, uint64_t first, uint64_t count)
{
    struct span rest = span_of(pager, first, count);
    int ret = check_range(pager, first, count, NULL);

    while (!ret && rest.first < rest.end) {
        uint32_t word = table_load(&pager->table, rest.first);
        struct claim unheld = {place_of(word), .refuse = UNIT_HOLDS};

        if (word & UNIT_HOLDS) {
            rest.first++;
            continue;
        }
        struct span got = table_claim(&pager->table, rest.first, within_block(pager, rest), unheld);
        if (!span_length(got)) {
            table_wait(&pager->table, rest.first);
            continue;
        }
        ret = discard_claimed(pager, got, unheld.place);
        if (ret == -EAGAIN) {
            walk_settle(pager, got);
            ret = 0;
        } else {
            rest.first = got.end;
        }
    }
    return ret;
}

/* The kind of the first unit of a span within one block, and the end of its run. */
static uint64_t classify_run(struct pager *pager, struct span span, enum page_kind *kind)
{
    uint64_t data[BLOCK_MAP_WORDS];

    for (;;) {
        uint32_t loans = block_of(pager, span.first)->loans;
        uint32_t word = table_load(&pager->table, span.first);
        struct span run = {span.first + 1, span.end};

        run = (struct span){span.first,
                            table_run_end(&pager->table, run, UNIT_PLACE, place_of(word))};
        if (place_of(word) != PLACE_HERE) {
            *kind = PAGE_ELSEWHERE;
            return run.end;
        }
        find_data(pager, run, data);
        bool resident = bitmap_test(data, 0);
        uint64_t end = run.first + bitmap_find(data, 0, span_length(run), !resident);
        *kind = resident ? PAGE_RESIDENT : PAGE_ZERO;
        if (resident)
            return end;

        /* An eviction makes holes too: one that is still under way has its claim. */
        uint64_t settled = table_run_end(&pager->table, (struct span){run.first, end},
                                         UNIT_PLACE | UNIT_CLAIMED, PLACE_HERE);
        if (settled > run.first && loans == block_of(pager, span.first)->loans)
            return settled;
        table_wait(&pager->table, run.first);
    }
}

uint64_t pager_classify(struct pager *pager, uint64_t first, uint64_t count, enum page_kind *kind)
{
    struct span rest = span_of(pager, first, count);
    uint64_t reach = FIRST_SEARCH_UNITS, start = rest.first;

    *kind = PAGE_RESIDENT;
    if (!count || !pages_valid(pager, first, count))
        return 0;
    while (rest.first < rest.end) {
        struct span part = within_block(pager, rest);
        enum page_kind found;

        part.end = min_u64(part.end, part.first + reach);
        uint64_t end = classify_run(pager, part, &found);
        if (rest.first > start && found != *kind)
            break;
        *kind = found;
        rest.first = end;
        if (end < part.end)
            break;
        reach = pager->map.block_units;
    }
    return min_u64(pages_in(pager, rest.first) - first, count);
}
