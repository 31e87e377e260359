/* Putting pages into guest memory: by moving a huge page, by copying, or by mapping the file's. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "uffd/internal.h"

/* A block is worth a huge page if at least one in this many of its pages has contents. */
#define HUGE_DENSITY 8

int64_t install_once(struct pager *pager, enum uffd_fill how, struct span span, const void *from)
{
    struct queue *queue = queue_of(pager, span.first);

    if (how != FILL_MOVE && pager->config.backing == PAGER_ANON_THP)
        block_of(pager, span.first)->split = true;
    count_up(&queue->system_calls, 1);
    return uffd_fill(queue->fd, how, address_of(pager, span.first), from, bytes_in(pager, span));
}

int install_fill(struct pager *pager, enum uffd_fill how, struct span *span, const uint8_t *from)
{
    while (span->first < span->end) {
        int64_t done = install_once(pager, how, *span, from);

        if (done == -EAGAIN && how != FILL_MOVE)
            continue;
        if (done < 0)
            return (int)done;
        span->first += (uint64_t)done / pager->unit_bytes;
        from = from ? from + done : NULL;
    }
    return 0;
}

int protect_span(struct pager *pager, struct span span, bool protect)
{
    return (pager->rwp ? uffd_protect_reads : uffd_protect)(queue_of(pager, span.first)->fd,
                                                            address_of(pager, span.first),
                                                            bytes_in(pager, span), protect);
}

bool install_can_move(const struct pager *pager, struct span span)
{
    return pager->config.backing == PAGER_ANON_THP && pager->features.move &&
           span_length(span) == pager->block_units && !block_of(pager, span.first)->split;
}

static bool is_prefilled(const struct pager *pager, enum place from)
{
    return from == PLACE_ABSENT && pager->source->prefilled;
}

static int place_zeros(struct pager *pager, const struct delivery *delivery, struct span span)
{
    int ret = 0;

    capture_save(pager, span, NULL);
    if (is_prefilled(pager, delivery->from) || pager->config.exits)
        ret = backing_drop(pager, span);
    /* The shared page of zeros is free, and spares a fault. A whole block waits for a huge page. */
    if (!ret && delivery->demand && !pager->alias && !install_can_move(pager, span))
        install_fill(pager, FILL_ZERO, &span, NULL);
    return ret;
}

static int map_from_file(struct pager *pager, struct span span)
{
    int ret;

    /* A hole in the file is a page of zeros. It needs only its marker removed. */
    while ((ret = install_fill(pager, FILL_CONTINUE, &span, NULL)) == -EFAULT) {
        struct span hole = {span.first, span.first + 1};

        backing_unmap(pager, hole);
        uffd_wake(queue_of(pager, hole.first)->fd, address_of(pager, hole.first),
                  pager->unit_bytes);
        span.first = hole.end;
    }
    return ret;
}

static int place_data(struct pager *pager, enum place from, struct span span, const uint8_t *data)
{
    struct span rest = span;

    capture_save(pager, span, data ? data : backing_view(pager, span.first));
    if (is_prefilled(pager, from)) {
        if (data)
            memcpy(pager->alias + span.first * pager->unit_bytes, data, bytes_in(pager, span));
        return map_from_file(pager, span);
    }
    /* A move is refused for passing reasons, such as a pinned page. The rest is then copied. */
    if (install_can_move(pager, span) && !install_fill(pager, FILL_MOVE, &rest, data))
        return 0;
    return install_fill(pager, FILL_COPY, &rest,
                        data + (rest.first - span.first) * pager->unit_bytes);
}

void install_write_zeros(const struct pager *pager, const struct delivery *delivery)
{
    uint64_t bit = delivery->zero_offset, end = bit + pages_in(pager, span_length(delivery->span));
    size_t page_bytes = pager->layout.page_bytes;
    uint8_t *data =
        delivery->data ? delivery->data : pager->alias + delivery->span.first * pager->unit_bytes;

    for (uint64_t count; (count = bitmap_next_run(delivery->zero, &bit, end)); bit += count)
        memset(data + (bit - delivery->zero_offset) * page_bytes, 0, count * page_bytes);
}

static int place(struct pager *pager, const struct delivery *delivery)
{
    struct span span = delivery->span;
    uint64_t pages = pages_in(pager, span_length(span)), origin = delivery->zero_offset;
    uint64_t zeros = delivery->zero ? bitmap_count(delivery->zero, origin, origin + pages) : pages;
    int ret = 0;

    if (zeros == pages)
        return place_zeros(pager, delivery, span);
    if (!zeros || pager->layout.unit_pages > 1 ||
        (install_can_move(pager, span) && (pages - zeros) * HUGE_DENSITY >= pages)) {
        install_write_zeros(pager, delivery);
        return place_data(pager, delivery->from, span, delivery->data);
    }
    for (uint64_t i = 0, end; !ret && i < pages; i = end) {
        bool zero = bitmap_test(delivery->zero, origin + i);

        end = bitmap_find(delivery->zero, origin + i, origin + pages, !zero) - origin;
        struct span run = {span.first + i, span.first + end};
        ret = zero ? place_zeros(pager, delivery, run)
                   : place_data(pager, delivery->from, run,
                                delivery->data ? delivery->data + i * pager->unit_bytes : NULL);
    }
    return ret;
}

int install_claimed(struct pager *pager, const struct delivery *delivery, struct vmm_error *err)
{
    struct queue *queue = queue_of(pager, delivery->span.first);
    struct vmm_error error;
    int ret;

    pthread_rwlock_rdlock(&queue->gate);
    count_up(&queue->installed_units, span_length(delivery->span));
    ret = place(pager, delivery);
    if (ret) {
        error_write_errno(&error, ret, "cannot put a page into guest memory");
        pager_fail(pager, &error);
    }
    /* Inside the gate, so that with it closed no page is in use and yet counted as absent. */
    publish(pager, delivery->span, delivery->from, ret ? delivery->from : PLACE_HERE,
            delivery->demand && !ret ? UNIT_FETCHED : 0);
    pthread_rwlock_unlock(&queue->gate);
    return ret ? error_copy(err, &error) : 0;
}

int pager_stage_create(struct pager *pager, struct page_stage *stage, struct vmm_error *err)
{
    stage->data = map_aligned(pager, block_bytes(pager), MADV_HUGEPAGE);
    stage->zero = bitmap_new(pager->layout.huge_pages);
    if (stage->data && stage->zero)
        return 0;
    pager_stage_destroy(pager, stage);
    return error_no_memory(err);
}

void pager_stage_destroy(struct pager *pager, struct page_stage *stage)
{
    if (stage->data)
        munmap(stage->data, block_bytes(pager));
    free(stage->zero);
    *stage = (struct page_stage){0};
}

/* A NULL `stage` means zeros. */
static int install_absent(struct pager *pager, const struct page_stage *stage, struct span all,
                          struct vmm_error *err)
{
    const struct claim arriving = {PLACE_ABSENT, .mark = UNIT_ARRIVING};
    struct span rest = all;
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        uint32_t word = table_load(&pager->table, rest.first);
        struct delivery delivery = {.from = PLACE_ABSENT};

        if (pager->stopped)
            return error_stopped(err);
        if (place_of(word) != PLACE_ABSENT || word & UNIT_ARRIVING) {
            rest.first++;
            continue;
        }
        /* Other claims, such as a reader's, leave the page absent. */
        if (word & UNIT_CLAIMED) {
            table_wait(&pager->table, rest.first);
            continue;
        }
        delivery.span = table_claim(&pager->table, rest.first, within_block(pager, rest), arriving);
        if (stage) {
            delivery.data = stage->data + (rest.first - all.first) * pager->unit_bytes;
            delivery.zero = stage->zero;
            delivery.zero_offset = pages_in(pager, rest.first - all.first);
        }
        if (span_length(delivery.span))
            ret = install_claimed(pager, &delivery, err);
        rest.first = delivery.span.end;
    }
    return ret;
}

int pager_install(struct pager *pager, struct page_stage *stage, uint64_t first, uint64_t count,
                  struct vmm_error *err)
{
    struct span span = span_of(pager, first, count);
    int ret = check_range(pager, first, count, err);

    if (!ret && within_block(pager, span).end != span.end)
        ret = error_set(err, EINVAL, "pages that arrive together must lie within one huge page");
    if (!ret)
        ret = install_absent(pager, stage, span, err);
    bitmap_clear(stage->zero, 0, pager->layout.huge_pages);
    return ret;
}

int pager_install_zero(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = check_range(pager, first, count, err);

    return ret ? ret : install_absent(pager, NULL, span_of(pager, first, count), err);
}

void pager_collapse(struct pager *pager, uint64_t first, uint64_t count)
{
    struct span rest = span_of(pager, first, count);
    uint64_t data[BLOCK_MAP_WORDS], units = pager->block_units;

    /* What is not mended here is left to khugepaged. */
    if (pager->config.backing != PAGER_ANON_THP || pager->file_mapped ||
        !pager->features.collapse || pager->layout.huge_pages != pager->layout.pmd_pages ||
        !pages_valid(pager, first, count))
        return;
    for (; rest.first < rest.end; rest.first = within_block(pager, rest).end) {
        struct span block = group_of(pager, rest.first, units);

        if (span_length(block) < units || !block_of(pager, block.first)->split)
            continue;
        backing_find_data(pager, block, data);
        if (bitmap_count(data, 0, units) * HUGE_DENSITY >= units &&
            !madvise(address_of(pager, block.first), block_bytes(pager), MADV_COLLAPSE))
            block_of(pager, block.first)->split = false;
    }
}
