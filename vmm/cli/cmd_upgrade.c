/*
 * vmm upgrade: starts `vmm receive` with a running monitor's flags and streams, and has that
 * monitor migrate to it. The new one takes the name by itself, so this process may end at any time.
 */
#include "vmm/api/sockets.h"
#include "vmm/cli/client.h"
#include "vmm/cli/name.h"
#include "vmm/cli/output.h"
#include "vmm/cli/predecessor.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct upgrade {
    const char *mode;
    bool json;
    struct predecessor old;
    json_t *identity;
    char control_path[PATH_MAX];
    char folder[sizeof("/tmp/vmm-upgrade-XXXXXX")], address[64];
    pid_t successor;
};

static const struct flag upgrade_flags[] = {
    {"mode", "auto|postcopy|precopy", flag_word, offsetof(struct upgrade, mode),
     "as for migrate, where memory has to be copied", 0},
    {"json", NULL, flag_set, offsetof(struct upgrade, json), "print the result as JSON", 0},
    {0},
};

/* If it is reached by two paths, the one that is kept is that of its name. */
static int find_monitor(struct upgrade *upgrade, const char *vm, struct vmm_error *err)
{
    char path[PATH_MAX], named[PATH_MAX];
    struct stat given, other;

    if (client_call(vm, "GET", "/", NULL, &upgrade->identity, err) ||
        (!strchr(vm, '/') && sockets_path_of(vm, false, path, err)))
        return err->code;
    if (!realpath(strchr(vm, '/') ? vm : path, upgrade->control_path))
        return fail_errno(err, "cannot find the socket of %s", vm);
    memcpy(path, upgrade->control_path, PATH_MAX);
    if (snprintf(named, PATH_MAX, "%s/%s" SOCKET_SUFFIX, dirname(path),
                 text_in(upgrade->identity, "id")) < PATH_MAX &&
        !stat(upgrade->control_path, &given) && !lstat(named, &other) &&
        given.st_dev == other.st_dev && given.st_ino == other.st_ino)
        memcpy(upgrade->control_path, named, PATH_MAX);
    return 0;
}

static int spawn(struct upgrade *upgrade, const char **words, int complaints)
{
    const int *streams = upgrade->old.streams;
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    char program[PATH_MAX];

    /* By its own name, or it would be called "exe". */
    if (!realpath("/proc/self/exe", program))
        return errno;
    words[0] = program;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, streams[STDIN_FILENO], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, streams[STDOUT_FILENO], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, complaints, STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&actions, streams[STDERR_FILENO], SUCCESSOR_LOG_FD);
    posix_spawn_file_actions_addclosefrom_np(&actions, SUCCESSOR_LOG_FD + 1);

    int code = posix_spawn(&upgrade->successor, program, &actions, &attributes,
                           (char *const *)words, environ);

    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    words[0] = NULL;
    return code;
}

/* Its stderr is a pipe until it listens or has failed. */
static int start_successor(struct upgrade *upgrade, struct vmm_error *err)
{
    const struct predecessor *old = &upgrade->old;
    char user[16], line[sizeof(err->message)] = "it has ended";
    const char *own[] = {NULL,
                         "receive",
                         upgrade->address,
                         "--same-paths",
                         "--replace",
                         upgrade->control_path,
                         "--name",
                         text_in(upgrade->identity, "id"),
                         "--user",
                         user};
    size_t own_count = COUNT(own) - (old->uid == geteuid() ? 2 : 0);
    const char **words = calloc(own_count + old->flag_count + 1, sizeof(*words));
    int ends[2];

    if (!words || pipe2(ends, O_CLOEXEC)) {
        free(words);
        return fail_errno(err, "cannot start the new monitor");
    }
    snprintf(user, sizeof(user), "%u", old->uid);
    memcpy(words, own, own_count * sizeof(*words));
    memcpy(words + own_count, old->flags, old->flag_count * sizeof(*words));

    int code = spawn(upgrade, words, ends[1]);
    FILE *complaints = fdopen(ends[0], "r");

    free(words);
    close(ends[1]);
    while (complaints && fgets(line, sizeof(line), complaints))
        line[strcspn(line, "\n")] = '\0';
    if (complaints)
        fclose(complaints);
    if (code || access(upgrade->address + strlen("unix:"), F_OK))
        return fail(err, -EIO, "the new monitor did not start, and the VM stays as it is: %s",
                    code ? strerror(code) : line);
    return 0;
}

static int move_vm(struct upgrade *upgrade, json_t **report, struct vmm_error *err)
{
    json_t *body =
        json_pack("{ss sb ss*}", "address", upgrade->address, "wait", true, "mode", upgrade->mode);
    char successor[PATH_MAX + sizeof(SUCCESSOR_SUFFIX)];
    struct vmm_error ignored;

    if (!client_call(upgrade->control_path, "PUT", "/migration", body, report, err)) {
        if (text_is(*report, "status", "completed"))
            return 0;
        fail(err, -EIO, "%s", text_in(*report, "error"));
    }
    /* It refuses if it may have the guest. */
    snprintf(successor, sizeof(successor), "%s" SUCCESSOR_SUFFIX, upgrade->control_path);
    int connection = client_send(successor, "GET", "/vm/wait", NULL, &ignored);

    if (client_call(successor, "DELETE", "/migration", NULL, NULL, &ignored) != -EREMOTEIO)
        client_receive(connection, CLIENT_PATIENCE_MS, NULL, &ignored);
    return err->code;
}

static int replace(struct upgrade *upgrade, json_t **report, struct vmm_error *err)
{
    if (predecessor_study(upgrade->control_path, &upgrade->old, err))
        return err->code;
    if (!mkdtemp(upgrade->folder))
        return fail_errno(err, "cannot make a folder in /tmp");
    snprintf(upgrade->address, sizeof(upgrade->address), "unix:%s/socket", upgrade->folder);

    int result = chown(upgrade->folder, upgrade->old.uid, (gid_t)-1)
                     ? fail_errno(err, "cannot give %s to the VM's user", upgrade->folder)
                     : start_successor(upgrade, err);

    if (!result)
        result = move_vm(upgrade, report, err);
    unlink(upgrade->address + strlen("unix:"));
    rmdir(upgrade->folder);
    return result;
}

static int run_upgrade(int argc, char **argv)
{
    struct upgrade upgrade = {.folder = "/tmp/vmm-upgrade-XXXXXX", .old.streams = {-1, -1, -1}};
    const char *vm = parse_arguments(&upgrade_command, argc, argv, &upgrade).operands[0];
    struct vmm_error err;
    json_t *report = NULL;
    bool failed = find_monitor(&upgrade, vm, &err) || replace(&upgrade, &report, &err);

    if (!failed && upgrade.json) {
        put_number(report, "pid", (uint64_t)upgrade.successor);
        print_json(report);
    } else if (!failed) {
        printf("upgraded to %s in %.1f ms, with %.1f ms of downtime: %s sent to process %d\n",
               vmm_version(), json_number_value(json_object_get(report, "total_ms")),
               json_number_value(json_object_get(report, "downtime_ms")),
               size_in(report, "bytes").text, upgrade.successor);
    }
    json_decref(report);
    json_decref(upgrade.identity);
    predecessor_free(&upgrade.old);
    return failed ? report_error(&err) : EXIT_SUCCESS;
}

const struct command upgrade_command = {
    .name = "upgrade",
    .usage = "VM [OPTIONS]",
    .summary = "Move a running VM into this version of the monitor",
    .details = "It keeps its name, flags, devices and output. The old process exits with status 0.",
    .flags = upgrade_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = run_upgrade,
};
