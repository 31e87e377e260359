/* The flags that run, receive and restore share: what this host gives the VM. */
#pragma once

#include "vmm/cli/command.h"

/* Comes first in the options of a command that uses host_flags. */
struct host_options {
    struct vmm_config config;
    struct vmm_disk disks[VMM_MAX_DISKS];
    struct vmm_net nets[VMM_MAX_NETS];
    struct cpu_list pins;
    const char *name, *socket_path, *console_path, *user;
    enum {
        TERM_KILL,
        TERM_SHUTDOWN
    } on_term;
    uint64_t term_timeout_ms;
    struct {
        bool given;
        int value; /* enum log_format */
    } log_format;
    bool panic_succeeds; /* as with Firecracker */
    bool no_api, no_sandbox, verbose;
};

extern const struct flag host_flags[], resource_flags[];

/* Checks the flags against each other and completes `config`. Exits after a usage error. */
void host_options_finish(const struct command *command, struct host_options *host);
