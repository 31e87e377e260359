#include "vmm/machine/job.h"

#include <stdlib.h>

#include "vmm/base/util.h"
#include "vmm/machine/internal.h"

struct vmm_job {
    const struct job_ops *ops;
    struct machine *machine; /* used only by the job's thread, which the machine outlives */
    struct thread thread;
    atomic_uint references;
    uint64_t start_ns;
    bool sandboxed;

    pthread_mutex_t lock;
    pthread_cond_t ended;
    void *context;
    bool working; /* `context` may be used */
    struct vmm_job_status status;
    struct vmm_error error;
};

void job_get(struct vmm_job *job)
{
    job->references++;
}

void job_put(struct vmm_job *job)
{
    if (job && atomic_fetch_sub(&job->references, 1) == 1)
        free(job);
}

/* With the job's lock held. */
static void refresh_status(struct vmm_job *job)
{
    if (!job->working)
        return;
    job->status.total_us = (monotonic_ns() - job->start_ns) / NS_PER_US;
    if (job->ops->status)
        job->ops->status(job->context, &job->status);
}

static void stop_working(struct vmm_job *job)
{
    pthread_mutex_lock(&job->lock);
    refresh_status(job);
    job->working = false;
    pthread_mutex_unlock(&job->lock);
}

static void finish(struct vmm_job *job, int result, const struct vmm_error *error)
{
    pthread_mutex_lock(&job->lock);
    job->error = *error;
    job->error.code = result;
    if (result)
        job->status.state = result == -ECANCELED ? VMM_JOB_CANCELLED : VMM_JOB_FAILED;
    else
        job->status.state = VMM_JOB_COMPLETED;
    pthread_cond_broadcast(&job->ended);
    pthread_mutex_unlock(&job->lock);
}

static void job_main(void *opaque)
{
    struct vmm_job *job = opaque;
    struct machine *machine = job->machine;
    struct vmm_error error = {0};
    int ret;

    log_info(&machine->log, "%s: started", job->ops->name);
    ret = job->ops->run(job, job->context, &error);
    stop_working(job);
    if (ret)
        log_info(&machine->log, "%s: %s", job->ops->name, error.message);
    else
        log_info(&machine->log, "%s: completed in %.1f ms, with %.1f ms of downtime",
                 job->ops->name, (double)job->status.total_us / 1000,
                 (double)job->status.downtime_us / 1000);
    if (job->ops->destroy)
        job->ops->destroy(job->context);
    finish(job, ret, &error);

    pthread_mutex_lock(&machine->lock);
    machine_notify(machine, VMM_EVENT_JOB);
    pthread_mutex_unlock(&machine->lock);
}

static struct vmm_job *swap_job(struct machine *machine, struct vmm_job *job)
{
    struct vmm_job *previous;

    pthread_mutex_lock(&machine->lock);
    previous = machine->job;
    machine->job = job;
    pthread_mutex_unlock(&machine->lock);
    return previous;
}

void job_join(struct machine *machine)
{
    if (machine->job)
        thread_join(&machine->job->thread);
    job_put(swap_job(machine, NULL));
}

/* With the machine's `transition` held, which keeps machine->job from changing. */
static int launch(struct machine *machine, struct vmm_job *job, struct vmm_error *err)
{
    struct vmm_job_status previous = {.state = VMM_JOB_COMPLETED};
    int ret;

    if (machine->job)
        job_get_status(machine->job, &previous);
    if (previous.state == VMM_JOB_RUNNING)
        return error_set(err, EBUSY, "a %s is in progress; wait for it or cancel it",
                         machine->job->ops->name);
    job_join(machine);

    /* Published first, so that an exit from here on aborts it. */
    swap_job(machine, job);
    if (machine_state(machine) == VMM_STATE_EXITED)
        ret = machine_require_live(machine, err);
    else
        ret = thread_start(&job->thread, &machine->spawner, THREAD_CONTROL, "vmm-job", job_main,
                           job, err);
    if (ret) {
        stop_working(job);
        swap_job(machine, NULL);
    }
    return ret;
}

int job_start(struct machine *machine, const struct job_ops *ops, void *context,
              struct vmm_job **out, struct vmm_error *err)
{
    struct vmm_job *job = calloc(1, sizeof(*job));
    int ret;

    if (!job)
        return error_no_memory(err);
    job->ops = ops;
    job->machine = machine;
    job->sandboxed = machine->config.sandbox;
    job->references = 1;
    job->start_ns = monotonic_ns();
    job->context = context;
    job->working = true;
    job->status.phase = "starting";
    pthread_mutex_init(&job->lock, NULL);
    pthread_cond_init(&job->ended, NULL);

    pthread_mutex_lock(&machine->transition);
    ret = launch(machine, job, err);
    if (!ret && out) {
        job->references++;
        *out = job;
    }
    pthread_mutex_unlock(&machine->transition);
    if (ret)
        job_put(job);
    return ret;
}

void job_abort(struct machine *machine)
{
    struct vmm_job *job;

    pthread_mutex_lock(&machine->lock);
    job = machine->job;
    if (job)
        job->references++;
    pthread_mutex_unlock(&machine->lock);
    if (!job)
        return;
    pthread_mutex_lock(&job->lock);
    if (job->working)
        job->ops->abort(job->context);
    pthread_mutex_unlock(&job->lock);
    job_put(job);
}

bool job_is_sandboxed(const struct vmm_job *job)
{
    return job->sandboxed;
}

void job_set_phase(struct vmm_job *job, const char *phase)
{
    pthread_mutex_lock(&job->lock);
    job->status.phase = phase;
    pthread_mutex_unlock(&job->lock);
}

void job_get_status(struct vmm_job *job, struct vmm_job_status *status)
{
    pthread_mutex_lock(&job->lock);
    refresh_status(job);
    *status = job->status;
    pthread_mutex_unlock(&job->lock);
}

int job_wait(struct vmm_job *job, uint64_t deadline_ns, struct vmm_error *err)
{
    int ret = 0;

    pthread_mutex_lock(&job->lock);
    while (job->status.state == VMM_JOB_RUNNING &&
           cond_wait_until(&job->ended, &job->lock, deadline_ns))
        continue;
    if (job->status.state == VMM_JOB_RUNNING)
        ret = error_set(err, EINPROGRESS, "the %s is still in progress", job->ops->name);
    else if (job->error.code)
        ret = error_copy(err, &job->error);
    pthread_mutex_unlock(&job->lock);
    return ret;
}

int job_visit(struct vmm_job *job, const struct job_ops *ops,
              int (*visit)(void *context, void *argument, struct vmm_error *err), void *argument,
              struct vmm_error *err)
{
    int ret;

    if (job->ops != ops)
        return error_set(err, EINVAL, "that does not apply to a %s", job->ops->name);
    pthread_mutex_lock(&job->lock);
    ret = job->working ? visit(job->context, argument, err)
                       : error_set(err, EALREADY, "the %s has ended", ops->name);
    pthread_mutex_unlock(&job->lock);
    return ret;
}

static int ask_to_cancel(void *context, void *job, struct vmm_error *err)
{
    return ((struct vmm_job *)job)->ops->cancel(context, err);
}

int job_cancel(struct vmm_job *job, struct vmm_error *err)
{
    return job_visit(job, job->ops, ask_to_cancel, job, err);
}
