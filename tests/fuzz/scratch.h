/* A monitor that a fuzzer can configure at will without reaching anything outside one folder. */
#pragma once

#include "vmm/api/monitor.h"

/* Whether `json` could name a file outside the folder. Such an input must be skipped. */
bool scratch_escapes(const char *json, size_t length);

/*
 * Enters a private folder with the files "kernel" and "disk", and makes a monitor that can never
 * create a VM, and so never connects or listens.
 */
void scratch_open(struct monitor *monitor);

void scratch_close(struct monitor *monitor);

/* Aborts unless `message` is one printable line. */
void check_message(const char *message);
