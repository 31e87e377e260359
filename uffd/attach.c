/* A source's life: attaching it, making pages absent, finishing it and letting it go. */
#include <stdlib.h>

#include "uffd/internal.h"

/* How often a finisher that is not pulling looks at what is left. */
#define FINISH_POLL_MS 500

/* In exit mode, so that a vCPU leaves KVM_RUN with the address instead of waiting in the kernel. */
static int mark_absent(struct pager *pager, struct span rest, struct vmm_error *err)
{
    while (pager->config.exits && rest.first < rest.end) {
        struct span part = within_block(pager, rest);
        int ret = install_fill(pager, FILL_POISON, &part, NULL);

        if (ret)
            return error_code(err, ret, "cannot mark guest memory as absent");
        rest.first = part.end;
    }
    return 0;
}

static int drop(struct pager *pager, struct span span, struct vmm_error *err)
{
    int ret = pager->prefilled ? drop_entries(&pager->map, span) : drop_span(pager, span);

    return ret ? error_code(err, ret, "cannot drop guest memory") : 0;
}

static int make_absent(struct pager *pager, struct span rest, struct vmm_error *err)
{
    uint64_t *has = pager->top->has;
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        uint32_t word = table_load(&pager->table, rest.first);
        struct claim unheld = {place_of(word), .refuse = UNIT_HOLDS};

        if (word & UNIT_HOLDS)
            return error_set(err, EBUSY, "guest memory that is in use cannot be replaced");
        if (word & UNIT_CLAIMED) {
            table_wait(&pager->table, rest.first);
            continue;
        }
        if (unheld.place == PLACE_ABSENT && !has) {
            rest.first++;
            continue;
        }
        struct span got = table_claim(&pager->table, rest.first, within_block(pager, rest), unheld);
        if (!span_length(got))
            continue;
        ret = drop(pager, got, err);
        enum place now = ret ? unheld.place : PLACE_ABSENT;
        if (!ret && has)
            bitmap_set(has, got.first, span_length(got));
        if (!ret)
            ret = mark_absent(pager, got, err);
        block_of(pager, got.first)->faults = 0;
        publish(pager, got, unheld.place, now, 0);
        rest.first = got.end;
    }
    return ret;
}

static int make_all_absent(struct pager *pager, struct vmm_error *err)
{
    struct span all = {0, pager->table.units};
    int ret;

    if (!table_start_as(&pager->table, PLACE_ABSENT))
        return make_absent(pager, all, err);
    pager->queues[0].absent_units += all.end;
    ret = drop(pager, all, err);
    return ret ? ret : mark_absent(pager, all, err);
}

static int invalidate(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = check_range(pager, first, count, err);

    return ret ? ret : make_absent(pager, span_of(pager, first, count), err);
}

/* Notes a change to the stack, which the caller made with every gate closed. Opens them. */
static int restack(struct pager *pager, struct vmm_error *err)
{
    struct page_source *sole = NULL;
    unsigned count = 0;

    for (struct attachment *each = pager->top; each; each = each->below)
        if (each->source && !count++)
            sole = each->source;
    pager->sole = count == 1 ? sole : NULL;
    pager->prefilled = sole && sole->prefilled;
    pthread_mutex_unlock(&pager->lock);
    gates_open(pager);
    return queues_register(pager, err);
}

static void lock_stack(struct pager *pager)
{
    gates_close(pager);
    pthread_mutex_lock(&pager->lock);
}

/* With NULL, the topmost that has a source. */
static struct attachment *find_attachment(struct pager *pager, const struct page_source *source)
{
    struct attachment *each = pager->top;

    while (each && (!each->source || (source && each->source != source)))
        each = each->below;
    return each;
}

static int take_off(struct attachment *attachment, struct vmm_error *err)
{
    lock_stack(attachment->pager);
    attachment->source = NULL;
    free(attachment->has);
    attachment->has = NULL;
    return restack(attachment->pager, err);
}

static int attach(struct pager *pager, struct page_source *source, const uint64_t *absent,
                  struct vmm_error *err)
{
    bool stacked = find_attachment(pager, NULL) != NULL;
    struct attachment *top;
    int ret;

    if (pager->capture.owed || (stacked && (source->prefilled || pager->prefilled)))
        return error_set(err, EBUSY, "guest memory is still being fetched or saved");
    top = calloc(1, sizeof(*top));
    if (!top || (stacked && !(top->has = bitmap_new(pager->table.units)))) {
        free(top);
        return error_no_memory(err);
    }
    *top = (struct attachment){pager, pager->top, source, .has = top->has};
    lock_stack(pager);
    pager->top = top;
    ret = restack(pager, err);
    if (!ret && !absent)
        ret = make_all_absent(pager, err);
    for (uint64_t first = 0, count;
         !ret && absent && (count = bitmap_next_run(absent, &first, pager->map.layout.pages));
         first += count)
        ret = invalidate(pager, first, count, err);
    /* The source stays the caller's, so whatever was dropped is gone for good. */
    if (ret && pager_absent_pages(pager))
        pager->stopped = true;
    if (ret)
        take_off(top, NULL);
    return ret;
}

int pager_attach(struct pager *pager, struct page_source *source, const uint64_t *absent,
                 struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&pager->control_lock);
    ret = queues_start(pager,
                       CAN_FETCH | (pager->config.exits ? CAN_EXIT : 0) |
                           (source->prefilled ? CAN_PREFILL : 0),
                       err);
    if (!ret)
        ret = attach(pager, source, absent, err);
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

int pager_invalidate(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    if (!pager->top || !pager->top->source)
        return error_set(err, EINVAL, "pages cannot be made absent without a source");
    return invalidate(pager, first, count, err);
}

/* The first run from `unit` on, within one block, that a source has yet to deliver; or none. */
static struct span next_absent(struct pager *pager, const struct page_source *source, uint64_t unit)
{
    while (unit < pager->table.units && pager_absent_pages(pager)) {
        struct span run = within_block(pager, (struct span){unit, pager->table.units});

        while (run.first < run.end &&
               place_of(table_load(&pager->table, run.first)) != PLACE_ABSENT)
            run.first++;
        run.end = table_run_end(&pager->table, run, UNIT_PLACE, PLACE_ABSENT);
        if (span_length(run) && source_of(pager, PLACE_ABSENT, &run) == source)
            return run;
        unit = run.end;
    }
    return (struct span){pager->table.units, pager->table.units};
}

int pager_detach(struct pager *pager, struct page_source *source, struct vmm_error *err)
{
    struct attachment *attachment;
    int ret = 0;

    /* A page is in use a moment before its install ends, which this waits for. */
    gates_close(pager);
    gates_open(pager);
    if (span_length(next_absent(pager, source, 0)))
        return error_set(err, EBUSY, "part of the guest's memory has not arrived");
    pthread_mutex_lock(&pager->control_lock);
    attachment = find_attachment(pager, source);
    if (attachment)
        ret = take_off(attachment, err);
    pthread_mutex_unlock(&pager->control_lock);
    if (attachment && source->release)
        source->release(source);
    return ret;
}

/* Moves `*unit` over the holes that are left. True if there is nothing else. */
static bool only_holes_left(struct pager *pager, struct page_source *source, uint64_t *unit)
{
    for (struct span run; span_length(run = next_absent(pager, source, *unit)); *unit = run.end)
        if (pager->stopped || !source->is_hole ||
            !source->is_hole(source, pages_in(pager, run.first), pages_in(pager, span_length(run))))
            return false;
    return true;
}

/* It fetches without a claim, so that a fault on the same page need not wait. */
static int drain(struct pager *pager, struct page_stage *stage, struct vmm_error *err)
{
    struct page_fetch fetch = {.lane = pager->map.layout.lanes + pager->bulk_lanes++,
                               .data = stage->data,
                               .zero = stage->zero};
    uint64_t pulled = 0, holes = 0;
    struct span run;
    int ret = 0;

    while (!ret) {
        if (!stage->source->pull && !only_holes_left(pager, stage->source, &holes)) {
            ret = pager_rest(pager, FINISH_POLL_MS) ? 0 : error_stopped(err);
            continue;
        }
        run = next_absent(pager, stage->source, pulled);
        if (!span_length(run))
            break;
        /* A page that a fault is fetching is skipped, and found again until it has come. */
        pulled = run.first;
        table_wait(&pager->table, pulled);
        ret = fetch_span(pager, run, PLACE_ABSENT, &fetch, err);
        if (!ret)
            ret = pager_install(pager, stage, pages_in(pager, run.first),
                                pages_in(pager, span_length(run)), err);
    }
    return ret;
}

static void finish(void *opaque)
{
    struct attachment *attachment = opaque;
    struct page_source *source = attachment->source;
    struct pager *pager = attachment->pager;
    struct page_stage stage;
    struct vmm_error error;
    int ret = pager_stage_create(pager, source, &stage, &error);

    if (!ret)
        ret = drain(pager, &stage, &error);
    pager_stage_destroy(pager, &stage);
    if (!ret)
        ret = pager_detach(pager, source, &error);
    if (ret && !pager->stopped)
        log_warning(pager->config.log, "the rest of memory is not loaded ahead of need: %s",
                    error.message);
    for (uint64_t unit = 0; !ret && !pager->stopped && unit < pager->table.units;
         unit += pager->map.block_units)
        install_mend(pager, group_of(pager, unit, pager->map.block_units));
}

int pager_finish(struct pager *pager, struct page_source *source, struct vmm_error *err)
{
    struct attachment *attachment;
    int ret = 0;

    pthread_mutex_lock(&pager->control_lock);
    attachment = find_attachment(pager, source);
    if (attachment)
        ret = thread_start(&attachment->finisher, pager->config.spawner, THREAD_PAGER, "vmm-finish",
                           finish, attachment, err);
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

void pager_absent_bitmap(struct pager *pager, uint64_t *absent)
{
    struct span rest = {0, pager->table.units};

    /* The guest can write to a page that has been put in, before its installer has said so. */
    gates_close(pager);
    gates_open(pager);
    while (rest.first < rest.end) {
        uint64_t end = table_run_end(&pager->table, rest, UNIT_PLACE, PLACE_ABSENT);

        if (end > rest.first)
            bitmap_set(absent, pages_in(pager, rest.first), pages_in(pager, end - rest.first));
        rest.first = end + 1;
    }
}
