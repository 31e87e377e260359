/* The inside of struct devices, shared by devices.c (its life cycle) and settings.c. */
#pragma once

#include "devices/devices.h"
#include "devices/generation.h"
#include "devices/virtio/virtio.h"

struct devices {
    struct device_env *env;
    struct uart *uart;
    struct fetcher *fetcher; /* or NULL */
    struct generation generation;
    struct loop_watch wake;
    atomic_bool resumed;

    pthread_mutex_t disks_lock; /* held to exchange a disk, and to make a set */
    atomic_uint disk_sets;

    /* Held to change a spec's path, capacity or limits, and by any thread to read them. */
    pthread_mutex_t specs_lock;
    struct virtio *virtio[SPEC_MAX_DEVICES]; /* one for each spec */
    struct device_specs *specs;
};

/* The device of a kind that has that id, or with a NULL `id` the first. NULL if there is none. */
struct virtio *devices_find(struct devices *devices, enum vmm_device_kind kind, const char *id);
