#include "vmm/cli/spawn.h"

#include "vmm/api/support.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define COMPLAINTS_BYTES 65536

int complaints_open(struct vmm_error *err)
{
    int fd = memfd_create("complaints", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd >= 0 && !ftruncate(fd, COMPLAINTS_BYTES) && !fcntl(fd, F_ADD_SEALS, F_SEAL_GROW))
        return fd;
    fail_errno(err, "cannot make a file in memory");
    if (fd >= 0)
        close(fd);
    return err->code;
}

int complaints_tell(int complaints, const char *who, int status, bool last, struct vmm_error *err)
{
    char text[4096] = "", *line = text;

    if (pread(complaints, text, sizeof(text) - 1, 0) <= 0 || !*text)
        return fail(err, -EIO, "%s ended with status %d", *who ? who : "a helper", status);
    for (char *end; last && (end = strchr(line, '\n')) && end[1];)
        line = end + 1;
    line[strcspn(line, "\n")] = '\0';
    /* Most programs begin with their own name. */
    if (!*who || (!strncmp(line, who, strlen(who)) && line[strlen(who)] == ':'))
        return fail(err, -EIO, "%s", line);
    return fail(err, -EIO, "%s: %s", who, line);
}

int helper_start(struct helper *helper, struct vmm_error *err)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none, all;

    helper->name = helper->argv[0];
    helper->complaints = complaints_open(err);
    if (helper->complaints < 0)
        return err->code;

    const int streams[] = {helper->input, helper->output,
                           helper->talks ? STDERR_FILENO : helper->complaints,
                           helper->talks ? helper->complaints : helper->third};
    int count = helper->talks || helper->third ? 4 : 3;

    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < count; fd++) {
        if (streams[fd] < 0)
            posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
        else
            posix_spawn_file_actions_adddup2(&actions, streams[fd], fd);
    }
    posix_spawn_file_actions_addclosefrom_np(&actions, count);
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

    int result = posix_spawnp(&helper->pid, helper->argv[0], &actions, &attributes,
                              (char *const *)helper->argv, environ);

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (!result)
        return 0;
    close(helper->complaints);
    if (result == ENOENT)
        return fail(err, -ENOENT, "%s is missing; install Debian's %s package", helper->argv[0],
                    helper->package);
    return fail(err, -result, "cannot run %s: %s", helper->argv[0], strerror(result));
}

int helper_finish(struct helper *helper, struct vmm_error *err)
{
    int status = 0, result = 0;

    if (TEMP_FAILURE_RETRY(waitpid(helper->pid, &status, 0)) < 0)
        result = fail_errno(err, "cannot wait for %s", helper->name);
    else if (WIFSIGNALED(status) && WTERMSIG(status) == SIGPIPE)
        result = fail(err, -EPIPE, "the output of %s was not read to its end", helper->name);
    else if (status)
        result = complaints_tell(helper->complaints, helper->talks ? "" : helper->name,
                                 WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                                 helper->rambles, err);
    close(helper->complaints);
    return result;
}
