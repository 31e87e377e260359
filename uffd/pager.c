/* The pager's life, and its counters. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "uffd/internal.h"

#define MAX_HANDLERS 1024
#define REFUSE_MS    20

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
    uint64_t origin = config->stripe_origin_bytes / block_bytes(pager) * pager->map.block_units;

    pager->stripe_units = div_round_up(bytes, block_bytes(pager)) * pager->map.block_units;
    pager->stripe_skew_units = align_up(origin, pager->stripe_units * config->queues) - origin;
}

static int plan_lanes(struct pager *pager, struct vmm_error *err)
{
    struct pager_config *config = &pager->config;

    if (!config->queues)
        config->queues = config->vcpus ? config->vcpus : 1;
    if (!config->readers)
        config->readers = 1;
    if ((uint64_t)config->queues * config->readers > MAX_HANDLERS)
        return error_set(err, EINVAL, "%u queues with %u readers each is more than %u handlers",
                         config->queues, config->readers, MAX_HANDLERS);
    pager->map.layout.lanes =
        config->queues * config->readers + (config->exits ? config->vcpus : 0) + MONITOR_LANES;
    plan_stripes(pager);
    return 0;
}

static int create_queues(struct pager *pager)
{
    size_t bytes = pager->config.queues * sizeof(*pager->queues);
    pthread_rwlockattr_t writers_first;

    pager->queues = aligned_alloc(CACHE_LINE_BYTES, bytes);
    pager->blocks = calloc(div_round_up(pager->map.layout.pages, pager->map.layout.huge_pages),
                           sizeof(*pager->blocks));
    if (!pager->queues || !pager->blocks)
        return -ENOMEM;
    memset(pager->queues, 0, bytes);
    pthread_rwlockattr_init(&writers_first);
    pthread_rwlockattr_setkind_np(&writers_first, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    for (unsigned i = 0; i < pager->config.queues; i++) {
        pager->queues[i].fd = -1;
        pthread_rwlock_init(&pager->queues[i].gate, &writers_first);
    }
    pthread_rwlockattr_destroy(&writers_first);
    return 0;
}

static void memory_lost(struct mapping *map, const struct vmm_error *error)
{
    pager_fail(CONTAINER_OF(map, struct pager, map), error);
}

int pager_create(const struct pager_config *config, struct pager **out, struct vmm_error *err)
{
    struct pager *pager = malloc(sizeof(*pager));
    int ret;

    if (!pager)
        return error_no_memory(err);
    *pager = (struct pager){
        .config = *config,
        .map = {backing_kinds[config->backing].ops, &pager->config, .lost = memory_lost},
        .control_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .stopping = PTHREAD_COND_INITIALIZER,
        .delegate_fd = -1,
    };
    ret = mapping_create(&pager->map, err);
    if (!ret)
        ret = plan_lanes(pager, err);
    if (!ret && (create_queues(pager) || table_create(&pager->table, pager->map.units)))
        ret = error_no_memory(err);
    if (ret)
        pager_destroy(pager);
    else
        *out = pager;
    return ret;
}

int pager_share(struct pager *pager)
{
    pager->map.shared = true;
    return pager->map.fd;
}

void pager_disown(struct pager *pager)
{
    if (pager->map.shared)
        mprotect(pager->map.layout.base, pager->config.size_bytes, PROT_NONE);
}

static void release_source(struct page_source *source)
{
    if (source && source->release)
        source->release(source);
}

void pager_destroy(struct pager *pager)
{
    if (!pager)
        return;
    pager->destroying = true;
    pager_shutdown(pager);
    thread_join(&pager->refuser);
    for (struct attachment *each = pager->top; each; each = each->below)
        thread_join(&each->finisher);
    if (pager->lanes)
        queues_stop(pager);
    for (struct attachment *each; (each = pager->top); free(each)) {
        pager->top = each->below;
        release_source(each->source);
        free(each->has);
    }
    release_source(pager->store ? &pager->store->source : NULL);
    close_fd(&pager->delegate_fd);
    mapping_destroy(&pager->map);
    table_destroy(&pager->table);
    free(pager->capture.owed);
    if (pager->outgoing)
        munmap(pager->outgoing, block_bytes(pager));
    free(pager->blocks);
    free(pager->queues);
    free(pager);
}

const struct pager_layout *pager_layout(const struct pager *pager)
{
    return &pager->map.layout;
}

uint8_t *pager_alias(struct pager *pager)
{
    return backing_check(pager->config.backing, CAN_PREFILL, NULL, NULL) ? NULL : pager->map.alias;
}

int pager_map_file(struct pager *pager, int fd, uint64_t offset, struct page_checker *checker,
                   struct vmm_error *err)
{
    int ret = backing_check(pager->config.backing, CAN_MAP | (checker ? CAN_WATCH : 0), NULL, err);

    pager->map.checker = checker;
    if (!ret)
        ret = pager->map.ops->map_file(&pager->map, fd, offset, err);
    return ret || !pager->map.ops->arm ? ret : pager_watch_start(pager, err);
}

/* Once the pager has stopped, fails every access that waits for the outside handler. */
static void refuse_delegated(void *opaque)
{
    struct pager *pager = opaque;
    const struct mapping *map = &pager->map;
    struct uffd_msg message;

    for (pager_rest(pager, -1); !pager->destroying; usleep(REFUSE_MS * 1000)) {
        while (read(pager->delegate_fd, &message, sizeof(message)) == (ssize_t)sizeof(message)) {
            uint64_t offset = message.arg.pagefault.address - (uintptr_t)map->layout.base;

            if (message.event == UFFD_EVENT_PAGEFAULT && offset < pager->config.size_bytes)
                mprotect(address_of(map, offset / map->unit_bytes), map->unit_bytes, PROT_NONE);
        }
        /* A fault that the handler has read and not served is made again, for the next round. */
        uffd_wake(pager->delegate_fd, map->layout.base, pager->config.size_bytes);
    }
}

int pager_delegate(struct pager *pager, int *uffd, struct vmm_error *err)
{
    int ret = backing_check(pager->config.backing, CAN_DELEGATE, NULL, err);

    if (ret)
        return ret;
    *uffd = pager->delegate_fd =
        uffd_open(pager->config.device_fd, O_NONBLOCK, UFFD_FEATURE_EVENT_REMOVE, NULL, err);
    if (*uffd < 0)
        return *uffd;
    ret = uffd_register(*uffd, pager->map.layout.base, pager->config.size_bytes,
                        UFFDIO_REGISTER_MODE_MISSING);
    if (ret)
        return error_code(err, ret, "cannot register guest memory with a userfaultfd");
    return thread_start(&pager->refuser, pager->config.spawner, THREAD_PAGER, "vmm-refuser",
                        refuse_delegated, pager, err);
}

uint64_t pager_resident_bytes(struct pager *pager)
{
    return pager->map.ops->resident_bytes(&pager->map);
}

int64_t pager_huge_bytes(struct pager *pager)
{
    const struct mapping *map = &pager->map;
    int64_t bytes = count_huge(map, map->layout.base, pager->config.size_bytes);

    if (bytes >= 0 && map->aside)
        bytes += count_huge(map, map->alias, pager->config.size_bytes);
    return bytes < 0 ? -1 : bytes;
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
    for (unsigned i = 0; lanes && i < pager->map.layout.lanes; i++) {
        stats->faults += lanes[i].faults;
        stats->handovers += lanes[i].handovers;
        stats->refaults += lanes[i].refaults;
        stats->refault_ns += lanes[i].refault_ns;
        if (latency_ns)
            histogram_merge(latency_ns, &lanes[i].latency_ns);
    }
}
