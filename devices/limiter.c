#include "devices/limiter.h"

#include "vmm/base/util.h"

/* Longer times are cut to this, about 36 years, so that sums of them cannot overflow. */
#define LONGEST_NS (UINT64_C(1) << 60)

static bool bucket_active(const struct bucket *bucket)
{
    return bucket->limit.capacity && bucket->limit.refill_ms;
}

/* How long that many tokens take to refill. */
static uint64_t refill_ns(const struct bucket *bucket, uint64_t tokens)
{
    double ns = (double)bucket->limit.refill_ms * NS_PER_MS * (double)tokens /
                (double)bucket->limit.capacity;

    return ns < (double)LONGEST_NS ? (uint64_t)ns : LONGEST_NS;
}

/* When it next holds a whole token. */
static uint64_t bucket_ready_ns(const struct bucket *bucket)
{
    if (!bucket_active(bucket))
        return 0;
    return bucket->full_at_ns -
           min_u64(bucket->full_at_ns, refill_ns(bucket, bucket->limit.capacity - 1));
}

static void bucket_charge(struct bucket *bucket, uint64_t tokens, uint64_t now_ns)
{
    uint64_t from_burst = min_u64(tokens, bucket->limit.burst);

    if (!bucket_active(bucket))
        return;
    bucket->limit.burst -= from_burst;
    bucket->full_at_ns =
        max_u64(bucket->full_at_ns, now_ns) + refill_ns(bucket, tokens - from_burst);
}

void limiter_set(struct limiter *limiter, const struct vmm_rate_limit *limit)
{
    *limiter = (struct limiter){{limit->bytes, 0}, {limit->operations, 0}};
}

bool limiter_active(const struct limiter *limiter)
{
    return bucket_active(&limiter->bytes) || bucket_active(&limiter->operations);
}

uint64_t limiter_ready_ns(const struct limiter *limiter)
{
    return max_u64(bucket_ready_ns(&limiter->bytes), bucket_ready_ns(&limiter->operations));
}

void limiter_charge(struct limiter *limiter, uint64_t bytes, uint64_t now_ns)
{
    bucket_charge(&limiter->bytes, bytes, now_ns);
    bucket_charge(&limiter->operations, 1, now_ns);
}
