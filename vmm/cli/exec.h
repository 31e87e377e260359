/* Commands in the guest: what `vmm exec`, `vmm cp` and `vmm run -- COMMAND` share. */
#pragma once

#include "vmm/cli/command.h"

#define EXIT_TIMED_OUT 124
#define MAX_VARIABLES  256

struct exec_options {
    struct vmm_command command;
    const char *variables[MAX_VARIABLES + 1];
    unsigned variable_count;
};

/* struct exec_options, from NAME=VALUE, or from NAME for its value here. */
flag_parser flag_variable;

/* Gives the command its words and this process's streams. */
const struct vmm_command *exec_prepare(struct exec_options *options, char **argv);

/* A guest_runner for a VM in another process. `vm` is its name or socket. */
int exec_remotely(void *vm, const struct vmm_command *command, int *status, struct vmm_error *err);

#define EXEC_CARRIED_ON (-1) /* a main command has lost its connection, and needs none */

/*
 * Runs a command in a guest that is booting, then powers it off or, if it has nothing to keep,
 * stops it. Returns the exit status.
 */
int exec_and_power_off(struct vmm *vm, const struct vmm_command *command, bool disposable,
                       const struct logger *logger);

/* Through the agent. Returns whether the guest has taken that on. */
bool ask_to_power_off(struct vmm *vm, int timeout_ms);
