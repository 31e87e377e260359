/* The flags that say what to boot: at once for run, and after a reboot for receive and restore. */
#pragma once

#include "vmm/cli/command.h"

#include <limits.h>

struct boot_options {
    struct vmm_boot boot;
    const char *append;
    bool own_kernel, has_user_net, has_image;
    char kernel[PATH_MAX], initrd[PATH_MAX];
    char *cmdline;
};

/* For a struct host_options. */
extern const struct flag boot_flags[];

bool boot_is_given(const struct boot_options *options);

/* Checks the flags against each other. Exits after a usage error. */
void boot_check(const struct command *command, struct boot_options *options);

/* Where the default guest is looked for. */
void boot_default_folder(char folder[PATH_MAX]);

/* Whether vmm-make-guest has made that initrd, and since it knows of images. */
bool boot_knows_images(const char *initrd);

/* Takes the guest that vmm-make-guest has made in that folder. */
int boot_take_guest(struct boot_options *options, const char *folder, struct vmm_error *err);

/* Turns to the default guest if no other is given. */
int boot_find_kernel(struct boot_options *options, struct vmm_error *err);

/* Completes the command line, the first time. `root` is the VM's first disk, or NULL. */
int boot_make_cmdline(struct boot_options *options, const struct vmm_disk *root,
                      struct vmm_error *err);
