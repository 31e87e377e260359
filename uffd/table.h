/*
 * The state of every unit of memory, in one atomic word each. A unit is a host page, unless the
 * backing needs more. Any thread.
 *
 * Only the thread that has claimed a unit may change its place, its mapping or its protection. A
 * thread waits for a claim only while it has none of its own, so claims cannot deadlock.
 */
#pragma once

#include <stdatomic.h>

#include "vmm/base/util.h"

/* Units [first, end). */
struct span {
    uint64_t first, end;
};

static inline uint64_t span_length(struct span span)
{
    return span.end - span.first;
}

enum place {
    PLACE_UNSET,   /* stands for the table's `initial`, so that a new table need not be written */
    PLACE_HERE,    /* in the backing, where a hole means zeros */
    PLACE_ABSENT,  /* with a source */
    PLACE_EVICTED, /* in the store */
};

#define UNIT_PLACE    0x03u
#define UNIT_CLAIMED  0x04u
#define UNIT_ARRIVING 0x08u  /* claimed by a fetch, after which it is no longer absent */
#define UNIT_SLEEPERS 0x10u  /* the end of the claim must wake the futex */
#define UNIT_FAULTED  0x20u  /* the end of the claim must wake the userfaultfd */
#define UNIT_FETCHED  0x40u  /* brought here by a fault, which is evidence for prefetch */
#define UNIT_HOLD     0x100u /* the remaining bits count holds */
#define UNIT_HOLDS    (~(UNIT_HOLD - 1))

struct table {
    _Atomic uint32_t *words;
    uint64_t units;
    _Atomic uint32_t initial;
    atomic_bool written;
};

int table_create(struct table *table, uint64_t units);
void table_destroy(struct table *table);

/* Moves every unit at once. False if the table has been used. Nothing else may be using it. */
bool table_start_as(struct table *table, enum place place);

/* The word, with a place that is never PLACE_UNSET. */
uint32_t table_load(const struct table *table, uint64_t unit);

static inline enum place place_of(uint32_t word)
{
    return word & UNIT_PLACE;
}

/* The end of the run at the start of `span` whose words, under `mask`, equal `value`. */
uint64_t table_run_end(const struct table *table, struct span span, uint32_t mask, uint32_t value);

struct claim {
    enum place place;
    uint32_t refuse; /* units with any of these bits are not taken */
    uint32_t mark;   /* bits to set besides UNIT_CLAIMED */
};

/* Claims `unit` and as many next to it within `window` as it can. Empty if `unit` is not had. */
struct span table_claim(struct table *table, uint64_t unit, struct span window, struct claim claim);

/* Ends a claim, setting `mark`. Returns whether a fault was left to the claimer to wake. */
bool table_publish(struct table *table, struct span span, enum place place, uint32_t mark);

/* Sleeps while the unit is claimed. May return early. */
void table_wait(struct table *table, uint64_t unit);

/* Leaves a fault to the unit's claimer. False if it has none any more. */
bool table_defer_fault(struct table *table, uint64_t unit);

/* Holds units from the start of `span` while they are here and unclaimed, and returns their end. */
uint64_t table_hold(struct table *table, struct span span);
void table_release(struct table *table, struct span span);
