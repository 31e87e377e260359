/* The job that receives a VM, and the epilogue that follows it. */
#include <stdio.h>
#include <stdlib.h>

#include "vmm/base/util.h"
#include "vmm/migrate/incoming.h"
#include "vmm/migrate/migrate.h"

/* How long a source that has missed DONE can still come back for it. */
#define LINGER_MS (10 * 60 * 1000)

static void close_doors(struct incoming *in)
{
    listener_destroy(in->listener);
    in->listener = NULL;
    target_hang_up(in);
}

static void take_leave(struct incoming *in, struct message farewell)
{
    struct message ignored;

    /* The other connections stay open a moment, so that their end does not overtake this. */
    if (session_part(&in->side.session, &farewell) && !in->source_left)
        session_hear_abort(&in->side.session, &ignored);
    close_doors(in);
}

/* The guest has all it needs, so a failure is no reason to end it. */
static void finish_memory(struct incoming *in)
{
    struct vmm_error error;

    if (intake_finish(in->intake, &error) && !in->side.stopping)
        log_warning(machine_log(in->side.machine), "%s", error.message);
}

/*
 * DONE is sent only once the job has ended, so that whoever hears of the migration's end from the
 * source finds this VM free for another job.
 */
static void run_epilogue(void *opaque)
{
    struct incoming *in = opaque;
    uint64_t deadline_ns = deadline_after_ms(LINGER_MS);
    struct message done = target_report(in, MESSAGE_DONE);
    struct vmm_error error;

    job_wait(in->side.job, DEADLINE_NEVER, NULL);
    job_put(in->side.job);
    in->side.job = NULL;
    if (in->commit_heard)
        session_send(&in->side.session, &done, &error);

    /* While the source is there, seeing it off comes first. */
    while (!in->side.stopping && in->side.session.control && in->stage != ARRIVAL_OVER)
        target_step(in, deadline_ns, &error);
    if (in->stage == ARRIVAL_OVER)
        close_doors(in);
    machine_linger(in->side.machine, false);
    finish_memory(in);
    while (!in->side.stopping && in->stage != ARRIVAL_OVER && monotonic_ns() < deadline_ns)
        target_step(in, deadline_ns, &error);
    take_leave(in, done);
}

static void announce(struct incoming *in)
{
    if (in->arrived)
        in->arrived(in->arrived_opaque, in->side.name);
}

static int complete(struct incoming *in, struct vmm_error *err)
{
    struct side *side = &in->side;

    for (unsigned i = 0; i < side->disks.count; i++)
        if (disk_settle(side->disks.list[i].disk, err))
            log_error(machine_log(side->machine), "a disk will not outlast the VM: %s",
                      err->message);
    disk_set_release(&side->disks);
    side->end_ns = monotonic_ns();
    announce(in);
    job_set_phase(side->job, "done");
    in->stage = ARRIVAL_COMPLETE;
    job_get(side->job);
    if (thread_start(&in->epilogue, machine_spawner(side->machine), THREAD_CONTROL, "vmm-epilogue",
                     run_epilogue, in, err)) {
        job_put(side->job);
        take_leave(in, target_report(in, MESSAGE_DONE));
        finish_memory(in);
        machine_linger(side->machine, false);
    }
    return 0;
}

static bool guest_has_finished(struct machine *machine)
{
    enum vmm_exit reason;

    machine_wait(machine, 0, &reason, NULL);
    return reason == VMM_EXIT_POWER_OFF || reason == VMM_EXIT_RESET || reason == VMM_EXIT_PANIC;
}

static int give_up(struct incoming *in, struct vmm_error *err)
{
    struct machine *machine = in->side.machine;

    /* A guest that powers off needs no more of its memory. */
    if (in->stage == ARRIVAL_RUNNING && guest_has_finished(machine)) {
        announce(in);
        take_leave(in, target_report(in, MESSAGE_DONE));
        return 0;
    }
    /* The source takes the answer to mean that the disks are free. */
    if (in->stage == ARRIVAL_READY)
        machine_release(machine, NULL);
    take_leave(in, wire_abort(in->source_left ? "" : err->message));
    return machine_fail(machine, err);
}

static int run_reception(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct incoming *in = context;

    in->side.job = job;
    job_set_phase(job, "listening");
    for (;;) {
        int ret = side_check(&in->side, err);

        if (!ret)
            ret = target_step(in, DEADLINE_NEVER, err);
        if (in->stage == ARRIVAL_RUNNING && target_has_all(in))
            return complete(in, err);
        if (ret)
            return give_up(in, err);
    }
}

static int cancel_reception(void *context, struct vmm_error *err)
{
    return side_cancel(&((struct incoming *)context)->side, err);
}

static void abort_reception(void *context)
{
    side_stop(&((struct incoming *)context)->side);
}

static void describe_reception(void *context, struct vmm_job_status *status)
{
    struct incoming *in = context;
    struct message message = target_report(in, MESSAGE_PROGRESS);

    side_status(&in->side, &message.report, status);
    if (in->intake) {
        status->total_bytes = intake_total_pages(in->intake) * host_page_bytes();
        status->done_bytes = intake_present_pages(in->intake) * host_page_bytes();
    }
}

static const struct job_ops incoming_ops = {
    .name = "migration to this VM",
    .run = run_reception,
    .cancel = cancel_reception,
    .abort = abort_reception,
    .status = describe_reception,
};

int migrate_receive(struct machine *machine, const struct vmm_receive *options,
                    struct incoming **out, struct vmm_job **job, struct vmm_error *err)
{
    struct side_options common = {options->address, options->key_file, options->insecure,
                                  options->link_timeout_ms};
    struct incoming *in = calloc(1, sizeof(*in));
    int ret = in ? side_init(&in->side, machine, &common, err) : error_no_memory(err);

    if (!ret) {
        in->arrived = options->arrived;
        in->arrived_opaque = options->arrived_opaque;
        in->take_memory = options->take_memory;
        ret = machine_require(machine, CAN_FETCH, err);
    }
    if (!ret)
        ret = listener_create(&in->side.address, in->side.key, machine_log(machine), &in->listener,
                              err);
    if (!ret)
        ret = machine_reserve(machine, true, err);
    if (!ret)
        ret = job_start(machine, &incoming_ops, in, job, err);
    if (ret)
        incoming_free(in);
    else
        *out = in;
    return ret;
}

struct text_buffer {
    char *text;
    size_t capacity;
};

static int copy_address(void *context, void *argument, struct vmm_error *err)
{
    const struct incoming *in = context;
    const struct text_buffer *buffer = argument;

    if ((size_t)snprintf(buffer->text, buffer->capacity, "%s", in->side.address.text) >=
        buffer->capacity)
        return error_set(err, ERANGE, "the address does not fit in %zu bytes", buffer->capacity);
    return 0;
}

int migrate_get_address(struct vmm_job *job, char *address, size_t capacity, struct vmm_error *err)
{
    return job_visit(job, &incoming_ops, copy_address, &(struct text_buffer){address, capacity},
                     err);
}

void incoming_stop(struct incoming *in)
{
    if (!in)
        return;
    side_stop(&in->side);
    thread_join(&in->epilogue);
}

void incoming_free(struct incoming *in)
{
    if (!in)
        return;
    listener_destroy(in->listener);
    intake_destroy(in->intake);
    side_destroy(&in->side);
    free(in);
}
