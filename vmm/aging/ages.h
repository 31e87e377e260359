/*
 * The age of every page, and the choice of which to arm. It makes no system call.
 *
 * An armed page costs the guest one fault at its next access, and nothing while it is idle. A page
 * that is not armed looks accessed, so leaving one alone can only make it seem younger than it is.
 *
 * A page is armed when it is first seen. If it comes back it is proven hot, and left alone but for
 * a small sample. When sampled pages fail to come back, a survey arms all proven pages. Faults are
 * paid from a budget; surveys that overdraw it become rarer and rarer.
 *
 * Pages come in words of 64, and time in passes. One thread makes all calls; any may read `hot`.
 */
#pragma once

#include "vmm/base/error.h"

#define AGES_WORD_PAGES 64

/* What a fault on an armed page is taken to cost. Shadow paging comes near it; others cost less. */
#define AGES_FAULT_NS 25000
/* One that a handler serves. */
#define AGES_HANDLED_FAULT_NS 75000

struct ages_word {
    uint64_t armed;   /* and not accessed since */
    uint64_t proven;  /* came back after it was armed */
    uint64_t sampled; /* part of the sample, until it comes back or cools */
    uint64_t settled; /* not resident when last looked at, and not accessed since */
};

struct ages {
    uint64_t pages;
    /* The guest's own time in a period, and a fault's cost. The caller may change both. */
    uint64_t period_ns, fault_ns;
    uint32_t window; /* a page is hot until it has been idle for this many passes */
    uint32_t now;
    double fraction; /* of a pass, beyond `now` */
    bool lagging;    /* the last pass did not advance `now` */
    uint64_t *hot;   /* the caller's bitmap */
    struct ages_word *words;
    uint32_t *seen; /* by page: when it last looked accessed */

    uint64_t faults; /* found by this pass */
    bool stalled;    /* the last pass found so many that the guest was held up */
    int64_t budget_ns, sample_ns;
    uint64_t hand, stride;
    uint64_t confirmed, cooled; /* recent verdicts on the sample */
    bool surveying;
    uint32_t surveyed, patience;
};

int ages_init(struct ages *ages, uint64_t pages, uint64_t period_ns, uint32_t window, uint64_t *hot,
              struct vmm_error *err);
void ages_free(struct ages *ages);

/* Steps of this length spread any stretch of a walk over `count` things evenly, and visit all. */
uint64_t ages_stride(uint64_t count);

static inline uint64_t ages_hot(const struct ages *ages, uint64_t word)
{
    return __atomic_load_n(&ages->hot[word], __ATOMIC_RELAXED);
}

/* Idleness is known up to the last pass, which is the one before this. */
static inline bool ages_older(const struct ages *ages, uint32_t time, uint32_t passes)
{
    return !passes || ages->now + ages->lagging - time > passes;
}

/* For a word of a huge page that was accessed, and is not armed: `used` are taken to be why. */
void ages_assume(struct ages *ages, uint64_t word, uint64_t used);

/* Takes pages of a word that have come from another host, idle and armed. */
void ages_adopt(struct ages *ages, uint64_t word, uint64_t pages, uint32_t idle_passes);

/* A pass is ages_begin(), ages_observe() and ages_armed() for each word, then ages_end(). */
void ages_begin(struct ages *ages);

/* Takes the pages of a word that look accessed, and returns those to arm. */
uint64_t ages_observe(struct ages *ages, uint64_t word, uint64_t accessed);
void ages_armed(struct ages *ages, uint64_t word, uint64_t pages);

/* `progress`, up to 1, is the part of the period that counts towards the pages' ages. */
void ages_end(struct ages *ages, double progress);

/* The pages of a word that may be resident, and have been idle for `passes` or more. */
uint64_t ages_idle(const struct ages *ages, uint64_t word, uint32_t passes);

/* After an attempt to evict `tried`. Those that are `kept` begin to age again. */
void ages_settle(struct ages *ages, uint64_t word, uint64_t tried, uint64_t kept);

/* Bits [first, first + count) of a word; count is at least 1. */
static inline uint64_t word_mask(unsigned first, unsigned count)
{
    return ~UINT64_C(0) >> (AGES_WORD_PAGES - count) << first;
}

/* The length of the run of set bits that starts at `first`. */
static inline unsigned word_run(uint64_t bits, unsigned first)
{
    uint64_t clear = ~(bits >> first);

    return clear ? (unsigned)__builtin_ctzll(clear) : AGES_WORD_PAGES;
}
