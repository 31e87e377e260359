/* Diagnostics of a running monitor: to stderr, or to a file or FIFO in Firecracker's layout. */
#pragma once

#include <libvmm.h>
#include <stdatomic.h>

#define LOG_OFF (-1)

struct logger {
    const char *id;
    atomic_int fd;    /* -1 for stderr */
    atomic_int level; /* the last vmm_log_level shown, or LOG_OFF */
    atomic_bool show_level, show_origin;
    atomic_ulong lost_lines;
};

/* A vmm_log_fn, whose `opaque` is the logger. Any thread. */
void logger_write(void *opaque, enum vmm_log_level level, const char *message);

/* Points `*fd` at a file or FIFO. Writes to it never wait for a reader. */
int logger_open(atomic_int *fd, const char *path, struct vmm_error *err);
