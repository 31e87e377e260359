/* What the ager needs: noticing accesses, evicting pages, and mending huge ones. */
#include "uffd/internal.h"

#define CLAIM_TRIES 4

static const struct claim unheld = {PLACE_HERE, .refuse = UNIT_HOLDS};

int pager_watch_start(struct pager *pager, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&pager->control_lock);
    ret = queues_start(pager, CAN_WATCH, err);
    if (!ret) {
        pager->map.watched = true;
        ret = queues_register(pager, err);
        pager->map.watched = !ret;
    }
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

static int check_watched(const struct pager *pager, uint64_t first, uint64_t count,
                         struct vmm_error *err)
{
    if (!pager->map.watched)
        return error_set(err, EINVAL, "guest memory is not being watched");
    return pages_valid(pager, first, count) ? 0 : check_range(pager, first, count, err);
}

static int hold_vcpus(const struct pager *pager, bool hold, struct vmm_error *err)
{
    return pager->map.ops->arms_stopped && pager->config.hold_vcpus
               ? pager->config.hold_vcpus(pager->config.opaque, hold, err)
               : 0;
}

/*
 * A fault wakes the guest before it ends its claim, so one that is in the way is worth waiting for.
 * The span lies within a block.
 */
static struct span claim_patiently(struct pager *pager, struct span span, struct claim claim)
{
    for (int tries = CLAIM_TRIES;; tries--) {
        struct span got = table_claim(&pager->table, span.first, span, claim);
        uint32_t word = got.end < span.end ? table_load(&pager->table, got.end) : 0;

        if (!tries || place_of(word) != PLACE_HERE || word & claim.refuse)
            return got;
        publish(pager, got, PLACE_HERE, PLACE_HERE, 0);
        for (uint64_t unit = got.end; unit < span.end; unit++)
            if (place_of(table_load(&pager->table, unit)) == PLACE_HERE)
                table_wait(&pager->table, unit);
    }
}

/*
 * Arming leaves the contents alone, so most backings need no claim. Absent pages keep their
 * markers. Returns what it has dealt with, of the start of `rest`.
 */
static struct span arm_run(struct pager *pager, struct span rest, int *ret)
{
    const struct backing *ops = pager->map.ops;
    struct span asked = within_block(pager, rest), run = asked;
    struct block *block = block_of(pager, run.first);
    bool claims = ops->arms_stopped || ops->disarm;

    run.end = claims ? claim_patiently(pager, run, unheld).end
                     : table_run_end(&pager->table, run, UNIT_PLACE, PLACE_HERE);

    bool part = span_length(run) < pager->map.block_units;
    /* A huge page is not split for the sake of a page that is in use. */
    bool spared =
        part && ops->disarm && !block->split && span_length(asked) == pager->map.block_units;

    if (span_length(run) && !spared) {
        if (part)
            block->split = true;
        *ret = ops->arm(&pager->map, queue_of(pager, run.first)->fd, run);
    }
    if (claims)
        publish(pager, run, PLACE_HERE, PLACE_HERE, 0);
    return spared ? asked : (struct span){run.first, max_u64(run.end, run.first + 1)};
}

static int arm(struct pager *pager, struct span rest, struct vmm_error *err)
{
    int ret = hold_vcpus(pager, true, err);

    if (ret)
        return ret;
    while (!ret && rest.first < rest.end)
        rest.first = arm_run(pager, rest, &ret).end;
    hold_vcpus(pager, false, NULL);
    return ret ? error_code(err, ret, "cannot watch guest memory") : 0;
}

int pager_watch_arm(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = check_watched(pager, first, count, err);

    return ret ? ret : arm(pager, span_of(pager, first, count), err);
}

int pager_watch_scan(struct pager *pager, uint64_t first, uint64_t count, uint64_t *accessed,
                     struct vmm_error *err)
{
    int ret = check_watched(pager, first, count, err);

    if (!ret &&
        (ret = pager->map.ops->find_accessed(&pager->map, span_of(pager, first, count), accessed)))
        ret = error_code(err, ret, "cannot read /proc/self/pagemap");
    return ret;
}

bool pager_is_huge(struct pager *pager, uint64_t first)
{
    bool huge = count_huge(&pager->map, address_of(&pager->map, first), block_bytes(pager)) > 0;

    block_of(pager, first)->split = !huge;
    return huge;
}

/* The kernel collapses a registered range only if every page is there, unprotected and its own. */
static int make_whole(struct pager *pager, struct span block)
{
    const struct backing *ops = pager->map.ops;
    uint64_t data[BLOCK_MAP_WORDS], count = span_length(block);
    int ret;

    if (pager->capture.sink)
        return -EBUSY;
    if (ops->disarm)
        ops->disarm(&pager->map, queue_of(pager, block.first)->fd, block, block);
    ret = protect_span(pager, block, false);
    /* The shared page of zeros looks used, and takes no memory as long as it is left alone. */
    if (count_resident(&pager->map, address_of(&pager->map, block.first), block_bytes(pager)) *
            HUGE_DENSITY <
        block_bytes(pager))
        return -ENODATA;
    find_data(pager, block, data);
    for (uint64_t i = 0, end; !ret && (i = bitmap_find(data, i, count, false)) < count; i = end) {
        end = bitmap_find(data, i, count, true);
        if (pager->modes & UFFDIO_REGISTER_MODE_MISSING)
            ret = install_fill(pager, FILL_ZERO, &(struct span){block.first + i, block.first + end},
                               NULL);
    }
    if (!ret &&
        madvise(address_of(&pager->map, block.first), block_bytes(pager), MADV_POPULATE_WRITE))
        ret = -errno;
    return ret;
}

bool pager_mend(struct pager *pager, uint64_t first)
{
    struct span block = group_of(pager, first, pager->map.block_units), got;
    struct queue *queue = queue_of(pager, first);
    int ret = -EBUSY;

    if (pager_recall(pager, block.first, span_length(block), NULL))
        return false;
    got = claim_patiently(pager, block, (struct claim){.place = PLACE_HERE});
    pthread_rwlock_rdlock(&queue->gate);
    if (span_length(got) == pager->map.block_units)
        ret = make_whole(pager, block);
    pthread_rwlock_unlock(&queue->gate);
    publish(pager, got, PLACE_HERE, PLACE_HERE, 0);
    block_of(pager, first)->split = true;
    return !ret && install_mend(pager, block);
}

int pager_use_store(struct pager *pager, struct page_store *store, struct vmm_error *err)
{
    int ret;

    if (pager->store)
        return pager->store == store ? 0 : error_set(err, EINVAL, "a VM has only one cold store");
    pthread_mutex_lock(&pager->control_lock);
    ret = queues_start(pager, CAN_EVICT, err);
    if (!ret && !pager->outgoing &&
        !(pager->outgoing = map_aligned(&pager->map, block_bytes(pager), MADV_NOHUGEPAGE)))
        ret = error_no_memory(err);
    if (!ret) {
        pager->store = store;
        ret = queues_register(pager, err);
    }
    if (ret)
        pager->store = NULL;
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

struct eviction {
    struct loan loan;
    struct pager *pager;
    uint64_t origin, stored[BLOCK_MAP_WORDS]; /* by unit, from the origin */
};

static int store_loan(struct loan *loan, struct vmm_error *err)
{
    struct eviction *eviction = CONTAINER_OF(loan, struct eviction, loan);
    struct pager *pager = eviction->pager;
    struct page_sink *sink = &pager->store->sink;
    size_t unit_bytes = pager->map.unit_bytes;
    uint64_t start = loan->span.first - eviction->origin, end = start + span_length(loan->span);
    int ret = 0;

    for (uint64_t i = start; i < end; i++)
        if (pager->map.ops->fill || !is_all_zero(loan->data + (i - start) * unit_bytes, unit_bytes))
            bitmap_set(eviction->stored, i, 1);
    for (uint64_t i = start, run; !ret && (run = bitmap_next_run(eviction->stored, &i, end));
         i += run)
        ret = sink->save(sink, pages_in(pager, eviction->origin + i), pages_in(pager, run),
                         loan->data + (i - start) * unit_bytes, err);
    /* They may be unprotected for a moment as they go back. */
    if (ret)
        capture_pay(pager, pager->capture.sink, loan->span, loan->data);
    return ret;
}

/* Ends the claim. */
static int evict_claimed(struct pager *pager, struct span span, uint64_t *evicted_pages,
                         struct vmm_error *err)
{
    struct eviction eviction = {
        {.room = pager->outgoing, .evict = true, .use = store_loan}, pager, .origin = span.first};
    uint64_t data[BLOCK_MAP_WORDS], count = span_length(span);
    struct queue *queue = queue_of(pager, span.first);
    struct span *lent = &eviction.loan.span;
    int ret = 0;

    block_of(pager, span.first)->together = count == pager->map.block_units;
    block_of(pager, span.first)->faults = 0;
    pthread_rwlock_rdlock(&queue->gate);
    find_data(pager, span, data);
    if (pager->map.ops->shed)
        *evicted_pages += pager->map.ops->shed(&pager->map, span, data);
    for (uint64_t i = 0, run; !ret && (run = bitmap_next_run(data, &i, count));
         i += max_u64(span_length(*lent), 1)) {
        *lent = (struct span){span.first + i, span.first + i + run};
        ret = lend_span(pager, &eviction.loan, err);
        if (!ret || !span_length(*lent)) {
            *evicted_pages += pages_in(pager, span_length(*lent));
            ret = 0;
        } else {
            bitmap_clear(eviction.stored, i, run);
            pager->store->forget(pager->store, pages_in(pager, lent->first), pages_in(pager, run));
        }
    }
    pthread_rwlock_unlock(&queue->gate);

    for (uint64_t i = 0, end; i < count; i = end) {
        bool gone = bitmap_test(eviction.stored, i);

        end = bitmap_find(eviction.stored, i, count, !gone);
        publish(pager, (struct span){span.first + i, span.first + end}, PLACE_HERE,
                gone ? PLACE_EVICTED : PLACE_HERE, 0);
    }
    return ret;
}

/*
 * A fault wakes the guest before it ends its claim, so a claimed page may be resident already and
 * is worth waiting for. One that is with a source is not: its claim can last as long as an outage.
 */
static bool out_of_reach(uint32_t word)
{
    return word & UNIT_HOLDS || place_of(word) == PLACE_ABSENT ||
           (place_of(word) == PLACE_EVICTED && !(word & UNIT_CLAIMED));
}

int pager_evict(struct pager *pager, uint64_t first, uint64_t count, uint64_t *evicted_pages,
                struct vmm_error *err)
{
    struct span rest = span_of(pager, first, count);
    int ret = check_range(pager, first, count, err);

    *evicted_pages = 0;
    if (!ret && (pager->stopped || !pager->store))
        ret = error_stopped(err);
    while (!ret && rest.first < rest.end) {
        struct span got = table_claim(&pager->table, rest.first, within_block(pager, rest), unheld);

        rest.first = got.end;
        if (span_length(got))
            ret = evict_claimed(pager, got, evicted_pages, err);
        else if (out_of_reach(table_load(&pager->table, rest.first)))
            rest.first++;
        else
            table_wait(&pager->table, rest.first);
    }
    return ret;
}
