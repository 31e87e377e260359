/* vmm with no command: Firecracker's flags, and a monitor that a config file or the API sets up. */
#include "vmm/api/launch.h"
#include "vmm/api/mmds.h"
#include "vmm/api/sockets.h"
#include "vmm/cli/foreground.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <time.h>

#define ANONYMOUS_ID   "anonymous-instance"
#define DEFAULT_SOCKET "/run/firecracker.socket"

struct firecracker_options {
    struct host_options host;
    const char *id, *config_path, *log_path, *level, *metrics_path, *mmds_path;
    bool show_level, show_origin, boot_timer;
    unsigned max_body_bytes, max_mmds_bytes;
    uint64_t start_us, start_cpu_us, parent_cpu_us;
};

static FLAG_PARSER(set_microseconds)
{
    char *end;

    errno = 0;
    *(uint64_t *)field = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || errno)
        return fail(err, -EINVAL, "'%s' is not a whole number of microseconds", text);
    return 0;
}

#define REFUSAL(name, feature)                                                                     \
    static FLAG_PARSER(name)                                                                       \
    {                                                                                              \
        (void)field;                                                                               \
        return schema_refuse(feature, err);                                                        \
    }

REFUSAL(no_pci, "PCI; its devices are virtio-mmio")
REFUSAL(no_filters, "custom seccomp filters; its own are built in")
REFUSAL(no_modules, "filtering the log by module")
REFUSAL(no_state_files, "Firecracker's state-file format; 'vmm inspect' describes its own")

#define OPTION(member) offsetof(struct firecracker_options, member)

static const struct flag firecracker_flags[] = {
    {"api-sock", "PATH", flag_text, OPTION(host.socket_path),
     "the control socket; without it, --id is the VM's name", 0},
    {"id", "ID", flag_text, OPTION(id), "what logs and the API call this VM", 0},
    {"config-file", "FILE", flag_text, OPTION(config_path), "boot the VM that this JSON describes",
     0},
    {"no-api", NULL, flag_set, OPTION(host.no_api), "have no control socket; needs --config-file",
     0},
    {"log-path", "FILE", flag_text, OPTION(log_path), "log to this file or FIFO, not to stderr", 0},
    {"level", "LEVEL", flag_text, OPTION(level), "Off, Error, Warning, Info, Debug or Trace", 0},
    {"show-level", NULL, flag_set, OPTION(show_level), "put the level in each line of the log", 0},
    {"show-log-origin", NULL, flag_set, OPTION(show_origin), "put an origin there too", 0},
    {"metrics-path", "FILE", flag_text, OPTION(metrics_path), "append metrics here every minute",
     0},
    {"http-api-max-payload-size", "BYTES", flag_count, OPTION(max_body_bytes),
     "the largest request body (default 51200)", 0},
    {"metadata", "FILE", flag_text, OPTION(mmds_path), "JSON for the metadata service", 0},
    {"mmds-size-limit", "BYTES", flag_count, OPTION(max_mmds_bytes),
     "the most metadata (default: the largest request body)", 0},
    {"boot-timer", NULL, flag_set, OPTION(boot_timer), "log when the guest says that it has booted",
     0},
    {"no-seccomp", NULL, flag_set, OPTION(host.no_sandbox), "do without the seccomp filters", 0},
    {"no-sandbox", NULL, flag_set, OPTION(host.no_sandbox), NULL, 0},
    {"start-time-us", "N", set_microseconds, OPTION(start_us), NULL, 0},
    {"start-time-cpu-us", "N", set_microseconds, OPTION(start_cpu_us), NULL, 0},
    {"parent-cpu-time-us", "N", set_microseconds, OPTION(parent_cpu_us), NULL, 0},
    {"enable-pci", NULL, no_pci, 0, NULL, 0},
    {"seccomp-filter", "FILE", no_filters, 0, NULL, 0},
    {"module", "NAME", no_modules, 0, NULL, 0},
    {"snapshot-version", NULL, no_state_files, 0, NULL, 0},
    {"describe-snapshot", "FILE", no_state_files, 0, NULL, 0},
    {0},
};

static uint64_t microseconds_since(clockid_t clock, uint64_t start_us)
{
    struct timespec now;

    clock_gettime(clock, &now);

    uint64_t now_us = (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;

    return start_us && now_us > start_us ? now_us - start_us : 0;
}

/* Takes over `value`. */
static int put_section(struct monitor *monitor, const char *name, json_t *value,
                       struct vmm_error *err)
{
    int result = value ? settings_put(monitor, name, value, err)
                       : fail(err, -EILSEQ, "the flags for the %s must be UTF-8", name);

    json_decref(value);
    return result;
}

static int configure(struct monitor *monitor, const struct firecracker_options *options,
                     struct vmm_error *err)
{
    if (options->max_body_bytes)
        monitor->max_body_bytes = options->max_body_bytes;
    monitor->max_mmds_bytes = options->max_mmds_bytes;
    monitor->is_firecracker = named_firecracker();
    monitor->boot_timer = options->boot_timer;
    monitor->startup_us = microseconds_since(CLOCK_MONOTONIC, options->start_us);
    monitor->startup_cpu_us = options->parent_cpu_us +
                              microseconds_since(CLOCK_PROCESS_CPUTIME_ID, options->start_cpu_us);
    if ((options->log_path || options->level || options->show_level || options->show_origin) &&
        put_section(monitor, "logger",
                    json_pack("{ss* ss* sb sb}", "log_path", options->log_path, "level",
                              options->level, "show_level", options->show_level, "show_log_origin",
                              options->show_origin),
                    err))
        return err->code;
    if (options->metrics_path &&
        put_section(monitor, "metrics", json_pack("{ss}", "metrics_path", options->metrics_path),
                    err))
        return err->code;
    if (options->mmds_path && mmds_load_file(monitor, options->mmds_path, err))
        return err->code;
    if (options->config_path &&
        (settings_load_file(monitor, options->config_path, err) || launch_boot(monitor, err)))
        return err->code;
    return 0;
}

static int firecracker(int argc, char **argv)
{
    struct firecracker_options options = {.host.panic_succeeds = true};
    struct host_options *host = &options.host;
    struct vmm_error err;

    parse_arguments(&firecracker_command, argc, argv, &options);
    if (host->no_api && !options.config_path)
        usage_error(&firecracker_command, "--no-api needs --config-file");
    if (!host->socket_path && named_firecracker())
        host->socket_path = DEFAULT_SOCKET;
    if (!host->socket_path && !options.id && !options.config_path)
        usage_error(NULL, "give a command first, such as 'run', or --api-sock PATH");
    if (options.id && sockets_check_name(options.id, &err))
        usage_error(&firecracker_command, "--id: %s", err.message);
    if (host->no_api)
        host->socket_path = NULL; /* Firecracker takes both */
    host_options_finish(&firecracker_command, host);
    host->name = options.id || !(host->socket_path || host->no_api) ? options.id : ANONYMOUS_ID;
    if (configure(foreground_open(host, NULL), &options, &err))
        foreground_fail(&err);
    foreground_serve();
}

const struct command firecracker_command = {
    .name = "",
    .usage = "--api-sock PATH [--config-file FILE] [OPTIONS]",
    .summary = "Run a monitor that takes Firecracker's config file and API",
    .details = CONSOLE_HELP,
    .flags = firecracker_flags,
    .resource_flags = resource_flags,
    .run = firecracker,
};
