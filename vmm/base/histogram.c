#include "vmm/base/histogram.h"

#include "vmm/base/util.h"

#define SUB_BUCKETS (UINT64_C(1) << HISTOGRAM_SUB_BITS)

static uint64_t bucket_of(uint64_t value)
{
    unsigned shift;

    if (value < SUB_BUCKETS)
        return value;
    value = min_u64(value, (UINT64_C(1) << HISTOGRAM_MAX_BITS) - 1);
    shift = 63 - (unsigned)__builtin_clzll(value) - HISTOGRAM_SUB_BITS;
    return shift * SUB_BUCKETS + (value >> shift);
}

static uint64_t middle_of(uint64_t bucket)
{
    uint64_t shift = bucket < SUB_BUCKETS ? 0 : bucket / SUB_BUCKETS - 1;

    return ((bucket - shift * SUB_BUCKETS) << shift) + (UINT64_C(1) << shift) / 2;
}

void histogram_add(struct histogram *histogram, uint64_t value)
{
    atomic_fetch_add_explicit(&histogram->buckets[bucket_of(value)], 1, memory_order_relaxed);
}

void histogram_merge(struct histogram *into, const struct histogram *from)
{
    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
}

uint64_t histogram_count(const struct histogram *histogram)
{
    uint64_t count = 0;

    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        count += histogram->buckets[i];
    return count;
}

uint64_t histogram_percentile(const struct histogram *histogram, double percent)
{
    double wanted = (double)histogram_count(histogram) * percent / 100;
    uint64_t seen = 0;

    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++) {
        seen += histogram->buckets[i];
        if (seen && (double)seen >= wanted)
            return middle_of(i);
    }
    return 0;
}
