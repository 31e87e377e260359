#include "vmm/cli/boot.h"

#include "vmm/cli/host.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define BOOT(member) offsetof(struct host_options, guest.member)

const struct flag boot_flags[] = {
    {"kernel", "FILE", flag_text, BOOT(boot.kernel), "bzImage, ELF or arm64 Image, gzipped or not",
     0},
    {"initrd", "FILE", flag_text, BOOT(boot.initrd), "the initial RAM disk", 0},
    {"cmdline", "TEXT", flag_text, BOOT(boot.cmdline), "the kernel's whole command line", 0},
    {"append", "TEXT", flag_text, BOOT(append), "add this to the command line", 0},
    {"builtin", "WORKLOAD", flag_text, BOOT(boot.builtin),
     "instead of a kernel: hello, idle, echo or memory", 0},
    {0},
};

bool boot_is_given(const struct boot_options *options)
{
    const struct vmm_boot *boot = &options->boot;

    return boot->kernel || boot->initrd || boot->cmdline || boot->builtin || options->append;
}

void boot_check(const struct command *command, struct boot_options *options)
{
    struct vmm_boot *boot = &options->boot;

    if (boot->builtin && (boot->kernel || boot->initrd || boot->cmdline || options->append))
        usage_error(command, "--builtin goes without --kernel, --initrd, --cmdline or "
                             "--append; write its settings as WORKLOAD,key=value");
    boot->size = sizeof(*boot);
    options->own_kernel = boot->kernel;
}

int boot_find_kernel(struct boot_options *options, struct vmm_error *err)
{
    const char *chosen = getenv("VMM_GUEST_DIR"), *data = getenv("XDG_DATA_HOME");
    const char *home = getenv("HOME");
    char folder[PATH_MAX - sizeof("/kernel")];

    if (options->boot.kernel || options->boot.builtin)
        return 0;
    if (chosen && *chosen)
        snprintf(folder, sizeof(folder), "%s", chosen);
    else if (data && *data)
        snprintf(folder, sizeof(folder), "%s/vmm", data);
    else
        snprintf(folder, sizeof(folder), "%s/.local/share/vmm", home ? home : "");
    snprintf(options->kernel, sizeof(options->kernel), "%s/kernel", folder);
    snprintf(options->initrd, sizeof(options->initrd), "%s/initrd", folder);

    options->boot.kernel = options->kernel;
    options->boot.vsock = true;
    if (!options->boot.initrd)
        options->boot.initrd = options->initrd;
    if (access(options->kernel, F_OK) && errno == ENOENT)
        return fail(err, -ENOENT,
                    "there is no default guest in %s; run vmm-make-guest, or give --kernel FILE or "
                    "--builtin hello",
                    folder);
    return 0;
}

/* Unless told otherwise, a user's own kernel takes its root from the first disk. */
int boot_make_cmdline(struct boot_options *options, const struct vmm_disk *root,
                      struct vmm_error *err)
{
    const char *given = options->boot.cmdline, *append = options->append, *extra = "";

    if (!given && options->own_kernel && root)
        extra = root->read_only ? " root=/dev/vda ro" : " root=/dev/vda rw";
    /* Each byte of the kernel's log is an exit, and together they are much of a boot. */
    if (!given && !options->own_kernel && !options->boot.builtin)
        extra = " quiet";
    if (options->cmdline || (!*extra && !append))
        return 0;
    if (asprintf(&options->cmdline, "%s%s%s%s", given ? given : vmm_default_cmdline(), extra,
                 append ? " " : "", append ? append : "") < 0)
        return fail_errno(err, "cannot make the command line");
    options->boot.cmdline = options->cmdline;
    return 0;
}
