/* Logging through the embedder's callback. Any thread. A NULL or empty log drops everything. */
#pragma once

#include <stdatomic.h>

#include "vmm/base/error.h"

struct log {
    vmm_log_fn write;
    void *opaque;
};

/* Starts zeroed. Lets ten lines through every five seconds. */
struct log_limit {
    _Atomic uint64_t window;
    _Atomic uint64_t lines;
};

void log_write(const struct log *log, enum vmm_log_level level, const char *format, ...)
    PRINTF_LIKE(3);

bool log_allowed(struct log_limit *limit);

#define log_error(log, ...)   log_write(log, VMM_LOG_ERROR, __VA_ARGS__)
#define log_warning(log, ...) log_write(log, VMM_LOG_WARNING, __VA_ARGS__)
#define log_info(log, ...)    log_write(log, VMM_LOG_INFO, __VA_ARGS__)
#define log_debug(log, ...)   log_write(log, VMM_LOG_DEBUG, __VA_ARGS__)

/* A warning that a guest or a peer can provoke. */
#define log_limited(log, limit, ...) (log_allowed(limit) ? log_warning(log, __VA_ARGS__) : (void)0)
