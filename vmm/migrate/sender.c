#include "vmm/migrate/sender.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

int sender_init(struct sender *sender, struct pager *pager, struct vmm_error *err)
{
    const struct pager_layout *layout = pager_layout(pager);

    *sender = (struct sender){
        .pager = pager,
        .message.type = MESSAGE_PAGES,
        .parts = malloc((layout->pmd_pages + 1) * sizeof(*sender->parts)),
        .scratch = malloc(layout->pmd_pages * layout->page_bytes),
    };
    return sender->parts && sender->scratch ? 0 : error_no_memory(err);
}

void sender_destroy(struct sender *sender)
{
    free(sender->parts);
    free(sender->scratch);
    sender->parts = NULL;
    sender->scratch = NULL;
}

struct page_range *sender_begin(struct sender *sender, uint64_t first, uint64_t count)
{
    struct page_range *range = &sender->message.pages;
    size_t map_bytes = bitmap_words(count) * sizeof(uint64_t);

    range->first = first;
    range->count = (uint32_t)count;
    memset(range->carried, 0, map_bytes);
    memset(range->zero, 0, map_bytes);
    memset(sender->held, 0, map_bytes);
    sender->part_count = 1;
    return range;
}

static void add_part(struct sender *sender, uint8_t *data, size_t bytes)
{
    struct iovec *last = &sender->parts[sender->part_count - 1];

    if (sender->part_count > 1 && (uint8_t *)last->iov_base + last->iov_len == data)
        last->iov_len += bytes;
    else
        sender->parts[sender->part_count++] = (struct iovec){data, bytes};
}

/* Each test misses the cache, and nearly all end at the first word: let the misses overlap. */
static void add_contents(struct sender *sender, uint64_t index, uint64_t count, uint8_t *data)
{
    size_t page_bytes = pager_layout(sender->pager)->page_bytes;

    for (uint64_t i = 0; i < count; i++)
        __builtin_prefetch(data + i * page_bytes);
    for (uint64_t i = 0; i < count; i++, data += page_bytes) {
        if (!*(const uint64_t *)data && is_all_zero(data, page_bytes))
            bitmap_set(sender->message.pages.zero, index + i, 1);
        else
            add_part(sender, data, page_bytes);
    }
}

static int add_run(struct sender *sender, uint64_t index, uint64_t count, enum page_kind kind,
                   struct vmm_error *err)
{
    const struct pager_layout *layout = pager_layout(sender->pager);
    uint64_t first = sender->message.pages.first + index;
    uint8_t *data = layout->base + first * layout->page_bytes;
    int ret;

    if (kind == PAGE_ZERO) {
        bitmap_set(sender->message.pages.zero, index, count);
        return 0;
    }
    if (kind == PAGE_ELSEWHERE) {
        data = sender->scratch + index * layout->page_bytes;
        ret = pager_read(sender->pager, first, count, data, err);
    } else if ((ret = pager_hold(sender->pager, first, count))) {
        return error_code(err, ret, "cannot read guest memory");
    } else {
        bitmap_set(sender->held, index, count);
    }
    if (!ret)
        add_contents(sender, index, count, data);
    return ret;
}

/* Clears `*lend` if the scratch buffer is used, as the next range will overwrite it. */
static int gather(struct sender *sender, bool *lend, struct vmm_error *err)
{
    const struct page_range *range = &sender->message.pages;
    uint64_t index = 0;
    int ret = 0;

    while (!ret &&
           (index = bitmap_find(range->carried, index, range->count, true)) < range->count) {
        enum page_kind kind;
        uint64_t end = index + pager_classify(sender->pager, range->first + index,
                                              range->count - index, &kind);

        *lend = *lend && kind != PAGE_ELSEWHERE;
        for (uint64_t count; !ret && (count = bitmap_next_run(range->carried, &index, end));
             index += count)
            ret = add_run(sender, index, count, kind, err);
    }
    return ret;
}

/*
 * A lent page may change before the peer reads it. That happens only while the guest runs, and then
 * the dirty log has it sent again.
 */
int sender_send(struct sender *sender, struct link *link, uint64_t *data_bytes,
                struct vmm_error *err)
{
    const struct page_range *range = &sender->message.pages;
    bool lend = true;
    int ret = gather(sender, &lend, err);

    *data_bytes = 0;
    for (size_t i = 1; i < sender->part_count; i++)
        *data_bytes += sender->parts[i].iov_len;
    if (!ret)
        ret = wire_send_pages(link, &sender->message, sender->parts, sender->part_count, lend, err);
    for (uint64_t index = 0, count; (count = bitmap_next_run(sender->held, &index, range->count));
         index += count)
        pager_release(sender->pager, range->first + index, count);
    return ret;
}
