/*
 * Token buckets for bytes and operations. Work is paid for afterwards and may run into debt, so a
 * request larger than a bucket still passes, and the average rate holds. One thread at a time.
 */
#pragma once

#include "libvmm.h"

struct bucket {
    struct vmm_bucket limit; /* its `burst` counts down */
    uint64_t full_at_ns;     /* when all that was taken will have been refilled */
};

struct limiter {
    struct bucket bytes, operations;
};

/* Starts with full buckets. */
void limiter_set(struct limiter *limiter, const struct vmm_rate_limit *limit);

bool limiter_active(const struct limiter *limiter);

/* When the next operation may start. It may be in the past. */
uint64_t limiter_ready_ns(const struct limiter *limiter);

/* Pays for one operation. */
void limiter_charge(struct limiter *limiter, uint64_t bytes, uint64_t now_ns);
