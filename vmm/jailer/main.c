/* The jailer, with Firecracker's flags. It shares no code with the monitor that it confines. */
#include "vmm/jailer/jail.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <grp.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define ID_CHARACTERS     "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-"
#define MAX_ID_BYTES      64
#define DEFAULT_MAX_FILES 2048
#define OWN_WORDS         9

static const char usage[] =
    "Usage: jailer --id ID --exec-file FILE --uid N --gid N [OPTIONS] [-- MONITOR'S OPTIONS]\n\n"
    "Run a monitor in BASE/FILE'S NAME/ID/root, as Firecracker's jailer does.\n\n"
    "  --chroot-base-dir BASE    default /srv/jailer\n"
    "  --netns FILE              join this network namespace\n"
    "  --new-pid-ns              be the first process of a new PID namespace\n"
    "  --daemonize               leave the session and the standard streams\n"
    "  --resource-limit NAME=N   fsize, or no-file (default 2048)\n"
    "  --cgroup-version 1|2      --cgroup needs 2\n"
    "  --cgroup FILE=VALUE       make the cgroup PARENT/ID, and set this there\n"
    "  --parent-cgroup PARENT    default: FILE's name\n";

static const struct option flags[] = {
    {"id", required_argument, NULL, 'i'},
    {"exec-file", required_argument, NULL, 'x'},
    {"uid", required_argument, NULL, 'u'},
    {"gid", required_argument, NULL, 'g'},
    {"chroot-base-dir", required_argument, NULL, 'b'},
    {"netns", required_argument, NULL, 'n'},
    {"new-pid-ns", no_argument, NULL, 'P'},
    {"daemonize", no_argument, NULL, 'd'},
    {"resource-limit", required_argument, NULL, 'r'},
    {"cgroup-version", required_argument, NULL, 'V'},
    {"cgroup", required_argument, NULL, 'c'},
    {"parent-cgroup", required_argument, NULL, 'p'},
    {"version", no_argument, NULL, 'v'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static uint64_t number(const char *flag, const char *text, uint64_t least, uint64_t most)
{
    char *end;

    errno = 0;

    uint64_t value = strtoull(text, &end, 10);

    if (*text < '0' || *text > '9' || *end || errno || value < least || value > most)
        errx(EXIT_FAILURE, "--%s takes a whole number from %" PRIu64 " to %" PRIu64, flag, least,
             most);
    return value;
}

static void set_limit(struct jail *jail, char *value)
{
    const char *name = strsep(&value, "=");

    if (!value || (strcmp(name, "fsize") != 0 && strcmp(name, "no-file") != 0))
        errx(EXIT_FAILURE, "--resource-limit takes fsize=N or no-file=N");
    *(*name == 'f' ? &jail->max_file_bytes : &jail->max_files) =
        number("resource-limit", value, 0, RLIM_INFINITY);
}

static void add_setting(struct jail *jail, char *setting)
{
    size_t length = strcspn(setting, "=/");

    if (setting[length] != '=' || !memchr(setting, '.', length) || *setting == '.' ||
        jail->setting_count == MAX_SETTINGS)
        errx(EXIT_FAILURE, "--cgroup takes a setting such as cpu.weight=50, up to %d times",
             MAX_SETTINGS);
    jail->settings[jail->setting_count++] = setting;
}

static void apply(struct jail *jail, int flag, char *value)
{
    switch (flag) {
    case 'i':
        jail->id = value;
        break;
    case 'x':
        jail->program = value;
        jail->name = basename(value);
        break;
    case 'u':
        jail->uid = (uid_t)number("uid", value, 0, UINT32_MAX - 1);
        break;
    case 'g':
        jail->gid = (gid_t)number("gid", value, 0, UINT32_MAX - 1);
        break;
    case 'b':
        jail->base = value;
        break;
    case 'n':
        jail->netns = value;
        break;
    case 'P':
        jail->new_pid_ns = true;
        break;
    case 'd':
        jail->daemonize = true;
        break;
    case 'r':
        set_limit(jail, value);
        break;
    case 'V':
        jail->cgroup_v2 = number("cgroup-version", value, 1, 2) == 2;
        break;
    case 'c':
        add_setting(jail, value);
        break;
    case 'p':
        jail->parent_cgroup = value;
        break;
    case 'v':
    case 'h':
        exit(fputs(flag == 'h' ? usage
                               : "Jailer v1.16.0\n\nThose flags, as taken by vmm " VMM_VERSION "\n",
                   stdout) < 0);
    default:
        exit(EXIT_FAILURE);
    }
}

static void check(struct jail *jail)
{
    static char base[PATH_MAX];

    if (!jail->id || !jail->program || jail->uid == (uid_t)-1 || jail->gid == (gid_t)-1)
        errx(EXIT_FAILURE, "give --id, --exec-file, --uid and --gid (see --help)");
    if (!*jail->id || strlen(jail->id) > MAX_ID_BYTES || jail->id[strspn(jail->id, ID_CHARACTERS)])
        errx(EXIT_FAILURE, "--id takes 1 to %d letters, digits and dashes", MAX_ID_BYTES);
    if (!*jail->name || *jail->name == '.' || access(jail->program, X_OK))
        errx(EXIT_FAILURE, "--exec-file %s is not a program", jail->program);
    if (jail->parent_cgroup && (*jail->parent_cgroup == '/' || strstr(jail->parent_cgroup, "..")))
        errx(EXIT_FAILURE, "--parent-cgroup takes a relative path without ..");
    if (!realpath(jail->base, base))
        err(EXIT_FAILURE, "--chroot-base-dir %s", jail->base);
    jail->base = base;
}

static uint64_t clock_us(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

/*
 * Goes on in a child. The parent waits until that has become the monitor or has failed, and exits
 * accordingly. Returns the descriptor that the child writes to after a failure, or leaves to exec.
 */
static int fork_off(const struct jail *jail, pid_t *outer_pid)
{
    int pid_pipe[2], outcome[2];
    char byte;

    if (pipe2(pid_pipe, O_CLOEXEC) || pipe2(outcome, O_CLOEXEC) ||
        (jail->new_pid_ns && unshare(CLONE_NEWPID)))
        err(EXIT_FAILURE, "cannot prepare a process");

    pid_t child = fork();

    if (child < 0)
        err(EXIT_FAILURE, "cannot fork");
    if (child) {
        close(outcome[1]);
        _exit(write(pid_pipe[1], &child, sizeof(child)) < 0 || read(outcome[0], &byte, 1) != 0);
    }
    if (read(pid_pipe[0], outer_pid, sizeof(*outer_pid)) != sizeof(*outer_pid) ||
        (jail->daemonize && setsid() < 0))
        _exit(EXIT_FAILURE);
    return outcome[1];
}

static int parent = -1;

static void tell_parent_of_failure(void)
{
    if (parent >= 0 && write(parent, "", 1) < 0)
        _exit(EXIT_FAILURE);
}

static void write_pid(const struct jail *jail, pid_t pid)
{
    char path[NAME_MAX + sizeof(".pid")];

    snprintf(path, sizeof(path), "%s.pid", jail->name);
    unlink(path);

    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

    if (fd < 0 || dprintf(fd, "%d", pid) < 0)
        err(EXIT_FAILURE, "cannot write the jail's %s", path);
}

static void drop_privileges(const struct jail *jail)
{
    struct rlimit files = {jail->max_files, jail->max_files};
    struct rlimit bytes = {jail->max_file_bytes, jail->max_file_bytes};

    if (setrlimit(RLIMIT_NOFILE, &files) ||
        (bytes.rlim_max != RLIM_INFINITY && setrlimit(RLIMIT_FSIZE, &bytes)))
        err(EXIT_FAILURE, "cannot set the resource limits");
    if (setgroups(0, NULL) || setresgid(jail->gid, jail->gid, jail->gid) ||
        setresuid(jail->uid, jail->uid, jail->uid))
        err(EXIT_FAILURE, "cannot become user %u", jail->uid);
}

static _Noreturn void become_monitor(const struct jail *jail, uint64_t start_us, char **rest,
                                     int count, int null)
{
    char path[NAME_MAX + 2], times[2][24];
    const char *own[OWN_WORDS] = {path,     "--id",
                                  jail->id, "--start-time-us",
                                  times[0], "--start-time-cpu-us",
                                  times[1], "--parent-cpu-time-us",
                                  times[1]};
    const char **words = calloc(OWN_WORDS + (size_t)count + 1, sizeof(*words));
    int complaints = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);

    if (!words)
        err(EXIT_FAILURE, "cannot run %s", jail->program);
    snprintf(path, sizeof(path), "/%s", jail->name);
    snprintf(times[0], sizeof(times[0]), "%" PRIu64, start_us);
    snprintf(times[1], sizeof(times[1]), "%" PRIu64, clock_us(CLOCK_PROCESS_CPUTIME_ID));
    memcpy(words, own, sizeof(own));
    memcpy(words + OWN_WORDS, rest, (size_t)count * sizeof(*words));
    for (int fd = STDIN_FILENO; jail->daemonize && fd <= STDERR_FILENO; fd++)
        dup2(null, fd);
    execve(path, (char **)words, (char *[]){NULL});
    dup2(complaints, STDERR_FILENO);
    err(EXIT_FAILURE, "cannot run %s in the jail", jail->program);
}

int main(int argc, char **argv)
{
    uint64_t start_us = clock_us(CLOCK_MONOTONIC);
    struct jail jail = {.base = "/srv/jailer",
                        .uid = (uid_t)-1,
                        .gid = (gid_t)-1,
                        .max_files = DEFAULT_MAX_FILES,
                        .max_file_bytes = RLIM_INFINITY};
    pid_t pid = getpid();

    for (int flag; (flag = getopt_long(argc, argv, "+", flags, NULL)) != -1;)
        apply(&jail, flag, optarg);
    check(&jail);
    closefrom(STDERR_FILENO + 1);

    int null = open("/dev/null", O_RDWR | O_CLOEXEC);

    if (null < 0)
        err(EXIT_FAILURE, "cannot open /dev/null");
    if (jail.netns && setns(open(jail.netns, O_RDONLY | O_CLOEXEC), CLONE_NEWNET))
        errx(EXIT_FAILURE, "cannot join %s as a network namespace", jail.netns);
    jail_enter_cgroup(&jail);
    if (jail.daemonize || jail.new_pid_ns)
        parent = fork_off(&jail, &pid);
    atexit(tell_parent_of_failure);
    jail_enter_root(&jail);
    write_pid(&jail, pid);
    drop_privileges(&jail);
    become_monitor(&jail, start_us, argv + optind, argc - optind, null);
}
