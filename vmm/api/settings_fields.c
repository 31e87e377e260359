/* The shapes of Firecracker's configuration. docs/openapi.yaml is tested against these tables. */
#include "vmm/api/settings.h"

#define MAX_INTERVAL_S 65535

static const struct field bucket_fields[] = {
    {.name = "size", .type = FIELD_NUMBER, .required = true},
    {.name = "refill_time", .type = FIELD_NUMBER, .required = true},
    {.name = "one_time_burst", .type = FIELD_NUMBER},
    {0},
};

static const struct field limiter_fields[] = {
    {.name = "bandwidth", .type = FIELD_OBJECT, .fields = bucket_fields},
    {.name = "ops", .type = FIELD_OBJECT, .fields = bucket_fields},
    {0},
};

const struct field boot_source_fields[] = {
    {.name = "kernel_image_path", .type = FIELD_TEXT, .required = true},
    {.name = "initrd_path", .type = FIELD_TEXT},
    {.name = "boot_args", .type = FIELD_TEXT},
    {0},
};

const struct field machine_fields[] = {
    {.name = "vcpu_count", .type = FIELD_NUMBER, .required = true, .min = 1, .max = VMM_MAX_CPUS},
    {.name = "mem_size_mib",
     .type = FIELD_NUMBER,
     .required = true,
     .min = 2,
     .max = MAX_MEMORY_MIB},
    {.name = "smt", .type = FIELD_BOOL},
    {.name = "track_dirty_pages", .type = FIELD_BOOL},
    {.name = "huge_pages", .type = FIELD_TEXT, .choices = "None|Transparent|2M"},
    {.name = "cpu_template", .type = FIELD_TEXT, .choices = CPU_TEMPLATES},
    {0},
};

const struct field machine_patch_fields[] = {
    {.name = "vcpu_count", .type = FIELD_NUMBER, .min = 1, .max = VMM_MAX_CPUS},
    {.name = "mem_size_mib", .type = FIELD_NUMBER, .min = 2, .max = MAX_MEMORY_MIB},
    {.name = "smt", .type = FIELD_BOOL},
    {.name = "track_dirty_pages", .type = FIELD_BOOL},
    {.name = "huge_pages", .type = FIELD_TEXT, .choices = "None|Transparent|2M"},
    {.name = "cpu_template", .type = FIELD_TEXT, .choices = CPU_TEMPLATES},
    {0},
};

/* The socket comes first: a drive that has one has no path, and should hear the real reason. */
const struct field drive_fields[] = {
    {.name = "socket", .type = FIELD_LACKING, .feature = "vhost-user drives"},
    {.name = "drive_id", .type = FIELD_TEXT, .required = true},
    {.name = "path_on_host", .type = FIELD_TEXT, .required = true},
    {.name = "is_root_device", .type = FIELD_BOOL, .required = true},
    {.name = "is_read_only", .type = FIELD_BOOL},
    {.name = "partuuid", .type = FIELD_TEXT},
    {.name = "cache_type", .type = FIELD_TEXT, .choices = "Unsafe|Writeback"},
    {.name = "io_engine", .type = FIELD_TEXT, .choices = "Sync|Async"},
    {.name = "rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {0},
};

const struct field drive_patch_fields[] = {
    {.name = "drive_id", .type = FIELD_TEXT, .required = true},
    {.name = "path_on_host", .type = FIELD_TEXT},
    {.name = "rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {0},
};

const struct field interface_fields[] = {
    {.name = "iface_id", .type = FIELD_TEXT, .required = true},
    {.name = "host_dev_name", .type = FIELD_TEXT, .required = true},
    {.name = "guest_mac", .type = FIELD_TEXT},
    {.name = "rx_rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {.name = "tx_rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {.name = "mtu", .type = FIELD_LACKING, .feature = "advertising an MTU (set it in the guest)"},
    {.name = "allow_mmds_requests",
     .type = FIELD_LACKING,
     .feature = "this way to MMDS, which Firecracker has dropped too (use /mmds/config)"},
    {0},
};

const struct field interface_patch_fields[] = {
    {.name = "iface_id", .type = FIELD_TEXT, .required = true},
    {.name = "rx_rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {.name = "tx_rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {0},
};

const struct field vsock_fields[] = {
    {.name = "guest_cid", .type = FIELD_NUMBER, .required = true, .min = 3, .max = UINT32_MAX - 1},
    {.name = "uds_path", .type = FIELD_TEXT, .required = true},
    {.name = "vsock_id", .type = FIELD_TEXT},
    {0},
};

const struct field entropy_fields[] = {
    {.name = "rate_limiter", .type = FIELD_OBJECT, .fields = limiter_fields},
    {0},
};

const struct field balloon_fields[] = {
    {.name = "amount_mib", .type = FIELD_NUMBER, .required = true, .max = MAX_MEMORY_MIB},
    {.name = "deflate_on_oom", .type = FIELD_BOOL, .required = true},
    {.name = "stats_polling_interval_s", .type = FIELD_NUMBER, .max = MAX_INTERVAL_S},
    {.name = "free_page_reporting", .type = FIELD_BOOL},
    {.name = "free_page_hinting", .type = FIELD_LACKING, .feature = LACKING_HINTING},
    {0},
};

const struct field balloon_patch_fields[] = {
    {.name = "amount_mib", .type = FIELD_NUMBER, .required = true, .max = MAX_MEMORY_MIB},
    {0},
};

const struct field balloon_interval_fields[] = {
    {.name = "stats_polling_interval_s",
     .type = FIELD_NUMBER,
     .required = true,
     .max = MAX_INTERVAL_S},
    {0},
};

const struct field logger_fields[] = {
    {.name = "log_path", .type = FIELD_TEXT},
    {.name = "level", .type = FIELD_TEXT},
    {.name = "show_level", .type = FIELD_BOOL},
    {.name = "show_log_origin", .type = FIELD_BOOL},
    {.name = "module", .type = FIELD_LACKING, .feature = "filtering the log by module"},
    {0},
};

const struct field metrics_fields[] = {
    {.name = "metrics_path", .type = FIELD_TEXT, .required = true},
    {.name = "emit_id", .type = FIELD_BOOL},
    {.name = "properties", .type = FIELD_LABELS},
    {0},
};

const struct field serial_fields[] = {
    {.name = "serial_out_path", .type = FIELD_TEXT},
    {.name = "rate_limiter", .type = FIELD_LACKING, .feature = "a rate limit on the serial port"},
    {0},
};

const struct field mmds_fields[] = {
    {.name = "network_interfaces", .type = FIELD_TEXTS, .required = true},
    {.name = "version", .type = FIELD_TEXT, .choices = "V1|V2"},
    {.name = "ipv4_address", .type = FIELD_TEXT},
    {.name = "imds_compat", .type = FIELD_BOOL},
    {0},
};

#define CUSTOM "custom CPU templates (use cpu_template, or 'vmm run --cpu-baseline')"

const struct field cpu_config_fields[] = {
    {.name = "kvm_capabilities", .type = FIELD_LACKING, .feature = CUSTOM},
    {.name = "cpuid_modifiers", .type = FIELD_LACKING, .feature = CUSTOM},
    {.name = "msr_modifiers", .type = FIELD_LACKING, .feature = CUSTOM},
    {.name = "reg_modifiers", .type = FIELD_LACKING, .feature = CUSTOM},
    {.name = "vcpu_features", .type = FIELD_LACKING, .feature = CUSTOM},
    {0},
};

/* Sections are applied in this order. */
const struct field config_fields[] = {
    {.name = "logger", .type = FIELD_OBJECT, .fields = logger_fields},
    {.name = "metrics", .type = FIELD_OBJECT, .fields = metrics_fields},
    {.name = "machine-config", .type = FIELD_OBJECT, .fields = machine_fields},
    {.name = "boot-source", .type = FIELD_OBJECT, .required = true, .fields = boot_source_fields},
    {.name = "drives", .type = FIELD_LIST, .max = VMM_MAX_DISKS, .fields = drive_fields},
    {.name = "network-interfaces",
     .type = FIELD_LIST,
     .max = VMM_MAX_NETS,
     .fields = interface_fields},
    {.name = "vsock", .type = FIELD_OBJECT, .fields = vsock_fields},
    {.name = "entropy", .type = FIELD_OBJECT, .fields = entropy_fields},
    {.name = "balloon", .type = FIELD_OBJECT, .fields = balloon_fields},
    {.name = "serial", .type = FIELD_OBJECT, .fields = serial_fields},
    {.name = "cpu-config", .type = FIELD_LACKING, .feature = CUSTOM},
    {.name = "mmds-config", .type = FIELD_OBJECT, .fields = mmds_fields},
    {.name = "pmem", .type = FIELD_LACKING, .feature = LACKING_PMEM},
    {.name = "memory-hotplug", .type = FIELD_LACKING, .feature = LACKING_HOTPLUG},
    {0},
};
