#include "vmm/api/logger.h"

#include "vmm/api/support.h"

#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

void logger_write(void *opaque, enum vmm_log_level level, const char *message)
{
    static const char *const words[] = {"error: ", "warning: ", "", ""};
    static const char *const tags[] = {":ERROR", ":WARN", ":INFO", ":DEBUG"};
    struct logger *logger = opaque;
    int fd = logger->fd, length;
    char line[1024], date[32];
    struct timespec now;
    struct tm parts;

    if ((int)level > logger->level)
        return;
    if (fd < 0) {
        length = snprintf(line, sizeof(line), "vmm: %s%.800s\n", words[level], message);
        write_fully(STDERR_FILENO, line, (size_t)length);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(date, sizeof(date), "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    length = snprintf(line, sizeof(line), "%s.%09ld [%.64s:vmm%s%s] %.800s\n", date, now.tv_nsec,
                      logger->id, logger->show_level ? tags[level] : "",
                      logger->show_origin ? ":libvmm:0" : "", message);
    if (write(fd, line, (size_t)length) != length)
        logger->lost_lines++;
}

int logger_open(atomic_int *fd, const char *path, struct vmm_error *err)
{
    /* Opened for reading too, a FIFO needs no reader yet. */
    int opened = open(path, O_RDWR | O_CREAT | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0644);
    int current = -1;

    if (opened < 0)
        return fail_errno(err, "cannot open %s", path);
    if (atomic_compare_exchange_strong(fd, &current, opened))
        return 0;

    /* Other threads may be writing, so the number stays and its file changes. */
    int result = dup3(opened, current, O_CLOEXEC) < 0 ? fail_errno(err, "cannot use %s", path) : 0;

    close(opened);
    return result;
}
