/* Serving a fault, on a handler's thread, a vCPU's or the monitor's. */
#include <string.h>

#include "uffd/internal.h"

/* What a write during a capture saves and unprotects, unless that would split a huge page. */
#define UNPROTECT_UNITS 32

#define READ_AHEAD_BLOCKS 3
#define READ_AHEAD_NS     (700 * NS_PER_US)

static struct span claim_one(struct pager *pager, uint64_t unit, enum place place)
{
    return table_claim(&pager->table, unit, (struct span){unit, unit + 1},
                       (struct claim){place, .mark = place == PLACE_HERE ? 0 : UNIT_ARRIVING});
}

/* Extends the claim on `unit` as far into `window` as it goes. */
static struct span widen(struct pager *pager, uint64_t unit, struct span window, enum place place)
{
    struct claim claim = {place, .mark = place == PLACE_HERE ? 0 : UNIT_ARRIVING};
    struct span got = {unit, unit + 1};

    if (window.end > got.end)
        got.end =
            table_claim(&pager->table, got.end, (struct span){got.end, window.end}, claim).end;
    if (window.first < unit) {
        struct span before =
            table_claim(&pager->table, unit - 1, (struct span){window.first, unit}, claim);

        got.first = span_length(before) ? before.first : unit;
    }
    return got;
}

static void count_fault(struct lane *lane, enum place place)
{
    count_up(&lane->faults, 1);
    if (lane->queue)
        count_up(&lane->handovers, 1);
    if (place == PLACE_EVICTED)
        count_up(&lane->refaults, 1);
}

/* What became of a fault. */
struct outcome {
    bool zeros; /* the unit is here as a hole, so nothing has woken its waiter */
    bool scan;  /* the guest is likely to go on into the next block */
};

/*
 * Fetches and installs a claimed span, and ends the claim. A failure ends the guest. `zeros` is
 * about `unit`, or NULL if nobody waits.
 */
static int deliver(struct lane *lane, struct span span, uint64_t unit, enum place place,
                   bool *zeros, struct vmm_error *err)
{
    struct pager *pager = lane->pager;
    uint8_t *data = install_can_move(pager, span) ? lane->huge : lane->small;
    uint64_t zero[BLOCK_MAP_WORDS];
    struct page_fetch fetch = {
        .lane = lane->index, .demand = zeros != NULL, .data = data, .zero = zero};
    struct vmm_error error;

    if (fetch_span(pager, span, place, &fetch, &error)) {
        pager_fail(pager, &error);
        publish(pager, span, place, place, 0);
        return error_copy(err, &error);
    }
    if (place == PLACE_ABSENT && pager->prefilled)
        data = NULL;
    if (zeros)
        *zeros = bitmap_test(zero, pages_in(pager, unit - span.first));
    return install_claimed(
        pager, &(struct delivery){span, place, data, zero, .demand = fetch.demand}, err);
}

/* Brings in the claimed first unit of `wanted`, and more. */
static int bring(struct lane *lane, struct span wanted, enum place place, struct outcome *outcome,
                 struct vmm_error *err)
{
    struct pager *pager = lane->pager;
    uint64_t unit = wanted.first, start_ns = monotonic_ns();
    struct span window = within_block(pager, wanted);
    int ret;

    count_fault(lane, place);
    if (!pager->stopped) {
        struct span own = {unit, unit + 1};
        struct page_source *source = place == PLACE_ABSENT ? source_of(pager, place, &own) : NULL;
        struct span guess = place == PLACE_EVICTED ? prefetch_evicted(pager, unit)
                                                   : prefetch_window(pager, unit, source);

        window = (struct span){guess.first, max_u64(guess.end, window.end)};
        outcome->scan = source && prefetch_sees_scan(pager, unit, source);
    }
    ret = deliver(lane, widen(pager, unit, window, place), unit, place, &outcome->zeros, err);

    uint64_t elapsed_ns = monotonic_ns() - start_ns;

    histogram_add(&lane->latency_ns, elapsed_ns);
    if (place == PLACE_EVICTED)
        count_up(&lane->refault_ns, elapsed_ns);
    return ret;
}

/* Works ahead of a scan while the guest runs, for only as long as other faults can wait. */
static void read_ahead(struct lane *lane, uint64_t unit)
{
    struct pager *pager = lane->pager;
    uint64_t deadline_ns = monotonic_ns() + READ_AHEAD_NS;
    bool zeros = false;

    for (int i = 0; i < READ_AHEAD_BLOCKS && !zeros && monotonic_ns() < deadline_ns; i++) {
        unit = group_of(pager, unit, pager->map.block_units).end;
        if (unit == pager->table.units || !span_length(claim_one(pager, unit, PLACE_ABSENT)))
            return;
        struct span block = group_of(pager, unit, pager->map.block_units);
        if (deliver(lane, widen(pager, unit, block, PLACE_ABSENT), unit, PLACE_ABSENT, &zeros,
                    NULL))
            return;
    }
}

static void wake(struct pager *pager, uint64_t unit)
{
    struct queue *queue = queue_of(pager, unit);

    count_up(&queue->system_calls, 1);
    uffd_wake(queue->fd, address_of(&pager->map, unit), pager->map.unit_bytes);
}

/* Makes the access fail, where closing the userfaultfd would hand it zeros. */
static void refuse(struct pager *pager, uint64_t unit)
{
    int64_t done = pager->features.poison
                       ? install_once(pager, FILL_POISON, (struct span){unit, unit + 1}, NULL)
                       : -ENOTSUP;

    /* Where a page is missing, what exists is a marker, such as that of write protection. */
    if (done < 0 && (done != -EEXIST || place_of(table_load(&pager->table, unit)) != PLACE_HERE))
        mprotect(address_of(&pager->map, unit), pager->map.unit_bytes, PROT_NONE);
    wake(pager, unit);
}

/* Fills the hole at `unit`, and those after it in the claimed span up to the first page. */
static int64_t fill_hole(struct lane *lane, uint64_t unit, struct span span, bool write)
{
    struct pager *pager = lane->pager;
    uint64_t data[BLOCK_MAP_WORDS];

    if (write && install_can_move(pager, span) && !find_data(pager, span, data)) {
        memset(lane->huge, 0, block_bytes(pager));
        if (install_once(pager, FILL_MOVE, span, lane->huge) == (int64_t)block_bytes(pager))
            return 0;
    }
    span.first = unit;
    if (pager->map.aside)
        span.end = bitmap_find(pager->map.aside, unit + 1, span.end, true);
    if (pager->map.layout.unit_pages == 1)
        return install_once(pager, FILL_ZERO, span, NULL);
    memset(lane->small, 0, pager->map.unit_bytes);
    return install_once(pager, FILL_COPY, span, lane->small);
}

static struct span window_here(struct pager *pager, uint64_t unit, uint64_t flags)
{
    /* Where pages are aged one by one, a neighbour that is mapped would look used. */
    bool huge = pager->map.huge && !(pager->map.watched && block_of(pager, unit)->split);

    if (pager->map.layout.unit_pages > 1 || flags & UFFD_PAGEFAULT_FLAG_MINOR)
        return (struct span){unit, unit + 1};
    if (flags & UFFD_PAGEFAULT_FLAG_WP)
        return group_of(pager, unit,
                        huge ? pager->map.block_units
                             : min_u64(UNPROTECT_UNITS, pager->map.block_units));
    return huge ? group_of(pager, unit, pager->map.block_units)
                : prefetch_window(pager, unit, NULL);
}

static bool is_aside(const struct pager *pager, uint64_t unit)
{
    return pager->map.aside && bitmap_test(pager->map.aside, unit);
}

/* Ends the claim. Only a capture needs that of the rest of a huge page. */
static void serve_aside(struct lane *lane, uint64_t unit)
{
    struct pager *pager = lane->pager;
    struct queue *queue = queue_of(pager, unit);
    struct span own = {unit, unit + 1}, block = group_of(pager, unit, pager->map.block_units);
    struct span claimed = own;

    pthread_rwlock_rdlock(&queue->gate);
    if (pager->capture.sink) {
        block = claimed =
            block_of(pager, unit)->split ? own : widen(pager, unit, block, PLACE_HERE);
        capture_pay_in_place(pager, pager->capture.sink, claimed, lane->small);
    }
    count_up(&queue->system_calls, 1);
    pager->map.ops->disarm(&pager->map, queue->fd, own, block);
    pthread_rwlock_unlock(&queue->gate);
    publish(pager, claimed, PLACE_HERE, PLACE_HERE, 0);
}

/* A claimed unit that is here faults if it is protected, unmapped or a hole. Ends the claim. */
static void serve_here(struct lane *lane, uint64_t unit, uint64_t flags)
{
    struct pager *pager = lane->pager;
    struct queue *queue = queue_of(pager, unit);
    struct span span = widen(pager, unit, window_here(pager, unit, flags), PLACE_HERE);
    bool hole = !(flags & (UFFD_PAGEFAULT_FLAG_WP | UFFD_PAGEFAULT_FLAG_MINOR));
    bool alone = pager->map.ops->protection_arms && span_length(span) < pager->map.block_units;
    int64_t ret = -ENOENT;

    pthread_rwlock_rdlock(&queue->gate);
    capture_pay_in_place(pager, pager->capture.sink, span, lane->small);
    if (flags & UFFD_PAGEFAULT_FLAG_WP)
        ret = protect_span(pager, alone ? (struct span){unit, unit + 1} : span, false);
    else if (!hole)
        ret = install_once(pager, FILL_CONTINUE, span, NULL);
    else if (pager->modes & UFFDIO_REGISTER_MODE_MISSING)
        ret = fill_hole(lane, unit, span, flags & UFFD_PAGEFAULT_FLAG_WRITE);
    pthread_rwlock_unlock(&queue->gate);

    if (ret == -ENOMEM || ret == -ENOSPC) {
        struct vmm_error error;

        error_write_errno(&error, (int)ret, "the host has no page to give to the guest");
        pager_fail(pager, &error);
        refuse(pager, unit);
    } else if (ret < 0) {
        /* The message is stale: the page or the registration has changed since. */
        wake(pager, unit);
    }
    publish(pager, span, PLACE_HERE, PLACE_HERE, hole ? UNIT_FETCHED : 0);
}

void fault_serve(struct lane *lane, uint64_t unit, uint64_t flags)
{
    struct pager *pager = lane->pager;

    if (flags & UFFD_PAGEFAULT_FLAG_RWP || !pager->map.ops->protection_mode)
        flags |= UFFD_PAGEFAULT_FLAG_WP;
    for (;;) {
        enum place place = place_of(table_load(&pager->table, unit));
        struct span own = claim_one(pager, unit, place);
        struct outcome outcome = {0};

        if (!span_length(own)) {
            if (!table_defer_fault(&pager->table, unit))
                continue;
            if (place != PLACE_HERE)
                count_fault(lane, place);
        } else if (place == PLACE_HERE && is_aside(pager, unit)) {
            serve_aside(lane, unit);
        } else if (place == PLACE_HERE) {
            serve_here(lane, unit, flags);
        } else if (pager->stopped) {
            refuse(pager, unit);
            publish(pager, own, place, place, 0);
        } else if (bring(lane, own, place, &outcome, NULL) || outcome.zeros) {
            /* Nothing has woken the waiter yet. */
            flags &= UFFD_PAGEFAULT_FLAG_WRITE;
            continue;
        } else if (outcome.scan) {
            read_ahead(lane, unit);
        }
        return;
    }
}

struct lane *lane_take(struct pager *pager)
{
    struct lane *lane = &pager->lanes[pager->map.layout.lanes - 1];

    for (int i = 1; i < MONITOR_LANES; i++, lane--)
        if (!pthread_mutex_trylock(&lane->lock))
            return lane;
    pthread_mutex_lock(&lane->lock);
    return lane;
}

/* Makes progress towards the start of `wanted` being here and unclaimed. */
static int await_unit(struct pager *pager, struct span wanted)
{
    uint32_t word = table_load(&pager->table, wanted.first);
    int ret = 0;

    if (word & UNIT_CLAIMED) {
        table_wait(&pager->table, wanted.first);
    } else if (place_of(word) != PLACE_HERE) {
        struct lane *lane = lane_take(pager);

        if (span_length(claim_one(pager, wanted.first, place_of(word))))
            ret = bring(lane, wanted, place_of(word), &(struct outcome){0}, NULL);
        pthread_mutex_unlock(&lane->lock);
    }
    return ret;
}

static int hold(struct pager *pager, uint64_t first, uint64_t count, bool wait)
{
    struct span all = span_of(pager, first, count), rest = all;
    int ret = pages_valid(pager, first, count) ? 0 : -EINVAL;

    while (!ret && (rest.first = table_hold(&pager->table, rest)) < rest.end)
        ret = wait ? await_unit(pager, rest) : -EAGAIN;
    /* A kernel may lack the means, and then the access itself will wait. */
    if (!ret && pager->map.ops->reach && pager->map.ops->reach(&pager->map, all) && pager->stopped)
        ret = error_stopped(NULL);
    if (ret)
        table_release(&pager->table, (struct span){all.first, rest.first});
    return ret;
}

int pager_hold(struct pager *pager, uint64_t first, uint64_t count)
{
    return hold(pager, first, count, true);
}

int pager_try_hold(struct pager *pager, uint64_t first, uint64_t count)
{
    return hold(pager, first, count, false);
}

void pager_release(struct pager *pager, uint64_t first, uint64_t count)
{
    table_release(&pager->table, span_of(pager, first, count));
}

int pager_recall(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    struct span rest = span_of(pager, first, count);
    int ret = pages_valid(pager, first, count) ? 0 : check_range(pager, first, count, err);

    for (; !ret && rest.first < rest.end; rest.first++) {
        if (place_of(table_load(&pager->table, rest.first)) != PLACE_EVICTED)
            continue;

        struct lane *lane = lane_take(pager);

        if (span_length(claim_one(pager, rest.first, PLACE_EVICTED)))
            ret = deliver(lane, widen(pager, rest.first, within_block(pager, rest), PLACE_EVICTED),
                          rest.first, PLACE_EVICTED, NULL, err);
        pthread_mutex_unlock(&lane->lock);
    }
    return ret;
}

static int resolve_on_lane(struct lane *lane, uint64_t unit, struct vmm_error *err)
{
    struct pager *pager = lane->pager;
    enum place place;
    struct outcome outcome = {0};
    int ret = 0;

    while (!ret && (place = place_of(table_load(&pager->table, unit))) != PLACE_HERE) {
        struct span own = claim_one(pager, unit, place);
        uint64_t start_ns;

        if (span_length(own)) {
            ret = bring(lane, own, place, &outcome, err);
            continue;
        }
        start_ns = monotonic_ns();
        table_wait(&pager->table, unit);
        if (place_of(table_load(&pager->table, unit)) == PLACE_HERE) {
            count_fault(lane, place);
            histogram_add(&lane->latency_ns, monotonic_ns() - start_ns);
        }
    }
    /* The hole would send the vCPU to a handler next. */
    if (!ret && outcome.zeros && span_length(claim_one(pager, unit, PLACE_HERE)))
        serve_here(lane, unit, UFFD_PAGEFAULT_FLAG_WRITE);
    return ret;
}

int pager_resolve(struct pager *pager, unsigned vcpu, uint64_t page, struct vmm_error *err)
{
    const struct pager_config *config = &pager->config;
    struct lane *lanes = pager->lanes;

    if (!pages_valid(pager, page, 1))
        return check_range(pager, page, 1, err);
    if (lanes && config->exits && vcpu < config->vcpus)
        return resolve_on_lane(&lanes[config->queues * config->readers + vcpu],
                               span_of(pager, page, 1).first, err);
    if (pager_hold(pager, page, 1))
        return error_stopped(err);
    pager_release(pager, page, 1);
    return 0;
}
