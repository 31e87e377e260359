/* Putting pages into guest memory: by moving a huge page, by copying, or by mapping the file's. */
#include <stdlib.h>
#include <string.h>

#include "uffd/internal.h"

int64_t install_once(struct pager *pager, enum uffd_fill how, struct span span, const void *from)
{
    struct queue *queue = queue_of(pager, span.first);

    if (how != FILL_MOVE && pager->map.huge)
        block_of(pager, span.first)->split = true;
    count_up(&queue->system_calls, 1);
    return uffd_fill(queue->fd, how, address_of(&pager->map, span.first), from,
                     bytes_in(&pager->map, span));
}

int install_fill(struct pager *pager, enum uffd_fill how, struct span *span, const uint8_t *from)
{
    while (span->first < span->end) {
        int64_t done = install_once(pager, how, *span, from);

        if (done == -EAGAIN && how != FILL_MOVE)
            continue;
        if (done < 0)
            return (int)done;
        span->first += (uint64_t)done / pager->map.unit_bytes;
        from = from ? from + done : NULL;
    }
    return 0;
}

bool install_can_move(const struct pager *pager, struct span span)
{
    return pager->map.huge && pager->features.move && span_length(span) == pager->map.block_units &&
           !block_of(pager, span.first)->split;
}

static bool is_prefilled(const struct pager *pager, enum place from)
{
    return from == PLACE_ABSENT && pager->prefilled;
}

static int place_zeros(struct pager *pager, const struct delivery *delivery, struct span span)
{
    int ret = 0;

    capture_pay(pager, pager->capture.sink, span, NULL);
    if (is_prefilled(pager, delivery->from) || pager->config.exits)
        ret = drop_span(pager, span);
    /* The shared page of zeros is free, and spares a fault. A whole block waits for a huge page. */
    if (!ret && delivery->demand && pager->map.ops->zero_page && !install_can_move(pager, span))
        install_fill(pager, FILL_ZERO, &span, NULL);
    return ret;
}

static int map_from_file(struct pager *pager, struct span span)
{
    int ret;

    /* A hole in the file is a page of zeros. It needs only its marker removed. */
    while ((ret = install_fill(pager, FILL_CONTINUE, &span, NULL)) == -EFAULT) {
        struct span hole = {span.first, span.first + 1};

        drop_entries(&pager->map, hole);
        uffd_wake(queue_of(pager, hole.first)->fd, address_of(&pager->map, hole.first),
                  pager->map.unit_bytes);
        span.first = hole.end;
    }
    return ret;
}

static int place_data(struct pager *pager, enum place from, struct span span, const uint8_t *data)
{
    struct span rest = span;

    capture_pay(pager, pager->capture.sink, span,
                data ? data : pager->map.alias + span.first * pager->map.unit_bytes);
    if (pager->map.ops->fill)
        return pager->map.ops->fill(&pager->map, queue_of(pager, span.first)->fd, span, data);
    if (is_prefilled(pager, from)) {
        if (data)
            memcpy(pager->map.alias + span.first * pager->map.unit_bytes, data,
                   bytes_in(&pager->map, span));
        return map_from_file(pager, span);
    }
    /* A move is refused for passing reasons, such as a pinned page. The rest is then copied. */
    if (install_can_move(pager, span) && !install_fill(pager, FILL_MOVE, &rest, data))
        return 0;
    return install_fill(pager, FILL_COPY, &rest,
                        data + (rest.first - span.first) * pager->map.unit_bytes);
}

void install_write_zeros(const struct pager *pager, const struct delivery *delivery)
{
    uint64_t bit = delivery->zero_offset, end = bit + pages_in(pager, span_length(delivery->span));
    size_t page_bytes = pager->map.layout.page_bytes;
    uint8_t *data = delivery->data
                        ? delivery->data
                        : pager->map.alias + delivery->span.first * pager->map.unit_bytes;

    for (uint64_t count; (count = bitmap_next_run(delivery->zero, &bit, end)); bit += count)
        memset(data + (bit - delivery->zero_offset) * page_bytes, 0, count * page_bytes);
}

static int place(struct pager *pager, const struct delivery *delivery)
{
    struct span span = delivery->span;
    uint64_t pages = pages_in(pager, span_length(span)), origin = delivery->zero_offset;
    uint64_t zeros = bitmap_count(delivery->zero, origin, origin + pages);
    int ret = delivery->from == PLACE_HERE ? drop_span(pager, span) : 0;

    if (ret)
        return ret;
    if (zeros == pages)
        return place_zeros(pager, delivery, span);
    if (!zeros || pager->map.layout.unit_pages > 1 ||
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
                                delivery->data ? delivery->data + i * pager->map.unit_bytes : NULL);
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

int pager_stage_create(struct pager *pager, struct page_source *source, struct page_stage *stage,
                       struct vmm_error *err)
{
    *stage =
        (struct page_stage){source, map_aligned(&pager->map, block_bytes(pager), MADV_HUGEPAGE),
                            bitmap_new(MAX_BLOCK_PAGES), bitmap_new(MAX_BLOCK_PAGES)};
    if (stage->data && stage->zero && stage->cold)
        return 0;
    pager_stage_destroy(pager, stage);
    return error_no_memory(err);
}

void pager_stage_destroy(struct pager *pager, struct page_stage *stage)
{
    if (stage->data)
        munmap(stage->data, block_bytes(pager));
    free(stage->zero);
    free(stage->cold);
    *stage = (struct page_stage){0};
}

/*
 * Ends the claim if it succeeds. What a capture is owed stays so, as it does through an eviction.
 */
static bool install_cold(struct pager *pager, const struct delivery *delivery)
{
    struct page_store *store = pager->store;
    struct span span = delivery->span;

    if (!store || pager->prefilled || pager->map.layout.unit_pages > 1 ||
        (delivery->from == PLACE_HERE && drop_span(pager, span)) ||
        store->sink.save(&store->sink, span.first, span_length(span), delivery->data, NULL))
        return false;
    publish(pager, span, delivery->from, PLACE_EVICTED, 0);
    return true;
}

/* Deals with the start of `*part`, and cuts it to that. `origin` is the stage's first unit. */
static int install_part(struct pager *pager, const struct page_stage *stage, uint64_t origin,
                        struct span *part, struct vmm_error *err)
{
    uint32_t word = table_load(&pager->table, part->first);
    uint64_t bit = pages_in(pager, part->first - origin);
    struct claim claim = {place_of(word), .mark = pager->sole ? UNIT_ARRIVING : 0};
    struct delivery delivery = {.from = claim.place,
                                .zero = stage->zero,
                                .zero_offset = bit,
                                .data = stage->data + bit * pager->map.layout.page_bytes};
    bool cold = bitmap_test(stage->cold, bit);

    if (stage->source && (claim.place != PLACE_ABSENT || word & UNIT_ARRIVING)) {
        part->end = part->first + 1;
        return 0;
    }
    if (pager->map.layout.unit_pages == 1)
        part->end = origin + bitmap_find(stage->cold, bit, part->end - origin, !cold);
    *part = delivery.span = table_claim(&pager->table, part->first, *part, claim);
    /* Other claims, such as a walk's, leave the page absent. */
    if (!span_length(*part)) {
        table_wait(&pager->table, part->first);
        return 0;
    }

    bool ours = !stage->source || source_of(pager, PLACE_ABSENT, part) == stage->source;

    publish(pager, (struct span){ours ? part->end : part->first, delivery.span.end}, claim.place,
            claim.place, 0);
    delivery.span = *part;
    return !ours || (cold && install_cold(pager, &delivery))
               ? 0
               : install_claimed(pager, &delivery, err);
}

int pager_install(struct pager *pager, struct page_stage *stage, uint64_t first, uint64_t count,
                  struct vmm_error *err)
{
    struct span span = span_of(pager, first, count);
    int ret = check_range(pager, first, count, err);

    if (!ret && within_block(pager, span).end != span.end)
        ret = error_set(err, EINVAL, "pages that arrive together must lie within one huge page");
    for (struct span part = span; !ret && part.first < span.end;
         part = (struct span){part.end, span.end})
        ret = pager->stopped ? error_stopped(err)
                             : install_part(pager, stage, span.first, &part, err);
    bitmap_clear(stage->zero, 0, pager->map.layout.huge_pages);
    bitmap_clear(stage->cold, 0, pager->map.layout.huge_pages);
    return ret;
}

/* What is not mended here is left to khugepaged. */
bool install_mend(struct pager *pager, struct span block)
{
    uint64_t data[BLOCK_MAP_WORDS], pages = pager->map.layout.pmd_pages;

    if (pager->map.huge && pager->features.collapse && span_length(block) == pages &&
        block_of(pager, block.first)->split &&
        find_data(pager, block, data) * HUGE_DENSITY >= pages &&
        !madvise(address_of(&pager->map, block.first), block_bytes(pager), MADV_COLLAPSE))
        block_of(pager, block.first)->split = false;
    return !block_of(pager, block.first)->split;
}
