/* Routes for the VM as a whole: what it is, what it has done, and pausing and ending it. */
#include "vmm/api/metrics.h"
#include "vmm/api/routes.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#define CONNECT_TIMEOUT_MS 10000
#define MAX_WAITERS        32

static ROUTE_HANDLER(describe)
{
    enum vmm_state state = request->vm ? vmm_get_state(request->vm) : VMM_STATE_EMPTY;
    const char *word = state == VMM_STATE_RUNNING ? "Running" : "Paused";
    bool poses = request->monitor->is_firecracker;

    if (state == VMM_STATE_EMPTY || state == VMM_STATE_INCOMING)
        word = "Not started";
    request->reply = json_pack("{so ss ss ss}", "id", printable_json(request->monitor->id), "state",
                               word, "vmm_version", poses ? FIRECRACKER_API_VERSION : vmm_version(),
                               "app_name", poses ? "Firecracker" : "vmm");
    return 0;
}

static const struct field state_fields[] = {
    {.name = "state", .type = FIELD_TEXT, .required = true, .choices = "Paused|Resumed"},
    {0},
};

static ROUTE_HANDLER(set_state)
{
    if (choice_index("Paused", get_text(request->body, "state")) == 0)
        return vmm_pause(request->vm, err);
    return vmm_resume(request->vm, err);
}

static const struct field stop_fields[] = {
    {.name = "force", .type = FIELD_BOOL},
    {0},
};

static ROUTE_HANDLER(stop)
{
    if (request->vm && vmm_get_state(request->vm) == VMM_STATE_HANDED_OVER &&
        !get_bool(request->body, "force"))
        return fail(err, -EBUSY,
                    "the guest runs elsewhere and still needs memory from here; let the migration "
                    "finish, or force the stop and lose the guest");
    monitor_stop(request->monitor);
    return 0;
}

static ROUTE_HANDLER(await_ending)
{
    struct monitor *monitor = request->monitor;
    struct pollfd client = {.fd = request->client_fd};
    bool room = ++monitor->waiters <= MAX_WAITERS;

    pthread_rwlock_unlock(&monitor->vm_lock); /* it waits through reboots */
    while (room && !request->reply && !monitor->closing && poll(&client, 1, 0) <= 0)
        request->reply = monitor_await_ending(monitor, 1);
    pthread_rwlock_rdlock(&monitor->vm_lock);
    monitor->waiters--;
    if (!room)
        return fail(err, -EBUSY, "%d clients are waiting for this VM already", MAX_WAITERS);
    if (!request->reply)
        request->reply = monitor_await_ending(monitor, 0);
    return request->reply ? 0 : fail(err, -ECONNRESET, "the wait was given up");
}

void append_device(void *list, const struct vmm_device_info *device)
{
    static const char *const kinds[] = {"disk", "net", "vsock", "rng", "balloon"};
    json_t *entry = json_pack(
        "{ss so so}", "kind", (size_t)device->kind < COUNT(kinds) ? kinds[device->kind] : "other",
        "id", printable_json(device->id), "path", printable_json(device->path));

    if (device->kind == VMM_DEVICE_DISK) {
        put_json(entry, "read_only", json_boolean(device->read_only));
        put_number(entry, "capacity_bytes", device->capacity_bytes);
        if (device->format == VMM_DISK_QCOW2)
            put_json(entry, "format", json_string("qcow2"));
        if (device->overlay)
            put_json(entry, "overlay", printable_json(device->overlay));
        if (device->cow)
            put_json(entry, "cow", json_true());
        if (device->included)
            put_json(entry, "included", json_true());
    }
    if (device->kind == VMM_DEVICE_NET)
        put_json(entry, "mac", printable_json(device->mac));
    if (device->kind == VMM_DEVICE_VSOCK)
        put_number(entry, "cid", device->vsock_cid);
    put_number(entry, "read_bytes", device->read_bytes);
    put_number(entry, "written_bytes", device->written_bytes);
    put_number(entry, "operations", device->operations);
    put_number(entry, "errors", device->errors);
    json_array_append_new(list, entry);
}

static void add_counter(void *object, const char *name, uint64_t value)
{
    put_number(object, name, value);
}

static json_t *vcpu_report(struct vmm *vm, unsigned index)
{
    struct vmm_vcpu_stats stats = {.size = sizeof(stats)};

    if (vmm_get_vcpu_stats(vm, index, &stats, NULL))
        return NULL;

    json_t *report = json_object(), *kvm = json_object();

    put_number(report, "index", index);
    put_number(report, "thread_id", (uint64_t)stats.thread_id);
    put_number(report, "exits", stats.exits);
    put_number(report, "io_exits", stats.io_exits);
    put_number(report, "mmio_exits", stats.mmio_exits);
    put_number(report, "memory_fault_exits", stats.memory_fault_exits);
    put_number(report, "signal_exits", stats.signal_exits);
    put_number(report, "other_exits", stats.other_exits);
    put_number(report, "run_ns", stats.run_ns);
    put_number(report, "steal_ns", stats.steal_ns);
    vmm_get_kvm_stats(vm, index, add_counter, kvm, NULL); /* an old kernel has none */
    put_json(report, "kvm", kvm);
    return report;
}

json_t *stats_report(struct monitor *monitor, struct vmm_error *err)
{
    static const char *const backends[] = {NULL, "anon", "memfd", "hugetlb"};
    struct vmm_stats stats = {.size = sizeof(stats)};
    struct vmm *vm = monitor->vm;

    if (vm && vmm_get_stats(vm, &stats, err))
        return NULL;

    json_t *report =
        json_pack("{so si ss ss?}", "name", printable_json(monitor->id), "pid", getpid(), "state",
                  vmm_state_name(stats.state), "backend", backends[stats.backend]);
    json_t *vcpus = json_array(), *devices = json_array();
    struct kept_job *migration = monitor_get_job(monitor, JOB_MIGRATION);

    put_number(report, "memory_bytes", stats.memory_bytes);
    put_number(report, "resident_bytes", stats.resident_bytes);
    put_json(report, "working_set_bytes",
             stats.aging ? json_integer((json_int_t)stats.working_set_bytes) : json_null());
    put_json(report, "working_set_age_ms",
             stats.aging ? json_integer((json_int_t)stats.working_set_age_ms) : json_null());
    put_json(report, "huge_bytes",
             stats.huge_bytes < 0 ? json_null() : json_integer(stats.huge_bytes));
    put_number(report, "evicted_bytes", stats.evicted_bytes);
    put_number(report, "absent_bytes", stats.absent_bytes);
    put_number(report, "cold_store_bytes", stats.cold_store_bytes);
    put_number(report, "faults", stats.faults);
    put_number(report, "refaults", stats.refaults);
    put_number(report, "aging_passes", stats.aging_passes);
    for (unsigned i = 0; i < stats.cpus; i++)
        json_array_append_new(vcpus, vcpu_report(vm, i));
    put_json(report, "vcpus", vcpus);
    if (stats.cpus)
        vmm_list_devices(vm, append_device, devices, NULL);
    put_json(report, "devices", devices);
    put_json(report, "migration", migration ? migration_report(migration) : json_null());
    kept_job_release(migration);
    if (!report)
        fail(err, -ENOMEM, "out of memory");
    return report;
}

static ROUTE_HANDLER(get_stats)
{
    request->reply = stats_report(request->monitor, err);
    return request->reply ? 0 : err->code;
}

static ROUTE_HANDLER(get_metrics)
{
    json_t *stats = stats_report(request->monitor, err);

    if (!stats)
        return err->code;
    request->text = metrics_text(stats);
    json_decref(stats);
    return request->text ? 0 : fail(err, -ENOMEM, "out of memory");
}

static const struct field connect_fields[] = {
    {.name = "port", .type = FIELD_NUMBER, .required = true, .max = UINT32_MAX},
    {.name = "timeout_ms", .type = FIELD_NUMBER, .min = 1, .max = 60000},
    {0},
};

static ROUTE_HANDLER(connect_vsock)
{
    int timeout_ms = (int)get_number(request->body, "timeout_ms"), fd;
    int result = vmm_vsock_connect(request->vm, (uint32_t)get_number(request->body, "port"),
                                   timeout_ms ? timeout_ms : CONNECT_TIMEOUT_MS, &fd, err);

    if (!result)
        request->stream_fd = fd;
    if (result == -ENODEV)
        return fail(err, result, "%s; start it with --agent or --vsock", err->message);
    if (result == -ECONNREFUSED || result == -ECONNRESET || result == -ETIMEDOUT ||
        result == -EAGAIN)
        request->status = 503;
    if (request->status == 503 && vmm_get_state(request->vm) == VMM_STATE_PAUSED)
        return fail(err, result, PAUSED_MESSAGE);
    return result;
}

const struct route vm_routes[] = {
    {"GET", "/", describe, ANY_TIME, NULL},
    {"PATCH", "/vm", set_state, AFTER_START, state_fields},
    {"PUT", "/vm/stop", stop, ANY_TIME, stop_fields},
    {"GET", "/vm/wait", await_ending, ANY_TIME, NULL},
    {"GET", "/stats", get_stats, ANY_TIME, NULL},
    {"GET", "/metrics", get_metrics, ANY_TIME, NULL},
    {"PUT", "/vsock/connect", connect_vsock, AFTER_START, connect_fields},
    {0},
};
