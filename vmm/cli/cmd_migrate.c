/* vmm migrate and vmm keygen. The monitor does the work; this process only asks and watches. */
#include "vmm/cli/client.h"
#include "vmm/cli/output.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define REDRAW_MS   100
#define BAR_WIDTH   24
#define CLEAR_LINE  "\r\033[K"
#define UNIX_PREFIX "unix:"

struct migrate_options {
    const char *mode, *key_file, *recover;
    uint64_t bandwidth_bytes, link_timeout_ms;
    bool insecure, disks, cancel, json;
};

#define OPTION(member) offsetof(struct migrate_options, member)

static const struct flag migrate_flags[] = {
    {"mode", "auto|postcopy|precopy", flag_word, OPTION(mode),
     "auto copies while that pays, then switches to postcopy", 0},
    {"disks", NULL, flag_set, OPTION(disks), "take all disks along, for a target that shares none",
     0},
    {"key", "FILE", flag_text, OPTION(key_file), "encrypt with a key from 'vmm keygen'", 0},
    {"insecure", NULL, flag_set, OPTION(insecure), "allow TCP without a key", 0},
    {"bandwidth", "SIZE", flag_size, OPTION(bandwidth_bytes), "send at most this much a second", 0},
    {"link-timeout", "DURATION", flag_duration, OPTION(link_timeout_ms),
     "silence after which the link counts as broken", 0},
    {"cancel", NULL, flag_set, OPTION(cancel), "cancel the VM's migration", 0},
    {"recover", "ADDRESS", flag_text, OPTION(recover), "carry a broken one on at a new address", 0},
    {"json", NULL, flag_set, OPTION(json), "print the result as JSON", 0},
    {0},
};

static void check_options(const struct migrate_options *options, const char *address)
{
    if ((address != NULL) + (options->recover != NULL) + options->cancel != 1)
        usage_error(&migrate_command, "give one of ADDRESS, --cancel and --recover ADDRESS");
    if (address)
        check_address(&migrate_command, address, options->key_file, options->insecure);
    else if (options->recover)
        check_address(&migrate_command, options->recover, NULL, true);
    if (!address && (options->mode || options->bandwidth_bytes || options->link_timeout_ms))
        usage_error(&migrate_command,
                    "a migration under way keeps its mode, bandwidth and timeout");
}

static int put_address(json_t *body, const char *address, struct vmm_error *err)
{
    if (!strncmp(address, UNIX_PREFIX, strlen(UNIX_PREFIX)))
        return put_path(body, "address", UNIX_PREFIX, address + strlen(UNIX_PREFIX), err);
    put_json(body, "address", printable_json(address));
    return 0;
}

/* Returns the connection on which the result will come. */
static int ask(const char *vm, const char *address, const struct migrate_options *options,
               struct vmm_error *err)
{
    if (options->cancel)
        return client_send(vm, "DELETE", "/migration", NULL, err);

    json_t *body = json_pack("{sb}", "wait", true);

    if (put_address(body, address ? address : options->recover, err) ||
        (address && put_path(body, "key_file", "", options->key_file, err))) {
        json_decref(body);
        return err->code;
    }
    if (address) {
        put_json(body, "mode", json_string(options->mode));
        put_json(body, "insecure", json_boolean(options->insecure));
        put_number(body, "bandwidth_bytes", options->bandwidth_bytes);
        put_number(body, "link_timeout_ms", options->link_timeout_ms);
    }
    if (address && options->disks)
        put_json(body, "disks", json_true());
    return client_send(vm, address ? "PUT" : "PATCH", "/migration", body, err);
}

static void draw_progress(const json_t *report)
{
    uint64_t done = get_number(report, "done_bytes"), total = get_number(report, "total_bytes");
    double part = done < total ? (double)done / (double)total : total != 0;
    double seconds = json_number_value(json_object_get(report, "total_ms")) / 1000;
    double rate = seconds > 0 ? (double)get_number(report, "bytes") / seconds : 0;
    struct winsize window = {0};
    char bar[BAR_WIDTH + 1] = "", line[160];

    memset(bar, '#', (size_t)(part * BAR_WIDTH));
    snprintf(line, sizeof(line), "%-12s [%-*s] %3d%% of %s, %s/s", text_in(report, "phase"),
             BAR_WIDTH, bar, (int)(part * 100), SIZE_TEXT(total), SIZE_TEXT((uint64_t)rate));

    /* A line that wrapped could not be drawn over. */
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    fprintf(stderr, CLEAR_LINE "%.*s", window.ws_col ? window.ws_col - 1 : (int)sizeof(line), line);
}

static void show_progress(const char *vm, int connection)
{
    struct vmm_error ignored;
    bool drawn = false;
    json_t *report;

    while (!poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, REDRAW_MS)) {
        if (client_call(vm, "GET", "/migration", NULL, &report, &ignored))
            continue;
        draw_progress(report);
        json_decref(report);
        drawn = true;
    }
    if (drawn)
        fputs(CLEAR_LINE, stderr);
}

static void print_summary(const json_t *report)
{
    printf("migrated in %.1f ms, with %.1f ms of downtime: %s sent, %" PRIu64 " faults",
           json_number_value(json_object_get(report, "total_ms")),
           json_number_value(json_object_get(report, "downtime_ms")), size_in(report, "bytes").text,
           get_number(report, "faults"));
    if (get_number(report, "faults"))
        printf(" (median %" PRIu64 " us, 99%% within %" PRIu64 " us)",
               get_number(report, "fault_p50_us"), get_number(report, "fault_p99_us"));
    if (get_number(report, "reconnects"))
        printf(", %" PRIu64 " reconnects", get_number(report, "reconnects"));
    putchar('\n');
}

/* Scripts get the same keys from a migration that never began. */
static json_t *failed_migration(const struct vmm_error *err)
{
    return json_pack("{ss sf sf si si si si si si so}", "status", "failed", "total_ms", 0.0,
                     "downtime_ms", 0.0, "bytes", 0, "disk_bytes", 0, "faults", 0, "fault_p50_us",
                     0, "fault_p99_us", 0, "reconnects", 0, "error", printable_json(err->message));
}

static int migrate(int argc, char **argv)
{
    struct migrate_options options = {0};
    struct arguments arguments = parse_arguments(&migrate_command, argc, argv, &options);
    const char *vm = arguments.operands[0], *address = arguments.operands[1];
    struct vmm_error err;
    json_t *report;

    check_options(&options, address);

    int connection = ask(vm, address, &options, &err), status = EXIT_SUCCESS;

    if (connection >= 0 && isatty(STDERR_FILENO))
        show_progress(vm, connection);
    if (client_receive(connection, -1, &report, &err))
        report = failed_migration(&err);
    if (options.json)
        print_json(report);
    if (strcmp(text_in(report, "status"), options.cancel ? "cancelled" : "completed") != 0) {
        const char *why = get_text(report, "error");

        fail(&err, -EIO, "%s", why ? why : "the migration has already completed");
        status = report_error(&err);
    } else if (!options.json && !options.cancel) {
        print_summary(report);
    }
    json_decref(report);
    return status;
}

const struct command migrate_command = {
    .name = "migrate",
    .usage = "VM ADDRESS [OPTIONS] | VM --cancel | VM --recover ADDRESS",
    .summary = "Move a running VM to a 'vmm receive'",
    .details = ADDRESS_HELP "\nIt returns when the target has all of the VM. If you interrupt it, "
                            "the migration goes on.",
    .flags = migrate_flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = migrate,
};

static int keygen(int argc, char **argv)
{
    const char *path = parse_arguments(&keygen_command, argc, argv, NULL).operands[0];
    struct vmm_error err;

    return vmm_keygen(path, &err) ? report_error(&err) : EXIT_SUCCESS;
}

const struct command keygen_command = {
    .name = "keygen",
    .usage = "FILE",
    .summary = "Make a key for migrations",
    .details = "Copy the file to both hosts, and give it to receive and migrate with --key.",
    .min_operands = 1,
    .max_operands = 1,
    .run = keygen,
};
