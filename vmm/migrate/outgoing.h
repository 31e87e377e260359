/* What the source's files share. All of it runs on the job's thread, unless it says otherwise. */
#pragma once

#include "vmm/migrate/push.h"
#include "vmm/migrate/side.h"

struct outgoing {
    struct side side;
    struct guest_memory *memory;
    enum vmm_migrate_mode mode;
    uint64_t bandwidth_bytes;
    bool insecure;
    unsigned bulk_links;
    uint64_t target_limit_bytes;
    struct acceptance acceptance;
    struct push *push;

    struct dirty_consumer dirty;
    struct disk_watch watches[VMM_MAX_DISKS];
    uint64_t *_Atomic pending; /* the pages that the target lacks; the dirty log's, if it is open */
    uint64_t *declared_stale;  /* of those, the ones it has been told of, after a precopy */
    bool postcopy;             /* the guest will start there without them */
    _Atomic uint64_t rounds;

    bool frozen, was_running, state_sent;
    bool target_left; /* it has said ABORT */
    uint64_t frozen_ns;

    pthread_mutex_t lock; /* for the rest, which other threads use too */
    struct report report;
    struct address new_address;
    bool has_new_address;
};

/* ---- dial.c ---- */

/* Opens the control connection. */
int dial_control(struct outgoing *out, struct vmm_error *err);

/* Opens the connections for pages, and starts their workers. */
int dial_workers(struct outgoing *out, struct vmm_error *err);

/* Closes every connection, and makes ready for another set. */
void dial_hang_up(struct outgoing *out);

/*
 * Rests before a further attempt, for longer each time. Then takes a new address, if there is
 * one.
 */
void dial_rest(struct outgoing *out, unsigned attempt);

/* As session_receive(), with one more descriptor or -1. An ABORT becomes a failure. */
int dial_receive(struct outgoing *out, int other_fd, uint64_t deadline_ns, struct message *message,
                 struct vmm_error *err);

int dial_expect(struct outgoing *out, enum message_type type, struct message *message,
                struct vmm_error *err);

/* ---- precopy.c ---- */

/* Copies while the guest runs, until it is time to stop it. Sets `postcopy`. */
int precopy_run(struct outgoing *out, struct vmm_error *err);

/* In place of that: tells the target which pages and blocks it lacks, while the guest still runs.
 */
int precopy_skip(struct outgoing *out, struct vmm_error *err);

/* With the guest stopped and saved: sends what has changed since, or for a postcopy names it. */
int precopy_finish(struct outgoing *out, struct vmm_error *err);
