/* vmm fork, checkpoint and rollback. A monitor starts no process, so the children are started here.
 */
#include "vmm/api/sockets.h"
#include "vmm/cli/client.h"
#include "vmm/cli/host.h"
#include "vmm/cli/output.h"
#include "vmm/cli/predecessor.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PARENT_FD 3
#define MAX_FLAGS 64

struct child {
    char name[VMM_MAX_NAME + 1], socket[PATH_MAX];
    pid_t starter; /* ends once the child runs, or has failed */
    bool runs;
};

struct family {
    const char *name;
    unsigned count;
    bool numbered, json;
    char *flags[MAX_FLAGS]; /* for each child */
    size_t flag_count;
    struct predecessor parent;
    struct child *children;
};

static FLAG_PARSER(set_count)
{
    struct family *family = field;

    family->numbered = true;
    if (flag_count(flag, text, &family->count, err) || family->count > VMM_MAX_CHILDREN)
        return fail(err, -EINVAL, "'%s' is not a number from 1 to %d", text, VMM_MAX_CHILDREN);
    return 0;
}

static FLAG_PARSER(pass_on)
{
    struct family *family = field;

    if (family->flag_count == MAX_FLAGS)
        return fail(err, -E2BIG, "there are too many options");
    return asprintf(&family->flags[family->flag_count++], "--%s=%s", flag->name, text) < 0
               ? fail_errno(err, "cannot copy it")
               : 0;
}

static const struct flag fork_flags[] = {
    {"name", "NAME", flag_text, offsetof(struct family, name), "of the child (default VM-PID)", 0},
    {"count", "N", set_count, 0, "make this many, called NAME-1 and so on", 0},
    {"net", "NET", pass_on, 0, "as for run; a child does not get its parent's taps", 0},
    {"publish", "PORTS", pass_on, 0, "as for run; nor does it get its parent's ports", 'p'},
    {"aging", "DURATION", pass_on, 0, "as for run, in place of the parent's", 0},
    {"reclaim", "auto|off", pass_on, 0, "the same", 0},
    {"reclaim-after", "DURATION", pass_on, 0, "the same", 0},
    {"json", NULL, flag_set, offsetof(struct family, json), "print the result as JSON", 0},
    {0},
};

static int name_children(struct family *family, const char *vm, struct vmm_error *err)
{
    char stem[VMM_MAX_NAME + 1], name[2 * VMM_MAX_NAME];
    struct vmm_error ignored;

    snprintf(stem, sizeof(stem), "%.48s-%d", strchr(vm, '/') ? "child" : vm, getpid());
    family->children = calloc(family->count, sizeof(*family->children));
    if (!family->children)
        return fail(err, -ENOMEM, "out of memory");
    for (unsigned i = 0; i < family->count; i++) {
        struct child *child = &family->children[i];
        int length = snprintf(name, VMM_MAX_NAME + 2, "%s", family->name ? family->name : stem);

        if (family->numbered && length <= VMM_MAX_NAME)
            snprintf(name + length, VMM_MAX_NAME / 2, "-%u", i + 1);
        if (sockets_check_name(name, err) || sockets_path_of(name, true, child->socket, err))
            return err->code;
        memcpy(child->name, name, sizeof(child->name));

        int connection = client_connect(child->socket, &ignored);

        if (connection >= 0 && !close(connection))
            return fail(err, -EADDRINUSE, "a running VM has the name '%s'; choose another", name);
    }
    return 0;
}

static int start_child(const struct family *family, struct child *child, int socket,
                       struct vmm_error *err)
{
    const struct predecessor *parent = &family->parent;
    char program[PATH_MAX], user[16];
    const char *own[] = {program,  "restore",   "--parent", "3", "--detach",
                         "--name", child->name, "--user",   user};
    size_t count = COUNT(own) - (parent->uid == geteuid() ? 2 : 0);
    const char **words = calloc(count + parent->flag_count + MAX_FLAGS + 1, sizeof(*words));
    posix_spawn_file_actions_t actions;

    if (!words || !realpath("/proc/self/exe", program)) {
        free(words);
        return fail_errno(err, "cannot start a child");
    }
    snprintf(user, sizeof(user), "%u", parent->uid);
    memcpy(words, own, count * sizeof(*words));
    memcpy(words + count, parent->flags, parent->flag_count * sizeof(*words));
    memcpy(words + count + parent->flag_count, family->flags, sizeof(family->flags));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, PARENT_FD);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, PARENT_FD + 1);
    errno = posix_spawn(&child->starter, program, &actions, NULL, (char *const *)words, environ);

    int result = errno ? fail_errno(err, "cannot start a child") : 0;

    posix_spawn_file_actions_destroy(&actions);
    free(words);
    return result;
}

static int start_children(struct family *family, const char *vm, struct vmm_error *err)
{
    int sockets = client_call_for_fd(vm, "/fork", json_pack("{si}", "count", family->count), err);
    int result = sockets < 0 ? sockets : 0;

    for (unsigned i = 0; !result && i < family->count; i++) {
        int socket = -1;
        char byte;

        socket_receive_fd(sockets, &byte, 1, &socket);
        result = socket < 0 ? fail(err, -EPROTO, "the monitor passed too few sockets")
                            : start_child(family, &family->children[i], socket, err);
        close(socket);
    }
    close(sockets);
    return result;
}

/* All of them, or none. A child has printed its own failure. */
static int bear(struct family *family, const char *vm, json_t **report, struct vmm_error *err)
{
    int result = start_children(family, vm, err), status;
    struct vmm_error ignored;
    bool all = true;

    if (!result && !(result = client_await_job(vm, report, err)) &&
        !text_is(*report, "status", "completed"))
        result = fail(err, -EIO, "%s", text_in(*report, "error"));
    for (struct child *child = family->children; child < family->children + family->count;
         child++) {
        child->runs = child->starter && waitpid(child->starter, &status, 0) > 0 && !status;
        all = all && child->runs;
    }
    if (!result && !all)
        result = fail(err, -EIO, "a child did not start, so none is left running");
    for (unsigned i = 0; result && i < family->count; i++)
        if (family->children[i].runs)
            client_call(family->children[i].socket, "PUT", "/vm/stop", NULL, NULL, &ignored);
    return result;
}

static json_t *describe_child(const struct child *child)
{
    struct vmm_error ignored;
    int connection = client_connect(child->socket, &ignored);
    json_t *entry = json_pack("{so so si}", "name", printable_json(child->name), "socket",
                              printable_json(child->socket), "pid", client_peer(connection));

    close(connection);
    return entry;
}

static int run_fork(int argc, char **argv)
{
    struct family family = {.count = 1, .parent.streams = {-1, -1, -1}};
    const char *vm = parse_arguments(&fork_command, argc, argv, &family).operands[0];
    json_t *report = NULL, *list = json_array();
    struct vmm_error err;
    char path[PATH_MAX];
    bool failed = name_children(&family, vm, &err) ||
                  predecessor_study_parent(vm, path, &family.parent, &err) ||
                  bear(&family, path, &report, &err);

    for (unsigned i = 0; !failed && i < family.count; i++) {
        if (family.json)
            json_array_append_new(list, describe_child(&family.children[i]));
        else
            puts(family.children[i].name);
    }
    if (family.json) {
        report = report ? report : json_object();
        put_json(report, "children", json_incref(list));
        if (failed) {
            put_json(report, "status", json_string("failed"));
            put_json(report, "error", printable_json(err.message));
        }
        print_json(report);
    }
    json_decref(report);
    json_decref(list);
    predecessor_free(&family.parent);
    free(family.children);
    while (family.flag_count)
        free(family.flags[--family.flag_count]);
    return failed ? report_error(&err) : EXIT_SUCCESS;
}

const struct command fork_command = {
    .name = "fork",
    .usage = "VM [OPTIONS]",
    .summary = "Make running copies of a VM, with its memory and disks",
    .details = "The children start at once, detached. It prints their names when they no longer "
               "need\nthe parent. What they write to their disks ends with them.",
    .flags = fork_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = run_fork,
};

struct point_options {
    bool json, remove;
};

static const struct flag checkpoint_flags[] = {
    {"delete", NULL, flag_set, offsetof(struct point_options, remove),
     "delete that checkpoint instead; by default, the latest", 0},
    {"json", NULL, flag_set, offsetof(struct point_options, json), "print the result as JSON", 0},
    {0},
};

static int call_with_tag(const struct command *command, const char *route, int argc, char **argv)
{
    struct point_options options = {0};
    struct arguments arguments = parse_arguments(command, argc, argv, &options);
    json_t *body = json_object(), *report = NULL;
    struct vmm_error err;
    int status = EXIT_SUCCESS;

    if (arguments.operands[1])
        put_json(body, "tag", printable_json(arguments.operands[1]));
    if (options.remove)
        put_json(body, "delete", json_true());
    if (client_call(arguments.operands[0], "PUT", route, body, &report, &err)) {
        report = failure_report(err.message);
        status = report_error(&err);
    }
    if (options.json)
        print_json(report);
    else if (!status && !options.remove)
        printf("copied %s in %.1f ms; the guest was paused for %.1f ms\n",
               size_in(report, "bytes").text,
               json_number_value(json_object_get(report, "total_ms")),
               json_number_value(json_object_get(report, "downtime_ms")));
    json_decref(report);
    return status;
}

static int checkpoint(int argc, char **argv)
{
    return call_with_tag(&checkpoint_command, "/checkpoint", argc, argv);
}

const struct command checkpoint_command = {
    .name = "checkpoint",
    .usage = "VM [TAG] [OPTIONS]",
    .summary = "Remember a running VM, with its disks, for 'vmm rollback'",
    .details = "It replaces the one with the same TAG. Checkpoints end with the VM's process.",
    .flags = checkpoint_flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = checkpoint,
};

static int rollback(int argc, char **argv)
{
    return call_with_tag(&rollback_command, "/rollback", argc, argv);
}

const struct command rollback_command = {
    .name = "rollback",
    .usage = "VM [TAG] [--json]",
    .summary = "Return a VM, with its disks, to a checkpoint",
    .details = "Without a TAG it is the latest. What the guest has done since is lost.",
    .flags = json_flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = rollback,
};
