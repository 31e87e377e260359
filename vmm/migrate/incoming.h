/* What the target's files share. It is the job's thread that runs them, and then the epilogue's. */
#pragma once

#include "vmm/migrate/intake.h"
#include "vmm/migrate/listener.h"
#include "vmm/migrate/side.h"

enum arrival {
    ARRIVAL_LISTENING,
    ARRIVAL_GREETED,   /* a source has said HELLO; losing it now costs nothing */
    ARRIVAL_PREPARING, /* the machine is built, and pages may come */
    ARRIVAL_READY,     /* all is loaded, and only the source knows whether it has committed */
    ARRIVAL_RUNNING,
    ARRIVAL_COMPLETE, /* all memory is here, which the source may not know yet */
    ARRIVAL_OVER,
};

struct incoming {
    struct side side;
    struct listener *listener;
    struct intake *_Atomic intake;
    vmm_arrival_fn arrived;
    void *arrived_opaque;
    bool take_memory;
    enum arrival stage;
    bool commit_heard;     /* in this session */
    bool source_left;      /* it has said ABORT */
    bool resumed_in_doubt; /* by the operator */
    unsigned stale_lists;
    uint64_t ready_ns, next_report_ns;
    _Atomic uint64_t downtime_ns;
    struct thread epilogue;
};

/* ---- target.c ---- */

/* Deals with what happens next, or returns at the deadline. A failure ends the migration. */
int target_step(struct incoming *in, uint64_t deadline_ns, struct vmm_error *err);

/* Closes every connection, and makes ready for another set. */
void target_hang_up(struct incoming *in);

/* RUNNING, PROGRESS or DONE, with the figures so far. Any thread. */
struct message target_report(struct incoming *in, enum message_type type);

bool target_has_all(struct incoming *in);
