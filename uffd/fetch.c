/* Finding which source has a page, and asking it. */
#include <string.h>

#include "uffd/internal.h"

struct page_source *source_of(struct pager *pager, enum place place, struct span *span)
{
    struct page_source *source = place == PLACE_EVICTED ? &pager->store->source : pager->sole;

    if (source)
        return source;

    struct queue *queue = queue_of(pager, span->first);

    pthread_rwlock_rdlock(&queue->gate);
    for (struct attachment *each = pager->top; each && !source; each = each->below) {
        bool has = !each->has || bitmap_test(each->has, span->first);

        if (each->has)
            span->end = bitmap_find(each->has, span->first, span->end, !has);
        source = has ? each->source : NULL;
    }
    pthread_rwlock_unlock(&queue->gate);
    return source;
}

int fetch_span(struct pager *pager, struct span span, enum place place, struct page_fetch *fetch,
               struct vmm_error *err)
{
    memset(fetch->zero, 0, bitmap_words(pages_in(pager, span_length(span))) * sizeof(uint64_t));
    for (struct span part = span; part.first < span.end; part = (struct span){part.end, span.end}) {
        struct page_source *source = source_of(pager, place, &part);
        uint64_t zero[BLOCK_MAP_WORDS], offset = pages_in(pager, part.first - span.first);
        struct page_fetch request = {
            .lane = fetch->lane,
            .first = pages_in(pager, part.first),
            .count = pages_in(pager, span_length(part)),
            .demand = fetch->demand,
            .data = fetch->data + offset * pager->map.layout.page_bytes,
            .zero = offset ? memset(zero, 0, sizeof(zero)) : fetch->zero,
        };
        int ret;

        if (pager->stopped || !source)
            return error_stopped(err);
        err->message[0] = '\0';
        ret = source->fetch(source, &request, err);
        if (ret && !err->message[0])
            return error_code(err, ret, "cannot fetch a page of guest memory");
        if (ret)
            return err->code = error_negative(ret);
        for (uint64_t i = 0, run; offset && (run = bitmap_next_run(zero, &i, request.count));
             i += run)
            bitmap_set(fetch->zero, offset + i, run);
    }
    return 0;
}
