/* The configuration as GET /vm/config shows it. */
#include "vmm/api/settings.h"

#include "vmm/api/support.h"

#include <string.h>

static void put_bucket(json_t *limiter, const char *key, const struct vmm_bucket *bucket)
{
    if (!bucket->capacity)
        return;

    json_t *object = json_object();

    put_number(object, "size", bucket->capacity);
    put_number(object, "one_time_burst", bucket->burst);
    put_number(object, "refill_time", bucket->refill_ms);
    put_json(limiter, key, object);
}

static void put_limit(json_t *entry, const char *key, const struct vmm_rate_limit *limit)
{
    json_object_del(entry, key);
    if (!limit->bytes.capacity && !limit->operations.capacity)
        return;

    json_t *limiter = json_object();

    put_bucket(limiter, "bandwidth", &limit->bytes);
    put_bucket(limiter, "ops", &limit->operations);
    put_json(entry, key, limiter);
}

static json_t *entry_for(json_t *list, const char *key, const char *id)
{
    json_t *entry = find_entry(list, key, id);

    if (entry)
        return entry;
    entry = json_pack("{so}", key, printable_json(id));
    return json_array_append_new(list, entry) ? NULL : entry;
}

static void add_service(json_t *report, const struct vmm_device_info *device)
{
    const struct vmm_metadata *service = device->metadata;

    if (!json_object_get(report, "mmds-config"))
        put_json(report, "mmds-config",
                 json_pack("{ss s[] ss sb}", "version", service->needs_token ? "V2" : "V1",
                           "network_interfaces", "ipv4_address", service->address, "imds_compat",
                           service->only_text));
    json_array_append_new(
        json_object_get(json_object_get(report, "mmds-config"), "network_interfaces"),
        printable_json(device->id));
}

static void add_device(void *report, const struct vmm_device_info *device)
{
    json_t *entry;

    if (device->kind == VMM_DEVICE_DISK) {
        entry = entry_for(json_object_get(report, "drives"), "drive_id", device->id);
        put_json(entry, "path_on_host", printable_json(device->path));
        put_json(entry, "is_root_device", json_boolean(get_bool(entry, "is_root_device")));
        put_json(entry, "is_read_only", json_boolean(device->read_only));
        put_json(entry, "cache_type", json_string(device->ignore_flush ? "Unsafe" : "Writeback"));
        put_json(entry, "io_engine", json_string(device->no_io_uring ? "Sync" : "Async"));
        put_limit(entry, "rate_limiter", &device->limit);
    } else if (device->kind == VMM_DEVICE_NET) {
        entry = entry_for(json_object_get(report, "network-interfaces"), "iface_id", device->id);
        put_json(entry, "host_dev_name", printable_json(device->path));
        put_json(entry, "guest_mac", printable_json(device->mac));
        put_limit(entry, "rx_rate_limiter", &device->limit);
        put_limit(entry, "tx_rate_limiter", &device->tx_limit);
        if (device->metadata)
            add_service(report, device);
    } else if (device->kind == VMM_DEVICE_VSOCK && device->path) {
        put_json(report, "vsock",
                 json_pack("{sI so}", "guest_cid", (json_int_t)device->vsock_cid, "uds_path",
                           printable_json(device->path)));
    } else if (device->kind == VMM_DEVICE_RNG) {
        put_json(report, "entropy", json_object());
        put_limit(json_object_get(report, "entropy"), "rate_limiter", &device->limit);
    }
}

static void add_vm(json_t *report, struct vmm *vm)
{
    struct vmm_balloon_stats balloon = {.size = sizeof(balloon)};
    struct vmm_stats stats = {.size = sizeof(stats)};
    json_t *machine = json_object_get(report, "machine-config");

    if (vmm_get_stats(vm, &stats, NULL) || !stats.cpus)
        return;
    put_number(machine, "vcpu_count", stats.cpus);
    put_number(machine, "mem_size_mib", stats.memory_bytes / MEBIBYTE);
    put_json(machine, "smt", json_boolean(stats.smt));
    if (stats.backend == VMM_BACKEND_HUGETLB)
        put_json(machine, "huge_pages", json_string("2M"));
    json_object_del(report, "mmds-config");
    vmm_list_devices(vm, add_device, report, NULL);
    if (vmm_get_balloon(vm, &balloon, NULL))
        return;

    json_t *section = json_pack("{sb sb}", "deflate_on_oom", balloon.deflate_on_oom,
                                "free_page_reporting", balloon.free_page_reporting);

    put_number(section, "amount_mib", balloon.target_bytes / MEBIBYTE);
    put_number(section, "stats_polling_interval_s", (balloon.stats_interval_ms + 999) / 1000);
    put_json(report, "balloon", section);
}

/* What only the VM's first monitor was told. */
static void add_note(json_t *report, struct vmm *vm)
{
    const char *text = vmm_get_note(vm);
    struct vmm_error ignored;
    json_t *note = schema_parse(text, strlen(text), "", &ignored);

    if (note && !schema_check(note, config_fields, &ignored))
        json_object_update_recursive(report, note);
    json_decref(note);
}

/* Firecracker leaves no key out. An entry may be a list of such objects. */
static void add_unset(json_t *report)
{
    static const char *const unset[][2] = {
        {"boot-source", "{\"initrd_path\": null, \"boot_args\": null}"},
        {"drives", "{\"partuuid\": null, \"rate_limiter\": null, \"socket\": null}"},
        {"network-interfaces",
         "{\"guest_mac\": null, \"rx_rate_limiter\": null, \"tx_rate_limiter\": null}"},
        {"entropy", "{\"rate_limiter\": null}"},
        {"balloon", "{\"stats_polling_interval_s\": 0, \"free_page_reporting\": false, "
                    "\"free_page_hinting\": false}"},
        {NULL, "{\"balloon\": null, \"cpu-config\": null, \"logger\": null, \"metrics\": null, "
               "\"mmds-config\": null, \"vsock\": null, \"entropy\": null, \"pmem\": [], "
               "\"memory-hotplug\": null}"},
    };

    json_object_del(report, "cpu-config");
    for (size_t i = 0; i < COUNT(unset); i++) {
        json_t *section = unset[i][0] ? json_object_get(report, unset[i][0]) : report;
        json_t *defaults = json_loads(unset[i][1], 0, NULL);

        json_object_update_missing(section, defaults);
        for (size_t at = 0; at < json_array_size(section); at++)
            json_object_update_missing(json_array_get(section, at), defaults);
        json_decref(defaults);
    }
}

json_t *settings_report(struct monitor *monitor)
{
    json_t *report = json_pack("{s{si si sb sb ss} s{ss} s[] s[]}", "machine-config", "vcpu_count",
                               1, "mem_size_mib", DEFAULT_MEMORY_MIB, "smt", false,
                               "track_dirty_pages", false, "huge_pages", "None", "boot-source",
                               "kernel_image_path", "", "drives", "network-interfaces");
    json_t *settings = settings_copy(monitor);
    struct vmm *vm = monitor->vm;

    json_object_update_recursive(report, settings);
    json_decref(settings);
    if (vm) {
        add_note(report, vm);
        add_vm(report, vm);
    }
    add_unset(report);
    return report;
}
