/* A virtio balloon, with statistics and free page reporting. */
#pragma once

#include "devices/virtio/virtio.h"

extern const struct virtio_type balloon_type;

/* Any thread. Whether the guest has that much memory. */
int balloon_check_target(const struct virtio *device, uint64_t target_bytes, struct vmm_error *err);

/* On the loop. */
void balloon_set_target(struct virtio *device, uint64_t target_bytes);
void balloon_set_interval(struct virtio *device, uint64_t interval_ms);

/* Any thread; never waits for the loop. */
void balloon_get(struct virtio *device, struct vmm_balloon_stats *stats);
