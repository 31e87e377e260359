/*
 * relay PORT COMMAND...: runs the lab's command and sends its output and status to the outside.
 *
 * One port carries everything, so the status cannot overtake the last output. A frame is a
 * little-endian 32-bit kind, a 32-bit value and, for output, that many bytes. Whatever comes
 * in on the port is answered with a sign of life.
 */
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/pidfd.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    FRAME_ALIVE, /* at the start, and whenever the command is quiet */
    FRAME_STDOUT,
    FRAME_STDERR,
    FRAME_STATUS
};
enum {
    STATUS_NOT_FOUND = 127,
    STATUS_SIGNAL_BASE = 128
};

#define HEARTBEAT_MS 10000

struct frame {
    uint32_t kind;
    uint32_t value;
    char data[16384];
};

static void send_frame(int port, const struct frame *frame, size_t data_bytes)
{
    const char *next = (const char *)frame;
    const char *end = frame->data + data_bytes;

    while (next < end) {
        ssize_t sent = write(port, next, (size_t)(end - next));
        if (sent < 0)
            err(1, "write");
        next += sent;
    }
}

/* Forwards what the pipe holds now: a process left in the background may never close it. */
static void forward(int port, uint32_t kind, int pipe_fd)
{
    struct frame frame = {.kind = kind};
    int pending = 0;

    ioctl(pipe_fd, FIONREAD, &pending);
    while (pending > 0) {
        ssize_t got = read(pipe_fd, frame.data, sizeof(frame.data));
        if (got <= 0)
            err(1, "read");
        frame.value = (uint32_t)got;
        send_frame(port, &frame, frame.value);
        pending -= (int)got;
    }
}

int main(int argc, char **argv)
{
    int out[2];
    int errors[2];
    int status = 0;

    if (argc < 3)
        errx(2, "usage: relay PORT COMMAND...");
    int port = open(argv[1], O_RDWR | O_CLOEXEC);
    if (port < 0 || pipe2(out, O_CLOEXEC) || pipe2(errors, O_CLOEXEC))
        err(1, "%s", argv[1]);
    send_frame(port, &(struct frame){.kind = FRAME_ALIVE}, 0);

    pid_t child = fork();
    if (child == 0) {
        setsid();
        dup2(out[1], STDOUT_FILENO);
        dup2(errors[1], STDERR_FILENO);
        execvp(argv[2], argv + 2);
        err(STATUS_NOT_FOUND, "%s", argv[2]);
    }
    struct pollfd watched[] = {
        {.fd = pidfd_open(child, 0), .events = POLLIN},
        {.fd = out[0], .events = POLLIN},
        {.fd = errors[0], .events = POLLIN},
        {.fd = port, .events = POLLIN},
    };
    if (watched[0].fd < 0)
        err(1, "cannot start %s", argv[2]);
    /* A busy lab must not pass for a dead one. */
    setpriority(PRIO_PROCESS, 0, PRIO_MIN);
    while (!watched[0].revents) {
        char prods[256];

        if (poll(watched, sizeof(watched) / sizeof(watched[0]), HEARTBEAT_MS) == 0 ||
            (watched[3].revents && read(port, prods, sizeof(prods)) > 0))
            send_frame(port, &(struct frame){.kind = FRAME_ALIVE}, 0);
        forward(port, FRAME_STDOUT, out[0]);
        forward(port, FRAME_STDERR, errors[0]);
    }
    waitpid(child, &status, 0);
    sync();

    struct frame last = {.kind = FRAME_STATUS};
    last.value = WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_SIGNAL_BASE + WTERMSIG(status);
    send_frame(port, &last, 0);
    /* Closing the port could drop frames that are still queued. The outside ends the lab. */
    pause();
    return 0;
}
