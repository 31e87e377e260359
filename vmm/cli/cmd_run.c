/* The commands that hold a VM: run, receive and restore. */
#include "vmm/cli/copy.h"
#include "vmm/cli/detour.h"
#include "vmm/cli/exec.h"
#include "vmm/cli/foreground.h"
#include "vmm/cli/home.h"
#include "vmm/cli/porter.h"
#include "vmm/cli/template.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define BALLOON_STATS_MS 5000
#define MAX_BASELINES    256
#define MAX_COPIES       64

struct run_options {
    struct host_options host;
    struct vmm_balloon balloon;
    const char *baselines[MAX_BASELINES];
    bool with_balloon;
    struct exec_options exec;
    bool interactive; /* as it always is */
    struct image_options image;
    struct template template;
    struct home_options home;
    struct inward_copy copies[MAX_COPIES];
    unsigned copy_count;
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

/* The guest's path is absolute, which tells the colon between them from others. */
static FLAG_PARSER(add_copy)
{
    struct run_options *options = field;
    const char *colon = strstr(text, ":/");
    struct stat status;

    if (!colon || colon == text)
        return fail(err, -EINVAL, "write HOST_PATH:/GUEST_PATH");
    if (options->copy_count == MAX_COPIES)
        return fail(err, -E2BIG, "give at most %d", MAX_COPIES);

    const char *source = strndup(text, (size_t)(colon - text));

    options->copies[options->copy_count].source = source;
    options->copies[options->copy_count++].destination = colon + 1;
    return source && !lstat(source, &status)
               ? 0
               : fail_errno(err, "cannot copy %.*s", (int)(colon - text), text);
}

static int exec_here(void *vm, const struct vmm_command *command, int *status,
                     struct vmm_error *err)
{
    return vmm_exec(vm, command, status, err);
}

#define RUN(member) offsetof(struct run_options, member)

static const struct flag run_flags[] = {
    {"image", "IMAGE", flag_text, RUN(image.reference),
     "the root: docker://NAME, oci:DIR[:TAG], docker-archive:FILE or a folder", 0},
    {"entrypoint", "PROGRAM", flag_text, RUN(image.entrypoint),
     "in place of the image's, and of its command; '' for none", 0},
    {"image-space", "SIZE", flag_size, RUN(image.space_bytes),
     "how much the guest can write over the image (default 8G)", 0},
    {"pull", NULL, flag_set, RUN(image.pull), "fetch the image even if the cache has it", 0},
    {"no-template", NULL, flag_set, RUN(image.no_template), "boot, and keep no template", 0},
    {"cpus", "N", set_cpus, RUN(host.guest.boot.cpus), "vCPUs (default 1)", 0},
    {"smt", NULL, flag_set, RUN(host.guest.boot.smt), "show the vCPUs as pairs of threads", 0},
    {"cpu-baseline", "BASELINE", add_baseline, 0,
     "a level such as x86-64-v3, or a file from 'vmm doctor --cpu'; several give what they share",
     0},
    {"memory", "SIZE", set_memory, RUN(host.guest.boot.memory_bytes),
     "guest RAM (default 256M; a bare number is MiB)", 0},
    {"balloon", NULL, flag_set, RUN(with_balloon), "add a balloon that reports free pages", 0},
    {"rng", NULL, flag_set, RUN(host.guest.boot.rng), "add an entropy device", 0},
    {"agent", NULL, flag_set, RUN(host.guest.boot.vsock),
     "add vsock for 'vmm exec' to your own kernel", 0},
    {"vsock-cid", "N", flag_count, RUN(host.guest.boot.vsock_cid),
     "the guest's vsock address (default 3)", 0},
    {"paused", NULL, flag_set, RUN(host.guest.boot.paused), "wait for 'vmm resume'", 0},
    {"env", "NAME[=VALUE]", flag_variable, RUN(exec), "set a variable for the command", 'e'},
    {"workdir", "DIR", flag_text, RUN(exec.command.folder), "the folder to run it in", 'w'},
    {"interactive", NULL, flag_set, RUN(interactive), "pass the input on, as is done anyway", 'i'},
    {"tty", NULL, flag_set, RUN(exec.command.terminal), "give the command a terminal", 't'},
    {"home", "PLACE", flag_text, RUN(home.store.location),
     "take over or resume the VM that lives at STORE/NAME, and boot only a new one", 0},
    {"save-every", "DURATION", flag_period, RUN(home.save_ms), "save it there this often", 0},
    {"park-after", "DURATION", flag_period, RUN(home.park_ms),
     "park it there once it has been idle this long", 0},
    {"key", "FILE", flag_text, RUN(home.store.key_file), "of that store, if it is encrypted", 0},
    {"lease", "DURATION", flag_period, RUN(home.store.lease_ms),
     "how long a silent host keeps it (default 20s)", 0},
    {"advertise", "HOST[:PORT]", flag_text, RUN(home.advertise),
     "where its holder can reach this host", 0},
    {"linger", NULL, flag_set, RUN(home.linger),
     "once it has moved on or is parked, exit only on SIGTERM", 0},
    {"copy", "HOST:GUEST", add_copy, 0, "first copy a file or a folder in, as 'vmm cp' does", 0},
    {0},
};

static void check_run(const struct run_options *options, char **command)
{
    const struct host_options *host = &options->host;
    const struct image_options *image = &options->image;
    const struct home_options *home = &options->home;
    const struct vmm_boot *boot = &host->guest.boot;
    bool has_command = command || image->reference;

    if (has_command && host->on_reboot == REBOOT_RESTART)
        usage_error(&run_command, "a command would not outlast a reboot; leave out --on-reboot");
    if (boot->builtin && has_command)
        usage_error(&run_command, "a built-in workload cannot run a command; leave out --builtin");
    if (!has_command && (options->exec.variable_count || options->exec.command.folder ||
                         options->exec.command.terminal))
        usage_error(&run_command, "-e, -t and -w are for a command; give one after --");
    if (options->copy_count && (boot->builtin || boot->paused))
        usage_error(&run_command, "--copy needs a running agent, so not --builtin or --paused");
    if (!host->has_home && (home->save_ms || home->park_ms || home->store.key_file ||
                            home->store.lease_ms || home->advertise || home->linger))
        usage_error(
            &run_command,
            "--save-every, --park-after, --key, --lease, --advertise and --linger go with --home");
    if (host->has_home && command && !image->reference)
        usage_error(&run_command, "with --home, a command needs --image");
    if (!image->reference &&
        (image->entrypoint || image->space_bytes || image->pull || image->no_template))
        usage_error(&run_command,
                    "--entrypoint, --image-space, --pull and --no-template go with --image");
}

/* Returns the main command. */
static char **prepare_image(struct run_options *options, char **command)
{
    struct host_options *host = &options->host;
    struct vmm_error err;

    if (image_prepare(&options->image, host, &err) ||
        !(command = image_words(&options->image, command, &err)) ||
        boot_make_cmdline(&host->guest, NULL, &err) ||
        template_prepare(&options->template, &options->image, host, &err)) {
        report_error(&err);
        exit(EXIT_UNFINISHED);
    }
    if (*options->template.path)
        grants_add_path(options->template.path, RIGHT_READ);
    options->exec.command.main = true;
    host->disposable = host->config.disk_count == IMAGE_DISKS && !host->detach;
    return command;
}

static int start_guest(struct run_options *options, struct vmm *vm, struct vmm_error *err)
{
    struct host_options *host = &options->host;

    if (*options->template.path
            ? template_restore(&options->template, vm, err)
            : boot_make_cmdline(&host->guest, host->config.disk_count ? host->disks : NULL, err) ||
                  vmm_boot(vm, &host->guest.boot, err))
        return err->code;
    if (options->image.reference && !host->guest.boot.paused) {
        if (!*options->template.path && await_agent(vm, err))
            return err->code;
        foreground_renew_identity();
    }
    for (unsigned i = 0; i < options->copy_count; i++)
        if (copy_finish(&options->copies[i], exec_here, vm, err))
            return err->code;
    return 0;
}

/* A VM that has run before brings its disks, and its command is under way. */
static _Noreturn void come_home(struct host_options *host, enum store_start start)
{
    struct vmm_error err;

    host->boots = false;
    host->receives = start == START_RECEIVE;
    host->config.disk_count = 0;
    if (home_start(foreground_open(host, NULL), host, &err))
        foreground_fail(&err);
    foreground_serve();
}

static int run(int argc, char **argv)
{
    struct run_options options = {
        .host.boots = true,
        .balloon = {.size = sizeof(options.balloon),
                    .stats_interval_ms = BALLOON_STATS_MS,
                    .deflate_on_oom = true,
                    .free_page_reporting = true},
    };
    char **command = parse_arguments(&run_command, argc, argv, &options).guest_command;
    struct host_options *host = &options.host;
    struct vmm_boot *boot = &host->guest.boot;
    enum store_start start = START_BOOT;
    struct vmm_error err;

    host->has_home = options.home.store.location;
    host_options_finish(&run_command, host);
    check_run(&options, command);
    if (options.with_balloon)
        boot->balloon = &options.balloon;
    boot->vsock = boot->vsock || command || options.copy_count || boot->vsock_cid;
    if (host->has_home && home_open(&options.home, &start, &err))
        return report_error(&err);
    if (start != START_BOOT)
        come_home(host, start);
    if (options.image.reference)
        command = prepare_image(&options, command);

    struct monitor *monitor =
        foreground_open(host, command ? exec_prepare(&options.exec, command) : NULL);

    /* tar must start before the monitor is confined, and waits until its stream is read. */
    for (unsigned i = 0; i < options.copy_count; i++)
        if (copy_begin(&options.copies[i], &err))
            foreground_fail(&err);
    if (!host->has_home)
        foreground_create_vm(host);
    if ((host->has_home && home_start(monitor, host, &err)) ||
        start_guest(&options, monitor->vm, &err))
        foreground_fail(&err);
    foreground_serve();
}

const struct command run_command = {
    .name = "run",
    .usage = "[OPTIONS] [-- COMMAND...]",
    .summary = "Boot a VM",
    .details = CONSOLE_HELP
    "\nWith no --kernel or --builtin it boots the guest that "
    "vmm-make-guest made.\nWith a COMMAND or an --image it runs that there, and exits "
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
    grants_add_path(options.receive.key_file, RIGHT_READ);
    if (!strncmp(options.receive.address, "unix:", strlen("unix:")))
        grants_add_path(options.receive.address + strlen("unix:"), RIGHT_SOCKET);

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
    struct store_options store;
    unsigned parent_fd;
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
    {"key", "FILE", flag_text, RESTORE(store.key_file), "of a store that is encrypted", 0},
    {"parent", "FD", flag_count, RESTORE(parent_fd), "in place of PATH: a socket from PUT /fork",
     0},
    {0},
};

static void grant_snapshot(const struct vmm_restore *restore)
{
    char real[PATH_MAX], record[PATH_MAX + sizeof(".prefetch")];
    const char *const paths[] = {restore->path,
                                 restore->path ? realpath(restore->path, real) : NULL};

    grants_add_path(restore->path, RIGHT_READ | RIGHT_BASES);
    grants_add_path(restore->memory_path, RIGHT_READ);
    for (size_t i = 0; i < COUNT(paths) && paths[i]; i++) {
        snprintf(record, sizeof(record), "%s.prefetch", paths[i]);
        grants_add_path(record, RIGHT_CHANGE);
    }
}

static int restore(int argc, char **argv)
{
    struct restore_options options = {.restore.size = sizeof(options.restore)};
    struct vmm_error err;

    options.restore.path = parse_arguments(&restore_command, argc, argv, &options).operands[0];
    host_options_finish(&restore_command, &options.host);
    if (!options.restore.path == !options.parent_fd)
        usage_error(&restore_command, "give the snapshot's PATH, or else --parent");
    options.host.is_clone = options.parent_fd;
    if (is_store(options.restore.path)) {
        options.store.location = options.restore.path;
        options.store.no_prefetch = options.restore.no_prefetch;
        options.restore.path = NULL;
        if ((options.restore.store_fd = store_connect(&options.store, "restore", &err)) < 0)
            return report_error(&err);
    } else if (options.store.key_file) {
        usage_error(&restore_command, "--key is for a snapshot in a store");
    }
    grant_snapshot(&options.restore);
    foreground_open(&options.host, NULL);

    struct vmm *vm = foreground_create_vm(&options.host);

    if (options.parent_fd ? vmm_start_child(vm, (int)options.parent_fd, &err)
                          : vmm_restore(vm, &options.restore, &err)) {
        if (err.code == -EACCES && detour_reason())
            fail(&err, err.code, "%s is a diff, and needs its base beside it or where it was: %s",
                 options.restore.path, detour_reason());
        foreground_fail(&err);
    }
    porter_settle();
    if (options.parent_fd || options.restore.store_fd)
        close(options.parent_fd ? (int)options.parent_fd : options.restore.store_fd);
    foreground_serve();
}

const struct command restore_command = {
    .name = "restore",
    .usage = "PATH|PLACE [OPTIONS]",
    .summary = "Start a VM from a snapshot",
    .details = CONSOLE_HELP,
    .flags = restore_flags,
    .boot_flags = boot_flags,
    .host_flags = host_flags,
    .resource_flags = resource_flags,
    .max_operands = 1,
    .run = restore,
};
