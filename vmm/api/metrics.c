/* Firecracker's metrics file: one JSON object a line, whose counters run from the line before. */
#include "vmm/api/metrics.h"

#include "vmm/api/routes.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Firecracker's names for the counters that have the same meaning here. */
static const struct {
    const char *kind, *group, *ours, *theirs;
    bool by_id;
} counters[] = {
    {"disk", "block", "read_bytes", "read_bytes", true},
    {"disk", "block", "written_bytes", "write_bytes", true},
    {"disk", "block", "errors", "execute_fails", true},
    {"net", "net", "read_bytes", "rx_bytes_count", true},
    {"net", "net", "written_bytes", "tx_bytes_count", true},
    {"vsock", "vsock", "read_bytes", "rx_bytes_count", false},
    {"vsock", "vsock", "written_bytes", "tx_bytes_count", false},
    {"rng", "entropy", "read_bytes", "entropy_bytes", false},
};

static void add_to(json_t *totals, const char *name, const char *key, uint64_t value)
{
    if (!json_object_get(totals, name))
        put_json(totals, name, json_object());

    json_t *group = json_object_get(totals, name);

    put_number(group, key, get_number(group, key) + value);
}

static json_t *count_totals(const json_t *devices)
{
    json_t *totals = json_object();
    char name[128];

    for (size_t i = 0; i < COUNT(counters); i++) {
        add_to(totals, counters[i].group, counters[i].theirs, 0);
        for (size_t j = 0; j < json_array_size(devices); j++) {
            const json_t *device = json_array_get(devices, j);
            uint64_t value = get_number(device, counters[i].ours);

            if (!text_is(device, "kind", counters[i].kind))
                continue;
            add_to(totals, counters[i].group, counters[i].theirs, value);
            if (!counters[i].by_id)
                continue;
            snprintf(name, sizeof(name), "%s_%s", counters[i].group, get_text(device, "id"));
            add_to(totals, name, counters[i].theirs, value);
        }
    }
    return totals;
}

static void put_differences(json_t *line, json_t *totals, const json_t *before)
{
    const char *name, *key;
    json_t *group, *value;

    json_object_foreach (totals, name, group) {
        json_object_foreach (group, key, value) {
            uint64_t now = (uint64_t)json_integer_value(value);
            uint64_t then = get_number(json_object_get(before, name), key);

            add_to(line, name, key, now > then ? now - then : 0);
        }
    }
}

static json_t *begin_line(const struct monitor *monitor)
{
    const json_t *settings = json_object_get(monitor->settings, "metrics");
    json_t *line = json_object();
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    put_number(line, "utc_timestamp_ms",
               (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000);
    if (get_bool(settings, "emit_id"))
        put_json(line, "id", printable_json(monitor->id));
    put_json(line, "properties", json_deep_copy(json_object_get(settings, "properties")));
    add_to(line, "api_server", "process_startup_time_us", monitor->startup_us);
    add_to(line, "api_server", "process_startup_time_cpu_us", monitor->startup_cpu_us);
    return line;
}

/* One write, so that a FIFO takes the whole line or none of it. */
static int write_line(int fd, const json_t *line, struct vmm_error *err)
{
    char *text = json_dumps(line, JSON_FORMAT | JSON_COMPACT);

    if (!text)
        return fail(err, -ENOMEM, "out of memory");

    size_t length = strlen(text) + 1;

    text[length - 1] = '\n';
    errno = ENOSPC; /* what a short write means */

    int result = write(fd, text, length) == (ssize_t)length
                     ? 0
                     : fail_errno(err, "cannot write the metrics");

    free(text);
    return result;
}

int metrics_flush(struct monitor *monitor, struct vmm_error *err)
{
    if (monitor->metrics_fd < 0)
        return 0;

    json_t *stats = stats_report(monitor, err);

    if (!stats)
        return err->code;

    json_t *totals = count_totals(json_object_get(stats, "devices"));

    json_object_del(stats, "devices");
    json_object_del(stats, "vcpus");
    pthread_mutex_lock(&monitor->lock);

    json_t *line = begin_line(monitor);

    add_to(totals, "logger", "missed_log_count", monitor->logger.lost_lines);
    add_to(totals, "logger", "missed_metrics_count", monitor->lost_flushes);
    put_differences(line, totals, monitor->flushed);
    put_json(line, "libvmm", stats);

    int result = write_line(monitor->metrics_fd, line, err);

    if (result) {
        monitor->lost_flushes++;
    } else {
        json_decref(monitor->flushed);
        monitor->flushed = json_incref(totals);
    }
    pthread_mutex_unlock(&monitor->lock);
    json_decref(totals);
    json_decref(line);
    return result;
}
