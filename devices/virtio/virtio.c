#include "devices/virtio/virtio.h"

#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>
#include <linux/virtio_ring.h>
#include <stdlib.h>

#include "devices/timer.h"

#define COMMON_FEATURES                                                                            \
    (FEATURE(VIRTIO_F_VERSION_1) | FEATURE(VIRTIO_RING_F_INDIRECT_DESC) |                          \
     FEATURE(VIRTIO_RING_F_EVENT_IDX))
#define STATUS_DRIVEN (VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK)
#define STATUS_BROKEN (VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED)

/* Requests from one queue before the driver hears of them and other devices get their turn. */
#define TURN_REQUESTS 64

static struct queue *queues_end(struct virtio *device)
{
    return device->queues + device->type->queue_count;
}

bool virtio_has(const struct virtio *device, unsigned feature_bit)
{
    return device->features & FEATURE(feature_bit);
}

bool virtio_driven(const struct virtio *device)
{
    return (device->status & (STATUS_DRIVEN | STATUS_BROKEN)) == STATUS_DRIVEN;
}

static void go_idle(struct virtio *device)
{
    if (device->type->idle)
        device->type->idle(device);
}

static void needs_reset(struct virtio *device, const struct queue *queue)
{
    device->status |= VIRTIO_CONFIG_S_NEEDS_RESET;
    if (!*queue->fault)
        return;
    device->errors++;
    log_limited(device->env->log, &device->log_limit,
                "%s: stopped until the guest resets it; in queue %td, %s", device->spec->id,
                queue - device->queues, queue->fault);
    mmio_interrupt(device, 0, VIRTIO_MMIO_INT_CONFIG);
}

static void publish(struct virtio *device)
{
    bool wanted = false;

    for (struct queue *queue = device->queues; queue < queues_end(device); queue++) {
        wanted |= queue_publish(queue);
        if (queue->fault && virtio_driven(device))
            needs_reset(device, queue);
    }
    if (wanted)
        mmio_interrupt(device, 0, VIRTIO_MMIO_INT_VRING);
}

void virtio_serve(struct virtio *device)
{
    bool again = false, pending[VIRTIO_MAX_QUEUES] = {0};

    if (device->running && virtio_driven(device)) {
        for (struct queue *queue = device->queues; queue < queues_end(device); queue++) {
            queue->event_index = virtio_has(device, VIRTIO_RING_F_EVENT_IDX);
            queue->budget = TURN_REQUESTS;
            queue->look_again = false;
            queue->waiting = pending[queue - device->queues] = queue->wait && queue->wait->pending;
        }
        device->type->serve(device);
        for (struct queue *queue = device->queues; queue < queues_end(device); queue++) {
            again |= queue->look_again;
            if (queue->wait && !pending[queue - device->queues])
                wait_settle(queue->wait);
        }
    }
    publish(device);
    if (device->running && !virtio_driven(device))
        go_idle(device);
    if (again)
        event_signal(device->doorbell.fd);
}

static void doorbell_rang(void *opaque, uint32_t events)
{
    struct virtio *device = opaque;

    (void)events;
    event_drain(device->doorbell.fd);
    if (device->running)
        virtio_serve(device);
}

static void timer_expired(void *opaque, uint32_t events)
{
    struct virtio *device = opaque;

    (void)events;
    event_drain(device->timer.fd);
    device->timer_ns = 0;
    if (device->running)
        virtio_serve(device);
}

void virtio_serve_at(struct virtio *device, uint64_t deadline_ns)
{
    if (!device->timer_ns || deadline_ns < device->timer_ns) {
        device->timer_ns = deadline_ns;
        timer_arm(device->timer.fd, deadline_ns);
    }
}

bool virtio_admit(struct virtio *device, enum direction limit)
{
    uint64_t ready_ns = limiter_ready_ns(&device->limiters[limit]);

    if (!ready_ns || ready_ns <= monotonic_ns())
        return true;
    virtio_serve_at(device, ready_ns);
    return false;
}

void virtio_account(struct virtio *device, enum direction limit, enum direction direction,
                    uint64_t bytes)
{
    device->operations++;
    device->bytes[direction] += bytes;
    if (limiter_active(&device->limiters[limit]))
        limiter_charge(&device->limiters[limit], bytes, monotonic_ns());
}

void virtio_host_error(struct virtio *device, const char *what, int code)
{
    struct vmm_error error;

    device->errors++;
    if (!log_allowed(&device->log_limit))
        return;
    error_write_errno(&error, error_negative(code), "%s: cannot %s", device->spec->id, what);
    log_warning(device->env->log, "%s", error.message);
}

void virtio_config_changed(struct virtio *device)
{
    device->config_generation++;
    if (device->status & VIRTIO_CONFIG_S_DRIVER)
        mmio_interrupt(device, 0, VIRTIO_MMIO_INT_CONFIG);
}

bool virtio_drain(struct virtio *device, uint64_t deadline_ns)
{
    bool drained = !device->type->drain || device->type->drain(device, deadline_ns);

    publish(device);
    /* Requests that were waiting for room get no ring of their own. */
    event_signal(device->doorbell.fd);
    return drained;
}

/* A driver may reuse its buffers once this returns, so it waits for the host however long. */
static void reset(struct virtio *device)
{
    virtio_drain(device, DEADLINE_NEVER);
    go_idle(device);
    if (device->type->reset)
        device->type->reset(device);
    for (struct queue *queue = device->queues; queue < queues_end(device); queue++) {
        queue_stop(queue);
        *queue = (struct queue){
            .memory = device->env->memory, .wait = queue->wait, .size = QUEUE_MAX_SIZE};
    }
    device->features = device->status = 0;
    device->offered_select = device->features_select = device->queue_select = 0;
    mmio_interrupt(device, UINT32_MAX, 0);
}

static bool features_acceptable(const struct virtio *device)
{
    return !(device->features & ~device->offered_features) &&
           virtio_has(device, VIRTIO_F_VERSION_1);
}

void virtio_set_status(struct virtio *device, uint32_t status)
{
    if (!status) {
        reset(device);
        return;
    }
    if (!features_acceptable(device))
        status &= ~VIRTIO_CONFIG_S_FEATURES_OK;
    /* Only a reset clears bits. */
    device->status |= status & UINT8_MAX & ~VIRTIO_CONFIG_S_NEEDS_RESET;
    event_signal(device->doorbell.fd);
}

void virtio_set_running(struct virtio *device, bool running)
{
    if (device->running == running)
        return;
    device->running = running;
    if (!running) {
        go_idle(device);
        return;
    }
    /* The last edge may have missed the saved interrupt controller, or come during the pause. */
    mmio_interrupt(device, 0, mmio_interrupt(device, 0, 0));
    virtio_serve(device);
    device->loaded = false;
}

static void take_limits(struct virtio *device)
{
    for (int i = 0; i < DIRECTIONS; i++)
        limiter_set(&device->limiters[i], &device->spec->limits[i]);
}

int virtio_code(struct virtio *device, struct state *state, uint32_t instance,
                struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "VIRT", instance, 1);
    uint32_t causes = mmio_interrupt(device, 0, 0);

    codec_u64(codec, &device->features);
    codec_count(codec, &device->status, UINT8_MAX);
    codec_u32(codec, &device->config_generation);
    codec_u32(codec, &device->offered_select);
    codec_u32(codec, &device->features_select);
    codec_u32(codec, &device->queue_select);
    codec_count(codec, &causes, VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG);
    codec_require(codec,
                  !(device->status & VIRTIO_CONFIG_S_FEATURES_OK) || features_acceptable(device),
                  "the guest uses a feature that the device lacks here");
    for (struct queue *queue = device->queues; queue < queues_end(device); queue++)
        queue_code(queue, codec);
    if (device->type->code)
        device->type->code(device, codec);
    if (codec->reading) {
        device->interrupt_causes = causes;
        device->loaded = true;
        take_limits(device);
    }
    return state_end(state, err);
}

int virtio_create(const struct virtio_type *type, struct device_env *env, struct device_spec *spec,
                  struct fetcher *fetcher, struct virtio **out, struct vmm_error *err)
{
    struct virtio *device = *out = calloc(1, type->size);
    int ret;

    if (!device)
        return error_no_memory(err);
    *device = (struct virtio){
        .type = type,
        .env = env,
        .spec = spec,
        .offered_features = COMMON_FEATURES,
        .doorbell = {.fd = event_create(), .ready = doorbell_rang, .opaque = device},
        .timer = {.fd = timer_open(), .ready = timer_expired, .opaque = device},
        .interrupt_lock = PTHREAD_MUTEX_INITIALIZER,
        .acknowledged_fd = event_create(),
    };
    for (struct queue *queue = device->queues; queue < queues_end(device); queue++)
        *queue = (struct queue){.memory = env->memory, .size = QUEUE_MAX_SIZE};
    if (fetcher && !(device->waits = calloc(ARRAY_SIZE(device->queues), sizeof(*device->waits))))
        return error_no_memory(err);
    for (unsigned i = 0; fetcher && i < type->queue_count; i++) {
        device->queues[i].wait = &device->waits[i];
        device->waits[i].fetcher = fetcher;
        device->waits[i].event_fd = device->doorbell.fd;
    }
    take_limits(device);
    device->opened = true;
    ret = type->open ? type->open(device, err) : 0;
    if (ret)
        return ret;
    if (device->acknowledged_fd < 0 || loop_watch(env->loop, &device->doorbell, EPOLLIN) ||
        loop_watch(env->loop, &device->timer, EPOLLIN))
        return error_set(err, EMFILE, "cannot make the events of %s; raise the limit on open files",
                         spec->id);
    return mmio_attach(device, err);
}

void virtio_destroy(struct virtio *device)
{
    if (!device)
        return;
    if (device->slot)
        reset(device);
    if (device->type->close && device->opened)
        device->type->close(device);
    loop_watch(device->env->loop, &device->doorbell, 0);
    loop_watch(device->env->loop, &device->timer, 0);
    close_fd(&device->doorbell.fd);
    close_fd(&device->timer.fd);
    close_fd(&device->acknowledged_fd);
    free(device->waits);
    free(device);
}
