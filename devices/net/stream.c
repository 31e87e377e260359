/*
 * Ethernet frames on a stream socket, each behind its length in 32 big-endian bits. The other end
 * makes the guest's connections from the host, so this one keeps back whatever would reach there
 * what only the host should: loopback and link-local addresses.
 */
#include <endian.h>
#include <fcntl.h>
#include <netinet/ip.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "devices/net/backend.h"
#include "vmm/base/util.h"

#define LENGTH_BYTES      sizeof(uint32_t)
#define LINK_LOCAL_PREFIX 0xa9fe

struct stream {
    size_t sent, to_send, received;
    uint8_t out[LENGTH_BYTES + NET_MAX_FRAME_BYTES], in[LENGTH_BYTES + NET_MAX_FRAME_BYTES];
};

static int stream_open(struct net_link *link, const struct device_spec *spec, bool create,
                       struct vmm_error *err)
{
    (void)create;
    if (!link->state && !(link->state = calloc(1, sizeof(struct stream))))
        return error_no_memory(err);
    link->fd = fcntl(spec->stream_fd, F_DUPFD_CLOEXEC, 0);
    return link->fd < 0 ? error_errno(err, "cannot use the socket of interface '%s'", spec->id) : 0;
}

static bool may_leave(const uint8_t *frame, size_t length)
{
    struct ether_header ethernet;
    struct iphdr ip;

    if (length < sizeof(ethernet) + sizeof(ip) || length > ETH_HLEN + IP_MAXPACKET)
        return false;
    memcpy(&ethernet, frame, sizeof(ethernet));
    memcpy(&ip, frame + sizeof(ethernet), sizeof(ip));

    uint16_t type = be16toh(ethernet.ether_type);
    uint32_t address = be32toh(ip.daddr), network = address >> IN_CLASSA_NSHIFT;

    /* A connection to 0.0.0.0 also leads to the host's loopback. */
    if (type == ETHERTYPE_IP)
        return network && network != IN_LOOPBACKNET &&
               address >> IN_CLASSB_NSHIFT != LINK_LOCAL_PREFIX;
    return type == ETHERTYPE_ARP || type == ETHERTYPE_REVARP;
}

static bool stream_flush(struct net_link *link)
{
    struct stream *stream = link->state;

    if (stream->sent == stream->to_send)
        return true;

    ssize_t sent = send(link->fd, stream->out + stream->sent, stream->to_send - stream->sent,
                        MSG_DONTWAIT | MSG_NOSIGNAL);

    if (sent >= 0)
        stream->sent += (size_t)sent;
    else if (errno != EAGAIN) /* `receive` tells of it */
        stream->sent = stream->to_send;
    return stream->sent == stream->to_send;
}

/* It looks at a copy, which the guest cannot change. */
static ssize_t stream_send(struct net_link *link, const struct iovec *parts, int count)
{
    struct stream *stream = link->state;
    uint8_t *frame = stream->out + LENGTH_BYTES;
    size_t length = 0, header = NET_HEADER_BYTES;

    if (!stream_flush(link))
        return 0;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        size_t skipped = min_u64(header, part->iov_len);

        memcpy(frame + length, (uint8_t *)part->iov_base + skipped, part->iov_len - skipped);
        length += part->iov_len - skipped;
        header -= skipped;
    }
    if (!may_leave(frame, length))
        return 0;
    memcpy(stream->out, &(uint32_t){htobe32((uint32_t)length)}, LENGTH_BYTES);
    stream->sent = 0;
    stream->to_send = LENGTH_BYTES + length;
    stream_flush(link);
    return (ssize_t)length;
}

/* Returns false, with errno, unless `total` bytes have come. */
static bool gather(struct net_link *link, size_t total)
{
    struct stream *stream = link->state;

    while (stream->received < total) {
        ssize_t got = total > sizeof(stream->in) ? 0
                                                 : recv(link->fd, stream->in + stream->received,
                                                        total - stream->received, MSG_DONTWAIT);

        if (got == 0 || (got < 0 && errno != EAGAIN))
            errno = EBADFD;
        if (got <= 0)
            return false;
        stream->received += (size_t)got;
    }
    return true;
}

static ssize_t stream_receive(struct net_link *link, void *frame, size_t capacity)
{
    struct stream *stream = link->state;
    uint32_t length;

    if (!gather(link, LENGTH_BYTES))
        return -1;
    memcpy(&length, stream->in, LENGTH_BYTES);
    length = be32toh(length);
    if (!gather(link, LENGTH_BYTES + length))
        return -1;
    stream->received = 0;
    length = (uint32_t)min_u64(length, capacity - NET_HEADER_BYTES);
    /* The host's kernel has checked the sums, and passt leaves those of UDP out. */
    memcpy(frame, &(struct virtio_net_hdr_v1){.flags = VIRTIO_NET_HDR_F_DATA_VALID},
           NET_HEADER_BYTES);
    memcpy((uint8_t *)frame + NET_HEADER_BYTES, stream->in + LENGTH_BYTES, length);
    return (ssize_t)(NET_HEADER_BYTES + length);
}

const struct net_backend stream_backend = {stream_open, NULL, stream_flush, stream_send,
                                           stream_receive};
