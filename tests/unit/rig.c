#include "tests/unit/rig.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "devices/net/tap.h"

#define IMAGE_BYTES  MIB
#define SETTLE_TURNS 10000
#define RING_ALIGN   4096

int rig_wire = -1;
unsigned rig_offloads;

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* The linker takes these two before the library's. */
int tap_open(const char *name, struct vmm_error *err)
{
    int ends[2];

    (void)name;
    (void)err;
    require(!socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
    close_fd(&rig_wire);
    rig_wire = ends[0];
    return ends[1];
}

int tap_set_offloads(int fd, unsigned offloads)
{
    (void)fd;
    rig_offloads = offloads;
    return 0;
}

static int attach(struct device_env *env, enum slot_kind kind, const struct bus_handler *handler,
                  const struct device_slot **slot, struct vmm_error *err)
{
    struct rig *rig = CONTAINER_OF(env, struct rig, env);

    (void)err;
    if (kind == SLOT_VIRTIO)
        rig->registers = *handler;
    *slot = &rig->slots[kind];
    return 0;
}

static int doorbell(struct device_env *env, uint64_t address, uint32_t value, int event_fd,
                    struct vmm_error *err)
{
    (void)err;
    if (address == VIRTIO_MMIO_INTERRUPT_ACK && value == VIRTIO_MMIO_INT_VRING)
        CONTAINER_OF(env, struct rig, env)->acknowledged_fd = event_fd;
    return 0;
}

static void note_log(void *opaque, enum vmm_log_level level, const char *message)
{
    struct rig *rig = opaque;

    (void)level;
    rig->log_lines++;
    snprintf(rig->last_log, sizeof(rig->last_log), "%s", message);
}

static void configure(struct rig *rig, enum vmm_device_kind kind)
{
    rig->disk = (struct vmm_disk){.size = sizeof(rig->disk), .path = rig->path};
    rig->net = (struct vmm_net){.size = sizeof(rig->net), .tap = "wire", .mac = "02:00:00:00:00:2a"};
    rig->balloon = (struct vmm_balloon){.size = sizeof(rig->balloon), .free_page_reporting = true};
    rig->config = (struct vmm_config){.disks = &rig->disk,
                                      .disk_count = kind == VMM_DEVICE_DISK,
                                      .nets = &rig->net,
                                      .net_count = kind == VMM_DEVICE_NET,
                                      .vsock_path = kind == VMM_DEVICE_VSOCK ? rig->path : NULL};
    rig->boot.rng = kind == VMM_DEVICE_RNG;
    rig->boot.balloon = kind == VMM_DEVICE_BALLOON ? &rig->balloon : NULL;
    if (kind == VMM_DEVICE_DISK) {
        int fd = open(rig->path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

        require(fd >= 0 && !ftruncate(fd, IMAGE_BYTES));
        close(fd);
    }
}

void rig_init(struct rig *rig, enum vmm_device_kind kind)
{
    struct pager_config paging = {
        .size_bytes = RIG_MEMORY_BYTES, .backing = PAGER_ANON, .vcpus = 1, .device_fd = -1};
    struct memory_region region = {.size_bytes = RIG_MEMORY_BYTES};

    *rig = (struct rig){
        .env = {.log = &rig->log, .attach = attach, .doorbell = doorbell},
        .log = {note_log, rig},
        .folder = "/dev/shm/vmm-rig-XXXXXX",
        .heap_gpa = RIG_HEAP_GPA,
    };
    require(!memory_create(&paging, &region, 1, &rig->env.memory, NULL));
    require(!loop_create(&rig->env.loop, NULL) && mkdtemp(rig->folder));
    rig->ram = rig->env.memory->layout.base;
    snprintf(rig->path, sizeof(rig->path), "%s/device", rig->folder);
    for (size_t i = 0; i < ARRAY_SIZE(rig->slots); i++)
        rig->slots[i] = (struct device_slot){.kind = i, .irq_fd = event_create()};
    rig->slots[SLOT_GENERATION_ID].base = VIRTIO_MAX_QUEUES * RIG_RING_BYTES;
    configure(rig, kind);
}

static void destroy_devices(struct rig *rig)
{
    devices_destroy(rig->devices);
    rig->devices = NULL;
}

bool rig_all_released(struct rig *rig)
{
    size_t page_bytes = host_page_bytes();

    destroy_devices(rig);
    for (size_t gpa = 0; gpa < RIG_MEMORY_BYTES; gpa += page_bytes)
        rig->ram[gpa] = 1;
    require(!memory_discard(rig->env.memory, 0, RIG_MEMORY_BYTES));
    for (size_t gpa = 0; gpa < RIG_MEMORY_BYTES; gpa += page_bytes)
        if (rig->ram[gpa])
            return false;
    return true;
}

void rig_free(struct rig *rig)
{
    destroy_devices(rig);
    loop_destroy(rig->env.loop);
    memory_destroy(rig->env.memory);
    for (size_t i = 0; i < ARRAY_SIZE(rig->slots); i++)
        close_fd(&rig->slots[i].irq_fd);
    close_fd(&rig_wire);
    unlink(rig->path);
    rmdir(rig->folder);
}

static int set_going(struct rig *rig, struct vmm_error *err)
{
    int ret = devices_claim(rig->devices, err);

    if (!ret) {
        devices_resume(rig->devices);
        rig_settle(rig);
    }
    return ret;
}

int rig_create(struct rig *rig, struct vmm_error *err)
{
    int ret = devices_create(&rig->env, &rig->config, &rig->boot, NULL, &rig->devices, err);

    return ret ? ret : set_going(rig, err);
}

static struct state *reopen(struct state *written)
{
    struct state *state;
    const void *data;
    size_t length;

    require(!state_encode(written, &data, &length, NULL) &&
            !state_parse(data, length, &state, NULL));
    state_free(written);
    return state;
}

void rig_save(struct rig *rig, struct state **shape, struct state **state)
{
    *shape = state_new();
    *state = state_new();
    require(!devices_save_shape(rig->devices, *shape, NULL) &&
            !devices_pause(rig->devices, DEADLINE_NEVER, NULL) &&
            !devices_save(rig->devices, *state, NULL));
    *shape = reopen(*shape);
    *state = reopen(*state);
}

/* In a migration's order: the target is built while the source still has the host's files. */
int rig_load(struct rig *rig, struct state *shape, struct state *state, struct vmm_error *err)
{
    struct devices *target = NULL;
    int ret = devices_create(&rig->env, &rig->config, NULL, shape, &target, err);

    if (!ret) {
        require(!devices_release(rig->devices, NULL));
        destroy_devices(rig);
        rig->devices = target;
        ret = devices_load(target, state, WAKE_MIGRATED, err);
    }
    state_free(shape);
    state_free(state);
    return ret ? ret : set_going(rig, err);
}

int rig_migrate(struct rig *rig, struct vmm_error *err)
{
    struct state *shape, *state;

    rig_save(rig, &shape, &state);
    return rig_load(rig, shape, state, err);
}

uint32_t rig_read(struct rig *rig, uint64_t offset)
{
    return (uint32_t)rig->registers.read(rig->registers.opaque, offset, sizeof(uint32_t));
}

void rig_write(struct rig *rig, uint64_t offset, uint32_t value)
{
    if (offset == VIRTIO_MMIO_INTERRUPT_ACK && value == VIRTIO_MMIO_INT_VRING)
        event_signal(rig->acknowledged_fd);
    else
        rig->registers.write(rig->registers.opaque, offset, sizeof(value), value);
}

static void set_up_queue(struct rig *rig, unsigned index)
{
    struct rig_queue *queue = &rig->queues[index];

    *queue = (struct rig_queue){0};
    memset(rig->ram + index * RIG_RING_BYTES, 0, RIG_RING_BYTES);
    vring_init(&queue->ring, RIG_QUEUE_SIZE, rig->ram + index * RIG_RING_BYTES, RING_ALIGN);
    rig_write(rig, VIRTIO_MMIO_QUEUE_SEL, index);
    rig_write(rig, VIRTIO_MMIO_QUEUE_NUM, RIG_QUEUE_SIZE);
    rig_write(rig, VIRTIO_MMIO_QUEUE_DESC_LOW, (uint8_t *)queue->ring.desc - rig->ram);
    rig_write(rig, VIRTIO_MMIO_QUEUE_AVAIL_LOW, (uint8_t *)queue->ring.avail - rig->ram);
    rig_write(rig, VIRTIO_MMIO_QUEUE_USED_LOW, (uint8_t *)queue->ring.used - rig->ram);
    rig_write(rig, VIRTIO_MMIO_QUEUE_READY, 1);
}

void rig_drive(struct rig *rig, uint64_t refused)
{
    uint32_t status = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;

    rig_write(rig, VIRTIO_MMIO_STATUS, 0);
    rig_write(rig, VIRTIO_MMIO_STATUS, status);
    for (uint32_t half = 0; half < 2; half++) {
        rig_write(rig, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
        rig_write(rig, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
        rig_write(rig, VIRTIO_MMIO_DRIVER_FEATURES,
                  rig_read(rig, VIRTIO_MMIO_DEVICE_FEATURES) & ~(refused >> 32 * half));
    }
    rig_write(rig, VIRTIO_MMIO_STATUS, status |= VIRTIO_CONFIG_S_FEATURES_OK);
    for (unsigned i = 0; i < VIRTIO_MAX_QUEUES; i++)
        set_up_queue(rig, i);
    rig_write(rig, VIRTIO_MMIO_STATUS, status | VIRTIO_CONFIG_S_DRIVER_OK);
}

uint64_t rig_alloc(struct rig *rig, uint32_t length)
{
    uint64_t gpa = rig->heap_gpa + length > RIG_MEMORY_BYTES ? RIG_HEAP_GPA : rig->heap_gpa;

    rig->heap_gpa = align_up(gpa + length, sizeof(struct vring_desc));
    return gpa;
}

void rig_offer(struct rig *rig, unsigned queue, uint16_t head)
{
    struct vring *ring = &rig->queues[queue].ring;
    uint16_t index = ring->avail->idx;

    ring->avail->ring[index % RIG_QUEUE_SIZE] = head;
    __atomic_store_n(&ring->avail->idx, index + 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&vring_avail_event(ring), __ATOMIC_SEQ_CST) == index)
        rig_write(rig, VIRTIO_MMIO_QUEUE_NOTIFY, queue);
}

void rig_add(struct rig *rig, unsigned queue, struct rig_buffer *buffers, unsigned count)
{
    struct rig_queue *ours = &rig->queues[queue];
    uint16_t head = ours->next_desc;

    for (unsigned i = 0; i < count; i++) {
        struct vring_desc *desc = &ours->ring.desc[ours->next_desc];
        uint64_t gpa = rig_alloc(rig, buffers[i].length);

        buffers[i].host = rig->ram + gpa;
        if (buffers[i].data)
            memcpy(buffers[i].host, buffers[i].data, buffers[i].length);
        else
            memset(buffers[i].host, 0xee, buffers[i].length);
        ours->next_desc = (ours->next_desc + 1) % RIG_QUEUE_SIZE;
        *desc = (struct vring_desc){
            gpa, buffers[i].length,
            (buffers[i].data ? 0 : VRING_DESC_F_WRITE) | (i + 1 < count ? VRING_DESC_F_NEXT : 0),
            ours->next_desc};
    }
    rig_offer(rig, queue, head);
}

bool rig_settle(struct rig *rig)
{
    for (int turn = 0; turn < SETTLE_TURNS; turn++)
        if (!loop_run_once(rig->env.loop, 0))
            return true;
    return false;
}

int64_t rig_take(struct rig *rig, unsigned queue, int timeout_ms)
{
    struct rig_queue *ours = &rig->queues[queue];
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);
    uint32_t length;

    rig_settle(rig);
    while (ours->ring.used->idx == ours->seen_used) {
        if (monotonic_ns() >= deadline_ns)
            return -1;
        loop_run_once(rig->env.loop, deadline_poll_ms(deadline_ns));
    }
    length = ours->ring.used->ring[ours->seen_used++ % RIG_QUEUE_SIZE].len;
    vring_used_event(&ours->ring) = ours->seen_used;
    return length;
}
