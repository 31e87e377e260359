/*
 * Streams do not outlive a save, since their host ends stay behind. A loaded device first sends a
 * transport reset, so that readers in the guest get an error and not a clean end. Linux handles
 * that apart from packets and would apply it to newer streams too, so nothing is delivered until
 * the driver has given the event's buffer back. Then each old stream gets a reset packet, which
 * also ends those that were still connecting.
 */
#include "devices/vsock/vsock.h"

#include <linux/virtio_ids.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "devices/vsock/stream.h"
#include "vmm/base/file.h"
#include "vmm/base/util.h"

#define HEADER_BYTES sizeof(struct virtio_vsock_hdr)
#define HOST_CID     2
#define MAX_STREAMS  512
/* Every stream can become a reset, so together they stay within this. */
#define MAX_RESETS (2 * MAX_STREAMS)

#define HOST_PORT_BASE   (1u << 30) /* for the host's connections; as many again follow */
#define EVENT_TIMEOUT_MS 10000      /* for a driver that never gives event buffers back */
#define ACCEPT_RETRY_MS  100
#define DIAL_RETRY_MS    10

enum {
    RX,
    TX,
    EVENTS,
    QUEUES
};

enum notice {
    NOTICE_NONE,
    NOTICE_OWED,
    NOTICE_SENT
};

struct ports {
    uint32_t guest, host;
};

struct vsock {
    struct virtio virtio;
    struct virtio_vsock_config config;
    struct loop_watch listener; /* its fd is -1 without a path, or while that is given up */
    struct stat listener_file;
    bool callers_waiting;
    uint64_t dial_ns; /* when to try full backlogs again */

    struct stream *streams[MAX_STREAMS];
    unsigned stream_count, turn;
    uint32_t calls; /* saved, so that a new stream never has an old one's ports */
    struct ports resets[MAX_RESETS];
    uint32_t reset_count;

    uint32_t notice;      /* of the transport reset */
    uint16_t event_count; /* buffers that the driver had given when that was sent */
    uint64_t notice_deadline_ns;
};

static struct vsock *vsock_of(struct virtio *device)
{
    return CONTAINER_OF(device, struct vsock, virtio);
}

static bool can_reply(const struct vsock *vsock)
{
    return vsock->stream_count + vsock->reset_count < MAX_RESETS;
}

static bool has_room(const struct vsock *vsock)
{
    return vsock->stream_count < MAX_STREAMS && can_reply(vsock);
}

static struct stream *add_stream(struct vsock *vsock, int fd, uint32_t host_port)
{
    struct stream *stream = stream_create(&vsock->virtio, fd, host_port);

    if (stream)
        vsock->streams[vsock->stream_count++] = stream;
    return stream;
}

static struct stream *find_stream(const struct vsock *vsock, struct ports ports)
{
    for (unsigned i = 0; i < vsock->stream_count; i++) {
        struct stream *stream = vsock->streams[i];

        if (stream->guest_port == ports.guest && stream->host_port == ports.host &&
            stream->guest_knows)
            return stream;
    }
    return NULL;
}

static int add_caller(struct vsock *vsock, int fd)
{
    return add_stream(vsock, fd, HOST_PORT_BASE + vsock->calls++ % HOST_PORT_BASE) ? 0 : -ENOMEM;
}

int vsock_adopt(struct virtio *device, int fd)
{
    struct vsock *vsock = vsock_of(device);

    if (!virtio_driven(device) || !has_room(vsock)) {
        close_fd(&fd);
        return virtio_driven(device) ? -EAGAIN : -ECONNREFUSED;
    }
    event_signal(device->doorbell.fd);
    return add_caller(vsock, fd);
}

static void accept_callers(struct vsock *vsock)
{
    while (vsock->callers_waiting && vsock->listener.fd >= 0 && has_room(vsock)) {
        int fd = accept4(vsock->listener.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

        if (fd >= 0) {
            add_caller(vsock, fd);
        } else if (errno == EAGAIN) {
            vsock->callers_waiting = false;
        } else {
            virtio_host_error(&vsock->virtio, "accept a connection", errno);
            virtio_serve_at(&vsock->virtio, deadline_after_ms(ACCEPT_RETRY_MS));
            return;
        }
    }
}

/* Returns a socket, or -EAGAIN while the listener's backlog is full, or a refusal. */
static int dial_host(struct vsock *vsock, uint32_t port, bool room)
{
    char path[PATH_MAX + sizeof("_4294967295")];
    struct vmm_error error;
    int fd;

    snprintf(path, sizeof(path), "%s_%u", vsock->virtio.spec->path, port);
    fd = room ? unix_connect(path, SOCK_NONBLOCK, &error)
              : error_set(&error, EMFILE, "it has too many already");
    /* That nobody listens is an answer, and the guest has it. */
    if (fd < 0 && fd != -ENOENT && fd != -ECONNREFUSED && fd != -EAGAIN)
        log_limited(vsock->virtio.env->log, &vsock->virtio.log_limit,
                    "the guest's vsock connection was refused: %s", error.message);
    return fd;
}

static bool call_host(struct vsock *vsock, const struct virtio_vsock_hdr *request)
{
    int fd =
        *vsock->virtio.spec->path ? dial_host(vsock, request->dst_port, has_room(vsock)) : -ENOENT;
    struct stream *stream =
        fd < 0 && fd != -EAGAIN ? NULL : add_stream(vsock, fd < 0 ? -1 : fd, request->dst_port);

    if (stream)
        stream_accept(stream, request);
    return stream;
}

/* No event tells of room in a backlog. It is for the guest to give up. */
static void dial_again(struct vsock *vsock)
{
    bool due = monotonic_ns() >= vsock->dial_ns;

    if (due)
        vsock->dial_ns = deadline_after_ms(DIAL_RETRY_MS);
    for (unsigned i = 0; i < vsock->stream_count; i++) {
        struct stream *stream = vsock->streams[i];

        if (stream->state != STREAM_DIALLING)
            continue;

        int fd = due ? dial_host(vsock, stream->host_port, true) : -EAGAIN;

        if (fd == -EAGAIN)
            virtio_serve_at(&vsock->virtio, vsock->dial_ns);
        else
            stream->state = fd < 0 ? STREAM_CLOSED : STREAM_OPEN;
        if (fd >= 0)
            stream->socket.fd = fd;
    }
}

static void route(struct vsock *vsock, const struct virtio_vsock_hdr *header,
                  const struct chain *chain)
{
    struct ports ports = {header->src_port, header->dst_port};
    bool is_stream = header->type == VIRTIO_VSOCK_TYPE_STREAM;
    struct stream *stream = is_stream ? find_stream(vsock, ports) : NULL;

    if (header->src_cid != vsock->config.guest_cid || header->dst_cid != HOST_CID)
        return;
    if (stream && stream->state <= STREAM_OPEN)
        stream_receive(stream, header, chain);
    else if (header->op != VIRTIO_VSOCK_OP_RST &&
             !(is_stream && header->op == VIRTIO_VSOCK_OP_REQUEST && !stream &&
               call_host(vsock, header)))
        vsock->resets[vsock->reset_count++] = ports;
}

static void transmit(struct vsock *vsock)
{
    struct queue *queue = &vsock->virtio.queues[TX];
    struct virtio_vsock_hdr header;
    struct chain chain;

    while (can_reply(vsock) && queue_pending(queue) && queue_pop(queue, &chain)) {
        if (chain_read(&chain, 0, &header, HEADER_BYTES) < HEADER_BYTES ||
            header.len > chain.bytes[MEMORY_READ] - HEADER_BYTES) {
            queue_fail(queue, "a packet is cut short");
        } else {
            route(vsock, &header, &chain);
            virtio_account(&vsock->virtio, 0, DIRECTION_OUT, header.len);
        }
        queue_finish(queue, &chain, 0);
    }
}

/* Lets each stream work on its socket, and resets and frees those that have ended. */
static void advance_streams(struct vsock *vsock)
{
    for (unsigned i = vsock->stream_count; i--;) {
        struct stream *stream = vsock->streams[i];

        stream_advance(stream);
        if (stream->state < STREAM_DRAINING)
            continue;
        /* A draining stream counts twice for now, so its reset may have to wait for room. */
        if (stream->guest_knows && (stream->state == STREAM_CLOSED || can_reply(vsock))) {
            vsock->resets[vsock->reset_count++] =
                (struct ports){stream->guest_port, stream->host_port};
            stream->guest_knows = false;
        }
        if (stream->state == STREAM_CLOSED) {
            stream_destroy(stream);
            vsock->streams[i] = vsock->streams[--vsock->stream_count];
        }
    }
}

/* Streams take turns, a packet each. */
static struct stream *next_sender(struct vsock *vsock)
{
    for (unsigned i = 0; i < vsock->stream_count; i++) {
        vsock->turn = (vsock->turn + 1) % vsock->stream_count;
        if (stream_has_packet(vsock->streams[vsock->turn]))
            return vsock->streams[vsock->turn];
    }
    return NULL;
}

static void receive(struct vsock *vsock)
{
    struct queue *queue = &vsock->virtio.queues[RX];
    struct stream *stream = NULL;
    struct chain chain;

    /* Resets go first, in case a new stream has the ports of one. */
    while ((vsock->reset_count || (stream = next_sender(vsock))) && queue_pending(queue) &&
           queue_pop(queue, &chain)) {
        struct virtio_vsock_hdr header = {.src_cid = HOST_CID,
                                          .dst_cid = vsock->config.guest_cid,
                                          .type = VIRTIO_VSOCK_TYPE_STREAM};

        if (chain.bytes[MEMORY_WRITE] <= HEADER_BYTES) {
            queue_fail(queue, "a receive buffer has no room for data");
        } else if (vsock->reset_count) {
            header.op = VIRTIO_VSOCK_OP_RST;
            header.dst_port = vsock->resets[--vsock->reset_count].guest;
            header.src_port = vsock->resets[vsock->reset_count].host;
        } else {
            stream_next_packet(stream, &header, &chain);
        }
        if (!header.op) {
            chain_release(queue, &chain);
            queue_rewind(queue, 1, 0);
            continue;
        }
        chain_write(&chain, 0, &header, HEADER_BYTES);
        queue_finish(queue, &chain, HEADER_BYTES + header.len);
        virtio_account(&vsock->virtio, 0, DIRECTION_IN, header.len);
    }
}

/* Returns whether packets may be delivered. */
static bool give_notice(struct vsock *vsock)
{
    struct virtio_vsock_event event = {VIRTIO_VSOCK_EVENT_TRANSPORT_RESET};
    struct queue *queue = &vsock->virtio.queues[EVENTS];
    struct chain chain;

    if (vsock->notice == NOTICE_OWED) {
        vsock->notice = NOTICE_NONE;
        if (queue_pop(queue, &chain)) {
            queue_finish(queue, &chain, chain_write(&chain, 0, &event, sizeof(event)));
            vsock->event_count = queue_listen(queue);
            vsock->notice = NOTICE_SENT;
        } else if (queue->waiting) {
            vsock->notice = NOTICE_OWED;
            return false;
        }
    }
    if (vsock->notice == NOTICE_NONE)
        return true;
    if (!vsock->notice_deadline_ns)
        vsock->notice_deadline_ns = deadline_after_ms(EVENT_TIMEOUT_MS);
    if (queue_listen(queue) != vsock->event_count || monotonic_ns() >= vsock->notice_deadline_ns)
        vsock->notice = NOTICE_NONE;
    else
        virtio_serve_at(&vsock->virtio, vsock->notice_deadline_ns);
    return vsock->notice == NOTICE_NONE;
}

static void serve(struct virtio *device)
{
    struct vsock *vsock = vsock_of(device);
    bool was_full, was_stuck;

    accept_callers(vsock);
    was_full = !has_room(vsock);
    transmit(vsock);
    was_stuck = !can_reply(vsock);
    dial_again(vsock);
    advance_streams(vsock);
    was_stuck |= !can_reply(vsock);
    if (give_notice(vsock))
        receive(vsock);
    device->queues[TX].look_again |=
        (was_stuck && can_reply(vsock)) || (was_full && has_room(vsock));
    for (unsigned i = 0; i < vsock->stream_count; i++)
        stream_watch(vsock->streams[i]);
    if (vsock->listener.fd >= 0)
        loop_watch(device->env->loop, &vsock->listener, vsock->callers_waiting ? 0 : EPOLLIN);
}

static void listener_ready(void *opaque, uint32_t events)
{
    struct vsock *vsock = opaque;

    (void)events;
    vsock->callers_waiting = true;
    virtio_serve(&vsock->virtio);
}

static void idle(struct virtio *device)
{
    struct vsock *vsock = vsock_of(device);

    vsock->notice_deadline_ns = 0; /* a pause does not count against the driver */
    loop_watch(device->env->loop, &vsock->listener, 0);
    for (unsigned i = 0; i < vsock->stream_count; i++)
        loop_watch(device->env->loop, &vsock->streams[i]->socket, 0);
}

/* The host gets as much of the guest's last data as its sockets have room for. */
void vsock_hang_up(struct virtio *device)
{
    struct vsock *vsock = vsock_of(device);

    while (vsock->stream_count) {
        struct stream *stream = vsock->streams[--vsock->stream_count];

        stream->writable = true;
        stream_advance(stream);
        stream_destroy(stream);
    }
    vsock->reset_count = 0;
    vsock->notice = NOTICE_NONE;
}

static void code_ports(struct codec *codec, struct ports *ports)
{
    codec_u32(codec, &ports->guest);
    codec_u32(codec, &ports->host);
}

/* Saving changes nothing, since the guest may carry on here with its streams intact. */
static void code(struct virtio *device, struct codec *codec)
{
    struct vsock *vsock = vsock_of(device);
    struct ports open[MAX_STREAMS];
    uint32_t open_count = 0, notice = vsock->notice, reset_count;

    for (unsigned i = 0; i < vsock->stream_count; i++)
        if (vsock->streams[i]->guest_knows)
            open[open_count++] =
                (struct ports){vsock->streams[i]->guest_port, vsock->streams[i]->host_port};
    /* While a notice is on its way, no stream can have opened in the guest. */
    if (open_count && notice == NOTICE_NONE)
        notice = NOTICE_OWED;
    reset_count = vsock->reset_count + open_count;

    codec_u32(codec, &vsock->calls);
    codec_count(codec, &notice, NOTICE_SENT);
    codec_u16(codec, &vsock->event_count);
    codec_count(codec, &reset_count, MAX_RESETS);
    if (codec->reading) {
        vsock->notice = notice;
        vsock->reset_count = reset_count;
    }
    for (uint32_t i = 0; i < vsock->reset_count; i++)
        code_ports(codec, &vsock->resets[i]);
    for (uint32_t i = 0; i < open_count; i++)
        code_ports(codec, &open[i]);
}

static int claim(struct virtio *device, struct vmm_error *err)
{
    struct vsock *vsock = vsock_of(device);

    if (vsock->listener.fd >= 0 || !*device->spec->path)
        return 0;
    vsock->listener.fd = unix_listen(device->spec->path, err);
    if (vsock->listener.fd < 0)
        return vsock->listener.fd;
    lstat(device->spec->path, &vsock->listener_file);
    return 0;
}

static void vsock_close(struct virtio *device)
{
    struct vsock *vsock = vsock_of(device);
    struct stat file;

    /* Someone may have removed the socket and put their own there. */
    if (vsock->listener.fd >= 0 && lstat(device->spec->path, &file) == 0 &&
        file.st_dev == vsock->listener_file.st_dev && file.st_ino == vsock->listener_file.st_ino)
        unlink(device->spec->path);
    close_fd(&vsock->listener.fd);
}

static int release(struct virtio *device, struct vmm_error *err)
{
    (void)err;
    vsock_close(device);
    return 0;
}

static int vsock_open(struct virtio *device, struct vmm_error *err)
{
    struct vsock *vsock = vsock_of(device);
    int ret;

    vsock->listener = (struct loop_watch){.fd = -1, .ready = listener_ready, .opaque = vsock};
    vsock->config.guest_cid = device->spec->vsock_cid;
    device->config = &vsock->config;
    device->config_bytes = sizeof(vsock->config);
    ret = claim(device, err);
    /* A source on this host gives the path up with its disks, and it is claimed then. */
    return ret == -EADDRINUSE && device->spec->saved ? 0 : ret;
}

const struct virtio_type vsock_type = {
    .id = VIRTIO_ID_VSOCK,
    .queue_count = QUEUES,
    .size = sizeof(struct vsock),
    .open = vsock_open,
    .close = vsock_close,
    .claim = claim,
    .release = release,
    .code = code,
    .serve = serve,
    .idle = idle,
    .reset = vsock_hang_up,
};
