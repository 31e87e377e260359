/*
 * Files and folders between host and guest, as a tar stream through the agent. As with cp, a
 * destination that is a folder gets the source under its own name, and "FOLDER/." is the contents.
 */
#pragma once

#include "vmm/cli/spawn.h"

/* vmm_exec(), or its like for a VM in another process. */
typedef int guest_runner(void *vm, const struct vmm_command *command, int *status,
                         struct vmm_error *err);

struct transfer {
    struct helper tar;
    int pipe;
    bool inward;
};

struct inward_copy {
    const char *source, *destination;
    struct transfer transfer;
};

/* Starts the process that reads the host's files. */
int copy_begin(struct inward_copy *copy, struct vmm_error *err);
int copy_finish(struct inward_copy *copy, guest_runner *run, void *vm, struct vmm_error *err);

/* Writes only at or below the destination, and follows no link below it. */
int copy_from_guest(guest_runner *run, void *vm, const char *source, const char *destination,
                    struct vmm_error *err);
