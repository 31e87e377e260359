#include "vmm/cli/boot.h"

#include "vmm/cli/host.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

void boot_default_folder(char folder[PATH_MAX])
{
    const char *chosen = getenv("VMM_GUEST_DIR");

    if (chosen && *chosen)
        snprintf(folder, PATH_MAX, "%s", chosen);
    else
        data_folder("", folder);
}

/* The mark's name sorts first in the archive. */
bool boot_knows_images(const char *initrd)
{
    static const char mark[] = ".+images";
    char start[512];
    int fd = open(initrd, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, start, sizeof(start));

    if (fd >= 0)
        close(fd);
    return length > 0 && memmem(start, (size_t)length, mark, sizeof(mark));
}

int boot_take_guest(struct boot_options *options, const char *folder, struct vmm_error *err)
{
    if (snprintf(options->kernel, sizeof(options->kernel), "%s/kernel", folder) >= PATH_MAX ||
        snprintf(options->initrd, sizeof(options->initrd), "%s/initrd", folder) >= PATH_MAX)
        return fail(err, -ENAMETOOLONG, "the path of the default guest is too long");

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

int boot_find_kernel(struct boot_options *options, struct vmm_error *err)
{
    char folder[PATH_MAX];

    if (options->boot.kernel || options->boot.builtin)
        return 0;
    boot_default_folder(folder);
    return boot_take_guest(options, folder, err);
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

    /* For the default guest's init. */
    const char *net = options->has_user_net && !options->boot.builtin ? " VMM_NET=1" : "";
    const char *image = options->has_image ? " VMM_IMAGE=1" : "";

    if (options->cmdline || (!*extra && !*net && !*image && !append))
        return 0;
    if (asprintf(&options->cmdline, "%s%s%s%s%s%s", given ? given : vmm_default_cmdline(), extra,
                 net, image, append ? " " : "", append ? append : "") < 0)
        return fail_errno(err, "cannot make the command line");
    options->boot.cmdline = options->cmdline;
    return 0;
}
