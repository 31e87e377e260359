/*
 * Long work on a machine, one job at a time, on a THREAD_CONTROL thread of its own. Any thread
 * may make these calls.
 */
#pragma once

#include "vmm/machine/machine.h"

struct job_ops {
    const char *name; /* "migration", "snapshot" */
    /* The work. Returning -ECANCELED makes the job VMM_JOB_CANCELLED. */
    int (*run)(struct vmm_job *job, void *context, struct vmm_error *err);
    /* The next three are called with the job's lock held, until `run` returns. None may block. */
    /* Asks `run` to end, or refuses with the reason. */
    int (*cancel)(void *context, struct vmm_error *err);
    /* The machine has exited, so `run` must return promptly, whatever is lost. */
    void (*abort)(void *context);
    /* Optional: fills in the counters that the job keeps elsewhere. */
    void (*status)(void *context, struct vmm_job_status *status);
    /* Optional: frees `context`, on the job's thread, before the job counts as ended. */
    void (*destroy)(void *context);
};

/*
 * On success the job owns `context`, and `*job`, if given, is a reference for job_put(). The job
 * sets the status's state and, unless `ops->status` does, its total_us.
 */
int job_start(struct machine *machine, const struct job_ops *ops, void *context,
              struct vmm_job **job, struct vmm_error *err);
void job_get(struct vmm_job *job);
void job_put(struct vmm_job *job);

bool job_is_sandboxed(const struct vmm_job *job);
void job_set_phase(struct vmm_job *job, const char *phase);
void job_get_status(struct vmm_job *job, struct vmm_job_status *status);
int job_wait(struct vmm_job *job, uint64_t deadline_ns, struct vmm_error *err);
int job_cancel(struct vmm_job *job, struct vmm_error *err);

/*
 * Calls `visit` with the job's lock held. Fails unless the job is of this kind and still
 * running.
 */
int job_visit(struct vmm_job *job, const struct job_ops *ops,
              int (*visit)(void *context, void *argument, struct vmm_error *err), void *argument,
              struct vmm_error *err);

/* Waits for the latest job, once the machine has exited. */
void job_join(struct machine *machine);
