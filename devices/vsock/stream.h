/*
 * One vsock connection and its Unix socket on the host: the greeting, flow control and half-closes.
 * It knows packets but not queues. On the loop.
 */
#pragma once

#include <linux/virtio_vsock.h>

#include "devices/virtio/virtio.h"

/* What the guest may send ahead of the host's reader, and so the most that a stream buffers. */
#define STREAM_WINDOW_BYTES (128u << 10)

/* The most packets of data that a guest is left with unread. */
#define STREAM_MAX_UNREAD 256

enum stream_state {
    STREAM_GREETING, /* the host program has yet to finish "CONNECT PORT\n" */
    STREAM_CALLING,  /* the guest has yet to accept */
    STREAM_DIALLING, /* the host program has yet to accept, so there is no socket */
    STREAM_OPEN,
    STREAM_DRAINING, /* over for the guest, but the host has yet to read its last bytes */
    STREAM_CLOSED,
};

struct stream {
    struct virtio *device;
    struct loop_watch socket;
    enum stream_state state;
    uint32_t guest_port, host_port;
    bool guest_knows; /* it must get a reset when the stream ends */
    bool readable, writable, hung_up;
    uint16_t owed_op;                  /* a packet without data to send, or 0 */
    uint32_t host_shut, told_shut;     /* VIRTIO_VSOCK_SHUTDOWN_ bits, and those sent so far */
    uint32_t guest_shut, applied_shut; /* the guest's, and those passed on so far */
    uint32_t guest_window, guest_took, sent; /* running counts of bytes towards the guest */
    uint32_t forwarded, told_forwarded;      /* and towards the host */

    /* Where each packet that the guest has not read ends, as a ring with running indexes. */
    uint32_t ends[STREAM_MAX_UNREAD], first_unread, packets;
    bool tells;        /* the guest has sent a credit update */
    uint64_t ask_ns;   /* when to ask it for another, while only its overhead is in the way */
    uint32_t asked_ms; /* how long that has gone on */

    uint8_t *backlog; /* a ring, allocated when the host's socket first fills up */
    uint32_t backlog_start, backlog_bytes;
    char greeting[32];
    unsigned greeting_bytes;
};

/* Takes `fd`, which may be -1, even if it fails. The stream starts as STREAM_GREETING. */
struct stream *stream_create(struct virtio *device, int fd, uint32_t host_port);
void stream_destroy(struct stream *stream);

/* Makes a new stream the answer to the guest's request. */
void stream_accept(struct stream *stream, const struct virtio_vsock_hdr *request);

/* Handles a packet from the guest. `chain` holds the header and all of its data. */
void stream_receive(struct stream *stream, const struct virtio_vsock_hdr *header,
                    const struct chain *chain);

/* Does what needs only the host's socket. */
void stream_advance(struct stream *stream);

bool stream_has_packet(const struct stream *stream);

/* Fills in the next packet, with any data in `chain`. False if there was none after all. */
bool stream_next_packet(struct stream *stream, struct virtio_vsock_hdr *header,
                        const struct chain *chain);

/* Watches the socket for what the stream is waiting for. */
void stream_watch(struct stream *stream);
