#include "vmm/stress/console.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/util.h"

/* How long a guest that has ended gets for its last line to arrive. */
#define LAST_WORDS_MS 200

int guest_console_open(struct guest_console *console, struct vmm_error *err)
{
    int ends[2];

    *console = (struct guest_console){.fd = -1, .device = {-1, -1}};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return error_errno(err, "cannot make the guest's console");
    console->fd = ends[0];
    console->device = (struct vmm_console){ends[1], ends[1]};
    return 0;
}

void guest_console_close(struct guest_console *console)
{
    close_fd(&console->fd);
    close_fd(&console->device.input_fd);
}

static int explain_exit(struct machine *machine, struct vmm_error *err)
{
    enum vmm_exit reason;
    int result = machine_wait(machine, DEADLINE_NEVER, &reason, err);

    return result ? result : error_set(err, EIO, "the guest ended before it had finished");
}

static int wait_for_output(struct guest_console *console, struct machine *machine,
                           struct vmm_error *err)
{
    struct pollfd fds[] = {{console->fd, POLLIN, 0}, {machine->event_fd, POLLIN, 0}};

    for (;;) {
        bool exited = machine_state(machine) == VMM_STATE_EXITED;
        int ready = poll(fds, ARRAY_SIZE(fds), exited ? LAST_WORDS_MS : -1);

        if (ready < 0 && errno != EINTR)
            return error_errno(err, "cannot wait for the guest");
        if (ready > 0 && fds[0].revents)
            return 0;
        if (ready == 0)
            return explain_exit(machine, err);
        event_drain(machine->event_fd);
    }
}

static int read_line(struct guest_console *console, struct machine *machine, struct vmm_error *err)
{
    size_t length = 0;

    for (;;) {
        char byte;
        int result = wait_for_output(console, machine, err);

        if (result)
            return result;
        if (recv(console->fd, &byte, 1, MSG_DONTWAIT) != 1)
            return error_errno(err, "cannot read the guest's console");
        if (byte == '\n')
            break;
        if (length + 1 < sizeof(console->line))
            console->line[length++] = byte;
    }
    console->line[length] = '\0';
    return 0;
}

static bool begins_with(const char *line, const char *word)
{
    size_t length = strlen(word);

    return !strncmp(line, word, length) && line[length] == ' ';
}

int guest_console_ask(struct guest_console *console, struct machine *machine, char command,
                      const char *answer, struct vmm_error *err)
{
    if (command && send(console->fd, &command, 1, MSG_NOSIGNAL) != 1)
        return error_errno(err, "cannot write to the guest's console");
    do {
        int result = read_line(console, machine, err);

        if (result)
            return result;
        if (begins_with(console->line, "error"))
            return error_set(err, EIO, "the guest reports an %s", console->line);
    } while (!begins_with(console->line, answer));
    return 0;
}

uint64_t guest_console_value(const struct guest_console *console, const char *key)
{
    size_t length = strlen(key);

    for (const char *word = strchr(console->line, ' '); word; word = strchr(word + 1, ' ')) {
        if (!strncmp(word + 1, key, length) && word[1 + length] == '=')
            return strtoull(word + 2 + length, NULL, 0);
    }
    return 0;
}
