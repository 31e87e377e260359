/*
 * Capturing an instant. Each wanted unit is owed to the sink, and whoever claims it in order to
 * change it, map it or unprotect it pays first. Pages that are here are write-protected, holes and
 * pages that are elsewhere fault as missing, and a discard settles before it drops anything.
 */
#include <stdlib.h>

#include "uffd/internal.h"

bool capture_owes(const struct pager *pager, struct span span)
{
    return pager->capture.sink &&
           bitmap_find(pager->capture.owed, span.first, span.end, true) < span.end;
}

static void note_failure(struct capture *capture, int code, const struct vmm_error *error)
{
    if (atomic_exchange(&capture->failing, true))
        return;
    capture->error = *error;
    capture->error.code = error_negative(code);
    capture->status = capture->error.code;
}

void capture_save(struct pager *pager, struct span span, const uint8_t *data)
{
    struct capture *capture = &pager->capture;
    uint64_t unit = span.first, count;

    for (; capture->sink && (count = bitmap_next_run(capture->owed, &unit, span.end));
         unit += count) {
        const uint8_t *from = data ? data + (unit - span.first) * pager->unit_bytes : NULL;
        struct vmm_error error = {0};
        int ret = capture->failing ? 0
                                   : capture->sink->save(capture->sink, pages_in(pager, unit),
                                                         pages_in(pager, count), from, &error);

        if (ret)
            note_failure(capture, ret, &error);
        bitmap_clear(capture->owed, unit, count);
    }
}

/* Only what is owed is taken out, since a device may have pinned the rest. */
static void save_from_bench(struct pager *pager, struct span span)
{
    struct capture *capture = &pager->capture;
    uint64_t unit = span.first, count;

    while ((count = bitmap_next_run(capture->owed, &unit, span.end))) {
        struct span run = {unit, unit + count};
        const uint8_t *data = rwp_take_out(pager, &run);
        struct vmm_error error;

        capture_save(pager, run, data);
        rwp_finish(pager, run, true);
        if (span_length(run))
            continue;
        note_failure(capture,
                     error_set(&error, EBUSY, "the kernel has pinned guest memory; try again"),
                     &error);
        bitmap_clear(capture->owed, unit, count);
    }
}

void capture_save_in_place(struct pager *pager, struct span span)
{
    uint64_t data[BLOCK_MAP_WORDS], count = span_length(span);

    if (!capture_owes(pager, span))
        return;
    backing_find_data(pager, span, data);
    for (uint64_t i = 0, end; i < count; i = end) {
        bool resident = bitmap_test(data, i);

        end = bitmap_find(data, i, count, !resident);
        struct span run = {span.first + i, span.first + end};
        if (resident && pager->rwp)
            save_from_bench(pager, run);
        else
            capture_save(pager, run, resident ? backing_view(pager, run.first) : NULL);
    }
    backing_end_view(pager, span);
}

/* These two settle what they can claim at the start of `*span`, and cut `*span` to that. */
static void settle_here(struct pager *pager, struct span *span)
{
    struct queue *queue = queue_of(pager, span->first);

    *span = table_claim(&pager->table, span->first, *span, (struct claim){.place = PLACE_HERE});
    if (!span_length(*span))
        return;
    pthread_rwlock_rdlock(&queue->gate);
    capture_save_in_place(pager, *span);
    protect_span(pager, *span, false);
    pthread_rwlock_unlock(&queue->gate);
    publish(pager, *span, PLACE_HERE, PLACE_HERE, 0);
}

static void save_fetched(struct pager *pager, struct span span, uint8_t *data, const uint64_t *zero)
{
    uint64_t count = span_length(span);

    if (pager->layout.unit_pages > 1) {
        install_write_zeros(pager, &(struct delivery){.span = span, .data = data, .zero = zero});
        capture_save(pager, span, data);
        return;
    }
    for (uint64_t i = 0, end; i < count; i = end) {
        bool zeros = bitmap_test(zero, i);

        end = bitmap_find(zero, i, count, !zeros);
        capture_save(pager, (struct span){span.first + i, span.first + end},
                     zeros ? NULL : data + i * pager->unit_bytes);
    }
}

static int settle_elsewhere(struct pager *pager, struct span *span, enum place place,
                            struct vmm_error *err)
{
    struct queue *queue = queue_of(pager, span->first);
    struct lane *lane = shared_lane(pager);
    uint64_t zero[BLOCK_MAP_WORDS];
    int ret = 0;

    pthread_mutex_lock(&pager->shared_lane);
    *span = table_claim(&pager->table, span->first, *span, (struct claim){.place = place});
    if (span_length(*span)) {
        ret = fault_fetch(lane, *span, place, NULL, lane->small, zero, err);
        if (!ret) {
            bool in_file = place == PLACE_ABSENT && pager->source->prefilled;

            pthread_rwlock_rdlock(&queue->gate);
            save_fetched(pager, *span,
                         in_file ? pager->alias + span->first * pager->unit_bytes : lane->small,
                         zero);
            pthread_rwlock_unlock(&queue->gate);
        }
        publish(pager, *span, place, place, 0);
    }
    pthread_mutex_unlock(&pager->shared_lane);
    return ret;
}

/* Narrows a span within one block to reach from its first owed unit to its last, or to nothing. */
static struct span find_owed(struct pager *pager, struct span span)
{
    struct queue *queue = queue_of(pager, span.first);
    struct span owed = {span.end, span.end};

    pthread_rwlock_rdlock(&queue->gate);
    if (capture_owes(pager, span)) {
        owed.first = bitmap_find(pager->capture.owed, span.first, span.end, true);
        while (owed.end > owed.first && !bitmap_test(pager->capture.owed, owed.end - 1))
            owed.end--;
    }
    pthread_rwlock_unlock(&queue->gate);
    return owed;
}

int capture_settle(struct pager *pager, struct span rest, struct vmm_error *err)
{
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        struct span block = within_block(pager, rest), part = find_owed(pager, block);

        if (span_length(part)) {
            enum place place = place_of(table_load(&pager->table, part.first));

            /* Unprotecting part of a huge page would split it. */
            if (place == PLACE_HERE &&
                table_run_end(&pager->table, block, UNIT_PLACE | UNIT_CLAIMED, PLACE_HERE) ==
                    block.end)
                part = block;
            if (place == PLACE_HERE)
                settle_here(pager, &part);
            else
                ret = settle_elsewhere(pager, &part, place, err);
            if (!span_length(part))
                table_wait(&pager->table, part.first);
        }
        rest.first = part.end;
    }
    return ret;
}

static int prepare(struct pager *pager, struct vmm_error *err)
{
    int ret;

    if (pager->capture.sink)
        return error_set(err, EBUSY, "guest memory is being saved already");
    ret = protection_start(pager, err);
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
    for (; wanted && (count = bitmap_next_run(wanted, &first, pager->layout.pages));
         first += count) {
        struct span span = span_of(pager, first, count);

        bitmap_set(pager->capture.owed, span.first, span_length(span));
    }
}

/* Whole blocks, and as many as possible in one call. */
static int protect_owed(struct pager *pager, bool protect)
{
    const uint64_t *owed = pager->capture.owed;
    uint64_t unit = 0, units = pager->table.units;
    int ret = 0;

    while (!ret && (unit = bitmap_find(owed, unit, units, true)) < units) {
        struct span run = group_of(pager, unit, pager->block_units);
        uint64_t limit = within_stripe(pager, (struct span){unit, units}).end;

        while (run.end < limit && capture_owes(pager, group_of(pager, run.end, pager->block_units)))
            run.end = group_of(pager, run.end, pager->block_units).end;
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

    /* An eviction that is under way would lift the protection again. */
    pthread_mutex_lock(&pager->aging_lock);
    pthread_mutex_lock(&pager->control_lock);
    ret = prepare(pager, err);
    if (!ret) {
        gates_close(pager);
        capture->sink = sink;
        capture->status = 0;
        capture->failing = false;
        owe(pager, wanted);
        ret = rwp_ask_handlers(pager, true);
        if (!ret)
            ret = protect_owed(pager, true);
        gates_open(pager);
        if (ret)
            ret = error_code(err, ret, "cannot write-protect guest memory");
    }
    pthread_mutex_unlock(&pager->control_lock);
    pthread_mutex_unlock(&pager->aging_lock);
    return ret;
}

int pager_capture_flush(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = pages_valid(pager, first, count) ? 0 : check_range(pager, first, count, err);

    if (!ret && !pager->capture.status)
        ret = capture_settle(pager, span_of(pager, first, count), err);
    return !ret && pager->capture.status ? error_copy(err, &pager->capture.error) : ret;
}

int pager_capture_end(struct pager *pager, struct vmm_error *err)
{
    struct capture *capture = &pager->capture;
    int ret = 0;

    pthread_mutex_lock(&pager->aging_lock);
    pthread_mutex_lock(&pager->control_lock);
    if (capture->owed) {
        gates_close(pager);
        protect_owed(pager, false);
        rwp_ask_handlers(pager, false);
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
    pthread_mutex_unlock(&pager->aging_lock);
    return ret;
}
