/*
 * A network interface's back end: where its frames go. Each frame follows a struct
 * virtio_net_hdr_v1. The event loop makes the calls, but for `open`, which is a control thread's.
 */
#pragma once

#include <linux/virtio_net.h>
#include <sys/uio.h>

#include "devices/spec.h"
#include "vmm/base/error.h"

#define NET_HEADER_BYTES sizeof(struct virtio_net_hdr_v1)
/* The largest IPv6 packet, behind an Ethernet header with two VLAN tags. */
#define NET_MAX_FRAME_BYTES (ETH_HLEN + 8 + 40 + UINT16_MAX)

struct net_link {
    int fd;      /* non-blocking, and polls for frames */
    void *state; /* the back end's own, which the device frees */
};

struct net_backend {
    /* -EBUSY means that someone else has it. */
    int (*open)(struct net_link *link, const struct device_spec *spec, bool create,
                struct vmm_error *err);
    /* Optional. Says which TUN_F_ offloads the guest accepts. Returns 0 or a negative errno. */
    int (*set_offloads)(struct net_link *link, unsigned offloads);
    /* Optional. Whether `send` can take a frame; if not, the descriptor polls for output. */
    bool (*flush)(struct net_link *link);
    /* One frame each, as writev() and read(). EBADFD means that there will be no more. */
    ssize_t (*send)(struct net_link *link, const struct iovec *parts, int count);
    ssize_t (*receive)(struct net_link *link, void *frame, size_t capacity);
};

/* A tap of the host. */
extern const struct net_backend tap_backend;

/* A socket to a network stack in another process. */
extern const struct net_backend stream_backend;
