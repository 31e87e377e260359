/*
 * Bitmaps in 64-bit words, in the layout of KVM's dirty log. Every access is atomic, so threads may
 * share one. bitmap_set() releases and the rest are relaxed.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

static inline uint64_t bitmap_words(uint64_t bits)
{
    return (bits + 63) / 64;
}

static inline bool bitmap_test(const uint64_t *map, uint64_t bit)
{
    return __atomic_load_n(&map[bit / 64], __ATOMIC_RELAXED) >> (bit % 64) & 1;
}

/* Zeroed; free() it. */
uint64_t *bitmap_new(uint64_t bits);

void bitmap_set(uint64_t *map, uint64_t first, uint64_t count);
void bitmap_clear(uint64_t *map, uint64_t first, uint64_t count);
void bitmap_or(uint64_t *map, const uint64_t *other, uint64_t bits);

/* How many bits of [first, end) are set. */
uint64_t bitmap_count(const uint64_t *map, uint64_t first, uint64_t end);

/* The first bit of [first, end) that equals `value`, or `end`. */
uint64_t bitmap_find(const uint64_t *map, uint64_t first, uint64_t end, bool value);

/* Moves `*first` to the next run of set bits before `end`, and returns its length, or 0. */
uint64_t bitmap_next_run(const uint64_t *map, uint64_t *first, uint64_t end);
