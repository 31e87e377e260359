/* vmm list, stats, pause, resume, stop and wait. */
#include "vmm/cli/client.h"
#include "vmm/cli/detach.h"
#include "vmm/cli/output.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static void print_list(const json_t *vms)
{
    int width = name_width(vms);

    printf("%-*s  %-12s %8s %5s %10s %10s\n", width, "NAME", "STATE", "PID", "CPUS", "MEMORY",
           "RESIDENT");
    for (size_t i = 0; i < json_array_size(vms); i++) {
        const json_t *vm = json_array_get(vms, i);

        printf("%-*s  %-12s", width, text_in(vm, "name"), text_in(vm, "state"));
        if (get_number(vm, "pid"))
            printf(" %8" PRIu64 " %5zu %10s %10s", get_number(vm, "pid"),
                   json_array_size(json_object_get(vm, "vcpus")), size_in(vm, "memory_bytes").text,
                   size_in(vm, "resident_bytes").text);
        putchar('\n');
    }
}

static int list(int argc, char **argv)
{
    struct vmm_error err;
    bool json = false;

    parse_arguments(&list_command, argc, argv, &json);

    json_t *vms = client_list(&err);

    if (!vms)
        return report_error(&err);

    json_t *all = json_pack("{sO}", "vms", vms);

    if (json)
        print_json(all);
    else
        print_list(vms);
    json_decref(all);
    json_decref(vms);
    return EXIT_SUCCESS;
}

const struct command list_command = {
    .name = "list",
    .usage = "[--json]",
    .summary = "List your running VMs",
    .details = "A VM that was started with --api-sock or --no-api has no name, and is not listed.",
    .flags = json_flags,
    .run = list,
};

static void print_stats(const json_t *stats)
{
    const json_t *vcpus = json_object_get(stats, "vcpus");
    const json_t *migration = json_object_get(stats, "migration");

    printf("state        %s (pid %" PRIu64 ")\n", text_in(stats, "state"),
           get_number(stats, "pid"));
    printf("memory       %s (%s)\n", size_in(stats, "memory_bytes").text,
           text_in(stats, "backend"));
    printf("resident     %s (%s in huge pages)\n", size_in(stats, "resident_bytes").text,
           size_in(stats, "huge_bytes").text);
    printf("working set  %s", size_in(stats, "working_set_bytes").text);
    if (json_is_integer(json_object_get(stats, "working_set_age_ms")))
        printf(" (measured up to %.1f s ago)",
               (double)get_number(stats, "working_set_age_ms") / 1000);
    putchar('\n');
    printf("evicted      %s\n", size_in(stats, "evicted_bytes").text);
    printf("absent       %s\n", size_in(stats, "absent_bytes").text);
    printf("faults       %" PRIu64 " (%" PRIu64 " on evicted pages)\n", get_number(stats, "faults"),
           get_number(stats, "refaults"));
    if (json_is_object(migration))
        printf("migration    %s, %s (%s), %s of %s\n", text_in(migration, "direction"),
               text_in(migration, "status"), text_in(migration, "phase"),
               size_in(migration, "done_bytes").text, size_in(migration, "total_bytes").text);
    print_devices(json_object_get(stats, "devices"));
    if (json_array_size(vcpus))
        printf("\n%4s %12s %12s %12s %12s %10s %10s\n", "VCPU", "EXITS", "IO", "MMIO", "FAULT",
               "RUN (s)", "STEAL (s)");
    for (size_t i = 0; i < json_array_size(vcpus); i++) {
        const json_t *vcpu = json_array_get(vcpus, i);

        printf("%4zu %12" PRIu64 " %12" PRIu64 " %12" PRIu64 " %12" PRIu64 " %10.2f %10.2f\n", i,
               get_number(vcpu, "exits"), get_number(vcpu, "io_exits"),
               get_number(vcpu, "mmio_exits"), get_number(vcpu, "memory_fault_exits"),
               (double)get_number(vcpu, "run_ns") / 1e9,
               (double)get_number(vcpu, "steal_ns") / 1e9);
    }
}

static int stats(int argc, char **argv)
{
    bool json = false;
    const char *vm = parse_arguments(&stats_command, argc, argv, &json).operands[0];
    struct vmm_error err;
    json_t *reply;

    if (client_call(vm, "GET", "/stats", NULL, &reply, &err))
        return report_error(&err);
    if (json)
        print_json(reply);
    else
        print_stats(reply);
    json_decref(reply);
    return EXIT_SUCCESS;
}

const struct command stats_command = {
    .name = "stats",
    .usage = "VM [--json]",
    .summary = "Show a VM's memory, vCPUs and devices",
    .flags = json_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = stats,
};

static int set_state(const struct command *command, int argc, char **argv, const char *state)
{
    const char *vm = parse_arguments(command, argc, argv, NULL).operands[0];
    struct vmm_error err;

    if (client_call(vm, "PATCH", "/vm", json_pack("{ss}", "state", state), NULL, &err))
        return report_error(&err);
    return EXIT_SUCCESS;
}

static int pause_vm(int argc, char **argv)
{
    return set_state(&pause_command, argc, argv, "Paused");
}

const struct command pause_command = {
    .name = "pause",
    .usage = "VM",
    .summary = "Pause a VM",
    .min_operands = 1,
    .max_operands = 1,
    .run = pause_vm,
};

static int resume_vm(int argc, char **argv)
{
    return set_state(&resume_command, argc, argv, "Resumed");
}

const struct command resume_command = {
    .name = "resume",
    .usage = "VM",
    .summary = "Let a paused VM run on",
    .min_operands = 1,
    .max_operands = 1,
    .run = resume_vm,
};

struct stop_options {
    bool graceful, force;
};

static const struct flag stop_flags[] = {
    {"graceful", NULL, flag_set, offsetof(struct stop_options, graceful),
     "press Ctrl-Alt-Del instead, and wait up to 30s", 0},
    {"force", NULL, flag_set, offsetof(struct stop_options, force),
     "even while a migration's target needs its memory", 0},
    {0},
};

static int stop(int argc, char **argv)
{
    struct stop_options options = {0};
    const char *vm = parse_arguments(&stop_command, argc, argv, &options).operands[0];
    struct vmm_error err;

    if (options.graceful && options.force)
        usage_error(&stop_command, "give --graceful or --force, not both");

    json_t *body = options.graceful ? json_pack("{ss}", "action_type", "SendCtrlAltDel")
                                    : json_pack("{sb}", "force", options.force);
    int connection = client_send(vm, "PUT", options.graceful ? "/actions" : "/vm/stop", body, &err);
    pid_t monitor = client_peer(connection);

    if (client_receive(connection, CLIENT_PATIENCE_MS, NULL, &err))
        return report_error(&err);
    if (client_await_end(vm, monitor))
        return EXIT_SUCCESS;
    fail(&err, -ETIMEDOUT, "the VM is still there after %d s; %s", END_PATIENCE_MS / 1000,
         options.graceful ? "stop it without --graceful" : "kill its process");
    return report_error(&err);
}

const struct command stop_command = {
    .name = "stop",
    .usage = "VM [--graceful | --force]",
    .summary = "End a VM at once, like pulling its plug",
    .flags = stop_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = stop,
};

static json_t *recorded_ending(const char *vm)
{
    struct vmm_error ignored;
    char path[PATH_MAX];

    return detach_path(vm, ENDING_SUFFIX, path, &ignored) ? NULL : json_load_file(path, 0, NULL);
}

static int wait_for_end(int argc, char **argv)
{
    bool json = false;
    const char *vm = parse_arguments(&wait_command, argc, argv, &json).operands[0];
    struct vmm_error err;
    json_t *ending;
    int connection = client_send(vm, "GET", "/vm/wait", NULL, &err);
    pid_t monitor = client_peer(connection);
    int result = client_receive(connection, -1, &ending, &err);

    if (result && (ending = recorded_ending(vm)))
        result = 0;
    if (result == -ECONNRESET)
        ending = json_pack("{ss si ss}", "reason", "error", "status", EXIT_FAILURE, "error",
                           "the monitor was killed, or has crashed");
    else if (result && report_error(&err))
        return EXIT_UNFINISHED;
    client_await_end(vm, monitor);
    if (json)
        print_json(ending);
    else
        puts(text_in(ending, "reason"));
    result = (int)get_number(ending, "status");
    json_decref(ending);
    return result;
}

const struct command wait_command = {
    .name = "wait",
    .usage = "VM [--json]",
    .summary = "Wait for a VM to end, and say why it did",
    .details = "The exit status is that of the VM's process, or 125 if there is no such VM.",
    .flags = json_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = wait_for_end,
};
