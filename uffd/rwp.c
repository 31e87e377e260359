/*
 * Anonymous memory that is watched with read-write protection. The kernel lifts that protection by
 * itself, except during a capture, when it asks a handler as it would for write protection.
 *
 * Write protection proper cannot be had: the kernel changes from one kind to the other only through
 * an unregistered moment, in which evicted pages would read as zeros. A protected page cannot be
 * read either. So pages that must keep still are moved out to the queue's bench and read there,
 * while whoever touches the hole waits for the claim to end.
 */
#include <sys/mman.h>

#include "uffd/internal.h"

static uint8_t *bench_of(const struct pager *pager, const struct queue *queue)
{
    return pager->benches + (size_t)(queue - pager->queues) * block_bytes(pager);
}

int rwp_open_bench(struct pager *pager, struct queue *queue)
{
    if (!pager->benches)
        pager->benches =
            map_aligned(pager, pager->config.queues * block_bytes(pager), MADV_NOHUGEPAGE);
    if (!pager->benches)
        return -ENOMEM;
    /* Pages move only into registered memory. Nothing ever touches its holes. */
    return uffd_register(queue->fd, bench_of(pager, queue), block_bytes(pager),
                         UFFDIO_REGISTER_MODE_MISSING);
}

void rwp_close_benches(struct pager *pager)
{
    if (pager->benches)
        munmap(pager->benches, pager->config.queues * block_bytes(pager));
    pager->benches = NULL;
}

int rwp_ask_handlers(struct pager *pager, bool ask)
{
    int ret = 0;

    for (unsigned i = 0; pager->rwp && !ret && i < pager->config.queues; i++)
        ret = uffd_set_async(pager->queues[i].fd, !ask);
    return ret;
}

const uint8_t *rwp_take_out(struct pager *pager, struct span *span)
{
    struct queue *queue = queue_of(pager, span->first);
    int64_t done;

    pthread_mutex_lock(&queue->bench_lock);
    pager->evictions++;
    do
        done = uffd_fill(queue->fd, FILL_MOVE, bench_of(pager, queue),
                         address_of(pager, span->first), bytes_in(pager, *span));
    while (done == -EAGAIN);
    span->end = span->first + (done > 0 ? (uint64_t)done / pager->unit_bytes : 0);
    return bench_of(pager, queue);
}

void rwp_finish(struct pager *pager, struct span span, bool put_back)
{
    struct queue *queue = queue_of(pager, span.first);
    uint8_t *bench = bench_of(pager, queue);
    struct span rest = span;
    struct vmm_error error;
    int ret = 0;

    if (put_back && install_fill(pager, FILL_MOVE, &rest, bench))
        ret = install_fill(pager, FILL_COPY, &rest,
                           bench + (rest.first - span.first) * pager->unit_bytes);
    if (ret) {
        error_write_errno(&error, ret, "cannot put a page back into guest memory");
        pager_fail(pager, &error);
        mprotect(address_of(pager, rest.first), bytes_in(pager, rest), PROT_NONE);
    }
    madvise(bench, bytes_in(pager, span), MADV_DONTNEED);
    pthread_mutex_unlock(&queue->bench_lock);
}
