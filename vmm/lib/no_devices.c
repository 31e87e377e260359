/* Stands in for devices.c while there are no virtio devices. Delete it when that file arrives. */
#include <errno.h>

#include "vmm/lib/handle.h"

int vmm_list_devices(struct vmm *vm, vmm_device_fn report, void *opaque, struct vmm_error *err)
{
    (void)vm, (void)report, (void)opaque, (void)err;
    return 0;
}

int vmm_get_balloon(struct vmm *vm, struct vmm_balloon_stats *stats, struct vmm_error *err)
{
    (void)vm, (void)stats;
    return error_set(err, ENODEV, "the VM has no balloon");
}
