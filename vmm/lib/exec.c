/* The host's side of the agent protocol. Everything that the agent sends is untrusted. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "guest/linux/protocol.h"
#include "vmm/base/util.h"
#include "vmm/lib/handle.h"

_Static_assert(VMM_AGENT_PORT == AGENT_PORT, "the agent listens where the header says");

#define DEFAULT_CONNECT_TIMEOUT_MS 60000
#define SUSPICIOUS_MS              500
#define FIRST_RETRY_MS             2
#define LAST_RETRY_MS              50
#define WINDOW_CHECK_MS            100 /* a library cannot have SIGWINCH */
#define LONGEST_MS                 (UINT64_C(1) << 40)
#define MAX_EXIT_STATUS            255
#define FRAME_BYTES                sizeof(struct agent_frame)

struct exchange {
    int fd;
    int input_fd; /* -1 once its end has been sent */
    int output_fds[STDERR_FILENO + 1];
    bool may_send_input;
    int status; /* -1 until the command has ended */
    uint64_t deadline_ns;
    int window_fd; /* the terminal whose size the command's follows, or -1 */
    struct winsize window;

    /* Holds AGENT_START, AGENT_INPUT or AGENT_RESIZE, and up to four frames without data. */
    size_t sent, queued;
    uint8_t queue[AGENT_MAX_ARGV_BYTES + 5 * FRAME_BYTES];

    size_t received;
    struct {
        struct agent_frame frame;
        char data[AGENT_MAX_DATA_BYTES + 1];
    } in;
};

static uint8_t *next_data(struct exchange *exchange)
{
    return exchange->queue + exchange->queued + FRAME_BYTES;
}

/* Queues a frame whose data is at next_data() already. */
static void queue_frame(struct exchange *exchange, enum agent_frame_type type, unsigned value,
                        size_t length)
{
    struct agent_frame frame = agent_frame_encode(type, value, (uint32_t)length);

    memcpy(exchange->queue + exchange->queued, &frame, FRAME_BYTES);
    exchange->queued += FRAME_BYTES + length;
}

/* Returns the new length, which may be over the limit. With no `data` it only counts. */
static size_t add_word(uint8_t *data, size_t length, char kind, const char *text)
{
    size_t bytes = text ? !!kind + strlen(text) + 1 : 0;

    if (data && text) {
        data[length] = (uint8_t)kind;
        memcpy(data + length + !!kind, text, bytes - !!kind);
    }
    return length + bytes;
}

/* Without settings it is of the version that every agent knows. Returns the length. */
static size_t write_start(uint8_t *data, const struct vmm_command *command,
                          const struct winsize *window, unsigned *version)
{
    char size[16];
    size_t length = add_word(data, 0, AGENT_SET_USER, command->user);

    snprintf(size, sizeof(size), "%5u %5u", window->ws_row, window->ws_col);
    length = add_word(data, length, AGENT_SET_TERMINAL, command->terminal ? size : NULL);
    length = add_word(data, length, AGENT_SET_MAIN, command->main ? "" : NULL);
    length = add_word(data, length, AGENT_SET_FOLDER, command->folder);
    for (const char *const *word = command->env; word && *word; word++)
        length = add_word(data, length, AGENT_SET_VARIABLE, *word);
    *version = length ? AGENT_VERSION_SETTINGS : AGENT_VERSION_PLAIN;
    length = add_word(data, length, 0, length ? "" : NULL);
    for (const char *const *word = command->argv; *word; word++)
        length = add_word(data, length, 0, *word);
    return length;
}

static void queue_start(struct exchange *exchange, const struct vmm_command *command)
{
    unsigned version;
    size_t length = write_start(next_data(exchange), command, &exchange->window, &version);

    queue_frame(exchange, AGENT_START, version, length);
    if (exchange->input_fd < 0)
        queue_frame(exchange, AGENT_INPUT, 0, 0);
}

/* Returns whether it has changed. A terminal that has no size leaves the usual one. */
static bool measure_window(struct exchange *exchange)
{
    struct winsize now;

    if (exchange->window_fd < 0 || ioctl(exchange->window_fd, TIOCGWINSZ, &now) || !now.ws_col ||
        (now.ws_row == exchange->window.ws_row && now.ws_col == exchange->window.ws_col))
        return false;
    exchange->window = now;
    return true;
}

static void follow_window(struct exchange *exchange)
{
    if (exchange->queued || !measure_window(exchange))
        return;

    struct agent_window wire = {htole16(exchange->window.ws_row), htole16(exchange->window.ws_col)};

    memcpy(next_data(exchange), &wire, sizeof(wire));
    queue_frame(exchange, AGENT_RESIZE, 0, sizeof(wire));
}

static int read_input(struct exchange *exchange, struct vmm_error *err)
{
    ssize_t got = read(exchange->input_fd, next_data(exchange), AGENT_MAX_DATA_BYTES);

    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    if (got < 0)
        return error_errno(err, "cannot read the command's input");
    queue_frame(exchange, AGENT_INPUT, 0, (size_t)got);
    exchange->may_send_input = false;
    if (!got)
        exchange->input_fd = -1;
    return 0;
}

/* A failure here is left for the reading side to find, after what the agent has already said. */
static void send_queued(struct exchange *exchange)
{
    ssize_t sent = send(exchange->fd, exchange->queue + exchange->sent,
                        exchange->queued - exchange->sent, MSG_NOSIGNAL | MSG_DONTWAIT);

    if (sent > 0)
        exchange->sent += (size_t)sent;
    if (exchange->sent == exchange->queued || (sent < 0 && errno != EAGAIN && errno != EINTR))
        exchange->sent = exchange->queued = 0;
}

/* This is the caller's thread and descriptor, so it may be non-blocking and SIGPIPE unblocked. */
static int write_quietly(int fd, const char *data, size_t length)
{
    sigset_t pipe_signal;
    sigset_t before;
    int result = 0;

    sigemptyset(&pipe_signal);
    sigaddset(&pipe_signal, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_signal, &before);
    while (length && !result) {
        ssize_t written = write(fd, data, length);
        if (written >= 0) {
            data += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
        } else if (errno != EINTR) {
            result = -errno;
        }
    }
    if (result == -EPIPE && !sigismember(&before, SIGPIPE))
        sigtimedwait(&pipe_signal, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result;
}

static int deliver_output(struct exchange *exchange, struct agent_frame frame,
                          struct vmm_error *err)
{
    int *fd = &exchange->output_fds[frame.value];
    int result = *fd < 0 ? 0 : write_quietly(*fd, exchange->in.data, frame.length);

    if (result != -EPIPE)
        return result ? error_code(err, result, "cannot write the command's output") : 0;
    /* The command finds its pipe broken, as it would on the host. */
    *fd = -1;
    queue_frame(exchange, AGENT_CLOSE, frame.value, 0);
    return 0;
}

static int not_the_agent(struct vmm_error *err)
{
    return error_set(err, EPROTO,
                     "vsock port %d does not speak the agent's protocol; boot a guest made by "
                     "vmm-make-guest",
                     VMM_AGENT_PORT);
}

static int obey(struct exchange *exchange, struct agent_frame frame, struct vmm_error *err)
{
    if (frame.type == AGENT_OUTPUT &&
        (frame.value == STDOUT_FILENO || frame.value == STDERR_FILENO))
        return deliver_output(exchange, frame, err);
    if (frame.type == AGENT_MORE) {
        exchange->may_send_input = true;
        return 0;
    }
    if (frame.type == AGENT_EXIT && frame.value <= MAX_EXIT_STATUS) {
        exchange->status = frame.value;
        return 0;
    }
    if (frame.type != AGENT_REFUSED)
        return not_the_agent(err);
    exchange->in.data[frame.length] = '\0';
    return error_set(err, EREMOTEIO, "the guest's agent cannot start the command: %s",
                     exchange->in.data);
}

static int receive_some(struct exchange *exchange, struct vmm_error *err)
{
    size_t wanted = FRAME_BYTES;

    if (exchange->received >= FRAME_BYTES)
        wanted += agent_frame_decode(exchange->in.frame).length;
    ssize_t got = recv(exchange->fd, (char *)&exchange->in + exchange->received,
                       wanted - exchange->received, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    if (got <= 0)
        return error_set(err, ECONNRESET,
                         "the command did not finish here: the guest has stopped, moved or closed "
                         "the connection");
    exchange->received += (size_t)got;
    if (exchange->received < FRAME_BYTES)
        return 0;

    struct agent_frame frame = agent_frame_decode(exchange->in.frame);
    if (frame.length > AGENT_MAX_DATA_BYTES)
        return not_the_agent(err);
    if (exchange->received < FRAME_BYTES + frame.length)
        return 0;
    exchange->received = 0;
    return obey(exchange, frame, err);
}

/* An agent that does not know the frame, or gets only part of it, hangs the command up. */
static int time_out(struct exchange *exchange, struct vmm_error *err)
{
    queue_frame(exchange, AGENT_KILL, 0, 0);
    send_queued(exchange);
    return error_set(err, ETIME, "the command has run out of time");
}

static int step(struct exchange *exchange, struct vmm_error *err)
{
    if (monotonic_ns() >= exchange->deadline_ns)
        return time_out(exchange, err);
    follow_window(exchange);

    uint64_t wake_ns =
        exchange->window_fd < 0 ? DEADLINE_NEVER : deadline_after_ms(WINDOW_CHECK_MS);
    bool wants_input = exchange->may_send_input && !exchange->queued;
    struct pollfd fds[] = {
        {exchange->fd, (short)(POLLIN | (exchange->queued ? POLLOUT : 0)), 0},
        {wants_input ? exchange->input_fd : -1, POLLIN, 0},
    };
    int result = 0;

    if (poll(fds, ARRAY_SIZE(fds), deadline_poll_ms(min_u64(wake_ns, exchange->deadline_ns))) < 0)
        return errno == EINTR ? 0 : error_errno(err, "cannot wait for the guest's agent");
    if (fds[1].revents)
        result = read_input(exchange, err);
    if (exchange->queued)
        send_queued(exchange);
    if (!result && fds[0].revents & ~POLLOUT)
        result = receive_some(exchange, err);
    return result;
}

static int import_command(struct vmm_command *ours, const struct vmm_command *theirs,
                          struct vmm_error *err)
{
    unsigned version;
    int result = abi_import(ours, theirs, err);

    if (result)
        return result;
    if (!ours->argv || !ours->argv[0])
        return error_set(err, EINVAL, "there is no command to run");
    for (const char *const *word = ours->env; word && *word; word++)
        if (**word == '=' || !strchr(*word, '='))
            return error_set(err, EINVAL, "the variable '%s' is not NAME=VALUE", *word);
    if (write_start(NULL, ours, &(struct winsize){0}, &version) > AGENT_MAX_ARGV_BYTES)
        return error_set(err, E2BIG, "the command is over %d bytes; pass the data on its input",
                         AGENT_MAX_ARGV_BYTES);
    return 0;
}

int vmm_exec_stream(int fd, const struct vmm_command *command, int *status, struct vmm_error *err)
{
    struct vmm_command ours;
    int result = import_command(&ours, command, err);

    if (result)
        return result;
    if (fd < 0)
        return error_set(err, EBADF, "there is no connection to the agent");
    struct exchange *exchange = calloc(1, sizeof(*exchange));
    if (!exchange)
        return error_no_memory(err);
    exchange->fd = fd;
    exchange->input_fd = ours.stdin_fd;
    exchange->output_fds[STDOUT_FILENO] = ours.stdout_fd;
    exchange->output_fds[STDERR_FILENO] = ours.stderr_fd;
    exchange->may_send_input = true;
    exchange->status = -1;
    exchange->deadline_ns = ours.timeout_ms
                                ? deadline_after_ms((int64_t)min_u64(ours.timeout_ms, LONGEST_MS))
                                : DEADLINE_NEVER;
    exchange->window = (struct winsize){.ws_row = 24, .ws_col = 80};
    exchange->window_fd = -1;
    if (ours.terminal && (isatty(ours.stdout_fd) || isatty(ours.stdin_fd)))
        exchange->window_fd = isatty(ours.stdout_fd) ? ours.stdout_fd : ours.stdin_fd;

    measure_window(exchange);
    queue_start(exchange, &ours);
    while (!result && exchange->status < 0)
        result = step(exchange, err);
    if (!result && status)
        *status = exchange->status;
    free(exchange);
    return result;
}

/*
 * A guest that is still booting refuses the connection, or has no driver to answer it yet. On some
 * hosts it never will. Finding that out takes a VM of its own, so it takes the place of one pause.
 */
static int connect_agent(struct machine *machine, int timeout_ms, int *fd, struct vmm_error *err)
{
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);
    uint64_t check_ns = deadline_after_ms(SUSPICIOUS_MS);

    for (uint64_t pause_ms = FIRST_RETRY_MS;; pause_ms = min_u64(2 * pause_ms, LAST_RETRY_MS)) {
        int result = machine_require_live(machine, err);

        if (!result)
            result = vsock_connect(machine_devices(machine), VMM_AGENT_PORT,
                                   deadline_poll_ms(min_u64(deadline_ns, check_ns)), fd, err);
        if (result != -ECONNREFUSED && result != -ECONNRESET && result != -ETIMEDOUT)
            return result;
        if (monotonic_ns() >= deadline_ns)
            return error_set(err, ETIMEDOUT,
                             "no agent answered in the guest within %d ms; it must be running, "
                             "and made by vmm-make-guest",
                             timeout_ms);
        if (monotonic_ns() < check_ns) {
            poll(NULL, 0, (int)pause_ms);
            continue;
        }
        check_ns = DEADLINE_NEVER;
        if (machine_check_linux(machine, err))
            return -ENOTSUP;
    }
}

int vmm_exec(struct vmm *vm, const struct vmm_command *command, int *status, struct vmm_error *err)
{
    struct vmm_command ours;
    int fd = -1;
    int result = import_command(&ours, command, err);

    if (!result)
        result = connect_agent(vm->machine,
                               ours.connect_timeout_ms ? ours.connect_timeout_ms
                                                       : DEFAULT_CONNECT_TIMEOUT_MS,
                               &fd, err);
    if (!result)
        result = vmm_exec_stream(fd, command, status, err);
    close_fd(&fd);
    return result;
}
