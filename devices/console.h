/*
 * The host's end of the serial port. The descriptors may be terminals, pipes, sockets or files that
 * other processes share, so their flags are never changed, and yet no call here blocks on them.
 */
#pragma once

#include <sys/types.h>

#include "vmm/base/error.h"

enum console_mode {
    CONSOLE_DIRECT, /* a file, or a non-blocking description of our own */
    CONSOLE_SOCKET,
    CONSOLE_POLLED, /* shared and blocking: ask first, and move little */
};

struct console_end {
    int fd; /* -1 for none */
    enum console_mode mode;
};

/* Makes a private handle on `fd`, which may be -1. `access` is O_RDONLY or O_WRONLY. */
int console_open(struct console_end *end, int fd, int access, struct vmm_error *err);

/* These return a length or a negative errno, -EAGAIN included. */
ssize_t console_read(const struct console_end *end, void *buffer, size_t length);
ssize_t console_write(const struct console_end *end, const void *buffer, size_t length);
