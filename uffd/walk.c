/*
 * The one way to read guest memory in bulk. A page that is here is held and read through the
 * backing, and one that is elsewhere is claimed and fetched. During a capture the claim lasts only
 * for a copy, so that a write never waits for what the caller then does with it.
 */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "uffd/internal.h"

/* The most that is claimed for one fetch, since a fault on any of it has to wait. */
#define FETCH_PAGES 64

struct page_walker {
    struct pager *pager;
    unsigned lane;
    bool captured;
    struct page_sink sink;
    uint8_t *room; /* for `room_units`, each in its place */
    uint64_t room_units;

    uint64_t first, count;
    const uint64_t *wanted;
    bool elsewhere; /* what is being read */
    size_t run_count;
    struct span reach;
    uint64_t held[BLOCK_MAP_WORDS]; /* by unit, from the start of `reach` */
    struct page_run runs[];
};

static uint8_t *room_for(const struct page_walker *walker, uint64_t unit)
{
    return walker->room + unit % walker->room_units * walker->pager->map.unit_bytes;
}

/* Moves `*page` to the next run of wanted pages before `end`, and returns its length, or 0. */
static uint64_t next_wanted(const struct page_walker *walker, uint64_t *page, uint64_t end)
{
    uint64_t index = max_u64(*page, walker->first) - walker->first;
    uint64_t limit = max_u64(index, min_u64(end - walker->first, walker->count));
    uint64_t count =
        walker->wanted ? bitmap_next_run(walker->wanted, &index, limit) : limit - index;

    *page = walker->first + index;
    return count;
}

/* The same in units, which a capture decides if there is one. If none, it is empty, at the end. */
static struct span next_units(const struct page_walker *walker, struct span span)
{
    struct pager *pager = walker->pager;
    uint64_t page = pages_in(pager, span.first), count;

    if (walker->captured) {
        count = bitmap_next_run(pager->capture.owed, &span.first, span.end);
        return (struct span){span.first, span.first + count};
    }
    count = next_wanted(walker, &page, pages_in(pager, span.end));
    return count ? span_of(pager, page, count) : (struct span){span.end, span.end};
}

static int add_runs(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                    struct vmm_error *err)
{
    struct page_walker *walker = CONTAINER_OF(sink, struct page_walker, sink);
    const struct pager_layout *layout = &walker->pager->map.layout;
    uint8_t *room = walker->room + first % layout->pmd_pages * layout->page_bytes;

    (void)err;
    if (data && data != room && (walker->captured || walker->elsewhere))
        data = memcpy(room, data, count * layout->page_bytes);
    for (uint64_t page = first, run; (run = next_wanted(walker, &page, first + count)); page += run)
        walker->runs[walker->run_count++] =
            (struct page_run){page, run, data ? data + (page - first) * layout->page_bytes : NULL,
                              data == room, walker->elsewhere};
    return 0;
}

static void give(struct page_walker *walker, struct span span, const uint8_t *data)
{
    struct pager *pager = walker->pager;

    if (walker->captured)
        capture_pay(pager, &walker->sink, span, data);
    else
        add_runs(&walker->sink, pages_in(pager, span.first), pages_in(pager, span_length(span)),
                 data, NULL);
}

/* The next three deal with what they can have at the start of `*span`, and cut it to that. */
static int read_here(struct page_walker *walker, struct span *span, struct vmm_error *err)
{
    struct pager *pager = walker->pager;
    struct queue *queue = queue_of(pager, span->first);
    uint64_t data[BLOCK_MAP_WORDS];
    struct loan loan;
    int ret = 0;

    span->end = table_hold(&pager->table, *span);
    if (!span_length(*span))
        return 0;
    bitmap_set(walker->held, span->first - walker->reach.first, span_length(*span));
    if (pager->map.ops->reach && pager->map.ops->reach(&pager->map, *span) && pager->stopped)
        return error_stopped(err);
    pthread_rwlock_rdlock(&queue->gate);
    find_data(pager, *span, data);
    /* A hole may be a page that a capture has borrowed, and touching it waits for its return. */
    if (pager->capture.sink && pager->map.ops->protection_arms)
        bitmap_set(data, 0, span_length(*span));
    loan = (struct loan){.span = {span->first, span->first}, .uffd = queue->fd};
    pthread_rwlock_unlock(&queue->gate);
    while (!ret &&
           span_length(loan.span = next_units(walker, (struct span){loan.span.end, span->end}))) {
        uint64_t i = loan.span.first - span->first;

        loan.span.end =
            span->first + bitmap_find(data, i, loan.span.end - span->first, !bitmap_test(data, i));
        loan.room = room_for(walker, loan.span.first);
        loan.data = NULL;
        if (bitmap_test(data, i))
            ret = pager->map.ops->read(&pager->map, &loan, err);
        give(walker, loan.span, loan.data);
    }
    return ret;
}

static void settle_here(struct page_walker *walker, struct span *span)
{
    struct pager *pager = walker->pager;
    struct queue *queue = queue_of(pager, span->first);
    struct span block = group_of(pager, span->first, pager->map.block_units);
    /* Unprotecting part of a huge page would split it. */
    struct span got = table_claim(&pager->table, span->first, pager->map.huge ? block : *span,
                                  (struct claim){.place = PLACE_HERE});

    span->end = min_u64(span->end, got.end);
    if (!span_length(got))
        return;
    pthread_rwlock_rdlock(&queue->gate);
    capture_pay_in_place(pager, &walker->sink, got, room_for(walker, block.first));
    if (pager->capture.sink && !pager->map.ops->protection_arms)
        protect_span(pager, got, false);
    pthread_rwlock_unlock(&queue->gate);
    publish(pager, got, PLACE_HERE, PLACE_HERE, 0);
}

static int read_elsewhere(struct page_walker *walker, struct span *span, enum place place,
                          struct vmm_error *err)
{
    struct pager *pager = walker->pager;
    struct queue *queue = queue_of(pager, span->first);
    uint64_t zero[BLOCK_MAP_WORDS], count;
    struct page_fetch fetch = {
        .lane = walker->lane, .data = room_for(walker, span->first), .zero = zero};
    int ret;

    span->end =
        min_u64(span->end, span->first + div_round_up(FETCH_PAGES, pager->map.layout.unit_pages));
    *span = table_claim(&pager->table, span->first, *span, (struct claim){.place = place});
    count = span_length(*span);
    ret = fetch_span(pager, *span, place, &fetch, err);
    if (place == PLACE_ABSENT && pager->prefilled)
        fetch.data = pager->map.alias + span->first * pager->map.unit_bytes;
    if (!ret && bitmap_count(zero, 0, pages_in(pager, count)) < pages_in(pager, count) &&
        pager->map.layout.unit_pages > 1) {
        install_write_zeros(pager, &(struct delivery){*span, .data = fetch.data, .zero = zero});
        bitmap_clear(zero, 0, pages_in(pager, count));
    }
    pthread_rwlock_rdlock(&queue->gate);
    for (uint64_t i = 0, end; !ret && i < count; i = end) {
        bool zeros = bitmap_test(zero, i);

        end = bitmap_find(zero, i, count, !zeros);
        give(walker, (struct span){span->first + i, span->first + end},
             zeros ? NULL : fetch.data + i * pager->map.unit_bytes);
    }
    pthread_rwlock_unlock(&queue->gate);
    publish(pager, *span, place, place, 0);
    return ret;
}

/* The first run that is wanted of a span within one block. The capture may end at any time. */
static struct span first_wanted(struct page_walker *walker, struct span span)
{
    struct queue *queue = queue_of(walker->pager, span.first);

    pthread_rwlock_rdlock(&queue->gate);
    span = !walker->captured || capture_owes(walker->pager, span)
               ? next_units(walker, span)
               : (struct span){span.end, span.end};
    pthread_rwlock_unlock(&queue->gate);
    return span;
}

static int walk_span(struct page_walker *walker, struct span rest, struct vmm_error *err)
{
    struct pager *pager = walker->pager;
    int ret = 0;

    for (struct span part; !ret && rest.first < rest.end; rest.first = part.end) {
        struct span block = within_block(pager, rest);

        part = first_wanted(walker, block);
        if (!span_length(part))
            continue;

        enum place place = place_of(table_load(&pager->table, part.first));

        walker->elsewhere = place != PLACE_HERE;
        part.end = walker->elsewhere ? part.end : block.end;
        if (walker->elsewhere)
            ret = read_elsewhere(walker, &part, place, err);
        else if (walker->captured)
            settle_here(walker, &part);
        else
            ret = read_here(walker, &part, err);
        if (!span_length(part))
            table_wait(&pager->table, part.first);
    }
    return ret;
}

/* Stands in for the capture's sink, which may be looked at only inside a gate. */
static int pass_on(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                   struct vmm_error *err)
{
    sink = CONTAINER_OF(sink, struct page_walker, sink)->pager->capture.sink;
    return sink->save(sink, first, count, data, err);
}

void walk_settle(struct pager *pager, struct span span)
{
    struct lane *lane = lane_take(pager);
    struct page_walker walker = {
        pager,     lane->index,         true,
        {pass_on}, .room = lane->small, .room_units = pager->map.block_units};
    struct vmm_error error;

    if (walk_span(&walker, span, &error))
        capture_fail(pager, &error);
    pthread_mutex_unlock(&lane->lock);
}

int pager_walk(struct page_walker *walker, uint64_t first, uint64_t count, const uint64_t *wanted,
               const struct page_run **runs, struct vmm_error *err)
{
    struct pager *pager = walker->pager;
    uint64_t pmd_pages = pager->map.layout.pmd_pages;
    struct vmm_error error;
    int ret;

    pager_walk_end(walker);
    if (!pages_valid(pager, first, count) || first % pmd_pages + count > pmd_pages)
        return error_set(err, EINVAL, "a walk must stay within one huge page of memory");
    walker->first = first;
    walker->count = count;
    walker->wanted = walker->captured ? NULL : wanted;
    walker->reach = span_of(pager, first, count);
    ret = walk_span(walker, walker->reach, &error);
    /* From the first of these two on, pages are passed over. */
    while (walker->captured && pager->capture.failing && !pager->capture.status)
        sched_yield();
    if (walker->captured && pager->capture.status)
        return error_copy(err, &pager->capture.error);
    *runs = walker->runs;
    return ret ? error_copy(err, &error) : (int)walker->run_count;
}

void pager_walk_end(struct page_walker *walker)
{
    uint64_t first = walker->reach.first, count = span_length(walker->reach);

    for (uint64_t i = 0, run; (run = bitmap_next_run(walker->held, &i, count)); i += run) {
        cool_span(walker->pager, (struct span){first + i, first + i + run});
        table_release(&walker->pager->table, (struct span){first + i, first + i + run});
    }
    bitmap_clear(walker->held, 0, count);
    walker->run_count = 0;
}

int pager_walker_create(struct pager *pager, bool captured, struct page_walker **out,
                        struct vmm_error *err)
{
    const struct pager_layout *layout = &pager->map.layout;
    struct page_walker *walker = *out =
        malloc(sizeof(*walker) + layout->pmd_pages * sizeof(struct page_run));

    if (!walker)
        return error_no_memory(err);
    *walker = (struct page_walker){pager,
                                   layout->lanes + pager->bulk_lanes++,
                                   captured,
                                   {add_runs},
                                   .room = map_aligned(&pager->map,
                                                       layout->pmd_pages * layout->page_bytes,
                                                       captured ? MADV_HUGEPAGE : MADV_NOHUGEPAGE),
                                   .room_units = layout->pmd_pages / layout->unit_pages};
    return walker->room ? 0 : error_no_memory(err);
}

void pager_walker_destroy(struct page_walker *walker)
{
    if (walker && walker->room) {
        pager_walk_end(walker);
        munmap(walker->room, walker->room_units * walker->pager->map.unit_bytes);
    }
    free(walker);
}
