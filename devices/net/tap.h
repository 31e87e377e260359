/* A tap interface of the host. Each frame on it follows a struct virtio_net_hdr_v1. */
#pragma once

#include "vmm/base/error.h"

/*
 * Control threads. Attaches to a tap that exists already, and returns a non-blocking descriptor or
 * a negative errno: -EBUSY if someone else has it.
 */
int tap_open(const char *name, struct vmm_error *err);

/* Tells the host which TUN_F_ offloads the guest accepts. Returns 0 or a negative errno. */
int tap_set_offloads(int fd, unsigned offloads);
