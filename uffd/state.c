/* What every layer of the pager does: ending claims, reaching the backing, and stopping. */
#include <inttypes.h>
#include <string.h>

#include "uffd/internal.h"

static void cancel_source(struct page_source *source)
{
    if (source && source->cancel)
        source->cancel(source);
}

/* Every waiter is behind a claim or a handler, and both fail once the fetches have. */
void pager_shutdown(struct pager *pager)
{
    struct page_store *store = pager->store;

    pager->stopped = true;
    pthread_mutex_lock(&pager->lock);
    for (struct attachment *each = pager->top; each; each = each->below)
        cancel_source(each->source);
    cancel_source(store ? &store->source : NULL);
    pthread_cond_broadcast(&pager->stopping);
    pthread_mutex_unlock(&pager->lock);
}

void pager_fail(struct pager *pager, const struct vmm_error *error)
{
    if (atomic_exchange(&pager->stopped, true))
        return;
    if (pager->config.fatal)
        pager->config.fatal(pager->config.opaque, error);
    pager_shutdown(pager);
}

int error_stopped(struct vmm_error *err)
{
    return error_set(err, ESHUTDOWN, "part of the guest's memory is no longer available");
}

bool pager_rest(struct pager *pager, int64_t timeout_ms)
{
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);

    pthread_mutex_lock(&pager->lock);
    while (!pager->stopped && cond_wait_until(&pager->stopping, &pager->lock, deadline_ns))
        continue;
    pthread_mutex_unlock(&pager->lock);
    return !pager->stopped;
}

int check_range(const struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    if (!pages_valid(pager, first, count))
        return error_set(err, EINVAL, "%" PRIu64 " pages from page %" PRIu64 " are not all memory",
                         count, first);
    if ((first | count) & (pager->map.layout.unit_pages - 1))
        return error_set(err, EINVAL, "%s is paged only in units of %zu KiB",
                         backing_kinds[pager->config.backing].name, pager->map.unit_bytes >> 10);
    return 0;
}

static void count_place(struct queue *queue, enum place place, uint64_t change)
{
    if (place == PLACE_ABSENT)
        queue->absent_units += change;
    else if (place == PLACE_EVICTED)
        queue->evicted_units += change;
}

void publish(struct pager *pager, struct span span, enum place from, enum place to, uint32_t mark)
{
    struct queue *queue = queue_of(pager, span.first);

    /* Under the claim, so that this can never make the store forget a later eviction. */
    if (from == PLACE_EVICTED && to != from)
        pager->store->forget(pager->store, pages_in(pager, span.first),
                             pages_in(pager, span_length(span)));
    /* Counted first, so that whoever sees the last page arrive also sees that none is absent. */
    if (from != to) {
        count_place(queue, to, span_length(span));
        count_place(queue, from, -span_length(span));
    }
    if (table_publish(&pager->table, span, to, mark)) {
        count_up(&queue->system_calls, 1);
        uffd_wake(queue->fd, address_of(&pager->map, span.first), bytes_in(&pager->map, span));
    }
}

uint64_t pager_absent_pages(struct pager *pager)
{
    uint64_t units = 0;

    for (unsigned i = 0; i < pager->config.queues; i++)
        units += pager->queues[i].absent_units;
    return pages_in(pager, units);
}

void gates_close(struct pager *pager)
{
    for (unsigned i = 0; i < pager->config.queues; i++)
        pthread_rwlock_wrlock(&pager->queues[i].gate);
}

void gates_open(struct pager *pager)
{
    for (unsigned i = 0; i < pager->config.queues; i++)
        pthread_rwlock_unlock(&pager->queues[i].gate);
}

uint64_t find_data(struct pager *pager, struct span span, uint64_t *data)
{
    memset(data, 0, bitmap_words(span_length(span)) * sizeof(*data));
    if (pager->map.ops->find_data)
        pager->map.ops->find_data(&pager->map, span, data);
    else
        bitmap_set(data, 0, span_length(span));
    return bitmap_count(data, 0, span_length(span));
}

int drop_span(struct pager *pager, struct span span)
{
    if (span_length(span) < pager->map.block_units)
        block_of(pager, span.first)->split = true;
    return pager->map.ops->drop(&pager->map, span);
}

int protect_span(struct pager *pager, struct span span, bool protect)
{
    return pager->map.ops->protect(&pager->map, queue_of(pager, span.first)->fd, span, protect);
}

int lend_span(struct pager *pager, struct loan *loan, struct vmm_error *err)
{
    struct block *block = block_of(pager, loan->span.first);

    block->loans++;
    if (loan->evict && span_length(loan->span) < pager->map.block_units)
        block->split = true;
    loan->uffd = queue_of(pager, loan->span.first)->fd;
    return pager->map.ops->lend(&pager->map, loan, err);
}

/* The guest's own accesses are marked apart, in KVM's tables, and so still count. */
void cool_span(const struct pager *pager, struct span span)
{
    if (pager->config.kernel_aged)
        madvise(address_of(&pager->map, span.first), bytes_in(&pager->map, span), MADV_COLD);
}
