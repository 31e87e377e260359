/* The commands that hold a VM: run, receive and restore. */
#include "vmm/cli/foreground.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BALLOON_STATS_MS 5000
#define MAX_BASELINES    256

struct run_options {
    struct host_options host;
    struct vmm_balloon balloon;
    const char *baselines[MAX_BASELINES];
    bool with_balloon;
};

static FLAG_PARSER(set_memory)
{
    uint64_t *bytes = field;

    if (vmm_parse_size(text, MEBIBYTE, bytes, err))
        return err->code;
    if (!*bytes || *bytes % MEBIBYTE)
        return fail(err, -EINVAL, "'%s' is not a whole number of MiB, at least 1", text);
    return 0;
}

static FLAG_PARSER(set_cpus)
{
    if (flag_count(flag, text, field, err) || *(unsigned *)field > VMM_MAX_CPUS)
        return fail(err, -EINVAL, "'%s' is not a number from 1 to %d", text, VMM_MAX_CPUS);
    return 0;
}

static FLAG_PARSER(add_baseline)
{
    struct run_options *options = field;
    struct vmm_boot *boot = &options->host.guest.boot;

    if (boot->cpu_baseline_count == MAX_BASELINES)
        return fail(err, -E2BIG, "give at most %d, one for each kind of host", MAX_BASELINES);
    options->baselines[boot->cpu_baseline_count++] = text;
    boot->cpu_baselines = options->baselines;
    return 0;
}

#define RUN(member) offsetof(struct run_options, member)

static const struct flag run_flags[] = {
    {"cpus", "N", set_cpus, RUN(host.guest.boot.cpus), "vCPUs (default 1)", 0},
    {"smt", NULL, flag_set, RUN(host.guest.boot.smt), "show the vCPUs as pairs of threads", 0},
    {"cpu-baseline", "BASELINE", add_baseline, 0,
     "x86-64-v2, x86-64-v3 or a file from 'vmm doctor --cpu'; several give what they share", 0},
    {"memory", "SIZE", set_memory, RUN(host.guest.boot.memory_bytes),
     "guest RAM (default 256M; a bare number is MiB)", 0},
    {"balloon", NULL, flag_set, RUN(with_balloon), "add a balloon that reports free pages", 0},
    {"rng", NULL, flag_set, RUN(host.guest.boot.rng), "add an entropy device", 0},
    {"agent", NULL, flag_set, RUN(host.guest.boot.vsock),
     "add vsock for 'vmm exec' to your own kernel", 0},
    {"vsock-cid", "N", flag_count, RUN(host.guest.boot.vsock_cid),
     "the guest's vsock address (default 3)", 0},
    {"paused", NULL, flag_set, RUN(host.guest.boot.paused), "wait for 'vmm resume'", 0},
    {0},
};

static int run(int argc, char **argv)
{
    struct run_options options = {
        .balloon = {.size = sizeof(options.balloon),
                    .stats_interval_ms = BALLOON_STATS_MS,
                    .deflate_on_oom = true,
                    .free_page_reporting = true},
    };
    char **command = parse_arguments(&run_command, argc, argv, &options).guest_command;
    struct host_options *host = &options.host;
    struct vmm_boot *boot = &host->guest.boot;
    struct vmm_error err;

    host_options_finish(&run_command, host);
    if (command && host->on_reboot == REBOOT_RESTART)
        usage_error(&run_command, "a command would not outlast a reboot; leave out --on-reboot");
    if (boot->builtin && command)
        usage_error(&run_command, "a built-in workload cannot run a command; leave out --builtin");
    if (options.with_balloon)
        boot->balloon = &options.balloon;
    boot->vsock = boot->vsock || command || boot->vsock_cid;

    foreground_open(host, command);
    if (boot_find_kernel(&host->guest, &err) ||
        boot_make_cmdline(&host->guest, host->config.disk_count ? host->disks : NULL, &err) ||
        vmm_boot(foreground_create_vm(host), boot, &err))
        foreground_fail(&err);
    foreground_serve();
}

const struct command run_command = {
    .name = "run",
    .usage = "[OPTIONS] [-- COMMAND...]",
    .summary = "Boot a VM",
    .details = CONSOLE_HELP "\nWith no --kernel or --builtin it boots the guest that "
                            "vmm-make-guest made.\nWith a COMMAND it runs that there, and exits "
                            "with its status.",
    .flags = run_flags,
    .boot_flags = boot_flags,
    .host_flags = host_flags,
    .resource_flags = resource_flags,
    .guest_command = true,
    .run = run,
};

struct receive_options {
    struct host_options host;
    struct vmm_receive receive;
};

#define RECEIVE(member) offsetof(struct receive_options, member)

static const struct flag receive_flags[] = {
    {"key", "FILE", flag_text, RECEIVE(receive.key_file), "encrypt with a key from 'vmm keygen'",
     0},
    {"insecure", NULL, flag_set, RECEIVE(receive.insecure), "allow TCP without a key", 0},
    {"faults", FAULT_MODES, flag_choice, RECEIVE(host.config.faults),
     "who serves the guest's page faults", 0},
    {"link-timeout", "DURATION", flag_duration, RECEIVE(receive.link_timeout_ms),
     "silence after which the link counts as broken", 0},
    {"same-paths", NULL, flag_set, RECEIVE(host.config.same_paths),
     "open the disks, taps and vsock that the source names", 0},
    /* For 'vmm upgrade'. Every later release reads it in the command lines of this one. */
    {"replace", "PATH", flag_text, RECEIVE(host.replaced), NULL, 0},
    {0},
};

static int receive(int argc, char **argv)
{
    struct receive_options options = {.host.receives = true,
                                      .receive.size = sizeof(options.receive)};
    char address[PATH_MAX];
    struct vmm_error err;

    options.receive.address = parse_arguments(&receive_command, argc, argv, &options).operands[0];
    host_options_finish(&receive_command, &options.host);
    check_address(&receive_command, options.receive.address, options.receive.key_file,
                  options.receive.insecure);

    struct monitor *monitor = foreground_open(&options.host, NULL);

    options.receive.arrived = foreground_arrived;
    options.receive.take_memory = options.host.replaced;
    if (monitor_receive(monitor, foreground_create_vm(&options.host), &options.receive, address,
                        &err))
        foreground_fail(&err);
    make_printable(address);
    if (options.host.replaced) {
        dup2(SUCCESSOR_LOG_FD, STDERR_FILENO);
        close(SUCCESSOR_LOG_FD);
    } else if (monitor->logger.format == LOG_JSON) {
        fail(&err, 0, "listening on %s", address);
        logger_write(&monitor->logger, VMM_LOG_INFO, err.message);
    } else {
        fprintf(stderr, "listening on %s\n", address);
    }
    foreground_serve();
}

const struct command receive_command = {
    .name = "receive",
    .usage = "ADDRESS [OPTIONS]",
    .summary = "Wait for a VM to migrate here, and run it",
    .details = ADDRESS_HELP "\n" CONSOLE_HELP,
    .flags = receive_flags,
    .boot_flags = boot_flags,
    .host_flags = host_flags,
    .resource_flags = resource_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = receive,
};

struct restore_options {
    struct host_options host;
    struct vmm_restore restore;
};

#define RESTORE(member) offsetof(struct restore_options, member)

static const struct flag restore_flags[] = {
    {"load", "lazy|map|eager", flag_choice, RESTORE(restore.load),
     "on demand (default), shared with clones, or all first", 0},
    {"faults", FAULT_MODES, flag_choice, RESTORE(host.config.faults),
     "who serves the guest's page faults", 0},
    {"no-prefetch", NULL, flag_set, RESTORE(restore.no_prefetch),
     "load only what the guest touches, and keep no record", 0},
    {"memory-file", "FILE", flag_text, RESTORE(restore.memory_path),
     "the memory of a snapshot that keeps it apart", 0},
    {"uffd-socket", "PATH", flag_text, RESTORE(restore.uffd_socket),
     "get memory from an outside page-fault handler", 0},
    {"same-paths", NULL, flag_set, RESTORE(host.config.same_paths),
     "open the disks, taps and vsock that the snapshot names", 0},
    {"paused", NULL, flag_set, RESTORE(restore.paused), "wait for 'vmm resume'", 0},
    {0},
};

static int restore(int argc, char **argv)
{
    struct restore_options options = {.restore.size = sizeof(options.restore)};
    struct vmm_error err;

    options.restore.path = parse_arguments(&restore_command, argc, argv, &options).operands[0];
    host_options_finish(&restore_command, &options.host);
    foreground_open(&options.host, NULL);
    if (vmm_restore(foreground_create_vm(&options.host), &options.restore, &err))
        foreground_fail(&err);
    foreground_serve();
}

const struct command restore_command = {
    .name = "restore",
    .usage = "PATH [OPTIONS]",
    .summary = "Start a VM from a snapshot",
    .details = CONSOLE_HELP,
    .flags = restore_flags,
    .boot_flags = boot_flags,
    .host_flags = host_flags,
    .resource_flags = resource_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = restore,
};
