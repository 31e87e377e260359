/* It asks the monitor nothing, so that it works for every release. */
#include "vmm/cli/predecessor.h"

#include "vmm/api/schema.h"
#include "vmm/api/sockets.h"
#include "vmm/cli/client.h"
#include "vmm/cli/host.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ENTRY_BYTES 64

/* The VM brings its devices along, as they are now, and the rest is given anew. */
#define LEFT_BEHIND "disk|net|vsock|name|api-sock|user|detach"
#define INHERITED                                                                                  \
    "disk-dir|no-sandbox|verbose|log-format|on-term|term-timeout|memory-limit|aging|"              \
    "kernel-aging|reclaim|reclaim-after|cold-store|cold-store-limit|cpu-mode|halt-poll"

static const char *entry_of(const struct predecessor *old, const char *name, char path[ENTRY_BYTES])
{
    snprintf(path, ENTRY_BYTES, "/proc/%d/%s", old->pid, name);
    return path;
}

/* Returns the length, or a negative errno. The caller frees `*text`, in either case. */
static ssize_t read_entry(const struct predecessor *old, const char *name, char **text,
                          struct vmm_error *err)
{
    char path[ENTRY_BYTES];
    size_t length = 0;
    FILE *file = fopen(entry_of(old, name, path), "re");
    FILE *copy = file ? open_memstream(text, &length) : NULL;
    int result = copy ? 0 : fail_errno(err, "cannot read %s", path);

    for (int byte; copy && (byte = getc(file)) != EOF;)
        putc(byte, copy);
    if (copy && fclose(copy))
        result = fail_errno(err, "cannot read %s", path);
    if (file)
        fclose(file);
    return result ? result : (ssize_t)length;
}

static int check_owner(const char *socket_path, struct predecessor *old, struct vmm_error *err)
{
    int connection = client_connect(socket_path, err);
    struct ucred peer = {0};
    char *text = NULL;

    if (connection < 0)
        return connection;
    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    close(connection);
    old->pid = peer.pid;
    if (!peer.pid || peer.uid != geteuid())
        return fail(err, -EPERM,
                    "another user or another container started that monitor; do this from there");

    read_entry(old, "status", &text, err);

    const char *line = text ? strstr(text, "\nUid:") : NULL;

    if (line)
        old->uid = (uid_t)strtoul(line + strlen("\nUid:"), NULL, 10);
    free(text);
    return line ? 0 : fail(err, -ESRCH, "the monitor has ended");
}

/* A successor outside the service would leave it looking ended. */
static int check_service(const struct predecessor *old, struct vmm_error *err)
{
    char *text = NULL;
    ssize_t length = getenv("NOTIFY_SOCKET") ? 0 : read_entry(old, "environ", &text, err);
    int result = length < 0 ? (int)length : 0;

    for (ssize_t at = 0; text && at < length; at += (ssize_t)strlen(text + at) + 1)
        if (!strncmp(text + at, "NOTIFY_SOCKET=", strlen("NOTIFY_SOCKET=")))
            result = fail(err, -EPERM,
                          "a service manager runs that monitor; have it run the upgrade too, as "
                          "with ExecReload= and 'systemctl reload'");
    free(text);
    return result;
}

static bool is_in(const struct flag *table, const struct flag *flag)
{
    while (table->name && table != flag)
        table++;
    return table == flag;
}

static void keep_flag(const struct flag *flag, const char *text, void *opaque)
{
    struct predecessor *old = opaque;

    if (!strcmp(flag->name, "console"))
        old->console_path = text;
    if (!strcmp(flag->name, "image"))
        old->has_image = true;
    /* The user network is the one device that does not come along. */
    bool user_net = !strcmp(flag->name, "net") && !strstr(text, "tap=");

    if (old->forking && (user_net || !strcmp(flag->name, "publish"))) {
        const char *kept =
            user_net && strstr(text, "host-loopback") ? "user,host-loopback" : "user";

        if (asprintf(&old->flags[old->flag_count++], "--net=%s", kept) < 0)
            abort();
        return;
    }
    if ((old->forking ? choice_index(INHERITED, flag->name) < 0
                      : !user_net && choice_index(LEFT_BEHIND, flag->name) >= 0) ||
        !(is_in(boot_flags, flag) || is_in(host_flags, flag) || is_in(resource_flags, flag) ||
          !strcmp(flag->name, "faults")))
        return;
    if (asprintf(&old->flags[old->flag_count++], "--%s%s%s", flag->name, text ? "=" : "",
                 text ? text : "") < 0)
        abort();
}

static int read_flags(struct predecessor *old, struct vmm_error *err)
{
    const struct command *commands[] = {&run_command, &receive_command, &restore_command};
    ssize_t length = read_entry(old, "cmdline", &old->text, err);
    int count = 0;

    if (length < 0)
        return (int)length;
    old->words = calloc((size_t)length + 1, sizeof(*old->words));
    old->flags = calloc((size_t)length + 1, sizeof(*old->flags));
    if (!old->words || !old->flags)
        return fail(err, -ENOMEM, "out of memory");
    for (ssize_t at = 0; at < length; at += (ssize_t)strlen(old->text + at) + 1)
        old->words[count++] = old->text + at;
    for (size_t i = 0; count > 1 && i < COUNT(commands); i++) {
        struct command command = *commands[i];

        command.visit = keep_flag;
        if (strcmp(old->words[1], command.name) != 0)
            continue;
        if (parse_arguments(&command, count - 2, old->words + 2, old).guest_command &&
            !old->forking && !old->has_image)
            return fail(err, -EBUSY, "that VM runs one command, which an upgrade would cut off");
        return 0;
    }
    return old->forking ? 0
                        : fail(err, -ENOTSUP,
                               "that monitor has Firecracker's form, whose launcher owns the "
                               "process; have it start "
                               "another, and migrate to that");
}

/* One that has dropped root's privileges could write anything into its command line. */
static int check_console(const struct predecessor *old, struct vmm_error *err)
{
    struct stat named, held;
    char pattern[ENTRY_BYTES];
    bool found = false;
    glob_t open_files;

    if (!old->console_path || old->uid == geteuid())
        return 0;
    if (!stat(old->console_path, &named) &&
        !glob(entry_of(old, "fd/*", pattern), GLOB_NOSORT, NULL, &open_files)) {
        for (size_t i = 0; i < open_files.gl_pathc; i++)
            found |= !lstat(open_files.gl_pathv[i], &held) && held.st_mode & S_IWUSR &&
                     !stat(open_files.gl_pathv[i], &held) && held.st_dev == named.st_dev &&
                     held.st_ino == named.st_ino;
        globfree(&open_files);
    }
    return found ? 0
                 : fail(err, -EPERM, "%s is not the file that the monitor's console writes to",
                        old->console_path);
}

/* Only the first way works for a socket, and only the second where ptrace is restricted. */
static int take_streams(struct predecessor *old, struct vmm_error *err)
{
    int process = (int)syscall(SYS_pidfd_open, old->pid, 0), result = 0;

    for (int i = STDIN_FILENO; !result && i <= STDERR_FILENO; i++) {
        int *fd = &old->streams[i], mode = i == STDIN_FILENO ? O_RDONLY : O_WRONLY | O_APPEND;
        char name[8], path[ENTRY_BYTES];

        snprintf(name, sizeof(name), "fd/%d", i);
        *fd = (int)syscall(SYS_pidfd_getfd, process, i, 0);
        if (*fd < 0 && old->uid == geteuid()) {
            *fd = open(entry_of(old, name, path), mode | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
            fcntl(*fd, F_SETFL, mode);
        }
        /* A terminal goes back to its shell. */
        if (i == STDIN_FILENO && isatty(*fd)) {
            close(*fd);
            *fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
        }
        if (*fd < 0)
            result = fail(err, -EPERM,
                          "cannot take over the monitor's standard streams; that needs permission "
                          "to trace it (see kernel.yama.ptrace_scope)");
    }
    close(process);
    return result;
}

int predecessor_study(const char *socket_path, struct predecessor *old, struct vmm_error *err)
{
    char folder[ENTRY_BYTES];

    *old = (struct predecessor){.streams = {-1, -1, -1}};
    if (check_owner(socket_path, old, err) || check_service(old, err) || read_flags(old, err))
        return err->code;
    if (chdir(entry_of(old, "cwd", folder)))
        return fail_errno(err, "cannot enter the monitor's folder");
    return check_console(old, err) ? err->code : take_streams(old, err);
}

int predecessor_study_parent(const char *vm, char *socket_path, struct predecessor *old,
                             struct vmm_error *err)
{
    char folder[ENTRY_BYTES], named[PATH_MAX];

    *old = (struct predecessor){.streams = {-1, -1, -1}, .forking = true};
    if (check_owner(vm, old, err) || read_flags(old, err) ||
        (!strchr(vm, '/') && sockets_path_of(vm, false, named, err)))
        return err->code;
    if (!realpath(strchr(vm, '/') ? vm : named, socket_path))
        return fail_errno(err, "cannot find the socket of %s", vm);
    return old->flag_count && chdir(entry_of(old, "cwd", folder))
               ? fail_errno(err, "cannot enter the monitor's folder")
               : 0;
}

void predecessor_free(struct predecessor *old)
{
    for (size_t i = 0; i < COUNT(old->streams); i++)
        close(old->streams[i]);
    for (size_t i = 0; i < old->flag_count; i++)
        free(old->flags[i]);
    free(old->flags);
    free(old->words);
    free(old->text);
}
