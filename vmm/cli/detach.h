/*
 * A monitor in the background. Its console and its messages go to a log beside its socket, and how
 * it has ended to another file there. Both outlast it, until another VM has the name or a day has
 * passed.
 */
#pragma once

#include <jansson.h>
#include <libvmm.h>
#include <limits.h>

#define LOG_SUFFIX    ".log"
#define ENDING_SUFFIX ".end"

/* `vm` is a name, or the path of a control socket. */
int detach_path(const char *vm, const char *suffix, char path[PATH_MAX], struct vmm_error *err);

/* Before there are threads. Returns in a new process, whose failure is still the command's. */
int detach_begin(struct vmm_error *err);

/* Once the socket is this monitor's. `*log` is -1 unless it has detached. */
int detach_open(const char *socket_path, int *log, struct vmm_error *err);

/* Lets the command print the name and end. Like the rest, does nothing unless it has detached. */
void detach_ready(const char *name);

/* Drops the start of a log that has grown long. Returns when to call it again, or -1. */
int detach_trim(void);

/* The monitor has taken another socket's path. */
void detach_rename(const char *from, const char *to);

void detach_record(const json_t *ending);
