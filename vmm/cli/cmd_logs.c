/* vmm logs. */
#include "vmm/cli/client.h"
#include "vmm/cli/detach.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define FOLLOW_MS 20

struct options {
    bool follow, remove;
};

static const struct flag logs_flags[] = {
    {"follow", NULL, flag_set, offsetof(struct options, follow), "go on until the VM has ended",
     'f'},
    {"delete", NULL, flag_set, offsetof(struct options, remove),
     "instead, delete what a VM that has ended has left", 0},
    {0},
};

/* What has been trimmed is a hole. */
static int print_rest(int fd)
{
    char buffer[1 << 16];
    ssize_t got;

    lseek(fd, lseek(fd, 0, SEEK_CUR), SEEK_DATA);
    while ((got = read(fd, buffer, sizeof(buffer))) > 0)
        if (write_fully(STDOUT_FILENO, buffer, (size_t)got))
            return -1;
    return (int)got;
}

static bool is_running(const char *vm)
{
    struct vmm_error ignored;
    int connection = client_connect(vm, &ignored);

    return connection >= 0 && !close(connection);
}

static int remove_files(const char *vm, struct vmm_error *err)
{
    static const char *const suffixes[] = {LOG_SUFFIX, ENDING_SUFFIX};
    char path[PATH_MAX];

    if (is_running(vm))
        return fail(err, -EBUSY, "the VM %s is still running; stop it first", vm);
    for (size_t i = 0; i < COUNT(suffixes); i++) {
        if (detach_path(vm, suffixes[i], path, err))
            return err->code;
        if (unlink(path) && errno != ENOENT)
            return fail_errno(err, "cannot delete %s", path);
    }
    return 0;
}

static int logs(int argc, char **argv)
{
    struct options options = {0};
    const char *vm = parse_arguments(&logs_command, argc, argv, &options).operands[0];
    struct pollfd monitor = {.fd = -1, .events = POLLIN};
    struct vmm_error err;
    char path[PATH_MAX];

    if (options.remove)
        return remove_files(vm, &err) ? report_error(&err) : EXIT_SUCCESS;
    if (detach_path(vm, LOG_SUFFIX, path, &err))
        return report_error(&err);

    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0 && errno == ENOENT && is_running(vm))
        fail(&err, -ENOENT, "only a VM that was started with --detach, or forked, has a log");
    else if (fd < 0 && errno == ENOENT)
        fail(&err, -ENOENT, "there is no VM '%s', nor a log of one; see 'vmm list'", vm);
    else if (fd < 0)
        fail_errno(&err, "cannot open %s", path);
    if (fd < 0)
        return report_error(&err);
    /* A monitor hangs up when it ends, and on a quiet client when it has too many. */
    for (bool more = true; more;) {
        if (options.follow && (monitor.fd < 0 || poll(&monitor, 1, FOLLOW_MS))) {
            if (monitor.fd >= 0)
                close(monitor.fd);
            monitor.fd = client_connect(vm, &err);
        }
        more = monitor.fd >= 0;
        if (print_rest(fd) && fail_errno(&err, "cannot print the log"))
            return report_error(&err);
    }
    return EXIT_SUCCESS;
}

const struct command logs_command = {
    .name = "logs",
    .usage = "VM [-f | --delete]",
    .summary = "Print the console and the messages of a detached VM",
    .details = "The log keeps at least the last 4 MiB, and outlasts the VM by a day.",
    .flags = logs_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = logs,
};
