/*
 * Which pages one CPU touches, and in what order. Everything is computed, nothing is stored, so
 * the guest needs no memory per page and the number of touches alone tells every generation.
 *
 * The pages are cut into `slots` runs of nearly equal length, and one page of each run is hot.
 * A pass visits every slot once.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "guest/workload/pattern.h"

#define WALK_ODD_INVERSE 0xcfee444d8b59a89bULL
_Static_assert(PATTERN_ODD *WALK_ODD_INVERSE == 1, "must undo the multiplication");

struct walk {
    uint64_t pages;          /* below 2^32 */
    uint64_t slots;          /* 1 to pages */
    uint64_t readonly_slots; /* 0 to slots, spread evenly */
    uint64_t stride_pages;   /* 0: the hot page lies anywhere in its run */
    uint64_t seed;
    bool random;
};

/* The first page of a slot's run; `slot` may equal `slots`. */
static inline uint64_t walk_run_start(const struct walk *walk, uint64_t slot)
{
    if (slot == walk->slots)
        return walk->pages;
    return walk->stride_pages ? slot * walk->stride_pages : slot * walk->pages / walk->slots;
}

static inline uint64_t walk_hot_page(const struct walk *walk, uint64_t slot)
{
    uint64_t start = walk_run_start(walk, slot);
    if (walk->stride_pages)
        return start;
    uint64_t length = walk_run_start(walk, slot + 1) - start;
    return start + ((pattern_key(walk->seed, slot, 0) >> 32) * length >> 32);
}

static inline bool walk_is_readonly(const struct walk *walk, uint64_t slot)
{
    return walk->readonly_slots && slot * walk->readonly_slots % walk->slots < walk->readonly_slots;
}

/*
 * A keyed permutation of the next power of two, repeated until it lands below `slots`. Folding by
 * at least half the width is its own inverse, and so the whole runs backwards just as cheaply.
 */
static inline uint64_t walk_shuffle(const struct walk *walk, uint64_t pass, uint64_t value,
                                    bool backwards)
{
    unsigned bits = 64 - (unsigned)__builtin_clzll((walk->slots - 1) | 1);
    unsigned half = (bits + 1) / 2;
    uint64_t mask = (1ULL << bits) - 1;
    uint64_t key = pattern_key(walk->seed, pass, 1);

    do {
        for (int round = 0; round < 3; round++) {
            if (backwards) {
                value = ((value ^ value >> half) * WALK_ODD_INVERSE - key) & mask;
            } else {
                value = ((value + key) * PATTERN_ODD) & mask;
                value ^= value >> half;
            }
        }
    } while (value >= walk->slots);
    return value;
}

/* The slot that a pass visits at `position`. */
static inline uint64_t walk_slot(const struct walk *walk, uint64_t pass, uint64_t position)
{
    return walk->random ? walk_shuffle(walk, pass, position, false) : position;
}

/* How often a slot has been visited after `touches` touches in all. */
static inline uint64_t walk_visits(const struct walk *walk, uint64_t touches, uint64_t slot)
{
    uint64_t pass = touches / walk->slots;
    uint64_t position = walk->random ? walk_shuffle(walk, pass, slot, true) : slot;
    return pass + (position < touches % walk->slots);
}
