#include "vmm/api/logger.h"

#include "vmm/api/schema.h"
#include "vmm/api/support.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REPEAT_MS 60000

struct stamp {
    char date[32];
    long ns;
};

static struct stamp stamp_now(void)
{
    struct timespec now;
    struct stamp stamp;
    struct tm parts;

    clock_gettime(CLOCK_REALTIME, &now);
    strftime(stamp.date, sizeof(stamp.date), "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    stamp.ns = now.tv_nsec;
    return stamp;
}

static void write_json(const char *time, const char *name, enum vmm_log_level level,
                       const char *message)
{
    static const char *const levels[] = {"error", "warning", "info", "debug"};
    json_t *entry = json_pack("{ss so ss so}", "time", time, "name", printable_json(name), "level",
                              levels[level], "message", printable_json(message));
    char line[4096];
    size_t length = json_dumpb(entry, line, sizeof(line), JSON_COMPACT);

    if (length && length < sizeof(line)) {
        line[length] = '\n';
        write_fully(STDERR_FILENO, line, length + 1);
    }
    json_decref(entry);
}

static void write_stderr(const struct logger *logger, enum vmm_log_level level, const char *word,
                         const char *message)
{
    char line[1024], time[48];

    if (logger->format == LOG_BARE) {
        snprintf(line, sizeof(line), "vmm: %s%.800s\n", word, message);
    } else {
        struct stamp stamp = stamp_now();

        snprintf(time, sizeof(time), "%s.%03dZ", stamp.date, (int)(stamp.ns / 1000000));
        if (logger->format == LOG_JSON) {
            write_json(time, logger->id, level, message);
            return;
        }
        snprintf(line, sizeof(line), "%s [%.64s] vmm: %s%.800s", time, logger->id, word, message);
        make_printable(line);
        strncat(line, "\n", 2);
    }
    write_fully(STDERR_FILENO, line, strlen(line));
}

static bool is_repeat(struct logger *logger, const char *message)
{
    uint64_t hash = 0;

    for (; *message; message++)
        hash = hash * 131 + (unsigned char)*message;

    uint64_t entry = hash + now_ms() / REPEAT_MS;

    return atomic_exchange(&logger->recent[hash % COUNT(logger->recent)], entry) == entry;
}

void logger_write(void *opaque, enum vmm_log_level level, const char *message)
{
    static const char *const words[] = {"error: ", "warning: ", "", ""};
    static const char *const tags[] = {":ERROR", ":WARN", ":INFO", ":DEBUG"};
    struct logger *logger = opaque;
    int fd = logger->fd, length;
    char line[1024];

    if ((int)level > logger->level || (level == VMM_LOG_WARNING && is_repeat(logger, message)))
        return;
    if (fd < 0) {
        write_stderr(logger, level, words[level], message);
        return;
    }

    struct stamp stamp = stamp_now();

    length = snprintf(line, sizeof(line), "%s.%09ld [%.64s:vmm%s%s] %.800s\n", stamp.date, stamp.ns,
                      logger->id, logger->show_level ? tags[level] : "",
                      logger->show_origin ? ":libvmm:0" : "", message);
    if (write(fd, line, (size_t)length) != length)
        logger->lost_lines++;
}

void logger_fail(const struct logger *logger, const char *message)
{
    write_stderr(logger, VMM_LOG_ERROR, "", message);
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
