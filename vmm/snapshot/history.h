/* Written by the restore before the guest starts, and then by one job at a time. */
#pragma once

#include "vmm/snapshot/image.h"
#include "vmm/snapshot/pool.h"
#include "vmm/snapshot/snapshot.h"

struct snapshot_history {
    struct machine *machine;
    struct snapshot_id origin; /* what the VM was restored from; zero if it was not */
    struct snapshot_id latest; /* what it was last saved to or restored from */
    /* `latest`, if that keeps its memory apart: what a flat memory diff is relative to. */
    struct image *flat;
    /* The pages written since `latest`. Logging slows the guest, so only a diff turns it on. */
    struct dirty_consumer changed;
    struct checkpoint *checkpoints; /* the latest first */
    struct checkpoint *current;     /* the one that was last taken or rolled back to, or NULL */
    struct pool pool;
    struct prefetcher *prefetcher;
    struct handler_link *handler;
    struct store_source *store; /* if that is where it was restored from */
};

void checkpoints_free(struct snapshot_history *history);
