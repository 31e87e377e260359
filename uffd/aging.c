/* What the ager needs: noticing accesses, and evicting pages. */
#include "uffd/internal.h"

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

    if (pager->config.backing != PAGER_MEMFD)
        return error_set(err, ENOTSUP,
                         "this memory cannot be aged page by page; use the memfd memory backend");
    if (pager->pagemap_fd < 0)
        return error_set(err, ENOTSUP, "aging needs /proc/self/pagemap; mount /proc");
    pthread_mutex_lock(&pager->control_lock);
    ret = protection_start(pager, err);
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

int pager_watch_arm(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    struct span rest = span_of(pager, first, count);
    int ret = pager->watching ? enter(pager, first, count, err) : error_not_watching(err);

    if (ret)
        return ret;
    /* The contents stay in the file, so this needs no claim. Absent pages keep their markers. */
    while (!ret && rest.first < rest.end) {
        struct span run = {rest.first, table_run_end(&pager->table, rest, UNIT_PLACE, PLACE_HERE)};

        if (span_length(run))
            ret = backing_unmap(pager, run);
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

/* Stores the pages with contents, and sets their bits in `stored`. */
static int store_pages(struct pager *pager, struct span span, const uint64_t *data,
                       uint64_t *stored, struct vmm_error *err)
{
    struct page_store *store = pager->store;
    uint64_t count = span_length(span), i, run;
    int ret = 0;

    for (i = 0; i < count; i++)
        if (bitmap_test(data, i) &&
            !is_all_zero(backing_view(pager, span.first + i), pager->unit_bytes))
            bitmap_set(stored, i, 1);
    for (i = 0; !ret && (run = bitmap_next_run(stored, &i, count)); i += run)
        ret = store->sink.save(&store->sink, span.first + i, run,
                               backing_view(pager, span.first + i), err);
    return ret;
}

/*
 * Ends the claim. Once the pages are protected, a write waits for that end like a touch of a hole,
 * and then finds the page evicted.
 */
static int evict_claimed(struct pager *pager, struct span span, uint64_t *evicted_pages,
                         struct vmm_error *err)
{
    uint64_t data[BLOCK_MAP_WORDS], stored[BLOCK_MAP_WORDS] = {0}, count = span_length(span);
    struct queue *queue = queue_of(pager, span.first);
    struct page_store *store = pager->store;
    int ret;

    pthread_rwlock_rdlock(&queue->gate);
    backing_find_data(pager, span, data);
    uint64_t resident = bitmap_count(data, 0, count);
    ret = resident ? protect_span(pager, span, true) : 0;
    if (ret)
        ret = error_code(err, ret, "cannot write-protect guest memory");
    else
        ret = store_pages(pager, span, data, stored, err);
    if (!ret && resident) {
        pager->evictions++;
        ret = backing_drop(pager, span);
        if (ret)
            ret = error_code(err, ret, "cannot free guest memory");
    }
    if (ret) {
        protect_span(pager, span, false);
        backing_end_view(pager, span);
        if (store->forget)
            store->forget(store, span.first, count);
    } else {
        *evicted_pages += resident;
    }
    pthread_rwlock_unlock(&queue->gate);

    for (uint64_t i = 0, end; i < count; i = end) {
        bool gone = bitmap_test(stored, i);

        end = bitmap_find(stored, i, count, !gone);
        publish(pager, (struct span){span.first + i, span.first + end}, PLACE_HERE,
                gone && !ret ? PLACE_EVICTED : PLACE_HERE, 0);
    }
    return ret;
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
            ret = evict_claimed(pager, got, evicted_pages, err);
        rest.first = max_u64(got.end, rest.first + 1);
    }
    return leave(pager, ret);
}
