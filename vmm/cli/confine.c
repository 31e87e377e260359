#include "vmm/cli/confine.h"

#include "vmm/cli/detour.h"
#include "vmm/cli/grants.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The oldest headers that are supported lack all this. The calls have one number everywhere. */
#define CREATE_RULESET 444
#define ADD_RULE       445
#define RESTRICT_SELF  446
#define GET_VERSION    1
#define PATH_BENEATH   1
#define QUIET          1 /* the porter's errands begin as refusals, which are no news to audit */
#define QUIET_VERSION  7

#define WRITE_FILE   (UINT64_C(1) << 1)
#define READ_FILE    (UINT64_C(1) << 2)
#define READ_DIR     (UINT64_C(1) << 3)
#define REMOVE_DIR   (UINT64_C(1) << 4)
#define MAKE_DIR     (UINT64_C(1) << 7)
#define FIRST_RIGHTS 13 /* versions 2 and 3 each add one: to move, and to truncate */
#define READ         (READ_FILE | READ_DIR)
#define USE          (READ_FILE | WRITE_FILE)

#define DEFAULT_FOLDER "/var/tmp"

static long landlock_version(void)
{
    return syscall(CREATE_RULESET, NULL, 0, GET_VERSION);
}

bool confine_is_possible(const struct host_options *host)
{
    return host->confines_files && landlock_version() > 0 && !access("/proc/self/fd", F_OK);
}

void confine_grant(const struct host_options *host)
{
    const struct vmm_config *config = &host->config;
    const struct vmm_boot *boot = &host->guest.boot;

    grants_add_path(boot->kernel, RIGHT_READ);
    grants_add_path(boot->initrd, RIGHT_READ);
    for (size_t i = 0; i < boot->cpu_baseline_count; i++)
        grants_add_path(boot->cpu_baselines[i], RIGHT_READ);
    for (const struct vmm_disk *disk = host->disks; disk < host->disks + config->disk_count;
         disk++) {
        grants_add_path(disk->path,
                        disk->read_only || disk->cow || disk->overlay ? RIGHT_READ : RIGHT_CHANGE);
        grants_add_path(disk->overlay, RIGHT_CHANGE);
    }
    grants_add_path(config->vsock_path, RIGHT_SOCKET);
    grants_add_path(config->disk_folder, RIGHT_FOLDER);
    grants_add_path(config->cold_store, RIGHT_FOLDER);
    if (!config->disk_folder || !config->cold_store)
        grants_add_path(DEFAULT_FOLDER, RIGHT_FOLDER);
}

/* What is not there needs no rule. */
static void allow(int ruleset, const char *path, uint64_t rights)
{
    struct __attribute__((packed)) {
        uint64_t rights;
        int32_t fd;
    } rule = {rights, open(path, O_PATH | O_CLOEXEC)};

    if (rule.fd < 0)
        return;
    syscall(ADD_RULE, ruleset, PATH_BENEATH, &rule, 0);
    close(rule.fd);
}

/* Wherever the loader looks for the libraries that are loaded on demand. */
static void allow_libraries(int ruleset)
{
    void *program = dlopen(NULL, RTLD_LAZY);
    Dl_serinfo size,
        *search = dlinfo(program, RTLD_DI_SERINFOSIZE, &size) ? NULL : malloc(size.dls_size);

    if (search) {
        *search = size;
        dlinfo(program, RTLD_DI_SERINFO, search);
        for (const Dl_serpath *each = search->dls_serpath; size.dls_cnt--; each++)
            allow(ruleset, each->dls_name, READ_FILE);
    }
    free(search);
}

static void allow_system(int ruleset, const struct vmm_config *config)
{
    static const char *const readable[] = {"/usr", "/etc", "/proc", "/sys", "/nix/store"};
    static const char *const devices[] = {"/dev/kvm", "/dev/userfaultfd", "/dev/net/tun",
                                          "/dev/null"};
    char resolver[PATH_MAX];

    for (size_t i = 0; i < COUNT(readable); i++)
        allow(ruleset, readable[i], READ);
    for (size_t i = 0; i < COUNT(devices); i++)
        allow(ruleset, devices[i], USE);
    allow_libraries(ruleset);
    if (realpath("/etc/resolv.conf", resolver))
        allow(ruleset, dirname(resolver), READ_FILE);
    if (config->memory_limit_bytes || config->kernel_aging)
        allow(ruleset, "/sys/fs/cgroup", USE | MAKE_DIR | REMOVE_DIR);
    if (config->kernel_aging)
        allow(ruleset, "/sys/kernel/debug/lru_gen", USE);
}

int confine_files(const struct host_options *host, struct vmm_error *err)
{
    long version = landlock_version();
    uint64_t handled = (UINT64_C(1) << (FIRST_RIGHTS + (version > 1) + (version > 2))) - 1;
    int ruleset = (int)syscall(CREATE_RULESET, &handled, sizeof(handled), 0), result = 0;

    allow_system(ruleset, &host->config);
    if (ruleset < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        syscall(RESTRICT_SELF, ruleset, version >= QUIET_VERSION ? QUIET : 0))
        result = fail_errno(err, "cannot confine the monitor's files (see --no-sandbox)");
    else
        detour_begin();
    if (ruleset >= 0)
        close(ruleset);
    return result;
}
