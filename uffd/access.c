/* The monitor's own use of guest memory: holding, discarding, classifying and reading it. */
#include <string.h>
#include <sys/mman.h>

#include "uffd/internal.h"

/* Callers often want only a short run, so a search starts small. */
#define FIRST_SEARCH_UNITS 64

/* The table does not know what an outside handler has served. A system call can fail safely. */
static int await_delegate(struct pager *pager, struct span span)
{
    while (madvise(address_of(pager, span.first), bytes_in(pager, span), MADV_POPULATE_READ) < 0) {
        if (errno == EINTR)
            continue;
        if (!pager->stopped)
            break; /* an older kernel lacks it, and the access itself will wait */
        table_release(&pager->table, span);
        return error_stopped(NULL);
    }
    return 0;
}

int pager_hold(struct pager *pager, uint64_t first, uint64_t count)
{
    struct span all = span_of(pager, first, count), rest = all;

    if (!pages_valid(pager, first, count))
        return -EINVAL;
    while ((rest.first = table_hold(&pager->table, rest)) < rest.end) {
        int ret = 0;

        if (table_load(&pager->table, rest.first) & UNIT_CLAIMED)
            table_wait(&pager->table, rest.first);
        else
            ret = fault_for_monitor(pager, rest);
        if (ret) {
            table_release(&pager->table, (struct span){all.first, rest.first});
            return ret;
        }
    }
    return pager->delegate_fd < 0 ? 0 : await_delegate(pager, all);
}

void pager_release(struct pager *pager, uint64_t first, uint64_t count)
{
    table_release(&pager->table, span_of(pager, first, count));
}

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
        ret = backing_drop(pager, span);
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
        if (ret == -EAGAIN)
            ret = capture_settle(pager, got, NULL);
        else
            rest.first = got.end;
    }
    return ret;
}

/* The kind of the first unit of a span within one block, and the end of its run. */
static uint64_t classify_run(struct pager *pager, struct span span, enum page_kind *kind)
{
    uint64_t data[BLOCK_MAP_WORDS];

    for (;;) {
        uint64_t evictions = pager->evictions;
        uint32_t word = table_load(&pager->table, span.first);
        struct span run = {span.first + 1, span.end};

        run = (struct span){span.first,
                            table_run_end(&pager->table, run, UNIT_PLACE, place_of(word))};
        if (place_of(word) != PLACE_HERE) {
            *kind = PAGE_ELSEWHERE;
            return run.end;
        }
        backing_find_data(pager, run, data);
        bool resident = bitmap_test(data, 0);
        uint64_t end = run.first + bitmap_find(data, 0, span_length(run), !resident);
        *kind = resident ? PAGE_RESIDENT : PAGE_ZERO;
        if (resident)
            return end;

        /* An eviction makes holes too: one that is still under way has its claim. */
        uint64_t settled = table_run_end(&pager->table, (struct span){run.first, end},
                                         UNIT_PLACE | UNIT_CLAIMED, PLACE_HERE);
        if (settled > run.first && evictions == pager->evictions)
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
        reach = pager->block_units;
    }
    return min_u64(pages_in(pager, rest.first) - first, count);
}

/* A request to pager_read(), which on hugetlb may cover only part of its first and last units. */
struct reading {
    uint64_t first, end;
    uint8_t *buffer;
};

/* Copies out the wanted ones of `count` pages from `page`. NULL `data` means zeros. */
static void copy_out(const struct pager *pager, const struct reading *reading, uint64_t page,
                     uint64_t count, const uint8_t *data)
{
    uint64_t from = max_u64(page, reading->first), end = min_u64(page + count, reading->end);
    size_t page_bytes = pager->layout.page_bytes;

    if (from >= end)
        return;
    uint8_t *to = reading->buffer + (from - reading->first) * page_bytes;
    if (data)
        memcpy(to, data + (from - page) * page_bytes, (end - from) * page_bytes);
    else
        memset(to, 0, (end - from) * page_bytes);
}

static void read_held(struct pager *pager, const struct reading *reading, struct span span)
{
    uint64_t data[BLOCK_MAP_WORDS], count = span_length(span);

    backing_find_data(pager, span, data);
    /* A hole may be a page that a capture has taken out, and touching it waits for its return. */
    if (pager->rwp)
        bitmap_set(data, 0, count);
    for (uint64_t i = 0, end; i < count; i = end) {
        bool resident = bitmap_test(data, i);

        end = bitmap_find(data, i, count, !resident);
        copy_out(pager, reading, pages_in(pager, span.first + i), pages_in(pager, end - i),
                 resident ? backing_view(pager, span.first + i) : NULL);
    }
    backing_end_view(pager, span);
}

/* Reads what it can claim at the start of `*span`, and cuts `*span` to that. */
static int read_elsewhere(struct pager *pager, const struct reading *reading, struct span *span,
                          enum place place, struct vmm_error *err)
{
    struct lane *lane = shared_lane(pager);
    uint64_t zero[BLOCK_MAP_WORDS];
    int ret = 0;

    pthread_mutex_lock(&pager->shared_lane);
    *span = table_claim(&pager->table, span->first, *span, (struct claim){.place = place});
    if (span_length(*span)) {
        const uint8_t *data = lane->small;
        uint64_t first = pages_in(pager, span->first);

        ret = fault_fetch(lane, *span, place, NULL, lane->small, zero, err);
        if (!ret && place == PLACE_ABSENT && pager->source->prefilled)
            data = backing_view(pager, span->first);
        for (uint64_t i = 0; !ret && i < pages_in(pager, span_length(*span)); i++)
            copy_out(pager, reading, first + i, 1,
                     bitmap_test(zero, i) ? NULL : data + i * pager->layout.page_bytes);
        publish(pager, *span, place, place, 0);
    }
    pthread_mutex_unlock(&pager->shared_lane);
    return ret;
}

int pager_read(struct pager *pager, uint64_t first, uint64_t count, void *buffer,
               struct vmm_error *err)
{
    struct reading reading = {first, first + count, buffer};
    struct span rest = span_of(pager, first, count);
    int ret = pages_valid(pager, first, count) ? 0 : check_range(pager, first, count, err);

    while (!ret && rest.first < rest.end) {
        enum place place = place_of(table_load(&pager->table, rest.first));
        struct span part = within_block(pager, rest);

        if (place != PLACE_HERE) {
            ret = read_elsewhere(pager, &reading, &part, place, err);
        } else if ((part.end = table_hold(&pager->table, part)) > part.first) {
            read_held(pager, &reading, part);
            table_release(&pager->table, part);
        }
        if (!span_length(part))
            table_wait(&pager->table, rest.first);
        rest.first = part.end;
    }
    return ret;
}
