/*
 * Virtio vsock streams over Unix sockets, with Firecracker's protocol. A host program connects to
 * the device's socket, sends "CONNECT PORT\n" and reads "OK PORT\n". The guest's connections to a
 * host port go to the socket "PATH_PORT".
 */
#pragma once

#include "devices/virtio/virtio.h"

extern const struct virtio_type vsock_type;

/* Any thread but the loop's. As vmm_vsock_connect(). */
int vsock_dial(struct virtio *device, uint32_t port, int timeout_ms, int *fd,
               struct vmm_error *err);

/* On the loop. Closes every stream, for a guest that will not run here again. */
void vsock_hang_up(struct virtio *device);

/* On the loop. Takes `fd` as if it had connected to the device's socket. */
int vsock_adopt(struct virtio *device, int fd);
