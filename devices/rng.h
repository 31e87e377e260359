/* A virtio entropy source, fed by the host kernel's generator. */
#pragma once

#include "devices/virtio/virtio.h"

extern const struct virtio_type rng_type;
