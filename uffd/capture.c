/* Beginning and ending a capture. owed.c says how it works. */
#include <stdlib.h>

#include "uffd/internal.h"

static int prepare(struct pager *pager, struct vmm_error *err)
{
    int ret;

    if (pager->capture.sink)
        return error_set(err, EBUSY, "guest memory is being saved already");
    ret = queues_start(pager, CAN_CAPTURE, err);
    if (ret || pager->capture.owed)
        return ret;
    pager->capture.owed = bitmap_new(pager->table.units);
    if (!pager->capture.owed)
        return error_no_memory(err);
    ret = queues_register(pager, err);
    if (ret) {
        free(pager->capture.owed);
        pager->capture.owed = NULL;
    }
    return ret;
}

int pager_capture_prepare(struct pager *pager, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&pager->control_lock);
    ret = prepare(pager, err);
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

static void owe(struct pager *pager, const uint64_t *wanted)
{
    uint64_t first = 0, count;

    if (!wanted)
        bitmap_set(pager->capture.owed, 0, pager->table.units);
    for (; wanted && (count = bitmap_next_run(wanted, &first, pager->map.layout.pages));
         first += count) {
        struct span span = span_of(pager, first, count);

        bitmap_set(pager->capture.owed, span.first, span_length(span));
    }
}

static bool block_is_owed(const struct pager *pager, uint64_t unit)
{
    struct span block = group_of(pager, unit, pager->map.block_units);

    return bitmap_find(pager->capture.owed, block.first, block.end, true) < block.end;
}

/* Whole blocks, and as many as possible in one call. */
static int protect_owed(struct pager *pager, bool protect)
{
    const struct backing *ops = pager->map.ops;
    uint64_t unit = 0, units = pager->table.units;
    int ret = 0;

    for (unsigned i = 0;
         !ret && ops->uffd_features & UFFD_FEATURE_RWP_ASYNC && i < pager->config.queues; i++)
        ret = uffd_set_async(pager->queues[i].fd, !protect);
    while (!ret && (protect || !ops->protection_arms) &&
           (unit = bitmap_find(pager->capture.owed, unit, units, true)) < units) {
        struct span run = group_of(pager, unit, pager->map.block_units);
        uint64_t limit = within_stripe(pager, (struct span){unit, units}).end;

        while (run.end < limit && block_is_owed(pager, run.end))
            run.end = group_of(pager, run.end, pager->map.block_units).end;
        ret = protect_span(pager, run, protect);
        unit = run.end;
    }
    return ret;
}

int pager_capture_begin(struct pager *pager, const uint64_t *wanted, struct page_sink *sink,
                        struct vmm_error *err)
{
    struct capture *capture = &pager->capture;
    int ret;

    pthread_mutex_lock(&pager->control_lock);
    ret = prepare(pager, err);
    if (!ret) {
        gates_close(pager);
        capture->sink = sink;
        capture->status = 0;
        capture->failing = false;
        owe(pager, wanted);
        ret = protect_owed(pager, true);
        gates_open(pager);
        if (ret)
            ret = error_code(err, ret, "cannot write-protect guest memory");
    }
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

int pager_capture_end(struct pager *pager, struct vmm_error *err)
{
    struct capture *capture = &pager->capture;
    int ret = 0;

    pthread_mutex_lock(&pager->control_lock);
    if (capture->owed) {
        gates_close(pager);
        protect_owed(pager, false);
        if (capture->sink && capture->status)
            ret = error_copy(err, &capture->error);
        capture->sink = NULL;
        free(capture->owed);
        capture->owed = NULL;
        gates_open(pager);
        /* If this fails, the handlers go on serving faults that need not have been. */
        queues_register(pager, NULL);
    }
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}
