#include "devices/vsock/stream.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/util.h"

#define HEADER_BYTES   sizeof(struct virtio_vsock_hdr)
#define MAX_DATA_BYTES (64 * KIB) /* in a packet to the guest */
#define SHUT_BOTH      (VIRTIO_VSOCK_SHUTDOWN_RCV | VIRTIO_VSOCK_SHUTDOWN_SEND)
#define GREETING_VERB  "CONNECT "

/*
 * Recent Linux counts each queued packet's bookkeeping against its buffer, and resets a stream that
 * overflows, though it gives credit only in bytes. A guest that never answers for its credit is too
 * old to count so, and would wait for ever.
 */
#define PACKET_OVERHEAD_BYTES 1024
#define MAX_ASK_MS            250
#define OLD_GUEST_MS          10000

static void socket_ready(void *opaque, uint32_t events)
{
    struct stream *stream = opaque;

    stream->hung_up |= (events & (EPOLLHUP | EPOLLERR)) != 0;
    stream->readable |= stream->hung_up || events & EPOLLIN;
    stream->writable |= stream->hung_up || events & EPOLLOUT;
    virtio_serve(stream->device);
}

struct stream *stream_create(struct virtio *device, int fd, uint32_t host_port)
{
    struct stream *stream = malloc(sizeof(*stream));

    if (!stream) {
        close_fd(&fd);
        return NULL;
    }
    *stream = (struct stream){
        .device = device,
        .socket = {.fd = fd, .ready = socket_ready, .opaque = stream},
        .host_port = host_port,
        .readable = true,
        .writable = true,
    };
    return stream;
}

void stream_destroy(struct stream *stream)
{
    loop_watch(stream->device->env->loop, &stream->socket, 0);
    close_fd(&stream->socket.fd);
    free(stream->backlog);
    free(stream);
}

static void note_credit(struct stream *stream, const struct virtio_vsock_hdr *header)
{
    stream->guest_window = header->buf_alloc;
    stream->guest_took = header->fwd_cnt;
    stream->tells |= header->op == VIRTIO_VSOCK_OP_CREDIT_UPDATE;
    while (stream->first_unread != stream->packets &&
           (int32_t)(stream->guest_took - stream->ends[stream->first_unread % STREAM_MAX_UNREAD]) >=
               0) {
        stream->first_unread++;
        stream->asked_ms = stream->tells ? 0 : stream->asked_ms;
    }
}

static uint32_t credit_in_bytes(const struct stream *stream)
{
    uint32_t unread = stream->sent - stream->guest_took;

    return unread < stream->guest_window ? stream->guest_window - unread : 0;
}

static uint32_t credit(const struct stream *stream)
{
    uint32_t bytes = credit_in_bytes(stream), unread = stream->packets - stream->first_unread;

    if (!unread || (!stream->tells && stream->asked_ms >= OLD_GUEST_MS))
        return bytes;
    return unread >= STREAM_MAX_UNREAD
               ? 0
               : bytes - (uint32_t)min_u64(bytes, (unread + 1) * PACKET_OVERHEAD_BYTES);
}

void stream_accept(struct stream *stream, const struct virtio_vsock_hdr *request)
{
    stream->state = stream->socket.fd < 0 ? STREAM_DIALLING : STREAM_OPEN;
    stream->guest_port = request->src_port;
    stream->guest_knows = true;
    stream->owed_op = VIRTIO_VSOCK_OP_RESPONSE;
    note_credit(stream, request);
}

/* Returns how many bytes are dealt with. Once nobody reads them, that is all of them. */
static size_t forward(struct stream *stream, struct iovec *iov, unsigned count, size_t length)
{
    struct msghdr message = {.msg_iov = iov, .msg_iovlen = count};
    ssize_t sent = sendmsg(stream->socket.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);

    if (sent < 0 && errno == EAGAIN && !stream->hung_up) {
        stream->writable = false;
        return 0;
    }
    if (sent < 0) {
        stream->host_shut |= VIRTIO_VSOCK_SHUTDOWN_RCV;
        sent = (ssize_t)length;
    }
    stream->forwarded += (uint32_t)sent;
    return (size_t)sent;
}

static void flush_backlog(struct stream *stream)
{
    while (stream->backlog_bytes && stream->writable) {
        struct iovec run = {
            stream->backlog + stream->backlog_start,
            min_u64(stream->backlog_bytes, STREAM_WINDOW_BYTES - stream->backlog_start)};
        size_t sent = forward(stream, &run, 1, run.iov_len);

        stream->backlog_start = (stream->backlog_start + sent) % STREAM_WINDOW_BYTES;
        stream->backlog_bytes -= sent;
    }
}

/* False if the guest has sent more than its credit allows. */
static bool take_data(struct stream *stream, const struct chain *chain, size_t length)
{
    struct iovec iov[QUEUE_MAX_SIZE];
    size_t done = 0;

    if (length > STREAM_WINDOW_BYTES - stream->backlog_bytes)
        return false;
    if (length && !stream->backlog_bytes)
        done = forward(stream, iov, chain_slice(chain, MEMORY_READ, HEADER_BYTES, length, iov),
                       length);
    if (done < length && !stream->backlog && !(stream->backlog = malloc(STREAM_WINDOW_BYTES)))
        return false;
    while (done < length) {
        size_t end = (stream->backlog_start + stream->backlog_bytes) % STREAM_WINDOW_BYTES;
        size_t run = min_u64(length - done, STREAM_WINDOW_BYTES - end);

        chain_read(chain, HEADER_BYTES + done, stream->backlog + end, run);
        stream->backlog_bytes += run;
        done += run;
    }
    return true;
}

static bool confirm_to_host(struct stream *stream)
{
    char line[sizeof("OK 4294967295\n")];
    int length = snprintf(line, sizeof(line), "OK %u\n", stream->host_port);

    return send(stream->socket.fd, line, (size_t)length, MSG_DONTWAIT | MSG_NOSIGNAL) == length;
}

/* False if the stream ends with this packet. */
static bool obey(struct stream *stream, const struct virtio_vsock_hdr *header,
                 const struct chain *chain)
{
    if (stream->state == STREAM_CALLING) {
        stream->state = STREAM_OPEN;
        return header->op == VIRTIO_VSOCK_OP_RESPONSE && confirm_to_host(stream);
    }
    switch (header->op) {
    case VIRTIO_VSOCK_OP_RW:
        return !(stream->guest_shut & VIRTIO_VSOCK_SHUTDOWN_SEND) &&
               take_data(stream, chain, header->len);
    case VIRTIO_VSOCK_OP_SHUTDOWN:
        stream->guest_shut |= header->flags & SHUT_BOTH;
        return stream->guest_shut != SHUT_BOTH;
    case VIRTIO_VSOCK_OP_CREDIT_REQUEST:
        if (!stream->owed_op)
            stream->owed_op = VIRTIO_VSOCK_OP_CREDIT_UPDATE;
        return true;
    default:
        return header->op == VIRTIO_VSOCK_OP_CREDIT_UPDATE;
    }
}

void stream_receive(struct stream *stream, const struct virtio_vsock_hdr *header,
                    const struct chain *chain)
{
    note_credit(stream, header);
    if (header->op == VIRTIO_VSOCK_OP_RST)
        stream->guest_knows = false;
    if (stream->state == STREAM_DIALLING || !obey(stream, header, chain))
        stream->state = STREAM_DRAINING;
}

static bool parse_greeting(const char *line, uint32_t *port)
{
    const char *digits = line + strlen(GREETING_VERB);
    unsigned long long number;
    char *end;

    if (strncasecmp(line, GREETING_VERB, strlen(GREETING_VERB)) != 0)
        return false;
    digits += strspn(digits, " ");
    number = strtoull(digits, &end, 10);
    *port = (uint32_t)number;
    return *digits >= '0' && *digits <= '9' && number <= UINT32_MAX && !end[strspn(end, " \r\n")];
}

/* A byte at a time, since whatever follows the line is the guest's. */
static void read_greeting(struct stream *stream)
{
    while (stream->state == STREAM_GREETING && stream->readable) {
        char *next = &stream->greeting[stream->greeting_bytes];
        ssize_t got = recv(stream->socket.fd, next, 1, MSG_DONTWAIT);

        if (got < 0 && errno == EAGAIN && !stream->hung_up) {
            stream->readable = false;
        } else if (got <= 0 || ++stream->greeting_bytes == sizeof(stream->greeting)) {
            stream->state = STREAM_CLOSED;
        } else if (*next == '\n') {
            bool valid = parse_greeting(stream->greeting, &stream->guest_port);

            stream->state = valid ? STREAM_CALLING : STREAM_CLOSED;
            stream->owed_op = VIRTIO_VSOCK_OP_REQUEST;
        }
    }
}

static void pass_on_shutdown(struct stream *stream, uint32_t bit, int how)
{
    if (stream->guest_shut & ~stream->applied_shut & bit) {
        shutdown(stream->socket.fd, how);
        stream->applied_shut |= bit;
    }
}

static bool wants_input(const struct stream *stream)
{
    return stream->state == STREAM_OPEN && !(stream->host_shut & VIRTIO_VSOCK_SHUTDOWN_SEND) &&
           !(stream->guest_shut & VIRTIO_VSOCK_SHUTDOWN_RCV);
}

static bool lacks_only_overhead(const struct stream *stream)
{
    return wants_input(stream) && stream->readable && !credit(stream) && credit_in_bytes(stream);
}

/* A guest that believes that we have credit left need not tell of what it has read. */
static void ask_for_credit(struct stream *stream)
{
    if (lacks_only_overhead(stream) && !stream->owed_op && monotonic_ns() >= stream->ask_ns) {
        uint32_t pause_ms = (uint32_t)min_u64(stream->asked_ms + 1, MAX_ASK_MS);

        stream->owed_op = VIRTIO_VSOCK_OP_CREDIT_REQUEST;
        stream->asked_ms = (uint32_t)min_u64(stream->asked_ms + pause_ms, OLD_GUEST_MS);
        stream->ask_ns = deadline_after_ms((int)pause_ms);
    }
}

void stream_advance(struct stream *stream)
{
    read_greeting(stream);
    flush_backlog(stream);
    if ((stream->state == STREAM_CALLING && stream->hung_up) ||
        (stream->state == STREAM_DRAINING && !stream->backlog_bytes))
        stream->state = STREAM_CLOSED;
    if (stream->state != STREAM_OPEN)
        return;
    pass_on_shutdown(stream, VIRTIO_VSOCK_SHUTDOWN_RCV, SHUT_RD);
    if (!stream->backlog_bytes)
        pass_on_shutdown(stream, VIRTIO_VSOCK_SHUTDOWN_SEND, SHUT_WR);
    /* The guest hears that the host has gone only after the host's last bytes. */
    if (stream->hung_up && (stream->host_shut & VIRTIO_VSOCK_SHUTDOWN_SEND ||
                            stream->guest_shut & VIRTIO_VSOCK_SHUTDOWN_RCV))
        stream->host_shut = SHUT_BOTH;
    /* Early, because Linux limits the window to its own socket's buffer, which may be small. */
    if (!stream->owed_op && stream->forwarded - stream->told_forwarded >=
                                min_u64(STREAM_WINDOW_BYTES, stream->guest_window) / 4 + 1)
        stream->owed_op = VIRTIO_VSOCK_OP_CREDIT_UPDATE;
    ask_for_credit(stream);
}

bool stream_has_packet(const struct stream *stream)
{
    if (stream->state != STREAM_CALLING && stream->state != STREAM_OPEN)
        return false;
    return stream->owed_op || stream->host_shut != stream->told_shut ||
           (wants_input(stream) && stream->readable && credit(stream));
}

static uint32_t read_data(struct stream *stream, const struct chain *chain)
{
    struct iovec iov[QUEUE_MAX_SIZE];
    struct msghdr message = {.msg_iov = iov};
    ssize_t got;

    message.msg_iovlen = chain_slice(chain, MEMORY_WRITE, HEADER_BYTES,
                                     min_u64(credit(stream), MAX_DATA_BYTES), iov);
    got = recvmsg(stream->socket.fd, &message, MSG_DONTWAIT);
    if (got > 0)
        return (uint32_t)got;
    if (got < 0 && errno == EAGAIN && !stream->hung_up)
        stream->readable = false;
    else
        stream->host_shut |= VIRTIO_VSOCK_SHUTDOWN_SEND;
    if (stream->hung_up)
        stream->host_shut = SHUT_BOTH;
    return 0;
}

bool stream_next_packet(struct stream *stream, struct virtio_vsock_hdr *header,
                        const struct chain *chain)
{
    if (stream->owed_op) {
        header->op = stream->owed_op;
        stream->owed_op = 0;
    } else if (stream->host_shut == stream->told_shut && (header->len = read_data(stream, chain))) {
        header->op = VIRTIO_VSOCK_OP_RW;
        stream->sent += header->len;
        stream->first_unread += stream->packets - stream->first_unread == STREAM_MAX_UNREAD;
        stream->ends[stream->packets++ % STREAM_MAX_UNREAD] = stream->sent;
    } else if (stream->host_shut != stream->told_shut) {
        header->op = VIRTIO_VSOCK_OP_SHUTDOWN;
        header->flags = stream->told_shut = stream->host_shut;
    } else {
        return false;
    }
    header->src_port = stream->host_port;
    header->dst_port = stream->guest_port;
    header->buf_alloc = STREAM_WINDOW_BYTES;
    header->fwd_cnt = stream->told_forwarded = stream->forwarded;
    stream->guest_knows = true;
    return true;
}

void stream_watch(struct stream *stream)
{
    uint32_t events = EPOLLHUP;

    if (stream->socket.fd < 0)
        return;
    if (!stream->owed_op && lacks_only_overhead(stream))
        virtio_serve_at(stream->device, max_u64(stream->ask_ns, 1));
    if (!stream->readable && (stream->state == STREAM_GREETING || wants_input(stream)))
        events |= EPOLLIN;
    if (!stream->writable && stream->backlog_bytes)
        events |= EPOLLOUT;
    /* A hang-up would be reported for ever, and after one no call on the socket waits. */
    if (loop_watch(stream->device->env->loop, &stream->socket, stream->hung_up ? 0 : events)) {
        stream->state = STREAM_CLOSED;
        event_signal(stream->device->doorbell.fd);
    }
}
