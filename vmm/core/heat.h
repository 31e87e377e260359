/*
 * The one record of which pages matter. Aging keeps it current; faults after a lazy restore and an
 * incoming migration add to it. It is only ever a hint. Any thread.
 */
#pragma once

#include <stdatomic.h>

#include "vmm/base/bitmap.h"

struct heat {
    uint64_t *hot;     /* by page: it is in the working set */
    uint64_t *arrived; /* by page: it came idle and armed, and aging has yet to take it over */
    _Atomic int64_t
        *used_ms; /* by word of those: when the youngest of its idle pages was last used */
    _Atomic int64_t now_ms; /* as aging counts time */
    atomic_bool known;      /* aging has looked at all of memory */
};

/* NULL while the working set is unknown. */
static inline const uint64_t *heat_working_set(const struct heat *heat)
{
    return heat->known ? heat->hot : NULL;
}

/* For a page that is not hot: it has been idle for at least this long. */
static inline uint32_t heat_idle_ms(const struct heat *heat, uint64_t page)
{
    int64_t used_ms = heat->used_ms[page / 64], idle_ms = heat->now_ms - used_ms;

    return idle_ms < 0 ? 0 : idle_ms > UINT32_MAX ? UINT32_MAX : (uint32_t)idle_ms;
}

static inline void heat_note_arrival(struct heat *heat, uint64_t page, uint32_t idle_ms)
{
    atomic_store_explicit(&heat->used_ms[page / 64], heat->now_ms - idle_ms, memory_order_relaxed);
    bitmap_set(heat->arrived, page, 1);
}
