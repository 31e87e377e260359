/* The registers of virtio over MMIO, version 2. */
#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>
#include <string.h>

#include "devices/virtio/virtio.h"
#include "vmm/base/util.h"

#define MAGIC          0x74726976 /* "virt" */
#define VERSION        2
#define VENDOR         0x206d6d76 /* "vmm " */
#define REGISTER_BYTES 4

struct access {
    struct virtio *device;
    uint64_t offset;
    unsigned size;
    uint64_t value;
};

/*
 * The usual acknowledgement is a doorbell that nobody watches, which saves the guest an exit to
 * this process for each interrupt. It takes effect here, before anything else can see the bit.
 */
uint32_t mmio_interrupt(struct virtio *device, uint32_t clear, uint32_t raise)
{
    uint32_t causes;

    pthread_mutex_lock(&device->interrupt_lock);
    if (event_drain(device->acknowledged_fd))
        clear |= VIRTIO_MMIO_INT_VRING;
    causes = device->interrupt_causes = (device->interrupt_causes & ~clear) | raise;
    pthread_mutex_unlock(&device->interrupt_lock);
    if (raise)
        event_signal(device->slot->irq_fd);
    return causes;
}

static struct queue *selected_queue(struct virtio *device)
{
    return device->queue_select < device->type->queue_count ? &device->queues[device->queue_select]
                                                            : NULL;
}

static uint32_t read_register(struct virtio *device, uint64_t offset)
{
    const struct queue *queue = selected_queue(device);

    switch (offset) {
    case VIRTIO_MMIO_MAGIC_VALUE:
        return MAGIC;
    case VIRTIO_MMIO_VERSION:
        return VERSION;
    case VIRTIO_MMIO_DEVICE_ID:
        return device->type->id;
    case VIRTIO_MMIO_VENDOR_ID:
        return VENDOR;
    case VIRTIO_MMIO_DEVICE_FEATURES:
        return device->offered_select < 2 ? device->offered_features >> 32 * device->offered_select
                                          : 0;
    case VIRTIO_MMIO_QUEUE_NUM_MAX:
        return queue ? QUEUE_MAX_SIZE : 0;
    case VIRTIO_MMIO_QUEUE_READY:
        return queue && queue->ready;
    case VIRTIO_MMIO_STATUS:
        return device->status;
    case VIRTIO_MMIO_SHM_LEN_LOW:
    case VIRTIO_MMIO_SHM_LEN_HIGH:
    case VIRTIO_MMIO_SHM_BASE_LOW:
    case VIRTIO_MMIO_SHM_BASE_HIGH:
        return UINT32_MAX; /* there is no such region */
    case VIRTIO_MMIO_CONFIG_GENERATION:
        return device->config_generation;
    default:
        return 0;
    }
}

static void set_half(uint64_t *field, bool high, uint32_t value)
{
    *field = high ? (uint64_t)value << 32 | (uint32_t)*field : *field >> 32 << 32 | value;
}

static void set_up_queue(struct queue *queue, uint64_t offset, uint32_t value)
{
    switch (offset) {
    case VIRTIO_MMIO_QUEUE_NUM:
        queue->size = value;
        break;
    case VIRTIO_MMIO_QUEUE_DESC_LOW:
    case VIRTIO_MMIO_QUEUE_DESC_HIGH:
        set_half(&queue->table_gpa, offset == VIRTIO_MMIO_QUEUE_DESC_HIGH, value);
        break;
    case VIRTIO_MMIO_QUEUE_AVAIL_LOW:
    case VIRTIO_MMIO_QUEUE_AVAIL_HIGH:
        set_half(&queue->avail_gpa, offset == VIRTIO_MMIO_QUEUE_AVAIL_HIGH, value);
        break;
    case VIRTIO_MMIO_QUEUE_USED_LOW:
    case VIRTIO_MMIO_QUEUE_USED_HIGH:
        set_half(&queue->used_gpa, offset == VIRTIO_MMIO_QUEUE_USED_HIGH, value);
        break;
    case VIRTIO_MMIO_QUEUE_READY:
        queue->ready = value == 1;
        break;
    default:
        break;
    }
}

static void write_register(struct virtio *device, uint64_t offset, uint32_t value)
{
    struct queue *queue = selected_queue(device);

    switch (offset) {
    case VIRTIO_MMIO_DEVICE_FEATURES_SEL:
        device->offered_select = value;
        break;
    case VIRTIO_MMIO_DRIVER_FEATURES_SEL:
        device->features_select = value;
        break;
    case VIRTIO_MMIO_DRIVER_FEATURES:
        if (device->features_select < 2 && !(device->status & VIRTIO_CONFIG_S_FEATURES_OK))
            set_half(&device->features, device->features_select, value);
        break;
    case VIRTIO_MMIO_QUEUE_SEL:
        device->queue_select = value;
        break;
    case VIRTIO_MMIO_STATUS:
        virtio_set_status(device, value);
        break;
    default:
        if (queue && !queue->ready) {
            set_up_queue(queue, offset, value);
        } else if (queue && offset == VIRTIO_MMIO_QUEUE_READY && !value) {
            virtio_drain(device, DEADLINE_NEVER);
            queue_stop(queue);
        }
    }
}

static void read_on_loop(void *opaque)
{
    struct access *access = opaque;
    struct virtio *device = access->device;
    uint64_t within = access->offset - VIRTIO_MMIO_CONFIG;

    if (access->offset < VIRTIO_MMIO_CONFIG)
        access->value = access->size == REGISTER_BYTES ? read_register(device, access->offset) : 0;
    else if (range_within(within, access->size, device->config_bytes))
        memcpy(&access->value, (const char *)device->config + within, access->size);
}

static void write_on_loop(void *opaque)
{
    const struct access *access = opaque;
    struct virtio *device = access->device;

    if (access->offset < VIRTIO_MMIO_CONFIG && access->size == REGISTER_BYTES)
        write_register(device, access->offset, (uint32_t)access->value);
    else if (access->offset >= VIRTIO_MMIO_CONFIG && device->type->write_config)
        device->type->write_config(device, access->offset - VIRTIO_MMIO_CONFIG, access->size,
                                   access->value);
}

static uint64_t bus_read(void *opaque, uint64_t offset, unsigned size)
{
    struct access access = {opaque, offset, size, 0};

    if (offset == VIRTIO_MMIO_INTERRUPT_STATUS)
        return mmio_interrupt(access.device, 0, 0);
    loop_call(access.device->env->loop, read_on_loop, &access, DEADLINE_NEVER);
    return access.value;
}

static void bus_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct access access = {opaque, offset, size, value};

    if (offset == VIRTIO_MMIO_INTERRUPT_ACK)
        mmio_interrupt(access.device, (uint32_t)value, 0);
    else if (offset == VIRTIO_MMIO_QUEUE_NOTIFY)
        event_signal(access.device->doorbell.fd);
    else
        loop_call(access.device->env->loop, write_on_loop, &access, DEADLINE_NEVER);
}

int mmio_attach(struct virtio *device, struct vmm_error *err)
{
    struct device_env *env = device->env;
    struct bus_handler handler = {bus_read, bus_write, device};
    int ret = env->attach(env, SLOT_VIRTIO, &handler, &device->slot, err);

    for (uint32_t i = 0; !ret && i < device->type->queue_count; i++)
        ret = env->doorbell(env, device->slot->base + VIRTIO_MMIO_QUEUE_NOTIFY, i,
                            device->doorbell.fd, err);
    if (!ret)
        ret = env->doorbell(env, device->slot->base + VIRTIO_MMIO_INTERRUPT_ACK,
                            VIRTIO_MMIO_INT_VRING, device->acknowledged_fd, err);
    return ret;
}
