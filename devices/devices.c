#include "devices/devices.h"

#include <stdlib.h>
#include <string.h>

#include "devices/balloon.h"
#include "devices/block/block.h"
#include "devices/net/net.h"
#include "devices/rng.h"
#include "devices/set.h"
#include "devices/uart.h"
#include "devices/vsock/vsock.h"
#include "vmm/base/util.h"

static const struct virtio_type *const types[] = {
    [VMM_DEVICE_DISK] = &block_type,      [VMM_DEVICE_NET] = &net_type,
    [VMM_DEVICE_VSOCK] = &vsock_type,     [VMM_DEVICE_RNG] = &rng_type,
    [VMM_DEVICE_BALLOON] = &balloon_type,
};

/* A call that is carried out on the loop. */
struct errand {
    struct devices *devices;
    uint64_t deadline_ns;
    struct state *state;
    struct vmm_error *err;
    int result;
};

struct virtio *devices_find(struct devices *devices, enum vmm_device_kind kind, const char *id)
{
    for (uint32_t i = 0; i < devices->specs->count; i++) {
        const struct device_spec *spec = &devices->specs->list[i];

        if (spec->kind == kind && (!id || !strcmp(id, spec->id)))
            return devices->virtio[i];
    }
    return NULL;
}

static void set_virtio_running(struct devices *devices, bool running)
{
    for (uint32_t i = 0; i < devices->specs->count; i++)
        virtio_set_running(devices->virtio[i], running);
}

static void woken(void *opaque, uint32_t events)
{
    struct devices *devices = opaque;
    struct virtio *vsock = devices_find(devices, VMM_DEVICE_VSOCK, NULL);

    (void)events;
    event_drain(devices->wake.fd);
    if (devices->env->halted) {
        set_virtio_running(devices, false);
        if (vsock)
            vsock_hang_up(vsock);
    } else if (devices->resumed) {
        uart_set_running(devices->uart, true);
        generation_resume(&devices->generation, devices->env);
        set_virtio_running(devices, true);
    }
}

static int create_virtio(struct devices *devices, const struct vmm_config *config,
                         const struct vmm_boot *boot, struct state *shape, struct vmm_error *err)
{
    struct device_specs *specs = devices->specs = calloc(1, sizeof(*specs));
    int ret;

    if (!specs)
        return error_no_memory(err);
    ret = shape ? specs_code(specs, 0, shape, err) : specs_from_boot(specs, config, boot, err);
    for (uint32_t i = 0; boot && i < specs->count; i++) {
        specs->list[i].saved = false;
        specs->list[i].kept = devices->env->kept_disks[i];
        devices->env->kept_disks[i] = NULL;
    }
    if (!ret && !boot && devices->env->forked)
        ret = specs_disinherit(specs, err);
    if (!ret && !boot)
        ret = specs_match(specs, config, err);
    if (!ret && specs->count && devices->env->paged)
        ret = fetcher_create(devices->env, &devices->fetcher, err);
    for (uint32_t i = 0; !ret && i < specs->count; i++)
        ret = virtio_create(types[specs->list[i].kind], devices->env, &specs->list[i],
                            devices->fetcher, &devices->virtio[i], err);
    return ret;
}

int devices_create(struct device_env *env, const struct vmm_config *config,
                   const struct vmm_boot *boot, struct state *shape, struct devices **out,
                   struct vmm_error *err)
{
    struct devices *devices = calloc(1, sizeof(*devices));
    int ret = 0;

    if (!devices)
        return error_no_memory(err);
    devices->env = env;
    env->halted = false;
    pthread_mutex_init(&devices->specs_lock, NULL);
    pthread_mutex_init(&devices->disks_lock, NULL);
    devices->wake = (struct loop_watch){.fd = event_create(), .ready = woken, .opaque = devices};
    if (devices->wake.fd < 0 || loop_watch(env->loop, &devices->wake, EPOLLIN))
        ret = error_errno(err, "cannot make an event for the devices");
    if (!ret)
        ret = uart_create(env, config->console, &devices->uart, err);
    if (!ret)
        ret = generation_init(&devices->generation, env, err);
    if (!ret)
        ret = create_virtio(devices, config, boot, shape, err);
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
    devices->env->halted = true;
    for (size_t i = 0; i < ARRAY_SIZE(devices->virtio); i++)
        virtio_destroy(devices->virtio[i]);
    for (uint32_t i = 0; devices->specs && i < devices->specs->count; i++)
        disk_close(devices->specs->list[i].kept);
    fetcher_destroy(devices->fetcher);
    uart_destroy(devices->uart);
    loop_watch(devices->env->loop, &devices->wake, 0);
    close_fd(&devices->wake.fd);
    free(devices->specs);
    free(devices);
}

void devices_keep_disks(struct devices *devices)
{
    for (uint32_t i = 0; i < devices->specs->count; i++)
        if (devices->specs->list[i].kind == VMM_DEVICE_DISK)
            block_keep_disk(devices->virtio[i], &devices->env->kept_disks[i]);
}

static void pause_all(void *opaque)
{
    struct errand *errand = opaque;
    struct devices *devices = errand->devices;

    uart_set_running(devices->uart, false);
    set_virtio_running(devices, false);
    for (uint32_t i = 0; !errand->result && i < devices->specs->count; i++)
        if (!virtio_drain(devices->virtio[i], errand->deadline_ns))
            errand->result = error_set(errand->err, ETIMEDOUT,
                                       "the host has not finished the I/O of disk '%s' in time",
                                       devices->specs->list[i].id);
}

int devices_pause(struct devices *devices, uint64_t deadline_ns, struct vmm_error *err)
{
    struct errand errand = {.devices = devices, .deadline_ns = deadline_ns, .err = err};

    devices->resumed = false;
    if (loop_call(devices->env->loop, pause_all, &errand, deadline_ns))
        return error_set(err, ETIMEDOUT, "the devices are waiting for guest memory");
    return errand.result;
}

void devices_resume(struct devices *devices)
{
    devices->resumed = true;
    event_signal(devices->wake.fd);
}

void devices_halt(struct devices *devices)
{
    devices->env->halted = true;
    event_signal(devices->wake.fd);
}

static void code_all(void *opaque)
{
    struct errand *errand = opaque;
    struct devices *devices = errand->devices;
    int ret = uart_code(devices->uart, errand->state, errand->err);

    if (!ret)
        ret = generation_code(&devices->generation, errand->state, errand->err);
    pthread_mutex_lock(&devices->specs_lock);
    for (uint32_t i = 0; !ret && i < devices->specs->count; i++)
        ret = spec_code_changes(&devices->specs->list[i], errand->state, i, errand->err);
    pthread_mutex_unlock(&devices->specs_lock);
    for (uint32_t i = 0; !ret && i < devices->specs->count; i++)
        ret = virtio_code(devices->virtio[i], errand->state, i, errand->err);
    errand->result = ret;
}

/* On the loop, because a paused VM still takes vsock connections. Nothing there can be stuck. */
int devices_save(struct devices *devices, struct state *state, struct vmm_error *err)
{
    struct errand errand = {.devices = devices, .state = state, .err = err};

    loop_call(devices->env->loop, code_all, &errand, DEADLINE_NEVER);
    return errand.result;
}

int devices_load(struct devices *devices, struct state *state, enum wake_reason wake,
                 struct vmm_error *err)
{
    int ret = devices_save(devices, state, err);

    generation_wake(&devices->generation, wake);
    return ret;
}

static void forget_all(void *opaque)
{
    struct devices *devices = opaque;

    for (uint32_t i = 0; i < devices->specs->count; i++)
        virtio_set_status(devices->virtio[i], 0);
}

void devices_forget(struct devices *devices)
{
    loop_call(devices->env->loop, forget_all, devices, DEADLINE_NEVER);
}

int devices_save_shape(struct devices *devices, const struct disk_set *disks, struct state *shape,
                       struct vmm_error *err)
{
    uint32_t going = 0;
    int ret;

    for (unsigned i = 0; disks && i < disks->count; i++)
        going |= 1u << disks->list[i].device;
    pthread_mutex_lock(&devices->specs_lock);
    ret = specs_code(devices->specs, going, shape, err);
    pthread_mutex_unlock(&devices->specs_lock);
    return ret;
}

int devices_describe_shape(struct state *shape, vmm_device_fn report, void *opaque,
                           struct vmm_error *err)
{
    struct device_specs *specs = calloc(1, sizeof(*specs));
    int ret = specs ? specs_code(specs, 0, shape, err) : error_no_memory(err);

    for (uint32_t i = 0; !ret && report && i < specs->count; i++) {
        struct spec_texts texts;
        struct vmm_device_info info = spec_describe(&specs->list[i], &texts);

        report(opaque, &info);
    }
    free(specs);
    return ret;
}

int devices_claim(struct devices *devices, struct vmm_error *err)
{
    int ret = 0;

    for (uint32_t i = 0; !ret && i < devices->specs->count; i++)
        if (devices->virtio[i]->type->claim)
            ret = devices->virtio[i]->type->claim(devices->virtio[i], err);
    /* Part of a claim is of no use here, and would keep a migration's source from going on. */
    if (ret)
        devices_release(devices, NULL);
    return ret;
}

int devices_share(struct devices *devices, struct vmm_error *err)
{
    int ret = 0;

    for (uint32_t i = 0; !ret && i < devices->specs->count; i++)
        if (devices->virtio[i]->type->share)
            ret = devices->virtio[i]->type->share(devices->virtio[i], err);
    return ret;
}

int devices_release(struct devices *devices, struct vmm_error *err)
{
    int ret = 0;

    for (uint32_t i = 0; !ret && i < devices->specs->count; i++)
        if (devices->virtio[i]->type->release)
            ret = devices->virtio[i]->type->release(devices->virtio[i], err);
    return ret;
}

int vsock_connect(struct devices *devices, uint32_t port, int timeout_ms, int *fd,
                  struct vmm_error *err)
{
    struct virtio *vsock = devices_find(devices, VMM_DEVICE_VSOCK, NULL);

    if (!vsock)
        return error_set(err, ENODEV, "the VM has no vsock device");
    return vsock_dial(vsock, port, timeout_ms, fd, err);
}
