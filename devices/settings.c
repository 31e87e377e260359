/* Looking at the devices of a live VM, and changing their settings. */
#include <jansson.h>
#include <stdlib.h>

#include "devices/balloon.h"
#include "devices/block/block.h"
#include "devices/set.h"
#include "vmm/base/util.h"

#define CHANGE_TIMEOUT_MS 10000

struct change {
    struct virtio *device;
    uint64_t deadline_ns;
    bool done, same;
    struct disk *disk;
    const struct vmm_rate_limit *limits[DIRECTIONS];
    const uint64_t *target_bytes, *interval_ms;
};

static int find(struct devices *devices, enum vmm_device_kind kind, const char *id,
                struct virtio **device, struct vmm_error *err)
{
    *device = devices_find(devices, kind, id);
    if (*device)
        return 0;
    if (id)
        return error_set(err, ENOENT, "the VM has no %s '%s'", spec_noun(kind), id);
    return error_set(err, ENODEV, "the VM has no %s", spec_noun(kind));
}

static int apply(struct change *change, void (*on_loop)(void *), struct vmm_error *err)
{
    change->deadline_ns = deadline_after_ms(CHANGE_TIMEOUT_MS);
    loop_call(change->device->env->loop, on_loop, change, change->deadline_ns);
    if (!change->done)
        return error_set(err, ETIMEDOUT, "the devices are waiting for guest memory or for a disk");
    return 0;
}

int devices_list(struct devices *devices, vmm_device_fn report, void *opaque, struct vmm_error *err)
{
    struct device_spec *spec = malloc(sizeof(*spec));

    if (!spec)
        return error_no_memory(err);
    for (uint32_t i = 0; i < devices->specs->count; i++) {
        const struct virtio *device = devices->virtio[i];
        struct vmm_device_info info;
        struct spec_texts texts;

        pthread_mutex_lock(&devices->specs_lock);
        *spec = *device->spec;
        pthread_mutex_unlock(&devices->specs_lock);
        info = spec_describe(spec, &texts);
        info.included = false;
        info.read_bytes = device->bytes[DIRECTION_IN];
        info.written_bytes = device->bytes[DIRECTION_OUT];
        info.operations = device->operations;
        info.errors = device->errors;
        report(opaque, &info);
    }
    free(spec);
    return 0;
}

static void switch_image(void *opaque)
{
    struct change *change = opaque;

    change->done = block_switch(change->device, &change->disk, change->same, change->deadline_ns);
}

static int exchange_disk(struct devices *devices, const char *id, const char *path,
                         struct vmm_error *err)
{
    struct change change = {0};
    int ret = find(devices, VMM_DEVICE_DISK, id, &change.device, err);
    uint64_t capacity_bytes;

    if (!ret)
        ret = block_prepare(change.device, path, &change.disk, &change.same, err);
    capacity_bytes = ret ? 0 : disk_size_bytes(change.disk);
    if (!ret)
        ret = apply(&change, switch_image, err);
    disk_close(change.disk);
    if (ret)
        return ret;
    pthread_mutex_lock(&devices->specs_lock);
    change.device->spec->capacity_bytes = capacity_bytes;
    ret = spec_set_path(change.device->spec, path, err);
    pthread_mutex_unlock(&devices->specs_lock);
    return ret;
}

int devices_set_disk_path(struct devices *devices, const char *id, const char *path,
                          struct vmm_error *err)
{
    pthread_mutex_lock(&devices->disks_lock);

    int ret = devices->disk_sets
                  ? error_set(err, EBUSY, "a job or a checkpoint is using the disks as they are")
                  : exchange_disk(devices, id, path, err);

    pthread_mutex_unlock(&devices->disks_lock);
    return ret;
}

static void set_limits(void *opaque)
{
    struct change *change = opaque;

    for (int i = 0; i < DIRECTIONS; i++)
        if (change->limits[i])
            limiter_set(&change->device->limiters[i], change->limits[i]);
    event_signal(change->device->doorbell.fd);
    change->done = true;
}

int devices_set_limits(struct devices *devices, enum vmm_device_kind kind, const char *id,
                       const struct vmm_rate_limit *in, const struct vmm_rate_limit *out,
                       struct vmm_error *err)
{
    struct change change = {.limits = {in, out}};
    int ret = find(devices, kind, id, &change.device, err);

    if (!ret)
        ret = apply(&change, set_limits, err);
    pthread_mutex_lock(&devices->specs_lock);
    for (int i = 0; !ret && i < DIRECTIONS; i++)
        if (change.limits[i])
            change.device->spec->limits[i] = *change.limits[i];
    if (!ret)
        change.device->spec->limits_changed = true;
    pthread_mutex_unlock(&devices->specs_lock);
    return ret;
}

static void set_balloon(void *opaque)
{
    struct change *change = opaque;

    if (change->target_bytes)
        balloon_set_target(change->device, *change->target_bytes);
    if (change->interval_ms)
        balloon_set_interval(change->device, *change->interval_ms);
    change->done = true;
}

int devices_set_balloon(struct devices *devices, const uint64_t *target_bytes,
                        const uint64_t *interval_ms, struct vmm_error *err)
{
    struct change change = {.target_bytes = target_bytes, .interval_ms = interval_ms};
    int ret = find(devices, VMM_DEVICE_BALLOON, NULL, &change.device, err);

    if (!ret && target_bytes)
        ret = balloon_check_target(change.device, *target_bytes, err);
    return ret ? ret : apply(&change, set_balloon, err);
}

int devices_get_balloon(struct devices *devices, struct vmm_balloon_stats *stats,
                        struct vmm_error *err)
{
    struct virtio *device;
    int ret = find(devices, VMM_DEVICE_BALLOON, NULL, &device, err);

    if (!ret)
        balloon_get(device, stats);
    return ret;
}

struct swap {
    struct device_env *env;
    json_t *document;
};

static void swap_metadata(void *opaque)
{
    struct swap *swap = opaque;
    json_t *old = swap->env->metadata;

    swap->env->metadata = swap->document;
    swap->document = old;
}

int devices_set_metadata(struct device_env *env, const char *text, struct vmm_error *err)
{
    json_error_t problem;
    struct swap swap = {env, json_loads(text, 0, &problem)};
    int ret = 0;

    if (!swap.document)
        return error_set(err, EINVAL, "the metadata is not a JSON object or list: %s",
                         problem.text);
    if (env->loop)
        ret = loop_call(env->loop, swap_metadata, &swap, deadline_after_ms(CHANGE_TIMEOUT_MS));
    else
        swap_metadata(&swap);
    json_decref(swap.document);
    return ret ? error_set(err, ETIMEDOUT, "the devices are waiting for guest memory") : 0;
}
