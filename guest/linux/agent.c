#include "guest/linux/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "guest/linux/command.h"
#include "guest/linux/protocol.h"

#define STATUS_SIGNALLED 128
#define TERMINAL_BYTES   (1 << 20) /* more than the kernel holds for one */

struct session {
    int host;      /* -1 once it has gone */
    int pipes[3];  /* our ends of the command's stdin, stdout and stderr, or -1 */
    bool terminal; /* then the first two are its master */
    bool main;     /* once the host has gone, the console takes its place */
    int child_signals;
    pid_t command;
    size_t input_used, input_length;
    char input[AGENT_MAX_DATA_BYTES];
    struct {
        struct agent_frame frame;
        char data[AGENT_MAX_DATA_BYTES];
    } out;
};

static void drop(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

/*
 * A client that went away takes its command with it. After a migration or a restore, which resets
 * all of vsock, the command runs on unheard, unless it has a terminal. The reset may show a moment
 * after the hang-up.
 */
static void lose_host(struct session *session, int error)
{
    socklen_t size = sizeof(error);

    if (error != ECONNRESET && session->command && !session->main) {
        sleep(1);
        getsockopt(session->host, SOL_SOCKET, SO_ERROR, &error, &size);
        if (error != ECONNRESET)
            kill(-session->command, SIGHUP);
    }
    drop(&session->host);
    drop(&session->pipes[STDIN_FILENO]);
    if (session->terminal)
        drop(&session->pipes[STDOUT_FILENO]);
    session->input_used = session->input_length = 0;
}

/* Sends `length` bytes of session->out.data. */
static void send_frame(struct session *session, enum agent_frame_type type, unsigned value,
                       size_t length)
{
    size_t total = sizeof(session->out.frame) + length;

    session->out.frame = agent_frame_encode(type, value, (uint32_t)length);
    for (size_t done = 0; done < total && session->host >= 0;) {
        ssize_t sent =
            send(session->host, (char *)&session->out + done, total - done, MSG_NOSIGNAL);
        if (sent > 0)
            done += (size_t)sent;
        else if (errno != EINTR)
            lose_host(session, errno);
    }
}

static bool refuse(struct session *session, const char *reason)
{
    send_frame(session, AGENT_REFUSED, 0,
               (size_t)snprintf(session->out.data, sizeof(session->out.data), "%s", reason));
    return false;
}

static bool receive(struct session *session, void *buffer, size_t length)
{
    for (size_t done = 0; done < length && session->host >= 0;) {
        ssize_t got = recv(session->host, (char *)buffer + done, length - done, 0);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EINTR)
            lose_host(session, got ? errno : 0);
    }
    return session->host >= 0;
}

static _Noreturn void become_command(const struct guest_command *command, const int ends[3],
                                     bool terminal)
{
    sigset_t none;

    for (int fd = 0; fd < 3; fd++)
        dup2(ends[fd], fd);
    setsid();
    if (terminal)
        ioctl(STDIN_FILENO, TIOCSCTTY, 0);
    (void)signal(SIGPIPE, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    command_become(command);
}

static bool open_pipes(struct session *session, int ends[3])
{
    for (int fd = 0; fd < 3; fd++) {
        int pair[2];
        if (pipe2(pair, O_CLOEXEC))
            return false;
        session->pipes[fd] = pair[fd == STDIN_FILENO];
        ends[fd] = pair[fd != STDIN_FILENO];
        fcntl(session->pipes[fd], F_SETFL, O_NONBLOCK);
    }
    return true;
}

static bool open_terminal(struct session *session, const char *size, int ends[3])
{
    char *columns;
    struct winsize window = {.ws_row = (unsigned short)strtoul(size, &columns, 10)};
    int master, slave;

    window.ws_col = (unsigned short)strtoul(columns, NULL, 10);
    if (openpty(&master, &slave, NULL, NULL, &window))
        return false;
    fcntl(master, F_SETFL, O_NONBLOCK);
    for (int fd = 0; fd < 3; fd++) {
        session->pipes[fd] = fd == STDERR_FILENO ? -1 : fcntl(master, F_DUPFD_CLOEXEC, 0);
        ends[fd] = fcntl(slave, F_DUPFD_CLOEXEC, 0);
    }
    close(master);
    close(slave);
    session->terminal = true;
    return true;
}

static bool spawn(struct session *session, const struct guest_command *command)
{
    const char *terminal = command_setting(command, AGENT_SET_TERMINAL);
    int ends[3];
    sigset_t child;

    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child, NULL);
    session->child_signals = signalfd(-1, &child, SFD_CLOEXEC);
    if (session->child_signals < 0 ||
        !(terminal ? open_terminal(session, terminal, ends) : open_pipes(session, ends)))
        return refuse(session, strerror(errno));
    pid_t process = fork();
    if (process < 0)
        return refuse(session, strerror(errno));
    if (process == 0)
        become_command(command, ends, terminal);
    session->command = process;
    session->main = command_setting(command, AGENT_SET_MAIN);
    if (session->main) /* to pass on its last words */
        (void)signal(SIGTERM, SIG_IGN);
    for (int fd = 0; fd < 3; fd++)
        close(ends[fd]);
    return true;
}

static bool start(struct session *session)
{
    static char words[AGENT_MAX_ARGV_BYTES];
    struct agent_frame frame;
    struct guest_command command;

    if (!receive(session, &frame, sizeof(frame)))
        return false;
    frame = agent_frame_decode(frame);
    if (frame.type != AGENT_START ||
        (frame.value != AGENT_VERSION_PLAIN && frame.value != AGENT_VERSION_SETTINGS))
        return refuse(session, "it speaks another protocol; run vmm-make-guest again");
    if (!frame.length || frame.length > sizeof(words) || !receive(session, words, frame.length) ||
        words[frame.length - 1] ||
        !command_parse(&command, words, frame.length, frame.value == AGENT_VERSION_SETTINGS))
        return refuse(session, "the command is malformed");
    return spawn(session, &command);
}

static void resize(struct session *session)
{
    struct agent_window window;

    if (receive(session, &window, sizeof(window)))
        ioctl(session->pipes[STDOUT_FILENO], TIOCSWINSZ,
              &(struct winsize){.ws_row = le16toh(window.rows), .ws_col = le16toh(window.columns)});
}

/* The process itself too, since it may not have made its group yet. */
static void kill_command(struct session *session)
{
    kill(session->command, SIGKILL);
    kill(-session->command, SIGKILL);
    lose_host(session, ECONNRESET);
}

/* A terminal has no end, only a key for it. The first ends a line that has been begun. */
static void end_input(struct session *session)
{
    bool in_line = session->input_length && session->input[session->input_length - 1] != '\n';

    if (!session->terminal) {
        drop(&session->pipes[STDIN_FILENO]);
        return;
    }
    session->input[0] = session->input[1] = CEOF;
    session->input_used = 0;
    session->input_length = 1 + in_line;
}

static void take_frame(struct session *session)
{
    struct agent_frame frame;

    if (!receive(session, &frame, sizeof(frame)))
        return;
    frame = agent_frame_decode(frame);
    if (frame.type == AGENT_CLOSE && frame.value <= STDERR_FILENO && !frame.length) {
        drop(&session->pipes[frame.value]);
        if (session->terminal) /* hangs it up */
            drop(&session->pipes[STDIN_FILENO]);
    } else if (frame.type == AGENT_RESIZE && frame.length == sizeof(struct agent_window)) {
        resize(session);
    } else if (frame.type == AGENT_KILL) {
        kill_command(session);
    } else if (frame.type != AGENT_INPUT || frame.length > sizeof(session->input) ||
               session->input_used < session->input_length) {
        lose_host(session, 0);
    } else if (!frame.length) {
        end_input(session);
    } else if (receive(session, session->input, frame.length)) {
        session->input_used = 0;
        session->input_length = frame.length;
    }
}

/* If the command has closed its input, the host is simply never asked for more. */
static void feed_input(struct session *session)
{
    ssize_t written = write(session->pipes[STDIN_FILENO], session->input + session->input_used,
                            session->input_length - session->input_used);

    if (written < 0 && errno != EAGAIN)
        drop(&session->pipes[STDIN_FILENO]);
    if (written > 0 && (session->input_used += (size_t)written) == session->input_length)
        send_frame(session, AGENT_MORE, 0, 0);
}

static ssize_t pass_output(struct session *session, unsigned fd)
{
    ssize_t got = read(session->pipes[fd], session->out.data, sizeof(session->out.data));

    if (got > 0)
        send_frame(session, AGENT_OUTPUT, fd, (size_t)got);
    else if (got == 0 || errno != EAGAIN)
        drop(&session->pipes[fd]);
    if (got > 0 && session->main && session->host < 0)
        (void)fwrite(session->out.data, 1, (size_t)got, stderr);
    return got;
}

/* Returns the command's wait status. */
static int relay(struct session *session)
{
    for (;;) {
        bool has_input = session->input_used < session->input_length;
        struct pollfd fds[] = {
            {has_input ? session->pipes[STDIN_FILENO] : -1, POLLOUT, 0},
            {session->pipes[STDOUT_FILENO], POLLIN, 0},
            {session->pipes[STDERR_FILENO], POLLIN, 0},
            {session->host, POLLIN, 0},
            {session->child_signals, POLLIN, 0},
        };
        struct signalfd_siginfo info;
        int status;

        if (poll(fds, sizeof(fds) / sizeof(fds[0]), -1) < 0)
            continue;
        if (fds[STDIN_FILENO].revents)
            feed_input(session);
        for (unsigned fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
            if (fds[fd].revents)
                pass_output(session, fd);
        }
        if (fds[3].revents)
            take_frame(session);
        if (fds[4].revents && read(session->child_signals, &info, sizeof(info)) > 0 &&
            waitpid(session->command, &status, WNOHANG) > 0)
            return status;
    }
}

/* Only what is in the pipes now: a daemon that the command left behind may write for ever. */
static void finish(struct session *session, int status)
{
    session->command = 0;
    for (unsigned fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        int left = session->terminal ? TERMINAL_BYTES : 0;
        if (!session->terminal)
            ioctl(session->pipes[fd], FIONREAD, &left);
        for (ssize_t got = 1; left > 0 && got > 0; left -= (int)got)
            got = pass_output(session, fd);
    }
    status = WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_SIGNALLED + WTERMSIG(status);
    send_frame(session, AGENT_EXIT, status, 0);
    if (session->main && session->host < 0) {
        dprintf(STDERR_FILENO, "init: the main command has ended with status %d\n", status);
        kill(1, SIGUSR2);
    }
}

void agent_serve(int fd)
{
    static struct session session;

    (void)signal(SIGCHLD, SIG_DFL);
    (void)signal(SIGPIPE, SIG_IGN);
    session.host = fd;
    if (start(&session))
        finish(&session, relay(&session));
    /* Closing first, with input unread, could reset the connection and lose the last frames. */
    while (receive(&session, session.input, sizeof(session.input)))
        continue;
}

void agent_listen(void)
{
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_port = AGENT_PORT, .svm_cid = VMADDR_CID_ANY};
    int listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof(address)) ||
        listen(listener, SOMAXCONN))
        return;
    (void)signal(SIGCHLD, SIG_IGN);
    for (;;) {
        struct sockaddr_vm peer = {0};
        socklen_t size = sizeof(peer);
        int fd = accept4(listener, (struct sockaddr *)&peer, &size, SOCK_CLOEXEC);

        if (fd < 0) {
            sleep(1);
            continue;
        }
        /* Commands run as root, so nobody inside the guest may ask for one. */
        if (peer.svm_cid == VMADDR_CID_HOST && fork() == 0) {
            close(listener);
            agent_serve(fd);
            _exit(0);
        }
        close(fd);
    }
}
