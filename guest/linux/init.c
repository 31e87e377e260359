/*
 * Process 1 of the default guest: mounts, loads the drivers that this machine needs, and starts the
 * agent and a shell on the console. Leaving that shell powers the guest off. The kernel hands it
 * VMM_IMAGE and VMM_NET from the command line, as variables.
 */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <net/if.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "guest/linux/agent.h"
#include "guest/linux/image.h"

/* Lines of "ID PATH" in load order. ID is the virtio device that needs the module, or these: */
#define MODULE_LIST     "/etc/vmm-modules"
#define MODULE_ALWAYS   0
#define MODULE_OF_IMAGE 1000

#define STARTUP_FILE        "/etc/rc"
#define BUSYBOX             "/bin/busybox"
#define VIRTIO_VSOCK        19
#define GRACE_SECONDS       2
#define IMAGE_GRACE_SECONDS 10

/* The addresses are those that vmm/cli/user_net.c gives passt, which must hear of a new MAC. */
static const char user_net_script[] = "echo 1 >/proc/sys/net/ipv4/conf/eth0/arp_notify\n"
                                      "echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6\n"
                                      "ip address add 10.0.2.15/24 dev eth0\n"
                                      "ip link set eth0 mtu 65520 up\n"
                                      "ip route add default via 10.0.2.2\n"
                                      "rm -f /etc/resolv.conf\n"
                                      "echo nameserver 10.0.2.3 >/etc/resolv.conf\n";

static const char image_script[] =
    "mkdir -p /etc && rm -f /etc/hosts /etc/hostname\n"
    "printf '127.0.0.1 localhost\\n::1 localhost ip6-localhost\\n' >/etc/hosts\n";

static bool has_image;

static void complain(const char *what)
{
    dprintf(STDERR_FILENO, "init: %s: %s\n", what, strerror(errno));
}

static void mount_all(void)
{
    static const struct {
        const char *type, *path, *options;
    } mounts[] = {
        {"devtmpfs", "/dev", NULL},   {"proc", "/proc", NULL},     {"sysfs", "/sys", NULL},
        {"devpts", "/dev/pts", NULL}, {"tmpfs", "/dev/shm", NULL}, {"tmpfs", "/tmp", "size=90%"},
    };
    static const char *const links[][2] = {
        {"/proc/self/fd", "/dev/fd"},
        {"fd/0", "/dev/stdin"},
        {"fd/1", "/dev/stdout"},
        {"fd/2", "/dev/stderr"},
    };

    /* An image's /tmp is on its disk. */
    size_t count = sizeof(mounts) / sizeof(mounts[0]) - has_image;

    for (size_t i = 0; i < count; i++) {
        mkdir(mounts[i].path, 0755);
        if (mount(mounts[i].type, mounts[i].path, mounts[i].type, MS_NOSUID, mounts[i].options))
            complain(mounts[i].path);
    }
    for (size_t i = 0; i < sizeof(links) / sizeof(links[0]); i++) {
        if (symlink(links[i][0], links[i][1]) && errno != EEXIST)
            complain(links[i][1]);
    }
}

static bool has_virtio_device(unsigned long id)
{
    glob_t files;
    bool found = false;

    if (glob("/sys/bus/virtio/devices/*/device", 0, NULL, &files))
        return false;
    for (size_t i = 0; i < files.gl_pathc && !found; i++) {
        char text[16] = "";
        int fd = open(files.gl_pathv[i], O_RDONLY | O_CLOEXEC);

        if (fd < 0)
            continue;
        found = read(fd, text, sizeof(text) - 1) > 0 && strtoul(text, NULL, 16) == id;
        close(fd);
    }
    globfree(&files);
    return found;
}

static void load_modules(void)
{
    FILE *list = fopen(MODULE_LIST, "re");
    char line[PATH_MAX];

    if (!list) {
        complain(MODULE_LIST);
        return;
    }
    while (fgets(line, sizeof(line), list)) {
        char *path;
        unsigned long id = strtoul(line, &path, 10);

        if (*path++ != ' ' ||
            !(id == MODULE_OF_IMAGE ? has_image : id == MODULE_ALWAYS || has_virtio_device(id)))
            continue;
        path[strcspn(path, "\n")] = '\0';
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0 || (syscall(SYS_finit_module, fd, "", 0) && errno != EEXIST && errno != ENODEV))
            complain(path);
        if (fd >= 0)
            close(fd);
    }
    (void)fclose(list);
}

static void set_up_network(void)
{
    static const char hostname[] = "vmm";
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

    if (fd < 0 || ioctl(fd, SIOCSIFFLAGS, &loopback) || sethostname(hostname, strlen(hostname)))
        complain("network");
    if (fd >= 0)
        close(fd);
}

/* Forks a child with a session of its own and no signal blocked. */
static pid_t fork_session(void)
{
    pid_t child = fork();
    sigset_t none;

    if (child == 0) {
        setsid();
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
    }
    return child;
}

static pid_t start_busybox(const char *applet, const char *first, const char *second)
{
    pid_t child = fork_session();

    if (child == 0) {
        const char *const argv[] = {"busybox", applet, first, second, NULL};

        execveat(image_busybox(), has_image ? "" : BUSYBOX, (char *const *)argv, environ,
                 AT_EMPTY_PATH);
        complain(BUSYBOX);
        _exit(1);
    }
    return child;
}

static void run_busybox(const char *applet, const char *first, const char *second)
{
    pid_t child = start_busybox(applet, first, second);

    if (child > 0)
        waitpid(child, NULL, 0);
}

static pid_t start_agent(void)
{
    pid_t child = fork_session();

    if (child == 0) {
        agent_listen();
        complain("agent");
        _exit(1);
    }
    return child;
}

/* Returns reboot()'s argument once the guest is to end. */
static int supervise(const sigset_t *signals)
{
    pid_t agent = has_virtio_device(VIRTIO_VSOCK) ? start_agent() : -1;
    pid_t shell = has_image ? -1 : start_busybox("cttyhack", "sh", NULL);

    for (;;) {
        /* Ctrl-Alt-Del sends SIGINT, and busybox's reboot, halt and poweroff the other three. */
        int number = sigwaitinfo(signals, NULL);
        int status;

        if (number == SIGINT || number == SIGTERM)
            return RB_AUTOBOOT;
        if (number == SIGUSR1 || number == SIGUSR2)
            return RB_POWER_OFF;
        for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (child == shell && WIFEXITED(status))
                return RB_POWER_OFF;
            if (child == shell)
                shell = start_busybox("cttyhack", "sh", NULL);
            if (child == agent && WIFSIGNALED(status))
                agent = start_agent();
        }
    }
}

/* Gives up once no child has ended for a while. */
static void end_processes(int number, int seconds)
{
    struct timespec grace = {seconds, 0};
    sigset_t child;

    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    kill(-1, number);
    for (pid_t ended; (ended = waitpid(-1, NULL, WNOHANG)) >= 0;) {
        if (!ended && sigtimedwait(&child, NULL, &grace) < 0)
            return;
    }
}

static void enter_image(void)
{
    if (!image_enter()) {
        complain("cannot mount the image");
        reboot(RB_POWER_OFF);
    }
    mount_all();
    run_busybox("sh", "-c", image_script);
}

int main(int argc, char **argv)
{
    static const int handled[] = {SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
    bool has_user_net = getenv("VMM_NET");
    sigset_t signals;

    if (getpid() != 1 && argc == 2 && !strcmp(argv[1], "--agent")) {
        agent_listen();
        complain("agent");
        return 1;
    }
    if (getpid() != 1) {
        dprintf(STDERR_FILENO, "this is the init of vmm's default guest; see vmm-make-guest\n"
                               "with --agent it is only the agent, for a guest of your own\n");
        return 2;
    }
    has_image = getenv("VMM_IMAGE");
    unsetenv("VMM_NET");
    if (has_image)
        clearenv();
    sigemptyset(&signals);
    for (size_t i = 0; i < sizeof(handled) / sizeof(handled[0]); i++)
        sigaddset(&signals, handled[i]);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    reboot(RB_DISABLE_CAD);
    setenv("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", 1);
    setenv("HOME", "/root", 1);

    mount_all();
    load_modules();
    set_up_network();
    if (has_image)
        enter_image();
    else
        run_busybox("--install", "-s", NULL);
    if (has_user_net)
        run_busybox("sh", "-c", user_net_script);
    if (!has_image && access(STARTUP_FILE, F_OK) == 0)
        run_busybox("sh", STARTUP_FILE, NULL);

    int how = supervise(&signals);

    if (has_image) {
        end_processes(SIGTERM, IMAGE_GRACE_SECONDS);
    } else {
        /* An interactive shell ignores SIGTERM, but not SIGHUP. */
        kill(-1, SIGTERM);
        end_processes(SIGHUP, GRACE_SECONDS);
    }
    end_processes(SIGKILL, GRACE_SECONDS);
    run_busybox("sh", "-c", "umount -a -r 2>/dev/null");
    sync();
    return reboot(how);
}
