/* The flags that run, receive and restore share: what this host gives the VM. */
#pragma once

#include "vmm/cli/boot.h"

/* A monitor that replaces another moves this to stderr, once it listens. */
#define SUCCESSOR_LOG_FD 3

/* Comes first in the options of a command that uses host_flags. */
struct host_options {
    struct vmm_config config;
    struct vmm_disk disks[VMM_MAX_DISKS];
    struct vmm_net nets[VMM_MAX_NETS];
    struct cpu_list pins;
    struct boot_options guest;
    const char *name, *socket_path, *console_path, *user;
    bool receives;
    const char *replaced; /* the control socket of the monitor whose place this one takes */
    enum {
        REBOOT_EXIT,
        REBOOT_RESTART
    } on_reboot;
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
