/* Firecracker's routes for describing a VM and starting it. */
#include "vmm/api/launch.h"
#include "vmm/api/metrics.h"
#include "vmm/api/routes.h"

#include <errno.h>

static ROUTE_HANDLER(get_version)
{
    request->reply = json_pack("{ss ss}", "firecracker_version", FIRECRACKER_API_VERSION,
                               "vmm_version", vmm_version());
    return 0;
}

static ROUTE_HANDLER(get_config)
{
    request->reply = settings_report(request->monitor);
    return 0;
}

static json_t *report_section(struct request *request)
{
    json_t *report = settings_report(request->monitor);
    json_t *section = json_incref(json_object_get(report, request->route->path + 1));

    json_decref(report);
    return section;
}

/* A section is named by its route. */
static ROUTE_HANDLER(get_section)
{
    request->reply = report_section(request);
    return json_is_object(request->reply)
               ? 0
               : fail(err, -ENODEV, "the VM has no %s", request->route->path + 1);
}

static ROUTE_HANDLER(put_section)
{
    return settings_put(request->monitor, request->route->path + 1, request->body, err);
}

static ROUTE_HANDLER(patch_machine)
{
    json_t *machine = report_section(request);
    int result = json_object_update(machine, request->body)
                     ? fail(err, -ENOMEM, "out of memory")
                     : settings_put(request->monitor, "machine-config", machine, err);

    json_decref(machine);
    return result;
}

static ROUTE_HANDLER(put_drive)
{
    if (request_check_id(request, "drive_id", err))
        return err->code;
    return settings_put(request->monitor, "drives", request->body, err);
}

static ROUTE_HANDLER(put_interface)
{
    if (request_check_id(request, "iface_id", err))
        return err->code;
    return settings_put(request->monitor, "network-interfaces", request->body, err);
}

static ROUTE_HANDLER(start)
{
    return launch_boot(request->monitor, err);
}

static ROUTE_HANDLER(flush_metrics)
{
    return metrics_flush(request->monitor, err);
}

static ROUTE_HANDLER(ctrl_alt_del)
{
    return vmm_ctrl_alt_del(request->vm, err);
}

#define ACTIONS "InstanceStart|FlushMetrics|SendCtrlAltDel"

static const struct field action_fields[] = {
    {.name = "action_type", .type = FIELD_TEXT, .required = true, .choices = ACTIONS},
    {0},
};

static ROUTE_HANDLER(act)
{
    static const struct route actions[] = {
        {.handle = start, .time = BEFORE_START},
        {.handle = flush_metrics, .time = AFTER_START},
        {.handle = ctrl_alt_del, .time = AFTER_START},
    };

    return request_run(
        request, &actions[choice_index(ACTIONS, get_text(request->body, "action_type"))], err);
}

static const struct field create_fields[] = {
    {.name = "snapshot_path", .type = FIELD_TEXT, .required = true},
    {.name = "mem_file_path", .type = FIELD_TEXT, .required = true},
    {.name = "snapshot_type", .type = FIELD_TEXT, .choices = "Full|Diff"},
    {0},
};

static ROUTE_HANDLER(create_snapshot)
{
    struct vmm_snapshot options = {
        .size = sizeof(options),
        .path = get_text(request->body, "snapshot_path"),
        .memory_path = get_text(request->body, "mem_file_path"),
        .memory_diff = text_is(request->body, "snapshot_type", "Diff"),
    };

    return take_snapshot(request, &options, NULL, err);
}

static ROUTE_HANDLER(load_snapshot)
{
    return launch_load(request->monitor, request->body, err);
}

static ROUTE_HANDLER(receive)
{
    return launch_receive(request->monitor, request->body, &request->reply, err);
}

const struct route setup_routes[] = {
    {"GET", "/version", get_version, ANY_TIME, NULL},
    {"GET", "/vm/config", get_config, ANY_TIME, NULL},
    {"GET", "/machine-config", get_section, ANY_TIME, NULL},
    {"PUT", "/machine-config", put_section, BEFORE_START, machine_fields},
    {"PATCH", "/machine-config", patch_machine, BEFORE_START, machine_patch_fields},
    {"PUT", "/cpu-config", put_section, BEFORE_START, cpu_config_fields},
    {"PUT", "/boot-source", put_section, BEFORE_START, boot_source_fields},
    {"PUT", "/drives/*", put_drive, BEFORE_START, drive_fields},
    {"PUT", "/network-interfaces/*", put_interface, BEFORE_START, interface_fields},
    {"PUT", "/vsock", put_section, BEFORE_START, vsock_fields},
    {"PUT", "/entropy", put_section, BEFORE_START, entropy_fields},
    {"GET", "/balloon", get_section, ANY_TIME, NULL},
    {"PUT", "/balloon", put_section, BEFORE_START, balloon_fields},
    {"PUT", "/logger", put_section, BEFORE_START, logger_fields},
    {"PUT", "/metrics", put_section, BEFORE_START, metrics_fields},
    {"PUT", "/serial", put_section, BEFORE_START, serial_fields},
    {"PUT", "/actions", act, ANY_TIME, action_fields},
    {"PUT", "/snapshot/create", create_snapshot, AFTER_START, create_fields},
    {"PUT", "/snapshot/load", load_snapshot, BEFORE_START, load_fields},
    {"PUT", "/migration/receive", receive, BEFORE_START, receive_fields},
    {0},
};
