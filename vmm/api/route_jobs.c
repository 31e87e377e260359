/* Routes for migrations and snapshots. A job never depends on the request that started it. */
#include "vmm/api/routes.h"

#include <errno.h>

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

json_t *migration_report(const struct migration *migration)
{
    struct vmm_job_status status;
    json_t *report = job_report(migration->job, &status);

    put_number(report, "faults", status.faults);
    put_number(report, "fault_p50_us", status.fault_p50_us);
    put_number(report, "fault_p99_us", status.fault_p99_us);
    put_number(report, "reconnects", status.reconnects);
    put_number(report, "rounds", status.rounds);
    put_json(report, "direction", json_string(migration->incoming ? "incoming" : "outgoing"));
    return report;
}

/* Takes over the reference. How the migration ends is in the report, not in the HTTP status. */
static int answer_with(struct request *request, struct migration *migration, bool wait,
                       struct vmm_error *err)
{
    int result = wait ? await_job(request->monitor, migration->job, err) : 0;

    request->reply = migration_report(migration);
    migration_release(migration);
    return result == -ESHUTDOWN ? result : 0;
}

static const struct field migrate_fields[] = {
    {.name = "address", .type = FIELD_TEXT, .required = true},
    {.name = "mode", .type = FIELD_TEXT, .choices = MIGRATE_MODES},
    {.name = "key_file", .type = FIELD_TEXT},
    {.name = "insecure", .type = FIELD_BOOL},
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
    };
    struct vmm_job *job;

    if (vmm_migrate(request->vm, &options, &job, err))
        return err->code;

    struct migration *migration = monitor_set_migration(request->monitor, job, false);

    if (!migration)
        return fail(err, -ENOMEM, "out of memory; the migration goes on unwatched");
    return answer_with(request, migration, get_bool(body, "wait"), err);
}

static struct migration *latest_migration(struct request *request, struct vmm_error *err)
{
    struct migration *migration = monitor_get_migration(request->monitor);

    if (!migration)
        fail(err, -ENOENT, "this VM has no migration");
    return migration;
}

static ROUTE_HANDLER(get_migration)
{
    struct migration *migration = latest_migration(request, err);

    return migration ? answer_with(request, migration, false, err) : err->code;
}

static const struct field recover_fields[] = {
    {.name = "address", .type = FIELD_TEXT, .required = true},
    {.name = "wait", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(recover_migration)
{
    struct migration *migration = latest_migration(request, err);

    if (migration && !vmm_job_recover(migration->job, get_text(request->body, "address"), err))
        return answer_with(request, migration, get_bool(request->body, "wait"), err);
    migration_release(migration);
    return err->code;
}

static ROUTE_HANDLER(cancel_migration)
{
    struct migration *migration = latest_migration(request, err);

    if (migration && !vmm_job_cancel(migration->job, err))
        return answer_with(request, migration, true, err);
    migration_release(migration);
    return err->code;
}

int take_snapshot(struct request *request, const struct vmm_snapshot *options, json_t **report,
                  struct vmm_error *err)
{
    struct vmm_job_status status;
    struct vmm_job *job;

    if (vmm_snapshot(request->vm, options, &job, err))
        return err->code;

    int result = await_job(request->monitor, job, err);

    if (!result && report) {
        *report = job_report(job, &status);
        put_json(*report, "live", json_boolean(status.live));
        put_json(*report, "path", json_string(options->path));
    }
    vmm_job_free(job);
    return result;
}

static const struct field snapshot_fields[] = {
    {.name = "path", .type = FIELD_TEXT, .required = true},
    {.name = "base", .type = FIELD_TEXT},
    {.name = "memory_path", .type = FIELD_TEXT},
    {.name = "pause", .type = FIELD_BOOL},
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
    };

    return take_snapshot(request, &options, &request->reply, err);
}

const struct route job_routes[] = {
    {"PUT", "/migration", start_migration, AFTER_START, migrate_fields},
    {"GET", "/migration", get_migration, ANY_TIME, NULL},
    {"PATCH", "/migration", recover_migration, AFTER_START, recover_fields},
    {"DELETE", "/migration", cancel_migration, AFTER_START, NULL},
    {"PUT", "/snapshot", snapshot, AFTER_START, snapshot_fields},
    {0},
};
