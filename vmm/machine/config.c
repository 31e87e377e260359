#include "vmm/machine/config.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/abi.h"
#include "vmm/base/util.h"

#define MIN_MEMORY_BYTES (2 * MIB)

/* Replaces a caller's string with a copy. Once memory has run out, with NULL. */
static void own(const char **text, bool *no_memory)
{
    if (*text) {
        *text = *no_memory ? NULL : strdup(*text);
        *no_memory = !*text;
    }
}

/* Brings an array of size-prefixed structs to this version's size. */
static int import_array(void **out, size_t size, const void *theirs, size_t count,
                        struct vmm_error *err)
{
    const char *element = theirs;
    char *ours = calloc(count + 1, size);
    int ret = 0;

    *out = ours;
    if (!ours)
        return error_no_memory(err);
    for (size_t i = 0; !ret && i < count; i++) {
        ret = abi_import_sized(ours + i * size, size, element, err);
        if (!ret)
            element += *(const size_t *)element;
    }
    return ret;
}

static int check(const struct vmm_config *config, struct vmm_error *err)
{
    if (config->disk_count > VMM_MAX_DISKS || config->net_count > VMM_MAX_NETS)
        return error_set(err, EINVAL, "a VM can have %d disks and %d network interfaces at most",
                         VMM_MAX_DISKS, VMM_MAX_NETS);
    if ((config->disk_count && !config->disks) || (config->net_count && !config->nets) ||
        (config->pin_count && !config->pin_cpus))
        return error_set(err, EINVAL, "the configuration gives a count for an array that is NULL");
    if ((unsigned)config->backend > VMM_BACKEND_HUGETLB ||
        (unsigned)config->faults > VMM_FAULTS_SINGLE ||
        (unsigned)config->cpu_mode > VMM_CPU_DEDICATED)
        return error_set(err, EINVAL, "unknown memory backend, fault mode or CPU mode");
    if (config->flags &
        ~(uint64_t)(VMM_CONFIG_CREATE_TAPS | VMM_CONFIG_CLAIM_LATE | VMM_CONFIG_RECLAIM_AUTO))
        return error_set(err, EINVAL,
                         "the configuration has flags that this version does not know");
    if (config->pin_count > CPU_SETSIZE)
        return error_set(err, EINVAL, "at most %d CPUs can be listed for pinning", CPU_SETSIZE);
    if (config->halt_poll_ns < -1 || config->halt_poll_ns > (int64_t)NS_PER_SEC)
        return error_set(err, EINVAL, "halt polling can last a second at most");
    return 0;
}

static int duplicate_fd(int from, int *to, struct vmm_error *err)
{
    *to = from < 0 ? -1 : fcntl(from, F_DUPFD_CLOEXEC, 3);
    return from >= 0 && *to < 0 ? error_errno(err, "cannot use descriptor %d", from) : 0;
}

static int copy_console(struct vmm_config *to, const struct vmm_console *from,
                        struct vmm_error *err)
{
    struct vmm_console *console = malloc(sizeof(*console));
    int ret;

    if (!console)
        return error_no_memory(err);
    to->console = console;
    console->output_fd = -1;
    ret = duplicate_fd(from->input_fd, &console->input_fd, err);
    return ret ? ret : duplicate_fd(from->output_fd, &console->output_fd, err);
}

/* Replaces a caller's struct with a copy, or after a failure with NULL. */
static int own_metadata(const struct vmm_metadata **metadata, bool *no_memory,
                        struct vmm_error *err)
{
    struct vmm_metadata *copy = NULL;
    int ret = *metadata ? import_array((void **)&copy, sizeof(*copy), *metadata, 1, err) : 0;

    if (ret) {
        free(copy);
        copy = NULL;
    }
    if (copy)
        own(&copy->address, no_memory);
    *metadata = copy;
    return ret;
}

static int copy_devices(struct vmm_config *to, const struct vmm_config *from, bool *no_memory,
                        struct vmm_error *err)
{
    struct vmm_disk *disks = NULL;
    struct vmm_net *nets = NULL;
    int ret = import_array((void **)&disks, sizeof(*disks), from->disks, from->disk_count, err);

    if (!ret)
        ret = import_array((void **)&nets, sizeof(*nets), from->nets, from->net_count, err);
    to->disks = disks;
    to->nets = nets;
    if (ret)
        return ret;
    for (; to->disk_count < from->disk_count; to->disk_count++) {
        own(&disks[to->disk_count].path, no_memory);
        own(&disks[to->disk_count].id, no_memory);
        own(&disks[to->disk_count].overlay, no_memory);
    }
    for (; !ret && to->net_count < from->net_count; to->net_count++) {
        ret = own_metadata(&nets[to->net_count].metadata, no_memory, err);
        if (nets[to->net_count].stream_fd &&
            duplicate_fd(nets[to->net_count].stream_fd, &nets[to->net_count].stream_fd, err))
            ret = -EBADF;
        own(&nets[to->net_count].tap, no_memory);
        own(&nets[to->net_count].id, no_memory);
        own(&nets[to->net_count].mac, no_memory);
    }
    return ret;
}

int config_copy(struct vmm_config *to, const struct vmm_config *from, struct vmm_error *err)
{
    bool no_memory = false;
    unsigned *pin_cpus;
    int ret = check(from, err);

    *to = (struct vmm_config){0};
    if (ret)
        return ret;
    pin_cpus = calloc(from->pin_count + 1, sizeof(*pin_cpus));
    if (!pin_cpus)
        return error_no_memory(err);
    for (size_t i = 0; i < from->pin_count; i++)
        pin_cpus[i] = from->pin_cpus[i];

    *to = *from;
    to->pin_cpus = pin_cpus;
    to->console = NULL;
    to->disk_count = to->net_count = 0;
    own(&to->vsock_path, &no_memory);
    own(&to->cold_store, &no_memory);
    own(&to->disk_folder, &no_memory);
    ret = copy_devices(to, from, &no_memory, err);
    if (!ret && from->console)
        ret = copy_console(to, from->console, err);
    return !ret && no_memory ? error_no_memory(err) : ret;
}

void config_free(struct vmm_config *config)
{
    struct vmm_console *console = (struct vmm_console *)config->console;

    for (size_t i = 0; i < config->disk_count; i++) {
        free((void *)config->disks[i].path);
        free((void *)config->disks[i].id);
        free((void *)config->disks[i].overlay);
    }
    for (size_t i = 0; i < config->net_count; i++) {
        if (config->nets[i].stream_fd > 0)
            close(config->nets[i].stream_fd);
        free((void *)config->nets[i].tap);
        free((void *)config->nets[i].id);
        free((void *)config->nets[i].mac);
        if (config->nets[i].metadata)
            free((void *)config->nets[i].metadata->address);
        free((void *)config->nets[i].metadata);
    }
    if (console) {
        close_fd(&console->input_fd);
        close_fd(&console->output_fd);
    }
    free(console);
    free((void *)config->disks);
    free((void *)config->nets);
    free((void *)config->pin_cpus);
    free((void *)config->vsock_path);
    free((void *)config->cold_store);
    free((void *)config->disk_folder);
}

int config_check_shape(const struct machine_shape *shape, struct vmm_error *err)
{
    if (shape->cpus < 1 || shape->cpus > VMM_MAX_CPUS)
        return error_set(err, EINVAL, "a VM can have 1 to %d vCPUs, not %u", VMM_MAX_CPUS,
                         shape->cpus);
    if (shape->smt && shape->cpus > 1 && shape->cpus % 2)
        return error_set(err, EINVAL, "SMT needs 1 vCPU or an even number, not %u", shape->cpus);
    if (shape->memory_bytes < MIN_MEMORY_BYTES || shape->memory_bytes > MACHINE_MAX_MEMORY_BYTES ||
        shape->memory_bytes % MIB)
        return error_set(err, EINVAL,
                         "memory must be a whole number of MiB from 2 MiB to 2 TiB, "
                         "not %" PRIu64 " bytes",
                         shape->memory_bytes);
    return 0;
}
