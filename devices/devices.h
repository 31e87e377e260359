/*
 * A VM's devices as one set: the UART, the generation ID and the virtio devices. Control threads
 * make these calls, one at a time. Devices start paused.
 */
#pragma once

#include "devices/disk_set.h"

struct devices;

/*
 * Opens and attaches the devices: with `boot`, those that it and `config` ask for; with `shape`,
 * those that devices_save_shape() recorded, on the host files that `config` names. It names any
 * that is missing or different, and touches no guest memory. With both, for a reboot, it opens
 * what `shape` had open. `env` and `config` outlive the set.
 */
int devices_create(struct device_env *env, const struct vmm_config *config,
                   const struct vmm_boot *boot, struct state *shape, struct devices **devices,
                   struct vmm_error *err);

/* After the loop has stopped. Waits for I/O in flight and writes out the console's last bytes. */
void devices_destroy(struct devices *devices);

/* Before that, for a reboot: the disks stay open in `env`, for the next set or for its owner. */
void devices_keep_disks(struct devices *devices);

/* Which devices there are, and what a target must match. The guest may be running. */
int devices_save_shape(struct devices *devices, const struct disk_set *disks, struct state *shape,
                       struct vmm_error *err);

/* Reports the devices of a saved shape without opening any. */
int devices_describe_shape(struct state *shape, vmm_device_fn report, void *opaque,
                           struct vmm_error *err);

/*
 * With the vCPUs parked: finishes I/O in flight. After that no device touches guest memory or
 * raises an interrupt. If it fails, call devices_resume().
 */
int devices_pause(struct devices *devices, uint64_t deadline_ns, struct vmm_error *err);

/* Does not wait for guest memory. */
void devices_resume(struct devices *devices);

/*
 * Any thread; never blocks. The guest will not run here again, so host programs that wait on its
 * vsock streams are let go.
 */
void devices_halt(struct devices *devices);

/* Takes what only one VM may have, such as image locks. Does nothing if it is held already. */
int devices_claim(struct devices *devices, struct vmm_error *err);

/* Makes the writes so far visible to another host. The guest may be running. */
int devices_share(struct devices *devices, struct vmm_error *err);

/* While paused: does that again, and gives up what devices_claim() took. */
int devices_release(struct devices *devices, struct vmm_error *err);

/* While paused. Neither touches guest memory; what waking needs is done after devices_resume(). */
int devices_save(struct devices *devices, struct state *state, struct vmm_error *err);
int devices_load(struct devices *devices, struct state *state, enum wake_reason wake,
                 struct vmm_error *err);

/* While paused: lets go of guest memory and of the driver's work, so that another state can load.
 */
void devices_forget(struct devices *devices);

/* Any thread; neither waits for the loop. As vmm_list_devices() and vmm_get_balloon(). */
int devices_list(struct devices *devices, vmm_device_fn report, void *opaque,
                 struct vmm_error *err);
int devices_get_balloon(struct devices *devices, struct vmm_balloon_stats *stats,
                        struct vmm_error *err);

/* As the public calls of these names. A NULL limit or setting stays as it is. */
int devices_set_disk_path(struct devices *devices, const char *id, const char *path,
                          struct vmm_error *err);
int devices_set_limits(struct devices *devices, enum vmm_device_kind kind, const char *id,
                       const struct vmm_rate_limit *in, const struct vmm_rate_limit *out,
                       struct vmm_error *err);
int devices_set_balloon(struct devices *devices, const uint64_t *target_bytes,
                        const uint64_t *interval_ms, struct vmm_error *err);

/* Any thread. As vmm_vsock_connect(). */
int vsock_connect(struct devices *devices, uint32_t port, int timeout_ms, int *fd,
                  struct vmm_error *err);

/* Control. Replaces env->metadata, which the owner of `env` frees. It need have no loop yet. */
int devices_set_metadata(struct device_env *env, const char *text, struct vmm_error *err);
