#include "vmm/cli/terminal.h"

#include "vmm/api/support.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <termios.h>
#include <unistd.h>

#define ESCAPE_KEY 0x01 /* Ctrl-A */

static struct termios original;
static atomic_bool raw;
static bool escaped;
static int to_guest = -1;

int terminal_open(struct vmm_error *err)
{
    int ends[2];

    if (!isatty(STDIN_FILENO))
        return STDIN_FILENO;
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
        return fail_errno(err, "cannot make a pipe for the console");
    to_guest = ends[1];
    return ends[0];
}

bool terminal_is_open(void)
{
    return to_guest >= 0;
}

/* A terminal that does not control this process has no background. */
static bool in_foreground(void)
{
    pid_t group = tcgetpgrp(STDIN_FILENO);

    return group <= 0 || group == getpgid(0);
}

bool terminal_take(void)
{
    struct termios mode;

    if (to_guest < 0 || !in_foreground() || tcgetattr(STDIN_FILENO, &mode))
        return false;

    /* A shell puts its own mode back while the process is stopped. */
    if (raw && !(mode.c_lflag & ICANON))
        return true;
    if (!raw) {
        original = mode;
        raw = true;
    }
    cfmakeraw(&mode);
    mode.c_oflag = original.c_oflag; /* diagnostics share the screen, and end in a bare newline */
    tcsetattr(STDIN_FILENO, TCSANOW, &mode);
    return true;
}

void terminal_lend(void)
{
    if (!in_foreground() || tcgetattr(STDIN_FILENO, &original))
        return;

    struct termios mode = original;

    raw = true;
    cfmakeraw(&mode);
    tcsetattr(STDIN_FILENO, TCSANOW, &mode);
}

bool terminal_relay(void)
{
    char typed[256], passed[sizeof(typed) + 1];
    ssize_t count = read(STDIN_FILENO, typed, sizeof(typed));
    size_t length = 0;

    if (count == 0 || (count < 0 && errno != EINTR && errno != EAGAIN && in_foreground())) {
        close(to_guest);
        to_guest = -1;
    }
    for (ssize_t i = 0; i < count; i++) {
        if (escaped && typed[i] == 'x')
            return false;
        if (escaped && typed[i] != ESCAPE_KEY)
            passed[length++] = ESCAPE_KEY;
        escaped = !escaped && typed[i] == ESCAPE_KEY;
        if (!escaped)
            passed[length++] = typed[i];
    }

    /* A guest that has left a whole pipe unread loses keys, so that the escape key still works. */
    if (length && write(to_guest, passed, length) < 0)
        return true;
    return true;
}

void terminal_restore(void)
{
    if (atomic_exchange(&raw, false) && in_foreground())
        tcsetattr(STDIN_FILENO, TCSANOW, &original);
}
