/* vmm park and vmm store. */
#include "vmm/cli/client.h"
#include "vmm/cli/output.h"
#include "vmm/cli/store.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PROGRAM "vmm-store"

struct command_line {
    char program[PATH_MAX + 32], lease[32];
    const char *argv[12];
};

bool is_store(const char *location)
{
    return location && (!strncmp(location, "store:", strlen("store:")) ||
                        !strncmp(location, "s3://", strlen("s3://")));
}

/* It is where this program is installed or built, or else in the PATH. */
static void make_command_line(const struct store_options *options, const char *verb,
                              struct command_line *line)
{
    char own[PATH_MAX];
    const char *folder = realpath("/proc/self/exe", own) ? dirname(own) : "", **word = line->argv;

    snprintf(line->program, sizeof(line->program), "%s/../lib/vmm/" PROGRAM, folder);
    if (access(line->program, X_OK))
        snprintf(line->program, sizeof(line->program), "%s/store/" PROGRAM, folder);
    *word++ = access(line->program, X_OK) ? PROGRAM : line->program;
    snprintf(line->lease, sizeof(line->lease), "--lease=%" PRIu64, options->lease_ms);
    if (options->lease_ms)
        *word++ = line->lease;
    if (options->key_file) {
        *word++ = "--key";
        *word++ = options->key_file;
    }
    if (options->no_prefetch)
        *word++ = "--no-prefetch";
    if (options->json)
        *word++ = "--json";
    memcpy(word, (const char *[]){"--", verb, options->location, NULL}, 4 * sizeof(*word));
}

static int explain_missing(struct vmm_error *err)
{
    return fail(err, -ENOENT,
                PROGRAM " is missing; build vmm with libzstd, libcurl and expat at hand");
}

int store_start(const struct store_options *options, const char *verb, int link,
                struct helper *helper, struct vmm_error *err)
{
    static struct command_line line;

    make_command_line(options, verb, &line);
    *helper = (struct helper){.argv = line.argv, .package = "vmm", .input = link, .output = -1};

    int result = helper_start(helper, err);

    return result == -ENOENT ? explain_missing(err) : result;
}

int store_connect(const struct store_options *options, const char *verb, struct vmm_error *err)
{
    struct helper helper;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno(err, "cannot make a socket pair");

    int result = store_start(options, verb, ends[1], &helper, err);

    close(ends[1]);
    close(result ? ends[0] : helper.complaints);
    return result ? result : ends[0];
}

/* The request for the result goes first, since a monitor that has parked does not stay for one. */
int store_save(const char *vm, const struct store_options *options, json_t *body, json_t **report,
               struct vmm_error *err)
{
    struct helper helper;
    struct vmm_error ignored;
    int link = client_call_for_fd(vm, "/store", body, err);
    int connection = link < 0 ? link : client_send(vm, "GET", "/job/wait", NULL, err);
    int result = connection < 0 ? connection : store_start(options, "save", link, &helper, err);

    if (link >= 0)
        close(link);
    if (result) {
        if (connection >= 0)
            close(connection);
        return result;
    }

    pid_t monitor = client_peer(connection);

    result = client_receive(connection, -1, report, err);
    helper_finish(&helper, &ignored);
    if (!result && !text_is(*report, "status", "completed"))
        return fail(err, -EIO, "%s", text_in(*report, "error"));
    if (!result && text_is(*report, "kind", "park"))
        client_await_end(vm, monitor);
    return result;
}

#define OPTION(member) offsetof(struct store_options, member)

static const struct flag store_flags[] = {
    {"key", "FILE", flag_text, OPTION(key_file), "of a store that is encrypted; see 'vmm keygen'",
     0},
    {"json", NULL, flag_set, OPTION(json), "print the result as JSON", 0},
    {0},
};

static int park(int argc, char **argv)
{
    struct store_options options = {0};
    struct arguments arguments = parse_arguments(&park_command, argc, argv, &options);
    json_t *report = NULL;
    struct vmm_error err;

    if (!is_store(options.location = arguments.operands[1]))
        usage_error(&park_command,
                    "'%s' is no place; write store:DIR/NAME or s3://BUCKET/PREFIX/NAME",
                    options.location);

    int result =
        store_save(arguments.operands[0], &options, json_pack("{sb}", "park", true), &report, &err);

    if (!report)
        report = failure_report(err.message);
    if (options.json)
        print_json(report);
    else if (!result)
        printf("parked in %.1f ms, of which the guest was paused for %.1f ms: %s sent\n",
               json_number_value(json_object_get(report, "total_ms")),
               json_number_value(json_object_get(report, "downtime_ms")),
               size_in(report, "bytes").text);
    json_decref(report);
    return result ? report_error(&err) : EXIT_SUCCESS;
}

#define PLACE_HELP                                                                                 \
    "STORE is store:DIR or s3://BUCKET/PREFIX, and PLACE is STORE/NAME. S3 takes "                 \
    "AWS_ENDPOINT_URL,\n"                                                                          \
    "AWS_REGION, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN."

const struct command park_command = {
    .name = "park",
    .usage = "VM PLACE [OPTIONS]",
    .summary = "Save a VM with its disks to a store, and end it",
    .details = PLACE_HELP "\n'vmm restore PLACE' wakes it.",
    .flags = store_flags,
    .min_operands = 2,
    .max_operands = 2,
    .run = park,
};

static int store(int argc, char **argv)
{
    struct store_options options = {0};
    struct arguments arguments = parse_arguments(&store_command, argc, argv, &options);
    struct command_line line;
    struct vmm_error err;

    if (choice_index("list|rm|gc|verify", arguments.operands[0]) < 0)
        usage_error(&store_command, "write 'list', 'gc' or 'verify' and a STORE, or 'rm PLACE'");
    options.location = arguments.operands[1];
    make_command_line(&options, arguments.operands[0], &line);
    execvp(line.argv[0], (char *const *)line.argv);
    explain_missing(&err);
    return report_error(&err);
}

const struct command store_command = {
    .name = "store",
    .usage = "list|gc|verify STORE [OPTIONS] | rm PLACE",
    .summary = "Show, check or trim a store of snapshots",
    .details = PLACE_HELP "\n'rm' takes a snapshot's name away, and 'gc' then frees its space.",
    .flags = store_flags,
    .min_operands = 2,
    .max_operands = 2,
    .run = store,
};
