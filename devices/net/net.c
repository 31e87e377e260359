#include "devices/net/net.h"

#include <endian.h>
#include <net/if_arp.h>
#include <stdlib.h>
#include <string.h>

#include <linux/if_tun.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_net.h>

#include "devices/net/backend.h"
#include "devices/net/metadata.h"
#include "vmm/base/util.h"

#define HEADER_BYTES     NET_HEADER_BYTES
#define MAX_PACKET_BYTES (HEADER_BYTES + NET_MAX_FRAME_BYTES)

/* The first may be lost while the host's side of the link comes up. */
#define ANNOUNCEMENTS   5
#define ANNOUNCEMENT_MS 150

enum {
    RX,
    TX,
    QUEUES
};

struct net {
    struct virtio virtio;
    struct virtio_net_config config;
    const struct net_backend *backend;
    struct net_link link;
    struct loop_watch tap;     /* its fd is -1 while a migration's other side may have the tap */
    struct metadata *metadata; /* or NULL */
    bool readable, congested, broken, offloads_set;
    unsigned announcements;
    uint64_t announce_ns;

    /* Read from the tap, and waiting for the guest to have room. */
    size_t packet_bytes;
    union {
        struct virtio_net_hdr_v1 header;
        uint8_t bytes[MAX_PACKET_BYTES + 1];
    } packet;
};

static struct net *net_of(struct virtio *device)
{
    return CONTAINER_OF(device, struct net, virtio);
}

/* Returns whether the frame was for the metadata service. */
static bool divert(struct net *net, const struct chain *chain)
{
    uint8_t frame[METADATA_FRAME_BYTES];

    if (!net->metadata ||
        !metadata_wants(net->metadata, frame,
                        chain_read(chain, HEADER_BYTES, frame, METADATA_PEEK_BYTES)))
        return false;
    metadata_take(net->metadata, frame, chain_read(chain, HEADER_BYTES, frame, sizeof(frame)));
    return true;
}

static bool can_send(struct net *net)
{
    return net->tap.fd < 0 || !net->backend->flush || net->backend->flush(&net->link);
}

/* The host kernel checks the header and the frame. What it refuses is dropped, as on a wire. */
static void transmit(struct net *net)
{
    struct virtio *device = &net->virtio;
    struct queue *queue = &device->queues[TX];
    struct iovec iov[QUEUE_MAX_SIZE];
    struct chain chain;

    while (!(net->congested = !can_send(net)) && queue_pending(queue) &&
           virtio_admit(device, DIRECTION_OUT) && queue_pop(queue, &chain)) {
        size_t length = chain.bytes[MEMORY_READ];

        if (length < HEADER_BYTES || length > MAX_PACKET_BYTES)
            queue_fail(queue, "a packet has no header or is too long");
        else if (!divert(net, &chain) &&
                 net->backend->send(&net->link, iov,
                                    (int)chain_slice(&chain, MEMORY_READ, 0, length, iov)) < 0)
            virtio_host_error(device, "send a packet to the tap", errno);
        else
            virtio_account(device, DIRECTION_OUT, DIRECTION_OUT, length - HEADER_BYTES);
        queue_finish(queue, &chain, 0);
    }
}

/* Spreads the packet over as many chains as it needs. False if it must wait for more of them. */
static bool deliver(struct net *net, struct queue *queue)
{
    unsigned most = virtio_has(&net->virtio, VIRTIO_NET_F_MRG_RXBUF) ? queue->size : 1;
    struct chain first, later;
    uint16_t count = 0;
    size_t done = 0;

    for (struct chain *chain = &first;
         done < net->packet_bytes && count < most && queue_pop(queue, chain); chain = &later) {
        size_t length = chain_write(chain, 0, net->packet.bytes + done, net->packet_bytes - done);

        if (chain->bytes[MEMORY_WRITE] < HEADER_BYTES)
            queue_fail(queue, "a receive buffer is smaller than a header");
        queue_push(queue, chain->head, length);
        done += length;
        if (count++)
            chain_release(queue, chain);
    }
    if (count) {
        chain_write(&first, offsetof(struct virtio_net_hdr_v1, num_buffers), &count, sizeof(count));
        chain_release(queue, &first);
    }
    if (done == net->packet_bytes) {
        virtio_account(&net->virtio, DIRECTION_IN, DIRECTION_IN, done - HEADER_BYTES);
        return true;
    }
    queue_rewind(queue, count, count);
    /* One that can never fit is dropped. */
    net->virtio.errors += count == most;
    return count == most;
}

static bool read_packet(struct net *net)
{
    ssize_t length =
        net->backend->receive(&net->link, net->packet.bytes, sizeof(net->packet.bytes));

    if (length < 0 && errno == EBADFD) {
        virtio_host_error(&net->virtio,
                          net->backend == &tap_backend
                              ? "read the tap, which has been deleted"
                              : "read from the network's helper, which has ended",
                          errno);
        net->broken = true;
    }
    net->readable = length > 0;
    if (length < (ssize_t)HEADER_BYTES || length > (ssize_t)MAX_PACKET_BYTES)
        return false;
    net->packet_bytes = (size_t)length;
    if (!virtio_has(&net->virtio, VIRTIO_NET_F_GUEST_CSUM))
        net->packet.header.flags = 0;
    return true;
}

static bool has_packet(struct net *net)
{
    size_t length = net->metadata && !net->packet_bytes
                        ? metadata_next(net->metadata, net->packet.bytes + HEADER_BYTES)
                        : 0;

    if (length) {
        net->packet.header = (struct virtio_net_hdr_v1){0};
        net->packet_bytes = HEADER_BYTES + length;
    }
    return net->packet_bytes || net->readable;
}

static void receive(struct net *net)
{
    struct queue *queue = &net->virtio.queues[RX];

    while (has_packet(net) && queue_pending(queue) && virtio_admit(&net->virtio, DIRECTION_IN)) {
        if (!net->packet_bytes && !read_packet(net))
            continue;
        if (!deliver(net, queue))
            break;
        net->packet_bytes = 0;
    }
}

/* A reverse ARP request needs no IP address, and shows switches where the MAC address is now. */
static void announce(struct net *net)
{
    struct __attribute__((packed)) {
        uint8_t header[HEADER_BYTES];
        struct ether_header ethernet;
        struct arphdr arp;
        uint8_t sender[ETH_ALEN], sender_ip[4], target[ETH_ALEN], target_ip[4];
        uint8_t padding[18];
    } frame = {
        .ethernet.ether_type = htobe16(ETHERTYPE_REVARP),
        .arp = {htobe16(ARPHRD_ETHER), htobe16(ETHERTYPE_IP), ETH_ALEN, 4, htobe16(ARPOP_RREQUEST)},
    };

    if (monotonic_ns() >= net->announce_ns) {
        memset(frame.ethernet.ether_dhost, 0xff, ETH_ALEN);
        memcpy(frame.ethernet.ether_shost, net->config.mac, ETH_ALEN);
        memcpy(frame.sender, net->config.mac, ETH_ALEN);
        memcpy(frame.target, net->config.mac, ETH_ALEN);
        if (net->backend->send(&net->link, &(struct iovec){&frame, sizeof(frame)}, 1) < 0)
            virtio_host_error(&net->virtio, "announce the guest's address on the tap", errno);
        net->announcements--;
        net->announce_ns = deadline_after_ms(ANNOUNCEMENT_MS);
    }
    if (net->announcements)
        virtio_serve_at(&net->virtio, net->announce_ns);
}

static void set_offloads(struct net *net)
{
    const struct virtio *device = &net->virtio;
    unsigned offloads = (virtio_has(device, VIRTIO_NET_F_GUEST_TSO4) ? TUN_F_TSO4 : 0) |
                        (virtio_has(device, VIRTIO_NET_F_GUEST_TSO6) ? TUN_F_TSO6 : 0);
    int ret;

    if (offloads && virtio_has(device, VIRTIO_NET_F_GUEST_ECN))
        offloads |= TUN_F_TSO_ECN;
    offloads = virtio_has(device, VIRTIO_NET_F_GUEST_CSUM) ? offloads | TUN_F_CSUM : 0;
    ret = net->backend->set_offloads ? net->backend->set_offloads(&net->link, offloads) : 0;
    if (ret)
        virtio_host_error(&net->virtio, "set the tap's offloads", ret);
    net->offloads_set = true;
}

static void serve(struct virtio *device)
{
    struct net *net = net_of(device);

    if (!net->offloads_set)
        set_offloads(net);
    if (device->loaded)
        net->announcements = ANNOUNCEMENTS;
    if (net->announcements)
        announce(net);
    transmit(net);
    receive(net);
    if (net->metadata && !net->packet_bytes &&
        metadata_deadline_ns(net->metadata) != DEADLINE_NEVER)
        virtio_serve_at(device, metadata_deadline_ns(net->metadata));
    /* If packets are left, it is the guest or the rate limit that the device waits for. */
    loop_watch(device->env->loop, &net->tap,
               net->broken || net->tap.fd < 0
                   ? 0
                   : (net->readable ? 0 : EPOLLIN) | (net->congested ? EPOLLOUT : 0));
}

static void tap_ready(void *opaque, uint32_t events)
{
    struct net *net = opaque;

    (void)events;
    net->readable = true;
    virtio_serve(&net->virtio);
}

static void idle(struct virtio *device)
{
    loop_watch(device->env->loop, &net_of(device)->tap, 0);
}

static void reset(struct virtio *device)
{
    net_of(device)->packet_bytes = 0;
    net_of(device)->offloads_set = false;
}

static int claim(struct virtio *device, struct vmm_error *err)
{
    struct net *net = net_of(device);

    if (net->tap.fd >= 0 || !*device->spec->path)
        return 0;

    int ret = net->backend->open(&net->link, device->spec, device->env->creates_taps, err);

    net->tap.fd = ret ? -1 : net->link.fd;
    net->broken = net->offloads_set = false;
    return ret;
}

static int release(struct virtio *device, struct vmm_error *err)
{
    (void)err;
    close_fd(&net_of(device)->tap.fd);
    net_of(device)->link.fd = -1;
    return 0;
}

static void net_close(struct virtio *device)
{
    release(device, NULL);
    free(net_of(device)->link.state);
    metadata_destroy(net_of(device)->metadata);
}

static ssize_t drop_frame(struct net_link *link, const struct iovec *parts, int count)
{
    (void)link, (void)parts, (void)count;
    return 0;
}

/* For the child of a fork, unless it is given a network of its own. */
static const struct net_backend unplugged = {.send = drop_frame};

static int net_open(struct virtio *device, struct vmm_error *err)
{
    struct net *net = net_of(device);
    int ret;

    net->backend = device->spec->stream_fd ? &stream_backend
                   : *device->spec->path   ? &tap_backend
                                           : &unplugged;
    net->link.fd = -1;
    net->tap = (struct loop_watch){.fd = -1, .ready = tap_ready, .opaque = net};
    memcpy(net->config.mac, device->spec->mac, ETH_ALEN);
    device->config = &net->config;
    device->config_bytes = sizeof(net->config);
    device->offered_features |= FEATURE(VIRTIO_NET_F_MAC) | FEATURE(VIRTIO_NET_F_MRG_RXBUF) |
                                FEATURE(VIRTIO_NET_F_CSUM) | FEATURE(VIRTIO_NET_F_HOST_TSO4) |
                                FEATURE(VIRTIO_NET_F_HOST_TSO6) | FEATURE(VIRTIO_NET_F_HOST_ECN) |
                                FEATURE(VIRTIO_NET_F_GUEST_CSUM) |
                                FEATURE(VIRTIO_NET_F_GUEST_TSO4) |
                                FEATURE(VIRTIO_NET_F_GUEST_TSO6) | FEATURE(VIRTIO_NET_F_GUEST_ECN);
    if (device->spec->metadata.address &&
        !(net->metadata = metadata_create(&device->spec->metadata, &device->env->metadata)))
        return error_no_memory(err);
    ret = claim(device, err);
    /* A source on this host gives the tap up with its disks, and it is claimed then. */
    return ret == -EBUSY && device->spec->saved ? 0 : ret;
}

const struct virtio_type net_type = {
    .id = VIRTIO_ID_NET,
    .queue_count = QUEUES,
    .size = sizeof(struct net),
    .open = net_open,
    .close = net_close,
    .claim = claim,
    .release = release,
    .serve = serve,
    .idle = idle,
    .reset = reset,
};
