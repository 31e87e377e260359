/* Firecracker's routes for the devices of a VM that has started. */
#include "vmm/api/routes.h"
#include "vmm/api/settings.h"

#include <errno.h>
#include <string.h>

#define BALLOON_PAGE_BYTES 4096

struct limits {
    enum vmm_device_kind kind;
    const char *id;
    bool found;
    struct vmm_rate_limit limit, tx_limit;
};

static void note_limits(void *opaque, const struct vmm_device_info *device)
{
    struct limits *limits = opaque;

    if (device->kind != limits->kind || strcmp(device->id, limits->id) != 0)
        return;
    limits->found = true;
    limits->limit = device->limit;
    limits->tx_limit = device->tx_limit;
}

/* A PATCH changes only the buckets that it has, so it starts from those in force. */
static int find_limits(struct request *request, const char *id_key, struct limits *limits,
                       struct vmm_error *err)
{
    limits->id = request->id;
    if (request_check_id(request, id_key, err) ||
        vmm_list_devices(request->vm, note_limits, limits, err))
        return err->code;
    if (!limits->found)
        return fail(err, -ENODEV, "the VM has no device whose %s is '%s'", id_key, limits->id);
    return 0;
}

static ROUTE_HANDLER(patch_drive)
{
    const json_t *limiter = json_object_get(request->body, "rate_limiter");
    const char *path = get_text(request->body, "path_on_host");
    struct limits limits = {.kind = VMM_DEVICE_DISK};

    if (find_limits(request, "drive_id", &limits, err) ||
        (path && vmm_set_disk_path(request->vm, request->id, path, err)))
        return err->code;
    settings_read_limit(limiter, &limits.limit);
    return limiter ? vmm_set_disk_limit(request->vm, request->id, &limits.limit, err) : 0;
}

static ROUTE_HANDLER(patch_interface)
{
    const json_t *rx = json_object_get(request->body, "rx_rate_limiter");
    const json_t *tx = json_object_get(request->body, "tx_rate_limiter");
    struct limits limits = {.kind = VMM_DEVICE_NET};

    if (find_limits(request, "iface_id", &limits, err))
        return err->code;
    settings_read_limit(rx, &limits.limit);
    settings_read_limit(tx, &limits.tx_limit);
    return vmm_set_net_limits(request->vm, request->id, rx ? &limits.limit : NULL,
                              tx ? &limits.tx_limit : NULL, err);
}

static ROUTE_HANDLER(unplug)
{
    (void)request;
    return schema_refuse("unplugging devices, or PCI", err);
}

static ROUTE_HANDLER(patch_balloon)
{
    return vmm_set_balloon(request->vm, get_number(request->body, "amount_mib") * MEBIBYTE, err);
}

static ROUTE_HANDLER(patch_balloon_interval)
{
    return vmm_set_balloon_interval(
        request->vm, get_number(request->body, "stats_polling_interval_s") * 1000, err);
}

static ROUTE_HANDLER(get_balloon_stats)
{
    /* In the order of virtio's tags. */
    static const char *const names[] = {
        "swap_in",          "swap_out",    "major_faults",
        "minor_faults",     "free_memory", "total_memory",
        "available_memory", "disk_caches", "hugetlb_allocations",
        "hugetlb_failures", "oom_kill",    "alloc_stall",
        "async_scan",       "direct_scan", "async_reclaim",
        "direct_reclaim",
    };
    struct vmm_balloon_stats stats = {.size = sizeof(stats)};

    if (vmm_get_balloon(request->vm, &stats, err))
        return err->code;
    if (!stats.stats_interval_ms)
        return fail(
            err, -ENODATA,
            "the balloon has no statistics; give it a stats_polling_interval_s before the start");

    json_t *reply = request->reply = json_object();

    put_number(reply, "target_pages", stats.target_bytes / BALLOON_PAGE_BYTES);
    put_number(reply, "actual_pages", stats.actual_bytes / BALLOON_PAGE_BYTES);
    put_number(reply, "target_mib", stats.target_bytes / MEBIBYTE);
    put_number(reply, "actual_mib", stats.actual_bytes / MEBIBYTE);
    for (size_t tag = 0; tag < COUNT(names); tag++) {
        if (stats.valid & (1U << tag))
            put_number(reply, names[tag], stats.guest[tag]);
    }
    return 0;
}

const struct route device_routes[] = {
    {"PATCH", "/drives/*", patch_drive, AFTER_START, drive_patch_fields},
    {"DELETE", "/drives/*", unplug, ANY_TIME, NULL},
    {"PATCH", "/network-interfaces/*", patch_interface, AFTER_START, interface_patch_fields},
    {"DELETE", "/network-interfaces/*", unplug, ANY_TIME, NULL},
    {"PATCH", "/balloon", patch_balloon, AFTER_START, balloon_patch_fields},
    {"GET", "/balloon/statistics", get_balloon_stats, AFTER_START, NULL},
    {"PATCH", "/balloon/statistics", patch_balloon_interval, AFTER_START, balloon_interval_fields},
    {0},
};
