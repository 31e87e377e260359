/* Diagnostics of a running monitor: to stderr, or to a file or FIFO in Firecracker's layout. */
#pragma once

#include <libvmm.h>
#include <stdatomic.h>

#define LOG_OFF (-1)

/* Of the lines on stderr. */
enum log_format {
    LOG_TEXT, /* with the time and the VM's name */
    LOG_JSON,
    LOG_BARE, /* as the other commands' messages */
};

struct logger {
    const char *_Atomic id;
    enum log_format format;
    atomic_int fd;    /* -1 for stderr */
    atomic_int level; /* the last vmm_log_level shown, or LOG_OFF */
    atomic_bool show_level, show_origin;
    atomic_ulong lost_lines;
    _Atomic uint64_t recent[16]; /* hashes of warnings, each with its minute */
};

/* A vmm_log_fn, whose `opaque` is the logger. Any thread. A warning shows once a minute. */
void logger_write(void *opaque, enum vmm_log_level level, const char *message);

/* The line with which a monitor ends. It goes to stderr, wherever the log goes. */
void logger_fail(const struct logger *logger, const char *message);

/* Points `*fd` at a file or FIFO. Writes to it never wait for a reader. */
int logger_open(atomic_int *fd, const char *path, struct vmm_error *err);
