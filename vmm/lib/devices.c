/* The public calls for devices. */
#include <inttypes.h>

#include "vmm/lib/handle.h"

int vmm_list_devices(struct vmm *vm, vmm_device_fn report, void *opaque, struct vmm_error *err)
{
    return machine_list_devices(vm->machine, report, opaque, err);
}

int vmm_set_disk_path(struct vmm *vm, const char *id, const char *path, struct vmm_error *err)
{
    struct machine *machine = vm->machine;
    int ret;

    if (!id || !path)
        return error_set(err, EINVAL, "give a disk's id and a path");
    /* A job has recorded the disks already. */
    ret = machine_begin_change(machine, true, err);
    if (!ret && !(ret = devices_set_disk_path(machine_devices(machine), id, path, err)))
        log_info(machine_log(machine), "disk %s: now %s", id, path);
    return machine_end_change(machine, ret);
}

static int set_limits(struct machine *machine, enum vmm_device_kind kind, const char *id,
                      const struct vmm_rate_limit *in, const struct vmm_rate_limit *out,
                      struct vmm_error *err)
{
    int ret;

    if (!id)
        return error_set(err, EINVAL, "give the device's id");
    ret = machine_begin_change(machine, false, err);
    if (!ret && !(ret = devices_set_limits(machine_devices(machine), kind, id, in, out, err)))
        log_info(machine_log(machine), "%s: new rate limit", id);
    return machine_end_change(machine, ret);
}

int vmm_set_disk_limit(struct vmm *vm, const char *id, const struct vmm_rate_limit *limit,
                       struct vmm_error *err)
{
    return set_limits(vm->machine, VMM_DEVICE_DISK, id, limit, NULL, err);
}

int vmm_set_net_limits(struct vmm *vm, const char *id, const struct vmm_rate_limit *rx,
                       const struct vmm_rate_limit *tx, struct vmm_error *err)
{
    return set_limits(vm->machine, VMM_DEVICE_NET, id, rx, tx, err);
}

static int set_balloon(struct machine *machine, const uint64_t *target_bytes,
                       const uint64_t *interval_ms, struct vmm_error *err)
{
    int ret = machine_begin_change(machine, false, err);

    if (!ret)
        ret = devices_set_balloon(machine_devices(machine), target_bytes, interval_ms, err);
    if (!ret && target_bytes)
        log_info(machine_log(machine), "balloon: asked to hold %" PRIu64 " MiB",
                 *target_bytes >> 20);
    return machine_end_change(machine, ret);
}

int vmm_set_balloon(struct vmm *vm, uint64_t target_bytes, struct vmm_error *err)
{
    return set_balloon(vm->machine, &target_bytes, NULL, err);
}

int vmm_set_balloon_interval(struct vmm *vm, uint64_t interval_ms, struct vmm_error *err)
{
    return set_balloon(vm->machine, NULL, &interval_ms, err);
}

int vmm_get_balloon(struct vmm *vm, struct vmm_balloon_stats *theirs, struct vmm_error *err)
{
    struct vmm_balloon_stats stats;
    int ret = machine_require_live(vm->machine, err);

    if (!ret)
        ret = devices_get_balloon(machine_devices(vm->machine), &stats, err);
    return ret ? ret : abi_export(theirs, &stats, err);
}

int vmm_set_metadata(struct vmm *vm, const char *json, struct vmm_error *err)
{
    return machine_set_metadata(vm->machine, json, err);
}

int vmm_vsock_connect(struct vmm *vm, uint32_t port, int timeout_ms, int *fd, struct vmm_error *err)
{
    int ret = machine_require_live(vm->machine, err);

    return ret ? ret : vsock_connect(machine_devices(vm->machine), port, timeout_ms, fd, err);
}
