/*
 * A guest as it is at one instant, given to a sink while it runs on: what a snapshot, a fork and a
 * checkpoint all take. A job's thread makes the calls, unless one says otherwise:
 *
 *   instant_prepare -> instant_take -> instant_copy -> instant_end ... instant_free
 */
#pragma once

#include "vmm/base/parallel.h"
#include "vmm/machine/job.h"
#include "vmm/snapshot/spool.h"

/* Starts zeroed, with the first group filled in. */
struct instant {
    struct machine *machine;
    const char *noun;      /* for messages */
    struct page_sink sink; /* gets each page of memory and of `disks` at most once */
    struct disk_set disks;
    bool pause;     /* the guest waits for all of memory */
    bool slow_sink; /* so a guest that wants to write should not wait for it */
    bool over_base; /* as in struct disk_watch */
    /* Optional. With the guest stopped and saved: may set `wanted`, and clear bits of `owed`. */
    int (*choose)(struct instant *instant, struct vmm_error *err);
    /* Optional, on any thread. Stands in for instant_copy_chunk(), which it calls. */
    int (*copy)(struct instant *instant, uint64_t first, unsigned lane, struct vmm_error *err);

    struct state *shape, *state;
    uint64_t *wanted; /* of memory; NULL means all. It is freed with the rest */
    uint64_t *owed;   /* of the disks, by page */
    uint64_t chunk_pages;
    bool guest_waits; /* it would be running but for this job */
    atomic_int stop;  /* why the job must end, or 0 */
    atomic_bool live;
    _Atomic uint64_t done_pages, total_pages, downtime_ns;

    struct page_sink early; /* for pages that are about to change */
    struct spool spool;
    struct disk_watch watches[VMM_MAX_DISKS];
    bool watching, copied_memory;
    struct lane_room {
        struct page_walker *walker;
        uint8_t *room;
    } lanes[MAX_THREADS + 1];
};

/* For one more thread than instant_copy() has. */
#define SPARE_LANE MAX_THREADS

/* Saves the shape, while the guest runs. */
int instant_prepare(struct instant *instant, struct vmm_error *err);

/* Stops the guest for its state, and for its memory too unless the pager can capture that. */
int instant_take(struct instant *instant, struct vmm_job *job, struct vmm_error *err);

int instant_copy(struct instant *instant, struct vmm_error *err);

/* One thread for each lane, and for each chunk. `first` is a multiple of `chunk_pages`. */
int instant_copy_chunk(struct instant *instant, uint64_t first, unsigned lane,
                       struct vmm_error *err);

/* Must follow, whatever has failed. Returns `result`, or else its own. */
int instant_end(struct instant *instant, int result, struct vmm_error *err);
void instant_free(struct instant *instant);

/* Fails once `stop` is set. */
int instant_check(const struct instant *instant, struct vmm_error *err);

/* The job_ops of a job whose context begins with an instant. */
int instant_cancel(void *context, struct vmm_error *err);
void instant_abort(void *context);
void instant_status(void *context, struct vmm_job_status *status);
