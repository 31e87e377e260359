/* A virtio network interface on a tap. */
#pragma once

#include "devices/virtio/virtio.h"

extern const struct virtio_type net_type;
