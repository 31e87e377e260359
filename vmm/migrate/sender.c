#include "vmm/migrate/sender.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

int sender_init(struct sender *sender, struct guest_memory *memory, const struct disk_set *disks,
                bool with_heat, struct vmm_error *err)
{
    *sender = (struct sender){
        .heat = with_heat ? &memory->heat : NULL,
        .disks = disks,
        .page_bytes = memory->layout.page_bytes,
        .message = {MESSAGE_PAGES, .pages.has_heat = with_heat},
        .parts = malloc((memory->layout.pmd_pages + 1) * sizeof(*sender->parts)),
    };
    return sender->parts ? pager_walker_create(memory->pager, false, &sender->walker, err)
                         : error_no_memory(err);
}

void sender_destroy(struct sender *sender)
{
    free(sender->parts);
    free(sender->room);
    pager_walker_destroy(sender->walker);
}

struct page_range *sender_begin(struct sender *sender, uint64_t first, uint64_t count)
{
    struct page_range *range = &sender->message.pages;
    size_t map_bytes = bitmap_words(count) * sizeof(uint64_t);

    range->first = first;
    range->count = (uint32_t)count;
    memset(range->carried, 0, map_bytes);
    memset(range->zero, 0, map_bytes);
    memset(range->idle, 0, map_bytes);
    memset(range->cold, 0, map_bytes);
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

static void add_heat(struct sender *sender, uint64_t page, bool elsewhere)
{
    struct page_range *range = &sender->message.pages;
    uint64_t word = (page - range->first) / 64, bit = UINT64_C(1) << (page - range->first) % 64;

    range->idle[word] |= elsewhere || !bitmap_test(sender->heat->hot, page) ? bit : 0;
    range->cold[word] |= elsewhere ? bit : 0;
    range->idle_ms[word] = heat_idle_ms(sender->heat, page);
}

/* Each test misses the cache, and nearly all end at the first word: let the misses overlap. */
static void add_run(struct sender *sender, const struct page_run *run, bool with_heat)
{
    struct page_range *range = &sender->message.pages;
    uint8_t *data = (uint8_t *)run->data;

    if (!data) {
        bitmap_set(range->zero, run->first - range->first, run->count);
        return;
    }
    for (uint64_t i = 0; i < run->count; i++)
        __builtin_prefetch(data + i * sender->page_bytes);
    for (uint64_t page = run->first; page < run->first + run->count;
         page++, data += sender->page_bytes) {
        if (!*(const uint64_t *)data && is_all_zero(data, sender->page_bytes)) {
            bitmap_set(range->zero, page - range->first, 1);
            continue;
        }
        add_part(sender, data, sender->page_bytes);
        if (with_heat)
            add_heat(sender, page, run->elsewhere);
    }
}

static int add_blocks(struct sender *sender, const struct placed_disk *placed,
                      struct vmm_error *err)
{
    const struct page_range *range = &sender->message.pages;
    int ret = sender->room || (sender->room = malloc(DISK_MAX_BYTES)) ? 0 : error_no_memory(err);

    for (uint64_t i = 0, count; !ret && (count = bitmap_next_run(range->carried, &i, range->count));
         i += count) {
        uint8_t *data = sender->room + i * sender->page_bytes;

        ret = disk_read(placed->disk, range->first - placed->first + i, count, data, err);
        if (!ret)
            add_run(sender, &(struct page_run){range->first + i, count, .data = data}, false);
    }
    return ret;
}

/*
 * A lent page may change before the peer reads it. That happens only while the guest runs, and then
 * the dirty log has it sent again. A copy cannot be lent, as the next range will overwrite it.
 */
int sender_send(struct sender *sender, struct link *link, uint64_t *data_bytes,
                struct vmm_error *err)
{
    const struct page_range *range = &sender->message.pages;
    const struct page_run *runs = NULL;
    const struct placed_disk *placed = disks_locate(sender->disks, range->first, range->count);
    int count =
        placed ? add_blocks(sender, placed, err)
               : pager_walk(sender->walker, range->first, range->count, range->carried, &runs, err);
    int ret = count < 0 ? count : 0;
    bool lend = !placed;

    for (int i = 0; i < count; i++) {
        add_run(sender, &runs[i], sender->heat);
        lend = lend && !runs[i].copied;
    }
    *data_bytes = 0;
    for (size_t i = 1; i < sender->part_count; i++)
        *data_bytes += sender->parts[i].iov_len;
    if (!ret)
        ret = wire_send_pages(link, &sender->message, sender->parts, sender->part_count, lend, err);
    pager_walk_end(sender->walker);
    return ret;
}
