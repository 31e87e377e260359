/*
 * A driver for the balloon, which the built-in guest lacks on KVM. Whenever CPU 0 sleeps, it marks
 * the last 2 MiB of memory and reports them free. A page may come back as zeros or as it was, and
 * never otherwise.
 */
#include <linux/virtio_balloon.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_mmio.h>
#include <linux/virtio_ring.h>

#define WORKLOAD_ON_THREADS 1
#include "guest/workload/runtime.h"
#include "tests/threads/threads.h"

#define RINGS_GPA     0x40000
#define SPARE_BYTES   (2 * 1024 * 1024UL)
#define MARK_BYTES    (64 * 1024UL) /* from one mark to the next */
#define REPORTS_QUEUE 2
#define TELL_ROUNDS   8

struct rings {
    struct vring_desc desc;
    uint16_t avail_flags, avail_index, avail_entry, used_event;
    _Alignas(16) uint16_t used_flags;
    uint16_t used_index;
    struct vring_used_elem used_entry;
    uint16_t avail_event;
};

static unsigned device;
static uint64_t spare_gpa, rounds;

static void set(unsigned offset, uint32_t value)
{
    threads_virtio(device, offset, value, true);
}

uint64_t balloon_start(uint64_t end_gpa)
{
    uint32_t status =
                 VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER | VIRTIO_CONFIG_S_FEATURES_OK,
             id;

    while ((id = threads_virtio(device, VIRTIO_MMIO_DEVICE_ID, 0, false)) != VIRTIO_ID_BALLOON) {
        if (id == UINT32_MAX)
            return end_gpa;
        device++;
    }
    set(VIRTIO_MMIO_DRIVER_FEATURES, 1 << VIRTIO_BALLOON_F_REPORTING);
    set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
    set(VIRTIO_MMIO_DRIVER_FEATURES, 1 << (VIRTIO_F_VERSION_1 - 32));
    set(VIRTIO_MMIO_STATUS, status);
    set(VIRTIO_MMIO_QUEUE_SEL, REPORTS_QUEUE);
    set(VIRTIO_MMIO_QUEUE_NUM, 1);
    set(VIRTIO_MMIO_QUEUE_DESC_LOW, RINGS_GPA);
    set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, RINGS_GPA + offsetof(struct rings, avail_flags));
    set(VIRTIO_MMIO_QUEUE_USED_LOW, RINGS_GPA + offsetof(struct rings, used_flags));
    set(VIRTIO_MMIO_QUEUE_READY, 1);
    set(VIRTIO_MMIO_STATUS, status | VIRTIO_CONFIG_S_DRIVER_OK);
    return spare_gpa = end_gpa - SPARE_BYTES;
}

void balloon_poll(void)
{
    struct rings *rings = at_address(RINGS_GPA);
    uint64_t freed = 0;

    if (!spare_gpa || __atomic_load_n(&rings->used_index, __ATOMIC_ACQUIRE) != (uint16_t)rounds)
        return;
    for (uint64_t offset = 0; offset < SPARE_BYTES; offset += MARK_BYTES) {
        uint64_t *mark = at_address(spare_gpa + offset);

        if (*mark && *mark != rounds)
            fail("a page that was reported free has come back with older contents");
        freed += !*mark;
        *mark = rounds + 1;
        platform_wrote(mark, sizeof(*mark));
    }
    if (++rounds % TELL_ROUNDS == 0 && freed)
        print("balloon freed=%lu\n", freed);
    rings = at_address(RINGS_GPA);
    rings->desc = (struct vring_desc){spare_gpa, SPARE_BYTES, VRING_DESC_F_WRITE, 0};
    __atomic_store_n(&rings->avail_index, (uint16_t)rounds, __ATOMIC_SEQ_CST);
    platform_wrote(rings, sizeof(*rings));
    set(VIRTIO_MMIO_QUEUE_NOTIFY, REPORTS_QUEUE);
}
