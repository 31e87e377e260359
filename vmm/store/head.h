/* A name in a store: its latest snapshot, and who may run it. Only conditional writes change it. */
#pragma once

#include "vmm/store/store.h"

/* Someone who has a share in the lease. */
struct member {
    uint64_t id;   /* random, or 0 for no one */
    uint64_t beat; /* grows with each renewal */
    uint64_t lease_ms;
};

struct head {
    struct id manifest; /* zeros for none */
    uint64_t saved_unix_ms, memory_bytes, data_bytes;
    uint64_t epoch; /* how many holders it has had */
    struct member holder, taker;
    struct store_taker call; /* where the taker waits */
    uint64_t serial;         /* so that no two versions are alike */
};

/* One that does not exist is all zeros. `tag` may be NULL. */
int head_read(struct store *store, const char *snapshot, struct head *head, struct tag *tag,
              struct vmm_error *err);

#define HEAD_AS_IS 1

/*
 * Has `change` edit the head, anew after each conflict. It returns 0, an error or HEAD_AS_IS, and
 * may be shown its own earlier work, if the answer to that write was lost.
 */
int head_update(struct store *store, const char *snapshot,
                int (*change)(struct head *head, void *opaque, struct vmm_error *err), void *opaque,
                struct vmm_error *err);

/* Starts zeroed. */
struct vigil {
    struct member seen;
    uint64_t since_ns;
    bool has_moved; /* the member has renewed under its eyes */
};

/*
 * Call it after each read. Whether there is no such member, or it has not renewed for its whole
 * lease, by this host's clock, and so has stopped.
 */
bool vigil_finds_gone(struct vigil *vigil, const struct member *member);
