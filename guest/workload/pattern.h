/*
 * What the memory workload keeps in a page: incompressible words that follow from the seed, the
 * page's guest-physical address and its generation. The host uses this too, to supply pages.
 */
#pragma once

#include <stdint.h>

#define PATTERN_STEP 0x9e3779b97f4a7c15ULL
#define PATTERN_ODD  0xd6e8feb86659fd93ULL

static inline uint64_t pattern_mix(uint64_t value)
{
    unsigned __int128 product = (unsigned __int128)value * PATTERN_ODD;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t pattern_key(uint64_t seed, uint64_t page_gpa, uint64_t generation)
{
    return pattern_mix(pattern_mix(page_gpa + (seed + 1) * PATTERN_STEP) + generation);
}

static inline uint64_t pattern_word(uint64_t key, uint64_t index)
{
    return pattern_mix(key + index * PATTERN_STEP);
}

/* Writes words [first, end) of a page. */
static inline void pattern_fill(uint64_t *page, uint64_t first, uint64_t end, uint64_t key)
{
#pragma GCC unroll 4
    for (uint64_t i = first; i < end; i++)
        page[i] = pattern_word(key, i);
}

/* Returns zero if words [first, end) of a page are right. */
static inline uint64_t pattern_differs(const uint64_t *page, uint64_t first, uint64_t end,
                                       uint64_t key)
{
    uint64_t difference = 0;
#pragma GCC unroll 4
    for (uint64_t i = first; i < end; i++)
        difference |= page[i] ^ pattern_word(key, i);
    return difference;
}
