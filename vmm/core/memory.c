#include "vmm/core/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "vmm/base/util.h"

struct page_range {
    uint64_t first, count;
};

static size_t heat_bytes(const struct guest_memory *memory)
{
    return 3 * bitmap_words(memory->layout.pages) * sizeof(uint64_t);
}

static int create_heat(struct guest_memory *memory, struct vmm_error *err)
{
    uint64_t words = bitmap_words(memory->layout.pages), *all = reserve_memory(heat_bytes(memory));

    if (!all)
        return error_no_memory(err);
    memory->heat.hot = all;
    memory->heat.arrived = all + words;
    memory->heat.used_ms = (_Atomic int64_t *)(all + 2 * words);
    return 0;
}

int memory_create(const struct pager_config *config, const struct memory_region *regions,
                  unsigned region_count, struct guest_memory **out, struct vmm_error *err)
{
    struct guest_memory *memory = calloc(1, sizeof(*memory));
    int ret;

    if (!memory)
        return error_no_memory(err);
    memory->size_bytes = config->size_bytes;
    memory->region_count = region_count;
    memcpy(memory->regions, regions, region_count * sizeof(*regions));
    ret = pager_create(config, &memory->pager, err);
    if (!ret) {
        memory->layout = *pager_layout(memory->pager);
        ret = dirty_init(&memory->dirty, memory->layout.pages, err);
    }
    if (!ret)
        ret = create_heat(memory, err);
    if (ret)
        memory_destroy(memory);
    else
        *out = memory;
    return ret;
}

void memory_destroy(struct guest_memory *memory)
{
    if (!memory)
        return;
    if (memory->pager)
        pager_destroy(memory->pager);
    dirty_destroy(&memory->dirty);
    if (memory->heat.hot)
        munmap(memory->heat.hot, heat_bytes(memory));
    free(memory);
}

bool memory_offset(const struct guest_memory *memory, uint64_t gpa, uint64_t length,
                   uint64_t *offset)
{
    for (unsigned i = 0; i < memory->region_count; i++) {
        const struct memory_region *region = &memory->regions[i];

        if (gpa >= region->gpa && range_within(gpa - region->gpa, length, region->size_bytes)) {
            *offset = region->offset + (gpa - region->gpa);
            return true;
        }
    }
    return false;
}

static struct page_range pages_under(const struct guest_memory *memory, const void *host,
                                     size_t length)
{
    uint64_t offset = (uint64_t)((const uint8_t *)host - memory->layout.base);
    unsigned shift = (unsigned)__builtin_ctzll(memory->layout.page_bytes);
    uint64_t first = offset >> shift;

    return (struct page_range){first, length ? ((offset + length - 1) >> shift) - first + 1 : 0};
}

static int acquire(struct guest_memory *memory, uint64_t gpa, uint64_t length,
                   enum memory_access access, bool wait, struct memory_span *span)
{
    struct page_range pages;
    uint64_t offset;
    int ret;

    *span = (struct memory_span){0};
    if (!memory_offset(memory, gpa, length, &offset))
        return -EFAULT;
    pages = pages_under(memory, memory->layout.base + offset, length);
    ret = pages.count
              ? (wait ? pager_hold : pager_try_hold)(memory->pager, pages.first, pages.count)
              : 0;
    if (!ret)
        *span = (struct memory_span){memory->layout.base + offset, length, access};
    return ret;
}

int memory_acquire(struct guest_memory *memory, uint64_t gpa, uint64_t length,
                   enum memory_access access, struct memory_span *span)
{
    return acquire(memory, gpa, length, access, true, span);
}

int memory_try_acquire(struct guest_memory *memory, uint64_t gpa, uint64_t length,
                       enum memory_access access, struct memory_span *span)
{
    return acquire(memory, gpa, length, access, false, span);
}

void memory_mark_dirty(struct guest_memory *memory, const void *host, size_t length)
{
    struct page_range pages = pages_under(memory, host, length);

    dirty_mark(&memory->dirty, pages.first, pages.count);
}

void memory_release(struct guest_memory *memory, struct memory_span *span)
{
    if (span->length) {
        struct page_range pages = pages_under(memory, span->host, span->length);

        if (span->access == MEMORY_WRITE)
            dirty_mark(&memory->dirty, pages.first, pages.count);
        pager_release(memory->pager, pages.first, pages.count);
    }
    *span = (struct memory_span){0};
}

int memory_read(struct guest_memory *memory, uint64_t gpa, void *buffer, size_t length)
{
    struct memory_span span;
    int ret = memory_acquire(memory, gpa, length, MEMORY_READ, &span);

    if (span.length)
        memcpy(buffer, span.host, length);
    memory_release(memory, &span);
    return ret;
}

int memory_write(struct guest_memory *memory, uint64_t gpa, const void *buffer, size_t length)
{
    struct memory_span span;
    int ret = memory_acquire(memory, gpa, length, MEMORY_WRITE, &span);

    if (span.length)
        memcpy(span.host, buffer, length);
    memory_release(memory, &span);
    return ret;
}

int memory_discard(struct guest_memory *memory, uint64_t gpa, uint64_t length)
{
    uint64_t unit_pages = memory->layout.unit_pages;
    uint64_t unit_bytes = unit_pages * memory->layout.page_bytes;
    uint64_t offset, first, end;
    int ret;

    if (!memory_offset(memory, gpa, length, &offset))
        return -EFAULT;
    first = div_round_up(offset, unit_bytes) * unit_pages;
    end = (offset + length) / unit_bytes * unit_pages;
    if (first >= end)
        return 0;
    ret = pager_discard(memory->pager, first, end - first);
    dirty_mark(&memory->dirty, first, end - first);
    return ret;
}
