/*
 * Firecracker's description of a VM. The config file and the PUT routes fill the same sections, and
 * a boot reads them. Whoever changes them holds monitor->start_lock, or is the only thread.
 */
#pragma once

#include "vmm/api/monitor.h"
#include "vmm/api/schema.h"

#define MAX_CONFIG_BYTES   (1 << 20)
#define DEFAULT_MEMORY_MIB 128
#define MAX_MEMORY_MIB     (2 << 20)

#define CPU_TEMPLATES "None|C3|T2|T2S|T2CL|T2A|V1N1"

#define LACKING_PMEM    "pmem devices"
#define LACKING_HOTPLUG "memory hotplug"
#define LACKING_HINTING "free page hinting (it has free page reporting)"

extern const struct field boot_source_fields[], machine_fields[], machine_patch_fields[],
    drive_fields[], drive_patch_fields[], interface_fields[], interface_patch_fields[],
    vsock_fields[], entropy_fields[], balloon_fields[], balloon_patch_fields[],
    balloon_interval_fields[], logger_fields[], metrics_fields[], serial_fields[], mmds_fields[],
    cpu_config_fields[], config_fields[];

/* Sets a section, or one entry of a list, from a value that has been checked against its fields. */
int settings_put(struct monitor *monitor, const char *section, json_t *value,
                 struct vmm_error *err);

/* Applies the text of a config file. Errors begin with `name`. */
int settings_load_text(struct monitor *monitor, const char *text, size_t length, const char *name,
                       struct vmm_error *err);

/* Parses a file, which may be gzipped. `what` is what messages call it. NULL after an error. */
json_t *settings_read_file(const char *what, const char *path, struct vmm_error *err);

int settings_load_file(struct monitor *monitor, const char *path, struct vmm_error *err);

/* Until the start, listens on a vsock path in the device's place. NULL gives it up. */
int settings_hold_vsock(struct monitor *monitor, const char *path, struct vmm_error *err);

/* The caller's own copy of what has been set. */
json_t *settings_copy(struct monitor *monitor);

/* The same with defaults, and with the truth about a VM that exists, however it was started. */
json_t *settings_report(struct monitor *monitor);

/* Replaces the buckets that a "rate_limiter" object has. `limiter` may be NULL. */
void settings_read_limit(const json_t *limiter, struct vmm_rate_limit *limit);
