/* A histogram of cycle counts, with 16 buckets to each power of two. */
#pragma once

#include <stdint.h>

#define STALLS_STEP_BITS 4
#define STALLS_STEPS     (1U << STALLS_STEP_BITS)
#define STALLS_BUCKETS   ((64 - STALLS_STEP_BITS + 1) * STALLS_STEPS)

struct stalls {
    uint64_t count;
    uint64_t max;
    uint64_t buckets[STALLS_BUCKETS];
};

static inline void stalls_record(struct stalls *stalls, uint64_t cycles)
{
    unsigned shift = 63 - STALLS_STEP_BITS - (unsigned)__builtin_clzll(cycles | STALLS_STEPS);

    stalls->buckets[(uint64_t)shift * STALLS_STEPS + (cycles >> shift)]++;
    stalls->count++;
    if (cycles > stalls->max)
        stalls->max = cycles;
}

/* Adds `from` to `to` and empties it. */
static inline void stalls_drain(struct stalls *to, struct stalls *from)
{
    for (unsigned i = 0; i < STALLS_BUCKETS; i++) {
        to->buckets[i] += from->buckets[i];
        from->buckets[i] = 0;
    }
    to->count += from->count;
    if (from->max > to->max)
        to->max = from->max;
    from->count = from->max = 0;
}

/* The top of the bucket that holds the given rank, so at most 1/16 too high. */
static inline uint64_t stalls_percentile(const struct stalls *stalls, unsigned per_thousand)
{
    uint64_t rank = (stalls->count * per_thousand + 999) / 1000;
    uint64_t seen = 0;

    for (unsigned i = 0; i < STALLS_BUCKETS; i++) {
        seen += stalls->buckets[i];
        if (seen < rank)
            continue;
        unsigned shift = i < STALLS_STEPS ? 0 : i / STALLS_STEPS - 1;
        uint64_t top = ((uint64_t)(i - shift * STALLS_STEPS + 1) << shift) - 1;
        return top < stalls->max ? top : stalls->max;
    }
    return stalls->max;
}
