/* The userfaultfds, their handler threads, and what memory is registered for. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "uffd/internal.h"

#define READ_BATCH 16

static unsigned handler_count(const struct pager *pager)
{
    return pager->config.queues * pager->config.readers;
}

static size_t doorbell_bytes(const struct pager *pager)
{
    return handler_count(pager) * pager->map.layout.page_bytes;
}

static size_t stage_bytes(const struct pager *pager)
{
    return pager->map.layout.lanes * block_bytes(pager);
}

/*
 * A handler sleeps in read(), which spares each fault a poll(). Only a fault can end that sleep, so
 * each handler has a doorbell: a page outside the guest whose fault tells one reader to leave.
 */
static uint8_t *doorbell(const struct pager *pager, unsigned queue, unsigned reader)
{
    return pager->doorbells +
           (queue * pager->config.readers + reader) * pager->map.layout.page_bytes;
}

/* Returns whether the handler is to leave. A doorbell can ring twice, but is filled only once. */
static bool serve_message(struct lane *lane, const struct uffd_msg *message)
{
    struct pager *pager = lane->pager;
    uint64_t address = message->arg.pagefault.address;
    uint64_t offset = address - (uintptr_t)pager->map.layout.base;

    if (offset < pager->config.size_bytes) {
        fault_serve(lane, offset / pager->map.unit_bytes, message->arg.pagefault.flags);
        return false;
    }
    return uffd_fill(lane->queue->fd, FILL_ZERO,
                     pager->doorbells + (address - (uintptr_t)pager->doorbells), NULL,
                     pager->map.layout.page_bytes) > 0;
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
    free(lanes);
}

void queues_stop(struct pager *pager)
{
    stop_lanes(pager, atomic_exchange(&pager->lanes, NULL));
}

static int open_queue(struct pager *pager, unsigned index, struct vmm_error *err)
{
    int fd = uffd_open(pager->config.device_fd, 0, pager->map.ops->uffd_features, NULL, err);
    int ret;

    if (fd < 0)
        return fd;
    pager->queues[index].fd = fd;
    ret = uffd_register(fd, doorbell(pager, index, 0),
                        pager->config.readers * pager->map.layout.page_bytes,
                        UFFDIO_REGISTER_MODE_MISSING);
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
    size_t bytes = pager->map.layout.lanes * sizeof(struct lane);
    struct lane *lanes;

    pager->doorbells = map_aligned(&pager->map, doorbell_bytes(pager), MADV_NOHUGEPAGE);
    pager->stages = map_aligned(&pager->map, 2 * stage_bytes(pager), MADV_NOHUGEPAGE);
    lanes = pager->doorbells && pager->stages ? aligned_alloc(CACHE_LINE_BYTES, bytes) : NULL;
    if (!lanes)
        return NULL;
    memset(lanes, 0, bytes);
    madvise(pager->stages, stage_bytes(pager), MADV_HUGEPAGE);
    for (unsigned i = 0; i < pager->map.layout.lanes; i++) {
        lanes[i].pager = pager;
        lanes[i].index = i;
        pthread_mutex_init(&lanes[i].lock, NULL);
        lanes[i].huge = pager->stages + i * block_bytes(pager);
        lanes[i].small = lanes[i].huge + stage_bytes(pager);
    }
    return lanes;
}

static int start_lanes(struct pager *pager, struct vmm_error *err)
{
    struct lane *lanes = create_lanes(pager);
    int ret = lanes ? 0 : error_no_memory(err);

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

int queues_start(struct pager *pager, unsigned needs, struct vmm_error *err)
{
    int ret = pager->stopped ? error_stopped(err)
                             : backing_check(pager->config.backing, needs, NULL, err);

    if (!ret && !pager->lanes)
        ret = pager_probe(pager->config.device_fd, &pager->features, err);
    if (!ret)
        ret = backing_check(pager->config.backing, needs, &pager->features, err);
    /* Besides aging: taking a hole for a page would make a thread fault on its own claim. */
    if (!ret && pager->map.pagemap_fd < 0 &&
        needs & (pager->map.ops->zero_page ? CAN_WATCH | CAN_CAPTURE | CAN_EVICT : CAN_WATCH))
        ret = error_set(err, ENOTSUP, "/proc/self/pagemap cannot be read; mount /proc");
    return ret || pager->lanes ? ret : start_lanes(pager, err);
}

static unsigned modes_needed(const struct pager *pager)
{
    unsigned modes = 0, protection = pager->map.ops->protection_mode;

    /* Such a backing starts with all of memory protected, and registers by itself from then on. */
    if (!protection)
        return UFFDIO_REGISTER_MODE_MISSING;
    for (const struct attachment *each = pager->top; each; each = each->below)
        if (each->source)
            modes |=
                UFFDIO_REGISTER_MODE_MISSING | (pager->prefilled ? UFFDIO_REGISTER_MODE_MINOR : 0);
    /* A hole cannot be protected, so a write to one must be caught as a missing page. */
    if (pager->store || pager->capture.owed)
        modes |= UFFDIO_REGISTER_MODE_MISSING | protection;
    /* On shared memory this turns fault-around off, which would map pages that nobody touched. */
    if (pager->map.watched)
        modes |= protection | (pager->map.aside ? UFFDIO_REGISTER_MODE_MISSING : 0);
    return modes;
}

static int register_stripes(struct pager *pager, unsigned modes)
{
    struct span rest = {0, pager->table.units};
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        struct span stripe = within_stripe(pager, rest);

        ret =
            uffd_register(queue_of(pager, stripe.first)->fd, address_of(&pager->map, stripe.first),
                          bytes_in(&pager->map, stripe), modes);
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
    /*
     * The kernel drops a mode only by way of none at all, when absent pages would read as zeros
     * and protected ones would look used.
     */
    if (modes & UFFDIO_REGISTER_MODE_MISSING || (modes && pager->map.ops->protection_arms))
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
