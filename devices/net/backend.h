/*
 * A network interface's back end: where its frames go. Each frame follows a struct
 * virtio_net_hdr_v1. The event loop makes the calls, but for `open`, which is a control thread's.
 */
#pragma once

#include <sys/uio.h>

#include "vmm/base/error.h"

struct net_backend {
    /* Returns a non-blocking descriptor that polls for frames, or -EBUSY if someone else has it. */
    int (*open)(const char *name, struct vmm_error *err);
    /* Says which TUN_F_ offloads the guest accepts. Returns 0 or a negative errno. */
    int (*set_offloads)(int fd, unsigned offloads);
    /* One frame each, as writev() and read(). */
    ssize_t (*send)(int fd, const struct iovec *parts, int count);
    ssize_t (*receive)(int fd, void *frame, size_t capacity);
};

/* A tap of the host that exists already. */
extern const struct net_backend tap_backend;
