#include "tests/unit/mock.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "devices/net/backend.h"
#include "tests/unit/reopen.h"

#define IMAGE_BYTES  MIB
#define SETTLE_TURNS 10000
#define RING_ALIGN   4096

int mock_wire = -1;
unsigned mock_offloads;

static void require(bool condition)
{
    if (!condition)
        abort();
}

static int tap_open(struct net_link *link, const struct device_spec *spec, bool create,
                    struct vmm_error *err)
{
    int ends[2];

    (void)spec, (void)create, (void)err;
    require(!socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
    close_fd(&mock_wire);
    mock_wire = ends[0];
    link->fd = ends[1];
    return 0;
}

static int tap_set_offloads(struct net_link *link, unsigned offloads)
{
    (void)link;
    mock_offloads = offloads;
    return 0;
}

static ssize_t tap_send(struct net_link *link, const struct iovec *parts, int count)
{
    return writev(link->fd, parts, count);
}

static ssize_t tap_receive(struct net_link *link, void *frame, size_t capacity)
{
    return read(link->fd, frame, capacity);
}

/* The linker takes this before the library's. */
const struct net_backend tap_backend = {tap_open, tap_set_offloads, NULL, tap_send, tap_receive};

static int attach(struct device_env *env, enum slot_kind kind, const struct bus_handler *handler,
                  const struct device_slot **slot, struct vmm_error *err)
{
    struct mock *mock = CONTAINER_OF(env, struct mock, env);

    (void)err;
    if (kind == SLOT_VIRTIO)
        mock->registers = *handler;
    *slot = &mock->slots[kind];
    return 0;
}

static int doorbell(struct device_env *env, uint64_t address, uint32_t value, int event_fd,
                    struct vmm_error *err)
{
    (void)err;
    if (address == VIRTIO_MMIO_INTERRUPT_ACK && value == VIRTIO_MMIO_INT_VRING)
        CONTAINER_OF(env, struct mock, env)->acknowledged_fd = event_fd;
    return 0;
}

static void note_log(void *opaque, enum vmm_log_level level, const char *message)
{
    struct mock *mock = opaque;

    (void)level;
    mock->log_lines++;
    snprintf(mock->last_log, sizeof(mock->last_log), "%s", message);
}

static void configure(struct mock *mock, enum vmm_device_kind kind)
{
    mock->disk = (struct vmm_disk){.size = sizeof(mock->disk), .path = mock->path};
    mock->net =
        (struct vmm_net){.size = sizeof(mock->net), .tap = "wire", .mac = "02:00:00:00:00:2a"};
    mock->balloon =
        (struct vmm_balloon){.size = sizeof(mock->balloon), .free_page_reporting = true};
    mock->config = (struct vmm_config){.disks = &mock->disk,
                                       .disk_count = kind == VMM_DEVICE_DISK,
                                       .nets = &mock->net,
                                       .net_count = kind == VMM_DEVICE_NET,
                                       .vsock_path = kind == VMM_DEVICE_VSOCK ? mock->path : NULL};
    mock->boot.rng = kind == VMM_DEVICE_RNG;
    mock->boot.balloon = kind == VMM_DEVICE_BALLOON ? &mock->balloon : NULL;
    if (kind == VMM_DEVICE_DISK) {
        int fd = open(mock->path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

        require(fd >= 0 && !ftruncate(fd, IMAGE_BYTES));
        close(fd);
    }
}

void mock_init(struct mock *mock, enum vmm_device_kind kind)
{
    struct pager_config paging = {
        .size_bytes = MOCK_MEMORY_BYTES, .backing = PAGER_ANON, .vcpus = 1, .device_fd = -1};
    struct memory_region region = {.size_bytes = MOCK_MEMORY_BYTES};

    *mock = (struct mock){
        .env = {.log = &mock->log, .attach = attach, .doorbell = doorbell},
        .log = {note_log, mock},
        .folder = "/dev/shm/vmm-mock-XXXXXX",
        .heap_gpa = MOCK_HEAP_GPA,
        .heap_top_gpa = MOCK_HEAP_GPA + 1,
    };
    require(!memory_create(&paging, &region, 1, &mock->env.memory, NULL));
    require(!loop_create(&mock->env.loop, NULL) && mkdtemp(mock->folder));
    mock->ram = mock->env.memory->layout.base;
    snprintf(mock->path, sizeof(mock->path), "%s/device", mock->folder);
    for (size_t i = 0; i < ARRAY_SIZE(mock->slots); i++)
        mock->slots[i] = (struct device_slot){.kind = i, .irq_fd = event_create()};
    mock->slots[SLOT_GENERATION_ID].base = VIRTIO_MAX_QUEUES * MOCK_RING_BYTES;
    configure(mock, kind);
}

static void destroy_devices(struct mock *mock)
{
    devices_destroy(mock->devices);
    mock->devices = NULL;
}

/* A held page survives a discard. Touching pages is slow, so only those given out are tried. */
bool mock_all_released(struct mock *mock)
{
    size_t page_bytes = host_page_bytes();

    destroy_devices(mock);
    for (size_t gpa = 0; gpa < mock->heap_top_gpa; gpa += page_bytes)
        mock->ram[gpa] = 1;
    require(!memory_discard(mock->env.memory, 0, MOCK_MEMORY_BYTES));
    for (size_t gpa = 0; gpa < mock->heap_top_gpa; gpa += page_bytes)
        if (mock->ram[gpa])
            return false;
    return true;
}

void mock_free(struct mock *mock)
{
    destroy_devices(mock);
    loop_destroy(mock->env.loop);
    memory_destroy(mock->env.memory);
    for (size_t i = 0; i < ARRAY_SIZE(mock->slots); i++)
        close_fd(&mock->slots[i].irq_fd);
    close_fd(&mock_wire);
    unlink(mock->path);
    rmdir(mock->folder);
}

static int set_going(struct mock *mock, struct vmm_error *err)
{
    int ret = devices_claim(mock->devices, err);

    if (!ret) {
        devices_resume(mock->devices);
        mock_settle(mock);
    }
    return ret;
}

int mock_create(struct mock *mock, struct vmm_error *err)
{
    int ret = devices_create(&mock->env, &mock->config, &mock->boot, NULL, &mock->devices, err);

    return ret ? ret : set_going(mock, err);
}

void mock_save(struct mock *mock, struct state **shape, struct state **state)
{
    *shape = state_new();
    *state = state_new();
    require(!devices_save_shape(mock->devices, NULL, *shape, NULL) &&
            !devices_pause(mock->devices, DEADLINE_NEVER, NULL) &&
            !devices_save(mock->devices, *state, NULL));
    *shape = reopen(*shape);
    *state = reopen(*state);
}

/* In a migration's order: the target is built while the source still has the host's files. */
int mock_load(struct mock *mock, struct state *shape, struct state *state, struct vmm_error *err)
{
    struct devices *target = NULL;
    int ret = devices_create(&mock->env, &mock->config, NULL, shape, &target, err);

    if (!ret) {
        require(!devices_release(mock->devices, NULL));
        destroy_devices(mock);
        mock->devices = target;
        ret = devices_load(target, state, WAKE_MIGRATED, err);
    }
    mock->env.halted = false; /* by the end of the other set, which shared the environment */
    state_free(shape);
    state_free(state);
    return ret ? ret : set_going(mock, err);
}

int mock_migrate(struct mock *mock, struct vmm_error *err)
{
    struct state *shape, *state;

    mock_save(mock, &shape, &state);
    return mock_load(mock, shape, state, err);
}

uint32_t mock_read(struct mock *mock, uint64_t offset)
{
    return (uint32_t)mock->registers.read(mock->registers.opaque, offset, sizeof(uint32_t));
}

void mock_write(struct mock *mock, uint64_t offset, uint32_t value)
{
    if (offset == VIRTIO_MMIO_INTERRUPT_ACK && value == VIRTIO_MMIO_INT_VRING)
        event_signal(mock->acknowledged_fd);
    else
        mock->registers.write(mock->registers.opaque, offset, sizeof(value), value);
}

static void set_up_queue(struct mock *mock, unsigned index)
{
    struct mock_queue *queue = &mock->queues[index];

    *queue = (struct mock_queue){0};
    memset(mock->ram + index * MOCK_RING_BYTES, 0, MOCK_RING_BYTES);
    vring_init(&queue->ring, MOCK_QUEUE_SIZE, mock->ram + index * MOCK_RING_BYTES, RING_ALIGN);
    mock_write(mock, VIRTIO_MMIO_QUEUE_SEL, index);
    mock_write(mock, VIRTIO_MMIO_QUEUE_NUM, MOCK_QUEUE_SIZE);
    mock_write(mock, VIRTIO_MMIO_QUEUE_DESC_LOW, (uint8_t *)queue->ring.desc - mock->ram);
    mock_write(mock, VIRTIO_MMIO_QUEUE_AVAIL_LOW, (uint8_t *)queue->ring.avail - mock->ram);
    mock_write(mock, VIRTIO_MMIO_QUEUE_USED_LOW, (uint8_t *)queue->ring.used - mock->ram);
    mock_write(mock, VIRTIO_MMIO_QUEUE_READY, 1);
}

void mock_drive(struct mock *mock, uint64_t refused)
{
    uint32_t status = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;

    mock_write(mock, VIRTIO_MMIO_STATUS, 0);
    mock_write(mock, VIRTIO_MMIO_STATUS, status);
    for (uint32_t half = 0; half < 2; half++) {
        mock_write(mock, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
        mock_write(mock, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
        mock_write(mock, VIRTIO_MMIO_DRIVER_FEATURES,
                   mock_read(mock, VIRTIO_MMIO_DEVICE_FEATURES) & ~(refused >> 32 * half));
    }
    mock_write(mock, VIRTIO_MMIO_STATUS, status |= VIRTIO_CONFIG_S_FEATURES_OK);
    for (unsigned i = 0; i < VIRTIO_MAX_QUEUES; i++)
        set_up_queue(mock, i);
    mock_write(mock, VIRTIO_MMIO_STATUS, status | VIRTIO_CONFIG_S_DRIVER_OK);
}

uint64_t mock_alloc(struct mock *mock, uint32_t length)
{
    uint64_t gpa = mock->heap_gpa + length > MOCK_MEMORY_BYTES ? MOCK_HEAP_GPA : mock->heap_gpa;

    mock->heap_gpa = align_up(gpa + length, sizeof(struct vring_desc));
    mock->heap_top_gpa = max_u64(mock->heap_top_gpa, mock->heap_gpa);
    return gpa;
}

void mock_offer(struct mock *mock, unsigned queue, uint16_t head)
{
    struct vring *ring = &mock->queues[queue].ring;
    uint16_t index = ring->avail->idx;

    ring->avail->ring[index % MOCK_QUEUE_SIZE] = head;
    __atomic_store_n(&ring->avail->idx, index + 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&vring_avail_event(ring), __ATOMIC_SEQ_CST) == index)
        mock_write(mock, VIRTIO_MMIO_QUEUE_NOTIFY, queue);
}

void mock_add(struct mock *mock, unsigned queue, struct mock_buffer *buffers, unsigned count)
{
    struct mock_queue *ours = &mock->queues[queue];
    uint16_t head = ours->next_desc;

    for (unsigned i = 0; i < count; i++) {
        struct vring_desc *desc = &ours->ring.desc[ours->next_desc];
        uint64_t gpa = mock_alloc(mock, buffers[i].length);

        buffers[i].host = mock->ram + gpa;
        if (buffers[i].data)
            memcpy(buffers[i].host, buffers[i].data, buffers[i].length);
        else
            memset(buffers[i].host, 0xee, buffers[i].length);
        ours->next_desc = (ours->next_desc + 1) % MOCK_QUEUE_SIZE;
        *desc = (struct vring_desc){gpa, buffers[i].length,
                                    (buffers[i].data ? 0 : VRING_DESC_F_WRITE) |
                                        (i + 1 < count ? VRING_DESC_F_NEXT : 0),
                                    ours->next_desc};
    }
    mock_offer(mock, queue, head);
}

bool mock_settle(struct mock *mock)
{
    for (int turn = 0; turn < SETTLE_TURNS; turn++)
        if (!loop_run_once(mock->env.loop, 0))
            return true;
    return false;
}

int64_t mock_take(struct mock *mock, unsigned queue, int timeout_ms)
{
    struct mock_queue *ours = &mock->queues[queue];
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);
    uint32_t length;

    mock_settle(mock);
    while (ours->ring.used->idx == ours->seen_used) {
        if (monotonic_ns() >= deadline_ns)
            return -1;
        loop_run_once(mock->env.loop, deadline_poll_ms(deadline_ns));
    }
    length = ours->ring.used->ring[ours->seen_used++ % MOCK_QUEUE_SIZE].len;
    vring_used_event(&ours->ring) = ours->seen_used;
    return length;
}
