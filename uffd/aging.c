/* What the ager needs: noticing accesses, and evicting pages. */
#include <stdlib.h>

#include "uffd/internal.h"
#include "vmm/base/file.h"

/* On success the caller has the aging lock, which keeps a capture from beginning. */
static int enter(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = check_range(pager, first, count, err);

    if (ret)
        return ret;
    pthread_mutex_lock(&pager->aging_lock);
    if (!pager->aging_suspended && !pager->capture.sink)
        return 0;
    pthread_mutex_unlock(&pager->aging_lock);
    return error_set(err, EBUSY, "aging waits while the VM is being saved or migrated");
}

static int leave(struct pager *pager, int ret)
{
    pthread_mutex_unlock(&pager->aging_lock);
    return ret;
}

int pager_watch_start(struct pager *pager, struct vmm_error *err)
{
    int ret;

    if (pager->pagemap_fd < 0)
        return error_set(err, ENOTSUP, "aging needs /proc/self/pagemap; mount /proc");
    pthread_mutex_lock(&pager->control_lock);
    ret = protection_start(pager, err);
    if (!ret && pager->config.backing != PAGER_MEMFD && !pager->rwp)
        ret = error_set(err, ENOTSUP,
                        "this memory cannot be aged page by page; use the memfd memory backend");
    if (!ret) {
        pager->watching = true;
        ret = queues_register(pager, err);
        pager->watching = !ret;
    }
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

static int error_not_watching(struct vmm_error *err)
{
    return error_set(err, EINVAL, "guest memory is not being watched");
}

/* Neither way touches the contents, so neither needs a claim. */
static int arm(struct pager *pager, struct span rest)
{
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        struct span part = within_stripe(pager, rest);

        ret = pager->rwp ? protect_span(pager, part, true) : backing_unmap(pager, part);
        rest.first = part.end;
    }
    return ret;
}

int pager_watch_arm(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    struct span rest = span_of(pager, first, count);
    int ret = pager->watching ? enter(pager, first, count, err) : error_not_watching(err);

    if (ret)
        return ret;
    /* Absent pages keep their markers. */
    while (!ret && rest.first < rest.end) {
        struct span run = {rest.first, table_run_end(&pager->table, rest, UNIT_PLACE, PLACE_HERE)};

        ret = arm(pager, run);
        rest.first = run.end + 1;
    }
    return leave(pager, ret ? error_code(err, ret, "cannot watch guest memory") : 0);
}

int pager_watch_scan(struct pager *pager, uint64_t first, uint64_t count, uint64_t *accessed,
                     struct vmm_error *err)
{
    int ret = pager->watching ? enter(pager, first, count, err) : error_not_watching(err);

    if (ret)
        return ret;
    ret = backing_find_mapped(pager, span_of(pager, first, count), accessed);
    return leave(pager, ret ? error_code(err, ret, "cannot read /proc/self/pagemap") : 0);
}

static int use_store(struct pager *pager, struct page_store *store, struct vmm_error *err)
{
    int ret;

    if (pager->store)
        return pager->store == store ? 0 : error_set(err, EINVAL, "a VM has only one cold store");
    if (pager->config.backing == PAGER_HUGETLB)
        return error_set(err, ENOTSUP, "hugetlb memory cannot be evicted");
    if (pager->alias && !pager->outgoing && !(pager->outgoing = malloc(block_bytes(pager))))
        return error_no_memory(err);
    pthread_mutex_lock(&pager->control_lock);
    ret = protection_start(pager, err);
    if (!ret) {
        pager->store = store;
        ret = queues_register(pager, err);
    }
    if (ret)
        pager->store = NULL;
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

/* Stores the pages set in `data` that are not zeros, and sets their bits in `stored`. */
static int store_pages(struct pager *pager, struct span span, const uint8_t *view,
                       const uint64_t *data, uint64_t *stored, struct vmm_error *err)
{
    struct page_store *store = pager->store;
    uint64_t count = span_length(span), i, run;
    int ret = 0;

    for (i = 0; i < count; i++)
        if (bitmap_test(data, i) && !is_all_zero(view + i * pager->unit_bytes, pager->unit_bytes))
            bitmap_set(stored, i, 1);
    for (i = 0; !ret && (run = bitmap_next_run(stored, &i, count)); i += run)
        ret =
            store->sink.save(&store->sink, span.first + i, run, view + i * pager->unit_bytes, err);
    return ret;
}

/* Once the pages are protected, a write waits for the claim to end, as a touch of a hole does. */
static int evict_in_place(struct pager *pager, struct span span, const uint64_t *data,
                          uint64_t *stored, struct vmm_error *err)
{
    int ret = protect_span(pager, span, true);

    if (ret)
        return error_code(err, ret, "cannot write-protect guest memory");
    /* Mapping the pages to read them would cost every running vCPU a TLB flush when they go. */
    if (pager->outgoing)
        ret = pread_exact(pager->memfd, pager->outgoing, bytes_in(pager, span),
                          span.first * pager->unit_bytes);
    if (ret)
        ret = error_code(err, ret, "cannot read guest memory");
    else
        ret = store_pages(pager, span,
                          pager->outgoing ? pager->outgoing : address_of(pager, span.first), data,
                          stored, err);
    if (!ret) {
        pager->evictions++;
        ret = backing_drop(pager, span);
        if (ret)
            ret = error_code(err, ret, "cannot free guest memory");
    }
    if (ret)
        protect_span(pager, span, false);
    return ret;
}

/* Takes only the first run of pages, and leaves only those set in `data`. */
static int evict_by_bench(struct pager *pager, struct span span, uint64_t *data, uint64_t *stored,
                          uint64_t *next, struct vmm_error *err)
{
    uint64_t count = span_length(span);
    struct span run = {span.first, span.first + bitmap_find(data, 0, count, false)};
    const uint8_t *view = rwp_take_out(pager, &run);
    int ret = store_pages(pager, run, view, data, stored, err);

    rwp_finish(pager, run, ret != 0);
    *next = span.first + bitmap_find(data, max_u64(span_length(run), 1), count, true);
    bitmap_clear(data, span_length(run), count - span_length(run));
    return ret;
}

/* Ends the claim. `*next` is the first unit that is still to be looked at. */
static int evict_claimed(struct pager *pager, struct span span, uint64_t *next,
                         uint64_t *evicted_pages, struct vmm_error *err)
{
    uint64_t data[BLOCK_MAP_WORDS], stored[BLOCK_MAP_WORDS] = {0}, count = span_length(span);
    struct queue *queue = queue_of(pager, span.first);
    struct page_store *store = pager->store;
    int ret = 0;

    *next = span.end;
    pthread_rwlock_rdlock(&queue->gate);
    backing_find_data(pager, span, data);
    if (bitmap_count(data, 0, count))
        ret = pager->rwp ? evict_by_bench(pager, span, data, stored, next, err)
                         : evict_in_place(pager, span, data, stored, err);
    if (!ret)
        *evicted_pages += bitmap_count(data, 0, count);
    else if (store->forget)
        store->forget(store, span.first, count);
    pthread_rwlock_unlock(&queue->gate);

    for (uint64_t i = 0, end; i < count; i = end) {
        bool gone = bitmap_test(stored, i);

        end = bitmap_find(stored, i, count, !gone);
        publish(pager, (struct span){span.first + i, span.first + end}, PLACE_HERE,
                gone && !ret ? PLACE_EVICTED : PLACE_HERE, 0);
    }
    return ret;
}

/*
 * A fault wakes the guest before it ends its claim, so a claimed page may be resident already and
 * is worth waiting for. One that is with the source is not: its claim can last as long as an
 * outage.
 */
static bool out_of_reach(uint32_t word)
{
    return word & UNIT_HOLDS || place_of(word) == PLACE_ABSENT ||
           (place_of(word) == PLACE_EVICTED && !(word & UNIT_CLAIMED));
}

int pager_evict(struct pager *pager, struct page_store *store, uint64_t first, uint64_t count,
                uint64_t *evicted_pages, struct vmm_error *err)
{
    const struct claim unheld = {PLACE_HERE, .refuse = UNIT_HOLDS};
    struct span rest = span_of(pager, first, count);
    int ret = enter(pager, first, count, err);

    *evicted_pages = 0;
    if (ret)
        return ret;
    ret = pager->stopped ? error_stopped(err) : use_store(pager, store, err);
    while (!ret && rest.first < rest.end) {
        struct span got = table_claim(&pager->table, rest.first, within_block(pager, rest), unheld);

        if (span_length(got))
            ret = evict_claimed(pager, got, &rest.first, evicted_pages, err);
        else if (out_of_reach(table_load(&pager->table, rest.first)))
            rest.first++;
        else
            table_wait(&pager->table, rest.first);
    }
    return leave(pager, ret);
}
