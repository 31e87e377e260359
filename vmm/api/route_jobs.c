/* Routes for jobs. A job never depends on the request that started it. */
#include "vmm/api/routes.h"

#include "vmm/common/unix_socket.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#define CLOSING_CHECK_MS 200
#define MIGRATE_MODES    "auto|postcopy|precopy"

static int await_job(struct monitor *monitor, struct vmm_job *job, struct vmm_error *err)
{
    for (;;) {
        bool closing = monitor->closing;
        int result = vmm_job_wait(job, CLOSING_CHECK_MS, err);

        if (result != -EINPROGRESS)
            return result;
        if (closing)
            return fail(err, -ESHUTDOWN, "the VM ended first");
    }
}

static json_t *job_report(struct vmm_job *job, struct vmm_job_status *status)
{
    static const char *const states[] = {"running", "completed", "failed", "cancelled"};
    struct vmm_error err;

    *status = (struct vmm_job_status){.size = sizeof(*status)};
    vmm_job_get_status(job, status, NULL);

    json_t *report =
        json_pack("{ss ss sf sf}", "status", states[status->state], "phase",
                  status->phase ? status->phase : "", "total_ms", (double)status->total_us / 1000,
                  "downtime_ms", (double)status->downtime_us / 1000);

    put_number(report, "bytes", status->bytes);
    put_number(report, "done_bytes", status->done_bytes);
    put_number(report, "total_bytes", status->total_bytes);
    if (status->state != VMM_JOB_RUNNING && vmm_job_wait(job, 0, &err))
        put_json(report, "error", printable_json(err.message));
    return report;
}

json_t *migration_report(const struct kept_job *migration)
{
    struct vmm_job_status status;
    json_t *report = job_report(migration->job, &status);

    put_number(report, "disk_bytes", status.disk_bytes);
    put_number(report, "faults", status.faults);
    put_number(report, "fault_p50_us", status.fault_p50_us);
    put_number(report, "fault_p99_us", status.fault_p99_us);
    put_number(report, "reconnects", status.reconnects);
    put_number(report, "rounds", status.rounds);
    put_json(report, "direction", json_string(migration->kind));
    return report;
}

/* Takes over the reference. How the migration ends is in the report, not in the HTTP status. */
static int answer_with(struct request *request, struct kept_job *migration, bool wait,
                       struct vmm_error *err)
{
    int result = wait ? await_job(request->monitor, migration->job, err) : 0;

    request->reply = migration_report(migration);
    kept_job_release(migration);
    return result == -ESHUTDOWN ? result : 0;
}

static const struct field migrate_fields[] = {
    {.name = "address", .type = FIELD_TEXT, .required = true},
    {.name = "mode", .type = FIELD_TEXT, .choices = MIGRATE_MODES},
    {.name = "key_file", .type = FIELD_TEXT},
    {.name = "insecure", .type = FIELD_BOOL},
    {.name = "disks", .type = FIELD_BOOL},
    {.name = "bandwidth_bytes", .type = FIELD_NUMBER},
    {.name = "link_timeout_ms", .type = FIELD_NUMBER},
    {.name = "wait", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(start_migration)
{
    const json_t *body = request->body;
    const char *mode = get_text(body, "mode");
    struct vmm_migrate options = {
        .size = sizeof(options),
        .address = get_text(body, "address"),
        .key_file = get_text(body, "key_file"),
        .insecure = get_bool(body, "insecure"),
        .mode = mode ? choice_index(MIGRATE_MODES, mode) : VMM_MIGRATE_AUTO,
        .bandwidth_bytes = get_number(body, "bandwidth_bytes"),
        .link_timeout_ms = get_number(body, "link_timeout_ms"),
        .name = request->monitor->named ? request->monitor->id : NULL,
        .flags = get_bool(body, "disks") ? VMM_WITH_DISKS : 0,
    };
    struct vmm_job *job;

    if (request->monitor->holder)
        return fail(err, -EPERM,
                    "the VM has a home, whose lease would stay behind; to move or upgrade it, "
                    "start another 'vmm run --home'");
    if (vmm_migrate(request->vm, &options, &job, err))
        return err->code;

    struct kept_job *migration = monitor_keep_job(request->monitor, JOB_MIGRATION, job, "outgoing");

    if (!migration)
        return fail(err, -ENOMEM, "out of memory; the migration goes on unwatched");
    return answer_with(request, migration, get_bool(body, "wait"), err);
}

static struct kept_job *latest_migration(struct request *request, struct vmm_error *err)
{
    struct kept_job *migration = monitor_get_job(request->monitor, JOB_MIGRATION);

    if (!migration)
        fail(err, -ENOENT, "this VM has no migration");
    return migration;
}

static ROUTE_HANDLER(get_migration)
{
    struct kept_job *migration = latest_migration(request, err);

    return migration ? answer_with(request, migration, false, err) : err->code;
}

static const struct field recover_fields[] = {
    {.name = "address", .type = FIELD_TEXT, .required = true},
    {.name = "wait", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(recover_migration)
{
    struct kept_job *migration = latest_migration(request, err);

    if (migration && !vmm_job_recover(migration->job, get_text(request->body, "address"), err))
        return answer_with(request, migration, get_bool(request->body, "wait"), err);
    kept_job_release(migration);
    return err->code;
}

static ROUTE_HANDLER(cancel_migration)
{
    struct kept_job *migration = latest_migration(request, err);

    if (migration && !vmm_job_cancel(migration->job, err))
        return answer_with(request, migration, true, err);
    kept_job_release(migration);
    return err->code;
}

static json_t *other_report(const struct kept_job *kept)
{
    struct vmm_job_status status;
    json_t *report = job_report(kept->job, &status);

    put_json(report, "kind", json_string(kept->kind));
    put_json(report, "live", json_boolean(status.live));
    return report;
}

/* Takes `job`, and waits for it. `report` may be NULL. */
static int see_through(struct request *request, struct vmm_job *job, const char *kind,
                       json_t **report, struct vmm_error *err)
{
    struct kept_job *kept = monitor_keep_job(request->monitor, JOB_OTHER, job, kind);
    int result = kept ? await_job(request->monitor, job, err)
                      : fail(err, -ENOMEM, "out of memory; the %s goes on unwatched", kind);

    if (kept && !result && report)
        *report = other_report(kept);
    kept_job_release(kept);
    return result;
}

int take_snapshot(struct request *request, const struct vmm_snapshot *options, json_t **report,
                  struct vmm_error *err)
{
    struct vmm_job *job;

    if (vmm_snapshot(request->vm, options, &job, err) ||
        see_through(request, job, "snapshot", report, err))
        return err->code;
    if (report)
        put_json(*report, "path", json_string(options->path));
    return 0;
}

static const struct field snapshot_fields[] = {
    {.name = "path", .type = FIELD_TEXT, .required = true},
    {.name = "base", .type = FIELD_TEXT},
    {.name = "memory_path", .type = FIELD_TEXT},
    {.name = "pause", .type = FIELD_BOOL},
    {.name = "disks", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(snapshot)
{
    struct vmm_snapshot options = {
        .size = sizeof(options),
        .path = get_text(request->body, "path"),
        .base = get_text(request->body, "base"),
        .memory_path = get_text(request->body, "memory_path"),
        .pause = get_bool(request->body, "pause"),
        .flags = get_bool(request->body, "disks") ? VMM_WITH_DISKS : 0,
    };

    return take_snapshot(request, &options, &request->reply, err);
}

static const struct field store_fields[] = {
    {.name = "park", .type = FIELD_BOOL},
    {.name = "pause", .type = FIELD_BOOL},
    {.name = "disks", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(start_store)
{
    bool park = get_bool(request->body, "park");
    struct vmm_job *job;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno(err, "cannot make a socket");

    struct vmm_snapshot options = {
        .size = sizeof(options),
        .pause = get_bool(request->body, "pause"),
        .flags = park                               ? VMM_PARK
                 : get_bool(request->body, "disks") ? VMM_WITH_DISKS
                                                    : 0,
        .store_fd = ends[0],
        .store_holder = request->monitor->holder,
    };
    int result = vmm_snapshot(request->vm, &options, &job, err);

    close(ends[0]);
    if (result) {
        close(ends[1]);
        return result;
    }
    kept_job_release(
        monitor_keep_job(request->monitor, JOB_OTHER, job, park ? "park" : "snapshot"));
    request->stream_fd = ends[1];
    return 0;
}

static const struct field fork_fields[] = {
    {.name = "count", .type = FIELD_NUMBER, .required = true, .min = 1, .max = VMM_MAX_CHILDREN},
    {0},
};

/* Sends one end of a new socket over `carrier`, and returns the other or -1. */
static int pass_socket(int carrier)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -1;
    if (socket_send_fd(carrier, "", 1, ends[1]) != 1) {
        close(ends[0]);
        ends[0] = -1;
    }
    close(ends[1]);
    return ends[0];
}

static ROUTE_HANDLER(start_fork)
{
    int carrier[2], sockets[VMM_MAX_CHILDREN], result = 0;
    struct vmm_fork options = {sizeof(options), sockets, 0};
    struct vmm_job *job;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, carrier))
        return fail_errno(err, "cannot make a socket");
    while (!result && options.count < get_number(request->body, "count")) {
        if ((sockets[options.count] = pass_socket(carrier[0])) < 0)
            result = fail_errno(err, "cannot make a socket for each child");
        else
            options.count++;
    }
    if (!result && !(result = vmm_fork(request->vm, &options, &job, err))) {
        kept_job_release(monitor_keep_job(request->monitor, JOB_OTHER, job, "fork"));
        request->stream_fd = carrier[1];
    } else {
        close(carrier[1]);
    }
    while (options.count)
        close(sockets[--options.count]);
    close(carrier[0]);
    return result;
}

static const struct field checkpoint_fields[] = {
    {.name = "tag", .type = FIELD_TEXT},
    {.name = "delete", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(checkpoint)
{
    struct vmm_job *job;

    if ((get_bool(request->body, "delete") ? vmm_delete_checkpoint : vmm_checkpoint)(
            request->vm, get_text(request->body, "tag"), &job, err))
        return err->code;
    return see_through(request, job, "checkpoint", &request->reply, err);
}

static const struct field rollback_fields[] = {{.name = "tag", .type = FIELD_TEXT}, {0}};

static ROUTE_HANDLER(roll_back)
{
    struct vmm_job *job;

    if (vmm_rollback(request->vm, get_text(request->body, "tag"), &job, err))
        return err->code;
    return see_through(request, job, "rollback", &request->reply, err);
}

static int report_job(struct request *request, bool cancel, bool wait, struct vmm_error *err)
{
    struct kept_job *kept = monitor_get_job(request->monitor, JOB_OTHER);

    if (!kept)
        return fail(err, -ENOENT, "this VM has had no such job");

    int result = cancel ? vmm_job_cancel(kept->job, err) : 0;

    if (!result && wait && await_job(request->monitor, kept->job, err) == -ESHUTDOWN)
        result = err->code;
    if (!result)
        request->reply = other_report(kept);
    kept_job_release(kept);
    return result;
}

static ROUTE_HANDLER(get_job)
{
    return report_job(request, false, false, err);
}

static ROUTE_HANDLER(wait_for_job)
{
    return report_job(request, false, true, err);
}

static ROUTE_HANDLER(cancel_job)
{
    return report_job(request, true, true, err);
}

const struct route job_routes[] = {
    {"PUT", "/migration", start_migration, AFTER_START, migrate_fields},
    {"GET", "/migration", get_migration, ANY_TIME, NULL},
    {"PATCH", "/migration", recover_migration, AFTER_START, recover_fields},
    {"DELETE", "/migration", cancel_migration, AFTER_START, NULL},
    {"PUT", "/snapshot", snapshot, AFTER_START, snapshot_fields},
    {"PUT", "/store", start_store, AFTER_START, store_fields},
    {"PUT", "/fork", start_fork, AFTER_START, fork_fields},
    {"PUT", "/checkpoint", checkpoint, AFTER_START, checkpoint_fields},
    {"PUT", "/rollback", roll_back, AFTER_START, rollback_fields},
    {"GET", "/job", get_job, AFTER_START, NULL},
    {"GET", "/job/wait", wait_for_job, AFTER_START, NULL},
    {"DELETE", "/job", cancel_job, AFTER_START, NULL},
    {0},
};
