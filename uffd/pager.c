/* The pager's life, and its counters. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "uffd/internal.h"
#include "uffd/kernel.h"

#define MAX_HANDLERS 1024

/* Each stripe is a mapping of its own, and takes a call to register. */
#define STRIPES_PER_QUEUE 32
#define MAX_STRIPES       2048

static void plan_stripes(struct pager *pager)
{
    const struct pager_config *config = &pager->config;
    uint64_t stripes = config->queues == 1
                           ? 1
                           : min_u64((uint64_t)config->queues * STRIPES_PER_QUEUE, MAX_STRIPES);
    uint64_t bytes =
        config->stripe_bytes ? config->stripe_bytes : div_round_up(config->size_bytes, stripes);
    uint64_t origin = config->stripe_origin_bytes / block_bytes(pager) * pager->block_units;

    pager->stripe_units = div_round_up(bytes, block_bytes(pager)) * pager->block_units;
    pager->stripe_skew_units = align_up(origin, pager->stripe_units * config->queues) - origin;
}

static int plan_layout(struct pager *pager, struct vmm_error *err)
{
    struct pager_config *config = &pager->config;
    struct pager_layout *layout = &pager->layout;

    if (!config->queues)
        config->queues = config->vcpus ? config->vcpus : 1;
    if (!config->readers)
        config->readers = 1;
    if ((uint64_t)config->queues * config->readers > MAX_HANDLERS)
        return error_set(err, EINVAL, "%u queues with %u readers each is more than %u handlers",
                         config->queues, config->readers, MAX_HANDLERS);

    layout->page_bytes = host_page_bytes();
    layout->pages = config->size_bytes / layout->page_bytes;
    /* A huge page is what one page of 8-byte table entries maps. */
    layout->pmd_pages = layout->page_bytes / sizeof(uint64_t);
    layout->unit_pages = config->backing == PAGER_HUGETLB ? layout->pmd_pages : 1;
    layout->huge_pages =
        max_u64(block_pages_for(layout->page_bytes, layout->pmd_pages), layout->unit_pages);
    layout->lanes = config->queues * config->readers + (config->exits ? config->vcpus : 0) + 1;
    pager->unit_bytes = layout->unit_pages * layout->page_bytes;
    pager->block_units = layout->huge_pages / layout->unit_pages;
    if (!config->size_bytes || config->size_bytes % pager->unit_bytes ||
        config->size_bytes > INT64_MAX)
        return error_set(err, EINVAL, "guest memory must be a positive multiple of %zu KiB",
                         pager->unit_bytes / 1024);

    plan_stripes(pager);
    return 0;
}

static int create_queues(struct pager *pager)
{
    size_t bytes = pager->config.queues * sizeof(*pager->queues);
    pthread_rwlockattr_t writers_first;

    pager->queues = aligned_alloc(CACHE_LINE_BYTES, bytes);
    pager->blocks =
        calloc(div_round_up(pager->layout.pages, pager->layout.huge_pages), sizeof(*pager->blocks));
    if (!pager->queues || !pager->blocks)
        return -ENOMEM;
    memset(pager->queues, 0, bytes);
    pthread_rwlockattr_init(&writers_first);
    pthread_rwlockattr_setkind_np(&writers_first, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    for (unsigned i = 0; i < pager->config.queues; i++) {
        pager->queues[i].fd = -1;
        pthread_mutex_init(&pager->queues[i].bench_lock, NULL);
        pthread_rwlock_init(&pager->queues[i].gate, &writers_first);
    }
    pthread_rwlockattr_destroy(&writers_first);
    return 0;
}

int pager_create(const struct pager_config *config, struct pager **out, struct vmm_error *err)
{
    struct pager *pager = malloc(sizeof(*pager));
    int ret;

    if (!pager)
        return error_no_memory(err);
    *pager = (struct pager){
        .config = *config,
        .memfd = -1,
        .pagemap_fd = -1,
        .delegate_fd = -1,
        .shared_lane = PTHREAD_MUTEX_INITIALIZER,
        .source_lock = PTHREAD_MUTEX_INITIALIZER,
        .control_lock = PTHREAD_MUTEX_INITIALIZER,
        .aging_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    ret = plan_layout(pager, err);
    if (!ret)
        ret = backing_create(pager, err);
    if (!ret && (create_queues(pager) ||
                 table_create(&pager->table, config->size_bytes / pager->unit_bytes)))
        ret = error_no_memory(err);
    if (ret)
        pager_destroy(pager);
    else
        *out = pager;
    return ret;
}

static void cancel_source(struct page_source *source)
{
    if (source && source->cancel)
        source->cancel(source);
}

static void release_source(struct page_source *source)
{
    if (source && source->release)
        source->release(source);
}

static struct page_source *store_source(const struct pager *pager)
{
    struct page_store *store = pager->store;

    return store ? &store->source : NULL;
}

/* Every waiter is behind a claim or a handler, and both fail once the fetches have. */
void pager_shutdown(struct pager *pager)
{
    pager->stopped = true;
    pthread_mutex_lock(&pager->source_lock);
    cancel_source(pager->source);
    cancel_source(store_source(pager));
    pthread_mutex_unlock(&pager->source_lock);
}

void pager_destroy(struct pager *pager)
{
    if (!pager)
        return;
    pager_shutdown(pager);
    if (pager->lanes)
        queues_stop(pager);
    release_source(pager->source);
    release_source(store_source(pager));
    close_fd(&pager->delegate_fd);
    backing_destroy(pager);
    table_destroy(&pager->table);
    free(pager->capture.owed);
    free(pager->outgoing);
    free(pager->blocks);
    free(pager->queues);
    free(pager);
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

const struct pager_layout *pager_layout(const struct pager *pager)
{
    return &pager->layout;
}

int check_range(const struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    if (!pages_valid(pager, first, count))
        return error_set(err, EINVAL, "%" PRIu64 " pages from page %" PRIu64 " are not all memory",
                         count, first);
    if ((first | count) & (pager->layout.unit_pages - 1))
        return error_set(err, EINVAL, "hugetlb memory is paged only in whole huge pages");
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
    if (from == PLACE_EVICTED && to != from) {
        struct page_store *store = pager->store;

        if (store->forget)
            store->forget(store, pages_in(pager, span.first), pages_in(pager, span_length(span)));
    }
    /* Counted first, so that whoever sees the last page arrive also sees that none is absent. */
    if (from != to) {
        count_place(queue, to, span_length(span));
        count_place(queue, from, -span_length(span));
    }
    if (table_publish(&pager->table, span, to, mark)) {
        count_up(&queue->system_calls, 1);
        uffd_wake(queue->fd, address_of(pager, span.first), bytes_in(pager, span));
    }
}

uint64_t pager_absent_pages(struct pager *pager)
{
    uint64_t units = 0;

    for (unsigned i = 0; i < pager->config.queues; i++)
        units += pager->queues[i].absent_units;
    return pages_in(pager, units);
}

void pager_get_stats(struct pager *pager, struct pager_stats *stats, struct histogram *latency_ns)
{
    const struct lane *lanes = pager->lanes;

    *stats = (struct pager_stats){.absent_pages = pager_absent_pages(pager)};
    for (unsigned i = 0; i < pager->config.queues; i++) {
        const struct queue *queue = &pager->queues[i];

        stats->installed_pages += pages_in(pager, queue->installed_units);
        stats->evicted_pages += pages_in(pager, queue->evicted_units);
        stats->system_calls += queue->system_calls;
    }
    for (unsigned i = 0; lanes && i < pager->layout.lanes; i++) {
        stats->faults += lanes[i].faults;
        stats->handovers += lanes[i].handovers;
        stats->refaults += lanes[i].refaults;
        stats->refault_ns += lanes[i].refault_ns;
        if (latency_ns)
            histogram_merge(latency_ns, &lanes[i].latency_ns);
    }
}

void pager_suspend_aging(struct pager *pager, bool suspend)
{
    pthread_mutex_lock(&pager->aging_lock);
    pager->aging_suspended += suspend ? 1 : -1;
    pthread_mutex_unlock(&pager->aging_lock);
}
