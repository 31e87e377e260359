/*
 * What all virtio devices share: status, features, queues, the interrupt and a timer. A device's
 * state belongs to the event loop's thread while it runs, and to the control thread while it is
 * paused. vCPUs hand their register accesses to the loop, except those for the interrupt.
 */
#pragma once

#include "devices/limiter.h"
#include "devices/spec.h"
#include "devices/virtio/queue.h"
#include "vmm/core/device.h"

#define VIRTIO_MAX_QUEUES 4
#define FEATURE(bit)      (UINT64_C(1) << (bit))

struct virtio;

/* A kind of device. Every call but `serve` is optional. */
struct virtio_type {
    uint32_t id;
    unsigned queue_count;
    size_t size; /* of its struct, which begins with a struct virtio and starts zeroed */

    /* On a control thread, while paused. `close` follows `open` even if that failed. */
    int (*open)(struct virtio *device, struct vmm_error *err);
    void (*close)(struct virtio *device);
    int (*claim)(struct virtio *device, struct vmm_error *err);
    int (*share)(struct virtio *device, struct vmm_error *err); /* also while it runs */
    int (*release)(struct virtio *device, struct vmm_error *err);
    void (*code)(struct virtio *device, struct codec *codec);

    /* On the loop. `serve` does all the work that can be done now, on every queue. */
    void (*serve)(struct virtio *device);
    /* Stops watching the host until the next `serve`. */
    void (*idle)(struct virtio *device);
    /* Finishes the requests in flight. False if the deadline passes first. */
    bool (*drain)(struct virtio *device, uint64_t deadline_ns);
    /* Forgets what the driver had under way. */
    void (*reset)(struct virtio *device);
    void (*write_config)(struct virtio *device, uint64_t offset, unsigned size, uint64_t value);
};

struct virtio {
    const struct virtio_type *type;
    struct device_env *env;
    struct device_spec *spec;
    const struct device_slot *slot;

    /* Set by `open`. */
    uint64_t offered_features;
    const void *config;
    size_t config_bytes;

    uint64_t features;
    uint32_t status, config_generation;
    uint32_t offered_select, features_select, queue_select;
    struct queue queues[VIRTIO_MAX_QUEUES];
    struct wait *waits; /* one for each, or NULL */
    struct limiter limiters[DIRECTIONS];

    bool opened;
    bool running; /* the VM is not paused */
    bool loaded;  /* and has not run since */
    struct loop_watch doorbell, timer;
    uint64_t timer_ns; /* 0 unless it is armed */
    struct log_limit log_limit;

    pthread_mutex_t interrupt_lock;
    uint32_t interrupt_causes;
    int acknowledged_fd;

    /* Any thread may read these. */
    _Atomic uint64_t bytes[DIRECTIONS], operations, errors;
};

/* ---- For the set of devices ---- */

/*
 * `spec` and `fetcher`, if any, outlive the device. After a failure, destroy whatever `*device` is.
 */
int virtio_create(const struct virtio_type *type, struct device_env *env, struct device_spec *spec,
                  struct fetcher *fetcher, struct virtio **device, struct vmm_error *err);
void virtio_destroy(struct virtio *device);

/* On the loop. After a pause, virtio_drain() finishes what is in flight. */
void virtio_set_running(struct virtio *device, bool running);
bool virtio_drain(struct virtio *device, uint64_t deadline_ns);

/* Saves or loads, while paused. */
int virtio_code(struct virtio *device, struct state *state, uint32_t instance,
                struct vmm_error *err);

/* ---- For devices, on the loop ---- */

bool virtio_has(const struct virtio *device, unsigned feature_bit);

/* Whether a driver has set the device up, and it has not failed since. */
bool virtio_driven(const struct virtio *device);

/* Calls `serve` if the device may work now, and shows the driver the results. */
void virtio_serve(struct virtio *device);

/* Has virtio_serve() called by then. Each `serve` must ask again for the times it still needs. */
void virtio_serve_at(struct virtio *device, uint64_t deadline_ns);

/* Whether the rate limit allows another operation. If not, the device is served when it does. */
bool virtio_admit(struct virtio *device, enum direction limit);

/* Counts an operation and charges it to a limit. */
void virtio_account(struct virtio *device, enum direction limit, enum direction direction,
                    uint64_t bytes);

/* Counts a failure on the host's side, and logs it within limits. */
void virtio_host_error(struct virtio *device, const char *what, int code);

void virtio_config_changed(struct virtio *device);

/* ---- Between virtio.c and the transport, mmio.c ---- */

int mmio_attach(struct virtio *device, struct vmm_error *err);

/* Any thread. Returns the VIRTIO_MMIO_INT_ bits that are pending, after clearing and raising. */
uint32_t mmio_interrupt(struct virtio *device, uint32_t clear, uint32_t raise);

void virtio_set_status(struct virtio *device, uint32_t status);
