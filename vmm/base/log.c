#include "vmm/base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "vmm/base/util.h"

#define WINDOW_NS        (5 * NS_PER_SEC)
#define LINES_PER_WINDOW 10

void log_write(const struct log *log, enum vmm_log_level level, const char *format, ...)
{
    char line[1024];
    va_list args;

    if (!log || !log->write)
        return;
    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);
    text_sanitize(line);
    log->write(log->opaque, level, line);
}

bool log_allowed(struct log_limit *limit)
{
    uint64_t window = monotonic_ns() / WINDOW_NS;

    if (atomic_exchange(&limit->window, window) != window)
        limit->lines = 0;
    return limit->lines++ < LINES_PER_WINDOW;
}
