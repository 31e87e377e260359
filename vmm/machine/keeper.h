/* Whatever looks after how much memory a machine takes, as jobs see it. Most machines have none. */
#pragma once

#include "vmm/base/error.h"

struct keeper {
    uint64_t limit_bytes; /* of the whole process, or 0 */
    bool ages;            /* page by page, so it has use for the heat of pages that arrive */

    /* Control. Starts its thread, which cannot exist while the program drops its privileges. */
    int (*start)(struct keeper *keeper, struct vmm_error *err);
    /* Control, if it `ages`. Has the pager watch memory from now on, with a cold store. */
    int (*prepare)(struct keeper *keeper, struct vmm_error *err);
    /* Whether a guest can be larger than the limit. */
    bool (*can_shed)(struct keeper *keeper);
    /* See keeper_make_room(). */
    int (*make_room)(struct keeper *keeper, uint64_t bytes, bool evict, struct vmm_error *err);
};

/*
 * Any thread. A job asks before it takes more memory, and gives up with this -ENOMEM if the guest
 * would be killed for it. `evict` waits for eviction, so it is not for a pager's sink or source.
 */
static inline int keeper_make_room(struct keeper *keeper, uint64_t bytes, bool evict,
                                   struct vmm_error *err)
{
    return keeper && keeper->limit_bytes ? keeper->make_room(keeper, bytes, evict, err) : 0;
}
