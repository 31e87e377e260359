#include "vmm/cli/idle.h"

#include "vmm/api/support.h"

#define WINDOW_MS      1000
#define BUSY_NS_PER_MS 50000
#define CHATTER_BYTES  128 /* in a window: an ARP request and its answer */

static void add_bytes(void *total, const struct vmm_device_info *device)
{
    if (device->kind == VMM_DEVICE_DISK || device->kind == VMM_DEVICE_NET ||
        device->kind == VMM_DEVICE_VSOCK)
        *(uint64_t *)total += device->read_bytes + device->written_bytes;
}

uint64_t idle_for_ms(struct idle *idle, struct vmm *vm)
{
    struct vmm_vcpu_stats vcpu = {.size = sizeof(vcpu)};
    struct idle now = {idle->since_ms, now_ms(), 0, 0};

    if (now.looked_ms - idle->looked_ms >= WINDOW_MS) {
        for (unsigned i = 0; !vmm_get_vcpu_stats(vm, i, &vcpu, NULL); i++)
            now.run_ns += vcpu.run_ns;
        vmm_list_devices(vm, add_bytes, &now.bytes, NULL);
        if (!idle->looked_ms || now.bytes - idle->bytes > CHATTER_BYTES ||
            now.run_ns - idle->run_ns > (now.looked_ms - idle->looked_ms) * BUSY_NS_PER_MS)
            now.since_ms = now.looked_ms;
        *idle = now;
    }
    return idle->looked_ms - idle->since_ms;
}
