#include "devices/devices.h"

#include <stdlib.h>

#include "devices/generation.h"
#include "devices/uart.h"
#include "vmm/base/util.h"

struct devices {
    struct device_env *env;
    struct uart *uart;
    struct generation generation;
    struct loop_watch wake;
    atomic_bool resumed;
};

static void woken(void *opaque, uint32_t events)
{
    struct devices *devices = opaque;

    (void)events;
    event_drain(devices->wake.fd);
    if (!devices->resumed)
        return;
    uart_set_running(devices->uart, true);
    generation_resume(&devices->generation, devices->env);
}

int devices_create(struct device_env *env, const struct vmm_config *config,
                   const struct vmm_boot *boot, struct state *shape, struct devices **out,
                   struct vmm_error *err)
{
    struct devices *devices = calloc(1, sizeof(*devices));
    int ret = 0;

    (void)boot;
    (void)shape;
    if (!devices)
        return error_no_memory(err);
    devices->env = env;
    devices->wake = (struct loop_watch){.fd = event_create(), .ready = woken, .opaque = devices};
    if (devices->wake.fd < 0 || loop_watch(env->loop, &devices->wake, EPOLLIN))
        ret = error_errno(err, "cannot make an event for the devices");
    if (!ret)
        ret = uart_create(env, config->console, &devices->uart, err);
    if (!ret)
        ret = generation_init(&devices->generation, env, err);
    if (ret)
        devices_destroy(devices);
    else
        *out = devices;
    return ret;
}

void devices_destroy(struct devices *devices)
{
    if (!devices)
        return;
    uart_destroy(devices->uart);
    loop_watch(devices->env->loop, &devices->wake, 0);
    close_fd(&devices->wake.fd);
    free(devices);
}

static void pause_all(void *opaque)
{
    struct devices *devices = opaque;

    uart_set_running(devices->uart, false);
}

int devices_pause(struct devices *devices, uint64_t deadline_ns, struct vmm_error *err)
{
    devices->resumed = false;
    if (loop_call(devices->env->loop, pause_all, devices, deadline_ns))
        return error_set(err, ETIMEDOUT, "the devices are waiting for guest memory");
    return 0;
}

void devices_resume(struct devices *devices)
{
    devices->resumed = true;
    event_signal(devices->wake.fd);
}

void devices_halt(struct devices *devices)
{
    devices->resumed = false;
}

int devices_save(struct devices *devices, struct state *state, struct vmm_error *err)
{
    int ret = uart_code(devices->uart, state, err);

    return ret ? ret : generation_code(&devices->generation, state, err);
}

int devices_load(struct devices *devices, struct state *state, enum wake_reason wake,
                 struct vmm_error *err)
{
    int ret = devices_save(devices, state, err);

    generation_wake(&devices->generation, wake);
    return ret;
}

/* The rest concerns only virtio devices, and there are none yet. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

int devices_save_shape(struct devices *devices, struct state *shape, struct vmm_error *err)
{
    return 0;
}

int devices_describe_shape(struct state *shape, vmm_device_fn report, void *opaque,
                           struct vmm_error *err)
{
    return 0;
}

int devices_claim(struct devices *devices, struct vmm_error *err)
{
    return 0;
}

int devices_release(struct devices *devices, struct vmm_error *err)
{
    return 0;
}

int vsock_connect(struct devices *devices, uint32_t port, int timeout_ms, int *fd,
                  struct vmm_error *err)
{
    return error_set(err, ENODEV, "the VM has no vsock device");
}
