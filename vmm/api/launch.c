#include "vmm/api/launch.h"

#include "vmm/api/mmds.h"
#include "vmm/api/routes.h"
#include "vmm/common/cmdline.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The strings in `config` belong to `settings`. */
struct launch {
    struct monitor *monitor;
    json_t *settings;
    struct vmm_config config;
    struct vmm_console console;
    struct vmm_disk disks[VMM_MAX_DISKS];
    struct vmm_net nets[VMM_MAX_NETS];
    struct vmm_metadata metadata;
    struct vmm *vm;
};

static const json_t *section(const struct launch *launch, const char *name)
{
    return json_object_get(launch->settings, name);
}

static void read_drive(const json_t *drive, struct vmm_disk *disk)
{
    *disk = (struct vmm_disk){
        .size = sizeof(*disk),
        .id = get_text(drive, "drive_id"),
        .path = get_text(drive, "path_on_host"),
        .read_only = get_bool(drive, "is_read_only"),
        .ignore_flush = text_is(drive, "cache_type", "Unsafe"),
        .no_io_uring = text_is(drive, "io_engine", "Sync"),
    };
    settings_read_limit(json_object_get(drive, "rate_limiter"), &disk->limit);
}

static void read_interface(const json_t *interface, struct vmm_net *net)
{
    *net = (struct vmm_net){
        .size = sizeof(*net),
        .id = get_text(interface, "iface_id"),
        .tap = get_text(interface, "host_dev_name"),
        .mac = get_text(interface, "guest_mac"),
    };
    settings_read_limit(json_object_get(interface, "rx_rate_limiter"), &net->rx_limit);
    settings_read_limit(json_object_get(interface, "tx_rate_limiter"), &net->tx_limit);
}

static void read_mmds(struct launch *launch)
{
    const json_t *mmds = section(launch, "mmds-config");
    const json_t *ids = json_object_get(mmds, "network_interfaces");

    launch->metadata =
        (struct vmm_metadata){sizeof(launch->metadata), get_text(mmds, "ipv4_address"),
                              text_is(mmds, "version", "V2"), get_bool(mmds, "imds_compat")};
    for (size_t i = 0; i < launch->config.net_count; i++)
        for (size_t at = 0; at < json_array_size(ids); at++)
            if (!strcmp(launch->nets[i].id, json_string_value(json_array_get(ids, at))))
                launch->nets[i].metadata = &launch->metadata;
}

static void begin(struct launch *launch, struct monitor *monitor)
{
    *launch = (struct launch){
        .monitor = monitor, .settings = settings_copy(monitor), .config = monitor->host};

    const json_t *drives = section(launch, "drives");
    const json_t *interfaces = section(launch, "network-interfaces");
    struct vmm_config *config = &launch->config;

    config->disks = launch->disks;
    config->disk_count = json_array_size(drives);
    for (size_t i = 0; i < config->disk_count; i++)
        read_drive(json_array_get(drives, i), &launch->disks[i]);
    config->nets = launch->nets;
    config->net_count = json_array_size(interfaces);
    for (size_t i = 0; i < config->net_count; i++)
        read_interface(json_array_get(interfaces, i), &launch->nets[i]);
    read_mmds(launch);
    config->flags |= VMM_CONFIG_CREATE_TAPS | VMM_CONFIG_CLAIM_LATE;
    config->vsock_path = get_text(section(launch, "vsock"), "uds_path");
    settings_hold_vsock(monitor, NULL, NULL);
    if (text_is(section(launch, "machine-config"), "huge_pages", "2M"))
        config->backend = VMM_BACKEND_HUGETLB;
    if (get_text(section(launch, "serial"), "serial_out_path")) {
        launch->console = (struct vmm_console){
            .input_fd = config->console ? config->console->input_fd : -1,
            .output_fd = monitor->serial_fd,
        };
        config->console = &launch->console;
    }
}

static int create(struct launch *launch, struct vmm_error *err)
{
    vmm_destroy(launch->vm);
    return vmm_create(&launch->config, &launch->vm, err)
               ? err->code
               : mmds_give(launch->monitor, launch->vm, err);
}

static int finish(struct launch *launch, int result, const char *news)
{
    struct vmm_error ignored;

    if (result) {
        vmm_destroy(launch->vm);
        settings_hold_vsock(launch->monitor, get_text(section(launch, "vsock"), "uds_path"),
                            &ignored);
    } else {
        logger_write(&launch->monitor->logger, VMM_LOG_INFO, news);
        monitor_adopt(launch->monitor, launch->vm);
    }
    json_decref(launch->settings);
    return result;
}

/* ---- Booting ---- */

static char *make_cmdline(const struct launch *launch)
{
    const json_t *root = json_array_get(section(launch, "drives"), 0);
    const char *args = get_text(section(launch, "boot-source"), "boot_args");
    const char *uuid = get_text(root, "partuuid");
    char *cmdline, *words;

    if (!args)
        args = vmm_default_cmdline();
    if (!get_bool(root, "is_root_device"))
        return strdup(args);

    if (asprintf(&words, "root=%s%s %s", uuid ? "PARTUUID=" : "/dev/vda", uuid ? uuid : "",
                 get_bool(root, "is_read_only") ? "ro" : "rw") < 0)
        return NULL;
    cmdline = cmdline_insert(args, words);
    free(words);
    return cmdline;
}

/* For GET /vm/config after a load: what the VM's devices do not tell. */
static char *make_note(const struct launch *launch)
{
    json_t *note =
        json_pack("{sO* sO* sO*}", "boot-source", section(launch, "boot-source"), "machine-config",
                  section(launch, "machine-config"), "drives", section(launch, "drives"));
    char *text = json_dumps(note, JSON_COMPACT);

    json_decref(note);
    return text;
}

int launch_boot(struct monitor *monitor, struct vmm_error *err)
{
    struct launch launch;

    begin(&launch, monitor);

    const json_t *source = section(&launch, "boot-source"), *wish = section(&launch, "balloon");
    const json_t *machine = section(&launch, "machine-config");
    const char *template = get_text(machine, "cpu_template");
    const char *baseline = text_is(machine, "cpu_template", "C3") ? "x86-64-c3" : "x86-64-t2";
    char *cmdline = make_cmdline(&launch), *note = make_note(&launch);
    struct vmm_balloon balloon = {
        .size = sizeof(balloon),
        .target_bytes = get_number(wish, "amount_mib") * MEBIBYTE,
        .stats_interval_ms = get_number(wish, "stats_polling_interval_s") * 1000,
        .deflate_on_oom = get_bool(wish, "deflate_on_oom"),
        .free_page_reporting = get_bool(wish, "free_page_reporting"),
    };
    struct vmm_boot boot = {
        .size = sizeof(boot),
        .kernel = get_text(source, "kernel_image_path"),
        .initrd = get_text(source, "initrd_path"),
        .cmdline = cmdline,
        .cpus = (unsigned)get_number(machine, "vcpu_count"),
        .smt = get_bool(machine, "smt"),
        .memory_bytes =
            (machine ? get_number(machine, "mem_size_mib") : DEFAULT_MEMORY_MIB) * MEBIBYTE,
        .balloon = wish ? &balloon : NULL,
        .rng = section(&launch, "entropy"),
        .vsock_cid = (uint32_t)get_number(section(&launch, "vsock"), "guest_cid"),
        .cpu_baselines = &baseline,
        .cpu_baseline_count = template && strcmp(template, "None") != 0,
        .note = note,
        .boot_timer = monitor->boot_timer,
    };
    int result = 0;

    settings_read_limit(json_object_get(section(&launch, "entropy"), "rate_limiter"),
                        &boot.rng_limit);
    if (!launch.settings || !cmdline)
        result = fail(err, -ENOMEM, "out of memory");
    else if (!source)
        result = fail(err, -EINVAL, "there is no kernel to start; PUT /boot-source first");
    else if (create(&launch, err) || vmm_boot(launch.vm, &boot, err))
        result = err->code;
    free(cmdline);
    free(note);
    return finish(&launch, result, "the VM has started");
}

/* ---- A VM that already exists elsewhere ---- */

static int check_nothing_to_boot(const struct launch *launch, struct vmm_error *err)
{
    static const char *const names[] = {"boot-source", "machine-config", "balloon", "entropy"};

    for (size_t i = 0; i < COUNT(names); i++) {
        if (section(launch, names[i]))
            return fail(err, -EINVAL,
                        "a saved or incoming VM brings its own %s, and this monitor has been "
                        "given one; use a new monitor",
                        names[i]);
    }
    return 0;
}

static const struct field backend_fields[] = {
    {.name = "backend_type", .type = FIELD_TEXT, .required = true, .choices = "File|Uffd"},
    {.name = "backend_path", .type = FIELD_TEXT, .required = true},
    {0},
};

static const struct field network_override_fields[] = {
    {.name = "iface_id", .type = FIELD_TEXT, .required = true},
    {.name = "host_dev_name", .type = FIELD_TEXT, .required = true},
    {0},
};

static const struct field vsock_override_fields[] = {
    {.name = "uds_path", .type = FIELD_TEXT, .required = true},
    {0},
};

const struct field load_fields[] = {
    {.name = "snapshot_path", .type = FIELD_TEXT, .required = true},
    {.name = "mem_file_path", .type = FIELD_TEXT},
    {.name = "mem_backend", .type = FIELD_OBJECT, .fields = backend_fields},
    {.name = "resume_vm", .type = FIELD_BOOL},
    {.name = "track_dirty_pages", .type = FIELD_BOOL},
    {.name = "enable_diff_snapshots", .type = FIELD_BOOL},
    {.name = "clock_realtime", .type = FIELD_BOOL},
    {.name = "huge_pages", .type = FIELD_TEXT, .choices = "Snapshot|None|Transparent|2M"},
    {.name = "network_overrides",
     .type = FIELD_LIST,
     .max = VMM_MAX_NETS,
     .fields = network_override_fields},
    {.name = "vsock_override", .type = FIELD_OBJECT, .fields = vsock_override_fields},
    {0},
};

/* The library would match an unknown id by its position, which no one who names it means. */
static int override_interface(struct launch *launch, const json_t *override, const json_t *saved,
                              struct vmm_error *err)
{
    const char *id = get_text(override, "iface_id");
    struct vmm_config *config = &launch->config;
    size_t at = 0;

    if (!text_is(find_entry(saved, "id", id), "kind", "net"))
        return fail(err, -ENOENT, "the snapshot has no network interface '%s'", id);
    while (at < config->net_count && strcmp(launch->nets[at].id, id) != 0)
        at++;
    if (at == VMM_MAX_NETS)
        return fail(err, -E2BIG, "a VM can have at most %d network interfaces", VMM_MAX_NETS);
    if (at == config->net_count)
        read_interface(override, &launch->nets[config->net_count++]);
    launch->nets[at].tap = get_text(override, "host_dev_name");
    return 0;
}

static void add_interface(void *list, const struct vmm_device_info *device)
{
    if (device->kind == VMM_DEVICE_NET)
        append_device(list, device);
}

static int apply_overrides(struct launch *launch, const json_t *body, struct vmm_error *err)
{
    const json_t *overrides = json_object_get(body, "network_overrides");
    const char *vsock_path = get_text(json_object_get(body, "vsock_override"), "uds_path");
    json_t *saved = json_array();
    int result = 0;

    launch->config.same_paths = true;
    if (vsock_path)
        launch->config.vsock_path = vsock_path;
    if (text_is(body, "huge_pages", "2M"))
        launch->config.backend = VMM_BACKEND_HUGETLB;
    if (json_array_size(overrides))
        result = vmm_inspect(get_text(body, "snapshot_path"), NULL, add_interface, saved, err);
    for (size_t i = 0; !result && i < json_array_size(overrides); i++)
        result = override_interface(launch, json_array_get(overrides, i), saved, err);
    json_decref(saved);
    return result;
}

/*
 * Clones share a mapped file, as Firecracker's do, unless the host's flags rule that out. Where its
 * pages cannot be checked as they are used, all are checked first.
 */
static int load_memory_file(struct launch *launch, struct vmm_restore restore,
                            struct vmm_error *err)
{
    struct vmm_restore mapped = restore;

    mapped.load = VMM_LOAD_MAP;
    mapped.check_mapped = true;
    if (!create(launch, err) && !vmm_restore(launch->vm, &mapped, err))
        return 0;
    if (create(launch, err))
        return err->code;

    struct vmm *vm = launch->vm;

    mapped.check_mapped = false;
    mapped.paused = true;
    if (vmm_restore(vm, &mapped, err))
        return vmm_get_state(vm) == VMM_STATE_EMPTY ? vmm_restore(vm, &restore, err) : err->code;
    if (vmm_verify(restore.path, restore.memory_path, err))
        return err->code;
    return restore.paused ? 0 : vmm_resume(vm, err);
}

int launch_load(struct monitor *monitor, const json_t *body, struct vmm_error *err)
{
    const json_t *backend = json_object_get(body, "mem_backend");
    struct vmm_restore restore = {
        .size = sizeof(restore),
        .path = get_text(body, "snapshot_path"),
        .memory_path = get_text(body, "mem_file_path"),
        .paused = !get_bool(body, "resume_vm"),
    };
    struct launch launch;

    if (backend && restore.memory_path)
        return fail(err, -EINVAL, "give mem_backend or mem_file_path, not both");
    if (text_is(backend, "backend_type", "Uffd"))
        restore.uffd_socket = get_text(backend, "backend_path");
    else if (backend)
        restore.memory_path = get_text(backend, "backend_path");

    begin(&launch, monitor);
    if (check_nothing_to_boot(&launch, err) || apply_overrides(&launch, body, err))
        return finish(&launch, err->code, NULL);
    if (restore.memory_path ? load_memory_file(&launch, restore, err)
                            : create(&launch, err) || vmm_restore(launch.vm, &restore, err))
        return finish(&launch, err->code, NULL);
    return finish(&launch, 0, "the snapshot is loaded");
}

const struct field receive_fields[] = {
    {.name = "address", .type = FIELD_TEXT, .required = true},
    {.name = "key_file", .type = FIELD_TEXT},
    {.name = "insecure", .type = FIELD_BOOL},
    {.name = "link_timeout_ms", .type = FIELD_NUMBER},
    {.name = "faults", .type = FIELD_TEXT, .choices = FAULT_MODES},
    {.name = "same_paths", .type = FIELD_BOOL},
    {0},
};

int launch_receive(struct monitor *monitor, const json_t *body, json_t **reply,
                   struct vmm_error *err)
{
    struct vmm_receive receive = {
        .size = sizeof(receive),
        .address = get_text(body, "address"),
        .key_file = get_text(body, "key_file"),
        .insecure = get_bool(body, "insecure"),
        .link_timeout_ms = get_number(body, "link_timeout_ms"),
    };
    const char *faults = get_text(body, "faults");
    char address[PATH_MAX];
    struct launch launch;

    begin(&launch, monitor);
    launch.config.same_paths = get_bool(body, "same_paths");
    if (faults)
        launch.config.faults = choice_index(FAULT_MODES, faults);
    if (check_nothing_to_boot(&launch, err) || create(&launch, err) ||
        monitor_receive(monitor, launch.vm, &receive, address, err))
        return finish(&launch, err->code, NULL);
    *reply = json_pack("{so}", "address", printable_json(address));
    return finish(&launch, 0, "waiting for a migration");
}
