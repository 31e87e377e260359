/*
 * The source's workers: one thread for each bulk connection, which pushes the pending pages in
 * passes, and one for each demand connection, which answers the target's faults. The calls are the
 * coordinator's. A worker's failure breaks the session.
 */
#pragma once

#include "vmm/migrate/disks.h"

enum push_order {
    PUSH_ALL,
    PUSH_COLD,      /* all but the working set, if that is known */
    PUSH_HOT_FIRST, /* the last pass, with the guest on the target */
};

struct push_config {
    struct session *session;
    struct guest_memory *memory;
    uint64_t *pending;        /* by page; a worker clears a page's bit and then reads the page */
    uint64_t bandwidth_bytes; /* per second, or 0 */
    bool with_heat;
    bool whole_blocks;            /* as in struct acceptance */
    const struct disk_set *disks; /* or NULL */
};

struct push;

int push_create(const struct push_config *config, struct push **push, struct vmm_error *err);

/* The session must be broken. Ends the workers and closes their links. NULL is allowed. */
void push_destroy(struct push *push);

/* Starts a worker, and takes the link even if that fails. All are added before the first pass. */
int push_add(struct push *push, enum link_role role, struct link *link, struct vmm_error *err);

/* Memory has stopped changing, so the target may ask for pages. */
void push_allow_demands(struct push *push);

/* Starts a pass over memory. The one before must have ended. */
void push_begin(struct push *push, enum push_order order);

/* Ends the pass early. */
void push_cut_short(struct push *push);

/* The pass has been through all pages before this one. */
uint64_t push_position(struct push *push);

/* True once the pass has ended and the target has stored all of it. */
bool push_idle(struct push *push);

/* Readable when a pass ends, until push_idle() is called. */
int push_idle_fd(const struct push *push);
