/*
 * A driver for a disk whose id is "busy", which the built-in guest lacks on KVM. Whenever CPU 0
 * sleeps, it reads some blocks at random, checks that each is as it last wrote it, and writes it
 * anew. How often each has been written is in guest memory, so memory and disk must be of one
 * instant.
 */
#include <linux/virtio_blk.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_mmio.h>
#include <linux/virtio_ring.h>

#define WORKLOAD_ON_THREADS 1
#include "guest/workload/runtime.h"
#include "tests/threads/threads.h"

#define RINGS_GPA     0x50000
#define COUNTS_GPA    0x100000
#define MAX_BLOCKS    (1024 * 1024UL / sizeof(uint16_t))
#define BLOCK_WORDS   512
#define BLOCK_SECTORS 8
#define POLL_BLOCKS   8
#define FLUSH_WRITES  32

struct rings {
    struct vring_desc desc[4];
    uint16_t avail_flags, avail_index, avail_entries[4], used_event;
    _Alignas(16) uint16_t used_flags;
    uint16_t used_index;
    struct vring_used_elem used_entries[4];
    uint16_t avail_event;
    struct virtio_blk_outhdr header;
    uint8_t status;
    uint64_t data[BLOCK_WORDS];
};

static unsigned device;
static uint64_t blocks, writes, chance = 1;

static void set(unsigned offset, uint32_t value)
{
    threads_virtio(device, offset, value, true);
}

/* The guest may be moved at each call, so the result must not be kept across another. */
static struct rings *rings(void)
{
    return at_address(RINGS_GPA);
}

static void request(uint32_t type, uint64_t block)
{
    struct rings *at = rings();
    uint16_t index = at->avail_index + 1;

    at->header = (struct virtio_blk_outhdr){type, 0, block * BLOCK_SECTORS};
    at->desc[0] =
        (struct vring_desc){RINGS_GPA + offsetof(struct rings, header), sizeof(at->header),
                            VRING_DESC_F_NEXT, type == VIRTIO_BLK_T_FLUSH ? 2 : 1};
    at->desc[1] = (struct vring_desc){
        RINGS_GPA + offsetof(struct rings, data), sizeof(at->data),
        VRING_DESC_F_NEXT | (type == VIRTIO_BLK_T_OUT ? 0 : VRING_DESC_F_WRITE), 2};
    at->desc[2] =
        (struct vring_desc){RINGS_GPA + offsetof(struct rings, status), 1, VRING_DESC_F_WRITE, 0};
    __atomic_store_n(&at->avail_index, index, __ATOMIC_SEQ_CST);
    platform_wrote(at, sizeof(*at));
    set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    while (__atomic_load_n(&rings()->used_index, __ATOMIC_ACQUIRE) != index)
        threads_sleep(platform_cycles() + 20000);
    if (rings()->status != VIRTIO_BLK_S_OK)
        fail("the disk has failed a request");
}

void disk_start(void)
{
    uint32_t status =
        VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER | VIRTIO_CONFIG_S_FEATURES_OK;

    if (threads_virtio(device, VIRTIO_MMIO_DEVICE_ID, 0, false) != VIRTIO_ID_BLOCK)
        return;
    set(VIRTIO_MMIO_DRIVER_FEATURES, 1 << VIRTIO_BLK_F_FLUSH);
    set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
    set(VIRTIO_MMIO_DRIVER_FEATURES, 1 << (VIRTIO_F_VERSION_1 - 32));
    set(VIRTIO_MMIO_STATUS, status);
    set(VIRTIO_MMIO_QUEUE_NUM, 4);
    set(VIRTIO_MMIO_QUEUE_DESC_LOW, RINGS_GPA);
    set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, RINGS_GPA + offsetof(struct rings, avail_flags));
    set(VIRTIO_MMIO_QUEUE_USED_LOW, RINGS_GPA + offsetof(struct rings, used_flags));
    set(VIRTIO_MMIO_QUEUE_READY, 1);
    set(VIRTIO_MMIO_STATUS, status | VIRTIO_CONFIG_S_DRIVER_OK);
    request(VIRTIO_BLK_T_GET_ID, 0);
    if (rings()->data[0] == 0x79737562) /* "busy" */
        blocks = min_u64(threads_virtio(device, VIRTIO_MMIO_CONFIG, 0, false) / BLOCK_SECTORS,
                         MAX_BLOCKS);
}

/* The image begins with each block's number, plus 1, in all of its words, but for some holes. */
static void rewrite(uint64_t block)
{
    uint64_t count = *(uint16_t *)at_address(COUNTS_GPA + block * sizeof(uint16_t));
    uint64_t *data;
    uint16_t *counter;

    request(VIRTIO_BLK_T_IN, block);
    data = rings()->data;
    for (unsigned i = 0; i < BLOCK_WORDS; i++) {
        if (data[i] != (count || block / 16 % 4 != 3 ? count << 32 | (block + 1) : 0))
            fail("a block of the disk is not as it was last written");
        data[i] = (count + 1) << 32 | (block + 1);
    }
    platform_wrote(data, BLOCK_WORDS * sizeof(*data));
    request(VIRTIO_BLK_T_OUT, block);
    counter = at_address(COUNTS_GPA + block * sizeof(uint16_t));
    ++*counter;
    platform_wrote(counter, sizeof(*counter));
}

void disk_poll(void)
{
    for (unsigned i = 0; blocks && i < POLL_BLOCKS; i++) {
        chance = chance * 6364136223846793005 + 1442695040888963407;
        rewrite((chance >> 33) % blocks);
        if (++writes % FLUSH_WRITES == 0) {
            request(VIRTIO_BLK_T_FLUSH, 0);
            print("disk flushed=%lu\n", writes);
        }
    }
}
