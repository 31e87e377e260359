#include "guest/workload/runtime.h"

#define MAX_EXTENTS 16
#define BLOCK_BYTES (2ULL << 20)
#define ALLOC_ALIGN 4096

struct extent {
    uint64_t start_gpa;
    uint64_t end_gpa;
};

extern char image_end[];

/* In ascending order. ram_claim() trims them to the arena. */
static struct extent extents[MAX_EXTENTS];
static unsigned extent_count;
static uint64_t free_gpa = (uint64_t)image_end;

void *memset(void *to, int byte, size_t size_bytes)
{
    for (size_t i = 0; i < size_bytes; i++)
        ((uint8_t *)to)[i] = (uint8_t)byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t size_bytes)
{
    for (size_t i = 0; i < size_bytes; i++)
        ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    return to;
}

void ram_add(uint64_t gpa, uint64_t size_bytes)
{
    if (extent_count == MAX_EXTENTS || gpa + size_bytes <= (uint64_t)image_end)
        return;
    unsigned index = extent_count++;
    for (; index && extents[index - 1].start_gpa > gpa; index--)
        extents[index] = extents[index - 1];
    extents[index] = (struct extent){gpa, gpa + size_bytes};
}

uint64_t ram_end_gpa(void)
{
    return extent_count ? extents[extent_count - 1].end_gpa : 0;
}

void *ram_alloc(uint64_t size_bytes)
{
    uint64_t gpa = round_up(free_gpa, ALLOC_ALIGN);

    free_gpa = gpa + size_bytes;
    if (free_gpa > extents[0].end_gpa)
        fail("too little memory for this many CPUs");
    return memset(at_address(gpa), 0, size_bytes);
}

uint64_t ram_claim(uint64_t base_gpa)
{
    uint64_t lowest_gpa = round_up(free_gpa, BLOCK_BYTES);
    uint64_t size_bytes = 0;

    if (base_gpa && base_gpa < lowest_gpa)
        fail("base overlaps the guest's own code and stacks");
    if (base_gpa)
        lowest_gpa = base_gpa;
    for (struct extent *extent = extents; extent < extents + extent_count; extent++) {
        extent->end_gpa &= ~(BLOCK_BYTES - 1);
        extent->start_gpa = round_up(extent->start_gpa, BLOCK_BYTES);
        if (extent->start_gpa < lowest_gpa)
            extent->start_gpa = lowest_gpa;
        extent->start_gpa = min_u64(extent->start_gpa, extent->end_gpa);
        size_bytes += extent->end_gpa - extent->start_gpa;
    }
    return size_bytes;
}

uint64_t ram_arena_gpa(uint64_t offset)
{
    const struct extent *extent = extents;

    for (; offset >= extent->end_gpa - extent->start_gpa; extent++)
        offset -= extent->end_gpa - extent->start_gpa;
    return extent->start_gpa + offset;
}
