/* The flags that run, receive and restore share: what this host gives the VM. */
#pragma once

#include "vmm/cli/boot.h"
#include "vmm/cli/user_net.h"

/* A monitor that replaces another moves this to stderr, once it listens. */
#define SUCCESSOR_LOG_FD 3

/* Comes first in the options of a command that uses host_flags. */
struct host_options {
    struct vmm_config config;
    struct vmm_disk disks[VMM_MAX_DISKS];
    struct vmm_net nets[1 + VMM_MAX_NETS];
    char *net_text;           /* the latest copy that they point into */
    struct user_net user_net; /* is the first of `nets` */
    struct cpu_list pins;
    struct boot_options guest;
    const char *name, *socket_path, *console_path, *user;
    bool boots, receives, has_home;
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
    bool no_api, no_sandbox, verbose, detach;
    bool confines_files;
    bool disposable; /* nothing is lost if it is stopped when its command has ended */
    bool is_clone;   /* so it needs an identity of its own */
};

extern const struct flag host_flags[], resource_flags[];

/* Checks the flags against each other and completes `config`. Exits after a usage error. */
void host_options_finish(const struct command *command, struct host_options *host);
