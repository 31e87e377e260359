/* vmm snapshot and vmm inspect. */
#include "vmm/api/routes.h"
#include "vmm/cli/client.h"
#include "vmm/cli/output.h"
#include "vmm/cli/store.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

struct snapshot_options {
    const char *base, *memory_path, *key_file;
    bool pause, disks, no_verify, json;
};

#define OPTION(member) offsetof(struct snapshot_options, member)

static const struct flag snapshot_flags[] = {
    {"diff", "BASE", flag_text, OPTION(base), "store only what differs from this snapshot", 0},
    {"memory-file", "FILE", flag_text, OPTION(memory_path), "keep memory apart, as a flat image",
     0},
    {"disks", NULL, flag_set, OPTION(disks), "save the contents of all disks too", 0},
    {"key", "FILE", flag_text, OPTION(key_file), "of a store that is encrypted", 0},
    {"pause", NULL, flag_set, OPTION(pause), "pause the guest for the whole write", 0},
    {"json", NULL, flag_set, OPTION(json), "print the result as JSON", 0},
    {0},
};

static int snapshot(int argc, char **argv)
{
    struct snapshot_options options = {0};
    struct arguments arguments = parse_arguments(&snapshot_command, argc, argv, &options);
    const char *vm = arguments.operands[0], *place = arguments.operands[1];
    json_t *body = json_pack("{sb}", "pause", options.pause), *report = NULL;
    struct vmm_error err;
    int status = EXIT_SUCCESS;

    if (options.disks)
        put_json(body, "disks", json_true());
    if (is_store(place) ? options.base || options.memory_path : options.key_file != NULL)
        usage_error(&snapshot_command,
                    "--key is for a store, and --diff and --memory-file are for files");
    if (is_store(place)
            ? store_save(vm,
                         &(struct store_options){.location = place, .key_file = options.key_file},
                         json_incref(body), &report, &err)
            : put_path(body, "path", "", place, &err) ||
                  put_path(body, "base", "", options.base, &err) ||
                  put_path(body, "memory_path", "", options.memory_path, &err) ||
                  client_call(vm, "PUT", "/snapshot", json_incref(body), &report, &err)) {
        if (!report)
            report = failure_report(err.message);
        status = report_error(&err);
    }
    if (options.json)
        print_json(report);
    else if (!status)
        printf("saved %s in %.1f ms; the guest was paused for %s%.1f ms\n",
               size_in(report, "bytes").text,
               json_number_value(json_object_get(report, "total_ms")),
               get_bool(report, "live") ? "" : "the whole write, ",
               json_number_value(json_object_get(report, "downtime_ms")));
    json_decref(report);
    json_decref(body);
    return status;
}

const struct command snapshot_command = {
    .name = "snapshot",
    .usage = "VM PATH|PLACE [OPTIONS]",
    .summary = "Save a VM to a file or a store while it runs",
    .details = "The VM stays running or paused, as it was. A cow disk is always saved with it.",
    .flags = snapshot_flags,
    .min_operands = 2,
    .max_operands = 2,
    .run = snapshot,
};

static json_t *describe(const struct vmm_snapshot_info *info, json_t *devices, bool verified)
{
    bool diff = info->base_id[0];
    json_t *report = json_object();

    put_number(report, "format_version", info->format_version);
    put_json(report, "id", printable_json(info->id));
    put_json(report, "base_id", printable_json(diff ? info->base_id : NULL));
    put_json(report, "base_path", printable_json(diff ? info->base_path : NULL));
    put_json(report, "arch", printable_json(info->arch));
    put_number(report, "created_unix_ms", info->created_unix_ms);
    put_number(report, "cpus", info->cpus);
    put_number(report, "page_bytes", info->page_bytes);
    put_number(report, "memory_bytes", info->memory_bytes);
    put_number(report, "stored_bytes", info->stored_bytes);
    put_number(report, "prefetch_bytes", info->prefetch_bytes);
    put_json(report, "separate_memory", json_boolean(info->separate_memory));
    put_json(report, "verified", json_boolean(verified));
    put_json(report, "devices", json_incref(devices));
    return report;
}

static void print_description(const json_t *report)
{
    time_t created = (time_t)(get_number(report, "created_unix_ms") / 1000);
    char date[64] = "-";
    struct tm parts;

    if (gmtime_r(&created, &parts))
        strftime(date, sizeof(date), "%Y-%m-%d %H:%M:%S UTC", &parts);
    printf("id           %s (format %" PRIu64 ")\n", text_in(report, "id"),
           get_number(report, "format_version"));
    if (get_text(report, "base_id"))
        printf("diff of      %s (%s)\n", text_in(report, "base_id"), text_in(report, "base_path"));
    printf("created      %s\n", date);
    printf("vCPUs        %" PRIu64 " (%s)\n", get_number(report, "cpus"), text_in(report, "arch"));
    printf("memory       %s in pages of %s\n", size_in(report, "memory_bytes").text,
           size_in(report, "page_bytes").text);
    printf("stored       %s%s\n", size_in(report, "stored_bytes").text,
           get_bool(report, "separate_memory") ? ", in a file of its own" : "");
    printf("prefetch     %s\n", size_in(report, "prefetch_bytes").text);
    print_devices(json_object_get(report, "devices"));
    printf("pages        %s\n", get_bool(report, "verified") ? "verified" : "not checked");
}

static const struct flag inspect_flags[] = {
    {"no-verify", NULL, flag_set, OPTION(no_verify), "do not read and check every page", 0},
    {"memory-file", "FILE", flag_text, OPTION(memory_path), "the memory, if it is kept apart", 0},
    {"json", NULL, flag_set, OPTION(json), "print JSON", 0},
    {0},
};

static int inspect(int argc, char **argv)
{
    struct snapshot_options options = {0};
    const char *path = parse_arguments(&inspect_command, argc, argv, &options).operands[0];
    struct vmm_snapshot_info info = {.size = sizeof(info)};
    json_t *devices = json_array();
    struct vmm_error err;
    int result = vmm_inspect(path, &info, append_device, devices, &err);
    bool verified = false;
    json_t *report;

    if (!result && !options.no_verify) {
        result = vmm_verify(path, options.memory_path, &err);
        verified = !result;
        result = result == -ENOMEDIUM ? 0 : result;
    }
    report = result ? NULL : describe(&info, devices, verified);
    if (report && options.json)
        print_json(report);
    else if (report)
        print_description(report);
    json_decref(report);
    json_decref(devices);
    return result ? report_error(&err) : EXIT_SUCCESS;
}

const struct command inspect_command = {
    .name = "inspect",
    .usage = "PATH [OPTIONS]",
    .summary = "Describe a snapshot and verify it",
    .flags = inspect_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = inspect,
};
