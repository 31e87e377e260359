#include "guest/linux/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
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

#include "guest/linux/protocol.h"

#define STATUS_CANNOT_RUN 126
#define STATUS_NOT_FOUND  127
#define STATUS_SIGNALLED  128

struct session {
    int host;     /* -1 once it has gone */
    int pipes[3]; /* our ends of the command's stdin, stdout and stderr, or -1 */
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
 * all of vsock, the command runs on unheard. The reset may show a moment after the hang-up.
 */
static void lose_host(struct session *session, int error)
{
    socklen_t size = sizeof(error);

    if (error != ECONNRESET && session->command) {
        sleep(1);
        getsockopt(session->host, SOL_SOCKET, SO_ERROR, &error, &size);
        if (error != ECONNRESET)
            kill(-session->command, SIGHUP);
    }
    drop(&session->host);
    drop(&session->pipes[STDIN_FILENO]);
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

static _Noreturn void become_command(char *words, size_t length, const int ends[3])
{
    char **argv = calloc(length + 1, sizeof(*argv));
    sigset_t none;

    for (int fd = 0; fd < 3; fd++)
        dup2(ends[fd], fd);
    setsid();
    (void)signal(SIGPIPE, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (argv) {
        for (size_t at = 0, count = 0; at < length; at += strlen(words + at) + 1)
            argv[count++] = words + at;
        execvp(words, argv);
    }
    int error = errno;
    dprintf(STDERR_FILENO, "%s: %s\n", words, strerror(error));
    _exit(error == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

static bool spawn(struct session *session, char *words, size_t length)
{
    int ends[3];
    sigset_t child;

    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child, NULL);
    session->child_signals = signalfd(-1, &child, SFD_CLOEXEC);
    for (int fd = 0; fd < 3; fd++) {
        int pair[2];
        if (session->child_signals < 0 || pipe2(pair, O_CLOEXEC))
            return refuse(session, strerror(errno));
        session->pipes[fd] = pair[fd == STDIN_FILENO];
        ends[fd] = pair[fd != STDIN_FILENO];
        fcntl(session->pipes[fd], F_SETFL, O_NONBLOCK);
    }
    pid_t command = fork();
    if (command < 0)
        return refuse(session, strerror(errno));
    if (command == 0)
        become_command(words, length, ends);
    session->command = command;
    for (int fd = 0; fd < 3; fd++)
        close(ends[fd]);
    return true;
}

static bool start(struct session *session)
{
    static char words[AGENT_MAX_ARGV_BYTES];
    struct agent_frame frame;

    if (!receive(session, &frame, sizeof(frame)))
        return false;
    frame = agent_frame_decode(frame);
    if (frame.type != AGENT_START || frame.value != AGENT_VERSION)
        return refuse(session, "it speaks another protocol; run vmm-make-guest again");
    if (!frame.length || frame.length > sizeof(words) || !receive(session, words, frame.length) ||
        words[frame.length - 1])
        return refuse(session, "the command is malformed");
    return spawn(session, words, frame.length);
}

static void take_frame(struct session *session)
{
    struct agent_frame frame;

    if (!receive(session, &frame, sizeof(frame)))
        return;
    frame = agent_frame_decode(frame);
    if (frame.type == AGENT_CLOSE && frame.value <= STDERR_FILENO && !frame.length) {
        drop(&session->pipes[frame.value]);
    } else if (frame.type != AGENT_INPUT || frame.length > sizeof(session->input) ||
               session->input_used < session->input_length) {
        lose_host(session, 0);
    } else if (!frame.length) {
        drop(&session->pipes[STDIN_FILENO]);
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
        int left = 0;
        ioctl(session->pipes[fd], FIONREAD, &left);
        for (ssize_t got = 1; left > 0 && got > 0; left -= (int)got)
            got = pass_output(session, fd);
    }
    send_frame(session, AGENT_EXIT,
               WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_SIGNALLED + WTERMSIG(status), 0);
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
