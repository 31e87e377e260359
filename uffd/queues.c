/* The userfaultfds, their handler threads, and what memory is registered for. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "uffd/internal.h"

#define READ_BATCH 16

static unsigned handler_count(const struct pager *pager)
{
    return pager->config.queues * pager->config.readers;
}

static size_t doorbell_bytes(const struct pager *pager)
{
    return handler_count(pager) * pager->layout.page_bytes;
}

static size_t stage_bytes(const struct pager *pager)
{
    return pager->layout.lanes * block_bytes(pager);
}

/*
 * A handler sleeps in read(), which spares each fault a poll(). Only a fault can end that sleep, so
 * each handler has a doorbell: a page outside the guest whose fault tells one reader to leave.
 */
static uint8_t *doorbell(const struct pager *pager, unsigned queue, unsigned reader)
{
    return pager->doorbells + (queue * pager->config.readers + reader) * pager->layout.page_bytes;
}

/* Returns whether the handler is to leave. A doorbell can ring twice, but is filled only once. */
static bool serve_message(struct lane *lane, const struct uffd_msg *message)
{
    struct pager *pager = lane->pager;
    uint64_t address = message->arg.pagefault.address;
    uint64_t offset = address - (uintptr_t)pager->layout.base;

    if (offset < pager->config.size_bytes) {
        fault_serve(lane, offset / pager->unit_bytes, message->arg.pagefault.flags);
        return false;
    }
    return uffd_fill(lane->queue->fd, FILL_ZERO,
                     pager->doorbells + (address - (uintptr_t)pager->doorbells), NULL,
                     pager->layout.page_bytes) > 0;
}

static void handler_main(void *opaque)
{
    struct lane *lane = opaque;
    struct uffd_msg messages[READ_BATCH];
    /* A batch would keep faults from the queue's other readers. */
    size_t room = lane->pager->config.readers > 1 ? sizeof(messages[0]) : sizeof(messages);
    bool leave = false;

    while (!leave) {
        ssize_t got = read(lane->queue->fd, messages, room);

        count_up(&lane->queue->system_calls, 1);
        for (ssize_t i = 0; i < got / (ssize_t)sizeof(messages[0]); i++)
            leave |= serve_message(lane, &messages[i]);
    }
}

static void stop_lanes(struct pager *pager, struct lane *lanes)
{
    for (unsigned i = 0; i < pager->config.queues; i++)
        while (pager->queues[i].readers)
            (void)*(volatile uint8_t *)doorbell(pager, i, --pager->queues[i].readers);
    for (unsigned i = 0; lanes && i < handler_count(pager); i++)
        thread_join(&lanes[i].thread);
    for (unsigned i = 0; i < pager->config.queues; i++)
        close_fd(&pager->queues[i].fd);
    if (pager->doorbells)
        munmap(pager->doorbells, doorbell_bytes(pager));
    if (pager->stages)
        munmap(pager->stages, 2 * stage_bytes(pager));
    pager->doorbells = pager->stages = NULL;
    rwp_close_benches(pager);
    free(lanes);
}

void queues_stop(struct pager *pager)
{
    stop_lanes(pager, atomic_exchange(&pager->lanes, NULL));
}

static int open_queue(struct pager *pager, unsigned index, struct vmm_error *err)
{
    uint64_t features = pager->rwp ? UFFD_FEATURE_RWP | UFFD_FEATURE_RWP_ASYNC : 0;
    int fd = uffd_open(pager->config.device_fd, 0, features, NULL, err);
    int ret;

    if (fd < 0)
        return fd;
    pager->queues[index].fd = fd;
    ret = uffd_register(fd, doorbell(pager, index, 0),
                        pager->config.readers * pager->layout.page_bytes,
                        UFFDIO_REGISTER_MODE_MISSING);
    if (!ret && pager->rwp)
        ret = rwp_open_bench(pager, &pager->queues[index]);
    return ret ? error_code(err, ret, "cannot register memory with a userfaultfd") : 0;
}

static int start_handler(struct pager *pager, struct lane *lane, struct vmm_error *err)
{
    const struct pager_config *config = &pager->config;
    unsigned queue = lane->index / config->readers;
    char name[32];
    int ret;

    lane->queue = &pager->queues[queue];
    (void)snprintf(name, sizeof(name), "vmm-pager%u", lane->index);
    ret = thread_start(&lane->thread, config->spawner, THREAD_PAGER, name, handler_main, lane, err);
    if (ret)
        return ret;
    lane->queue->readers++;
    return config->pin_count
               ? thread_pin(&lane->thread, config->pin_cpus[queue % config->pin_count], err)
               : 0;
}

static struct lane *create_lanes(struct pager *pager)
{
    size_t bytes = pager->layout.lanes * sizeof(struct lane);
    struct lane *lanes;

    pager->doorbells = map_aligned(pager, doorbell_bytes(pager), MADV_NOHUGEPAGE);
    pager->stages = map_aligned(pager, 2 * stage_bytes(pager), MADV_NOHUGEPAGE);
    lanes = pager->doorbells && pager->stages ? aligned_alloc(CACHE_LINE_BYTES, bytes) : NULL;
    if (!lanes)
        return NULL;
    memset(lanes, 0, bytes);
    madvise(pager->stages, stage_bytes(pager), MADV_HUGEPAGE);
    for (unsigned i = 0; i < pager->layout.lanes; i++) {
        lanes[i].pager = pager;
        lanes[i].index = i;
        lanes[i].huge = pager->stages + i * block_bytes(pager);
        lanes[i].small = lanes[i].huge + stage_bytes(pager);
    }
    return lanes;
}

static int check_own_memory(const struct pager *pager, struct vmm_error *err)
{
    if (pager->file_mapped)
        return error_set(err, ENOTSUP, "guest memory is a mapped file, which cannot be paged");
    if (pager->delegate_fd >= 0)
        return error_set(err, ENOTSUP, "guest memory belongs to an outside page-fault handler");
    return 0;
}

int queues_start(struct pager *pager, struct vmm_error *err)
{
    int ret = check_own_memory(pager, err);
    struct lane *lanes;

    if (ret || pager->lanes)
        return ret;
    ret = pager_probe(pager->config.device_fd, &pager->features, err);
    if (ret)
        return ret;
    pager->rwp = pager->config.watch && pager->config.backing == PAGER_ANON && pager->features.rwp;
    lanes = create_lanes(pager);
    ret = lanes ? 0 : error_no_memory(err);
    for (unsigned i = 0; !ret && i < pager->config.queues; i++)
        ret = open_queue(pager, i, err);
    for (unsigned i = 0; !ret && i < handler_count(pager); i++)
        ret = start_handler(pager, &lanes[i], err);
    if (ret)
        stop_lanes(pager, lanes);
    else
        pager->lanes = lanes;
    return ret;
}

int protection_start(struct pager *pager, struct vmm_error *err)
{
    int ret = queues_start(pager, err);

    if (ret)
        return ret;
    if (!pager->features.write_protect)
        return error_set(err, ENOTSUP, "this kernel's userfaultfd cannot write-protect memory");
    /* Taking a hole for a page would make a thread fault on its own claim. */
    if (!pager->alias && pager->pagemap_fd < 0)
        return error_set(err, ENOTSUP, "write protection needs /proc/self/pagemap; mount /proc");
    return 0;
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

static unsigned modes_needed(const struct pager *pager)
{
    const struct page_source *source = pager->source;
    unsigned modes = 0,
             protection = pager->rwp ? UFFDIO_REGISTER_MODE_RWP : UFFDIO_REGISTER_MODE_WP;

    if (source)
        modes |=
            UFFDIO_REGISTER_MODE_MISSING | (source->prefilled ? UFFDIO_REGISTER_MODE_MINOR : 0);
    /* A hole cannot be protected, so a write to one must be caught as a missing page. */
    if (pager->store || pager->capture.owed)
        modes |= UFFDIO_REGISTER_MODE_MISSING | protection;
    /* On shared memory this turns fault-around off, which would map pages that nobody touched. */
    if (pager->watching)
        modes |= protection;
    return modes;
}

static int register_stripes(struct pager *pager, unsigned modes)
{
    struct span rest = {0, pager->table.units};
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        struct span stripe = within_stripe(pager, rest);

        ret = uffd_register(queue_of(pager, stripe.first)->fd, address_of(pager, stripe.first),
                            bytes_in(pager, stripe), modes);
        rest.first = stripe.end;
    }
    if (!ret)
        pager->modes = modes;
    return ret;
}

int queues_register(struct pager *pager, struct vmm_error *err)
{
    unsigned modes = modes_needed(pager);
    int ret = 0;

    gates_close(pager);
    /* The kernel drops a mode only by way of none at all, when absent pages would read as zeros. */
    if (modes & UFFDIO_REGISTER_MODE_MISSING)
        modes |= pager->modes;
    if (pager->modes & ~modes)
        ret = register_stripes(pager, 0);
    if (!ret && modes != pager->modes)
        ret = register_stripes(pager, modes);
    /* With nothing left to fetch, no lane is using its buffers. */
    if (!(modes & UFFDIO_REGISTER_MODE_MISSING))
        madvise(pager->stages, 2 * stage_bytes(pager), MADV_DONTNEED);
    gates_open(pager);
    return ret ? error_code(err, ret, "cannot register guest memory with a userfaultfd") : 0;
}

int pager_delegate(struct pager *pager, int *uffd, struct vmm_error *err)
{
    int fd, ret = check_own_memory(pager, err);

    if (ret)
        return ret;
    if (pager->lanes)
        return error_set(
            err, EBUSY,
            "guest memory is being paged or aged, so an outside handler cannot serve it");
    fd = uffd_open(pager->config.device_fd, O_NONBLOCK, UFFD_FEATURE_EVENT_REMOVE, NULL, err);
    if (fd < 0)
        return fd;
    ret = uffd_register(fd, pager->layout.base, pager->config.size_bytes,
                        UFFDIO_REGISTER_MODE_MISSING);
    if (ret) {
        close(fd);
        return error_code(err, ret, "cannot register guest memory with a userfaultfd");
    }
    *uffd = pager->delegate_fd = fd;
    return 0;
}

void pager_refuse_delegated(struct pager *pager)
{
    struct uffd_msg message;

    if (pager->delegate_fd < 0)
        return;
    while (read(pager->delegate_fd, &message, sizeof(message)) == (ssize_t)sizeof(message)) {
        uint64_t offset = message.arg.pagefault.address - (uintptr_t)pager->layout.base;

        if (message.event == UFFD_EVENT_PAGEFAULT && offset < pager->config.size_bytes)
            mprotect(address_of(pager, offset / pager->unit_bytes), pager->unit_bytes, PROT_NONE);
    }
    /* A fault that the handler has read and not served is made again, for the next call to see. */
    uffd_wake(pager->delegate_fd, pager->layout.base, pager->config.size_bytes);
}
