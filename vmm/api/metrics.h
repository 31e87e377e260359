/* A monitor's counters, for Firecracker's metrics file and for Prometheus. Any thread. */
#pragma once

#include "vmm/api/monitor.h"

#define METRICS_PERIOD_MS 60000

/*
 * Appends a line to the metrics file, if there is one. A full FIFO loses the line, not the
 * counts.
 */
int metrics_flush(struct monitor *monitor, struct vmm_error *err);

/* Prometheus's text format of a stats_report(). The caller frees it. NULL if memory ran out. */
char *metrics_text(const json_t *stats);
