/* The flags that say what to boot: at once for run, and after a reboot for receive and restore. */
#pragma once

#include "vmm/cli/command.h"

#include <limits.h>

struct boot_options {
    struct vmm_boot boot;
    const char *append;
    bool own_kernel;
    char kernel[PATH_MAX], initrd[PATH_MAX];
    char *cmdline;
};

/* For a struct host_options. */
extern const struct flag boot_flags[];

bool boot_is_given(const struct boot_options *options);

/* Checks the flags against each other. Exits after a usage error. */
void boot_check(const struct command *command, struct boot_options *options);

/* Turns to the default guest if no other is given. */
int boot_find_kernel(struct boot_options *options, struct vmm_error *err);

/* Completes the command line, the first time. `root` is the VM's first disk, or NULL. */
int boot_make_cmdline(struct boot_options *options, const struct vmm_disk *root,
                      struct vmm_error *err);
