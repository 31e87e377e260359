#include "vmm/migrate/link.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/common/unix_socket.h"
#include "vmm/migrate/address.h"

#define PIPE_BYTES        (1 << 20)
#define UNIX_BUFFER_BYTES (2 << 20)

/* Below this, copying costs less than the two further system calls. */
#define MIN_LENT_BYTES (64 * KIB)

/* A limited link keeps this long a backlog beyond what the path holds, and at least so much. */
#define BACKLOG_NS       (NS_PER_MS / 2)
#define MIN_FLIGHT_BYTES (32 * KIB)
#define MIN_NAP_NS       (50 * NS_PER_US)
#define MAX_NAP_NS       (10 * NS_PER_MS)

/* Always built in, and it does not pace. On loopback, pacing timers would double the CPU time. */
#define LOCAL_CONGESTION_CONTROL "reno"

int link_create(int fd, struct tls_key *key, bool server, struct link **out, struct vmm_error *err)
{
    struct link *link = malloc(sizeof(*link));
    int ret;

    if (!link) {
        close(fd);
        return error_no_memory(err);
    }
    *link = (struct link){.fd = fd, .wake_fd = -1, .pipe = {-1, -1}};
    /* A Unix socket refuses it, and has no need of it. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    ret = key ? tls_create(key, server, fd, &link->tls, err) : 0;
    if (ret)
        link_close(&link);
    *out = link;
    return ret;
}

static void close_pipe(struct link *link)
{
    close_fd(&link->pipe[0]);
    close_fd(&link->pipe[1]);
}

void link_close(struct link **link)
{
    if (!*link)
        return;
    tls_destroy((*link)->tls);
    close_pipe(*link);
    close((*link)->fd);
    free((*link)->body);
    free(*link);
    *link = NULL;
}

void link_prepare_for_pages(struct link *link)
{
    int domain = 0;

    /* TCP sizes its buffer by itself, unless it is told a size. */
    getsockopt(link->fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof(domain)});
    if (domain == AF_UNIX)
        setsockopt(link->fd, SOL_SOCKET, SO_SNDBUF, &(int){UNIX_BUFFER_BYTES}, sizeof(int));
    else if (socket_is_local(link->fd))
        setsockopt(link->fd, IPPROTO_TCP, TCP_CONGESTION, LOCAL_CONGESTION_CONTROL,
                   strlen(LOCAL_CONGESTION_CONTROL));
    else
        link->remote = true;
    if (!link->tls && !pipe2(link->pipe, O_CLOEXEC | O_NONBLOCK))
        fcntl(link->pipe[1], F_SETPIPE_SZ, PIPE_BYTES);
}

/* Twice the round trip lets the rate double from one call to the next, if the path allows. */
void link_limit_flight(struct link *link, uint64_t bytes_per_sec)
{
    struct tcp_info info = {0};

    link->flight_bytes = 0;
    if (!bytes_per_sec || !link->remote ||
        getsockopt(link->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}))
        return;

    double seconds = (2.0 * info.tcpi_min_rtt * NS_PER_US + BACKLOG_NS) / NS_PER_SEC;

    link->flight_bytes = max_u64((uint64_t)(seconds * (double)bytes_per_sec), MIN_FLIGHT_BYTES);
    link->drain_bytes_per_sec = bytes_per_sec;
}

static int await(struct link *link, short events, int timeout_ms, struct vmm_error *err)
{
    struct pollfd fds[] = {{.fd = link->fd, .events = events},
                           {.fd = link->wake_fd, .events = POLLIN}};
    int ready = poll(fds, ARRAY_SIZE(fds), timeout_ms);

    if (ready < 0)
        return errno == EINTR ? 0 : error_errno(err, "cannot wait for the connection");
    if (fds[1].revents)
        return error_set(err, EINTR, "the connection was given up");
    return ready ? 0 : error_set(err, ETIMEDOUT, "the link was silent for %d ms", timeout_ms);
}

bool link_buffered(const struct link *link)
{
    return link->tls && tls_buffered(link->tls);
}

int link_await_input(struct link *link, int timeout_ms, struct vmm_error *err)
{
    return link_buffered(link) ? 0 : await(link, POLLIN, timeout_ms, err);
}

static void count_bytes(struct link *link, ssize_t bytes)
{
    if (link->bytes)
        atomic_fetch_add_explicit(link->bytes, (uint64_t)bytes, memory_order_relaxed);
}

static int error_closed(struct vmm_error *err)
{
    return error_set(err, ECONNRESET, "the connection was closed");
}

static int error_transfer(struct vmm_error *err)
{
    return errno == EPIPE || errno == ECONNRESET ? error_closed(err)
                                                 : error_errno(err, "the connection failed");
}

ssize_t link_read_some(struct link *link, void *buffer, size_t length, struct vmm_error *err)
{
    ssize_t got;

    if (link->tls) {
        got = tls_read(link->tls, buffer, length, err);
    } else {
        got = recv(link->fd, buffer, length, MSG_DONTWAIT);
        if (got < 0)
            got = errno == EAGAIN || errno == EINTR ? -EAGAIN : error_transfer(err);
    }
    if (got > 0)
        count_bytes(link, got);
    return got ? got : error_closed(err);
}

int link_read(struct link *link, void *buffer, size_t length, struct vmm_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = link_read_some(link, (uint8_t *)buffer + done, length - done, err);

        if (got == -EAGAIN)
            got = await(link, POLLIN, link->timeout_ms, err);
        if (got < 0)
            return (int)got;
        done += (size_t)got;
    }
    return 0;
}

/* What is left to send. */
struct parts {
    struct iovec *next;
    size_t count;
};

static void advance(struct parts *parts, size_t bytes)
{
    for (; parts->count && bytes >= parts->next->iov_len; parts->next++, parts->count--)
        bytes -= parts->next->iov_len;
    if (parts->count) {
        parts->next->iov_base = (uint8_t *)parts->next->iov_base + bytes;
        parts->next->iov_len -= bytes;
    }
}

/* Follows a call that sent to the socket, and returns how far it got or a failure. */
static ssize_t after_send(struct link *link, ssize_t sent, struct vmm_error *err)
{
    if (sent < 0)
        return errno == EAGAIN || errno == EINTR ? await(link, POLLOUT, link->timeout_ms, err)
                                                 : error_transfer(err);
    count_bytes(link, sent);
    return sent;
}

/*
 * Returns how much may be sent now, or a failure. No event tells of acknowledgements, so it
 * naps.
 */
static ssize_t await_room(struct link *link, struct vmm_error *err)
{
    struct pollfd fds[] = {{.fd = link->fd}, {.fd = link->wake_fd, .events = POLLIN}};
    uint64_t deadline_ns = link->flight_bytes ? deadline_after_ms(link->timeout_ms) : 0;
    int queued;

    if (!link->flight_bytes)
        return SSIZE_MAX;
    while (!ioctl(link->fd, SIOCOUTQ, &queued) && (uint64_t)queued > link->flight_bytes) {
        uint64_t nap_ns =
            ((uint64_t)queued - link->flight_bytes) * NS_PER_SEC / link->drain_bytes_per_sec;
        struct timespec nap = {.tv_nsec = (long)min_u64(nap_ns + MIN_NAP_NS, MAX_NAP_NS)};

        if (ppoll(fds, ARRAY_SIZE(fds), &nap, NULL) > 0)
            return error_closed(err);
        if (monotonic_ns() >= deadline_ns)
            return error_set(err, ETIMEDOUT, "the link was silent for %d ms", link->timeout_ms);
    }
    return (ssize_t)link->flight_bytes;
}

/* Sends at most `room` bytes with one system call. */
static ssize_t send_once(struct link *link, struct parts parts, size_t room, int flags)
{
    struct iovec head = {parts.next->iov_base, room};
    struct msghdr message = {.msg_iov = parts.next};

    while (message.msg_iovlen < min_u64(parts.count, IOV_MAX) &&
           parts.next[message.msg_iovlen].iov_len <= room)
        room -= parts.next[message.msg_iovlen++].iov_len;
    if (!message.msg_iovlen)
        message = (struct msghdr){.msg_iov = &head, .msg_iovlen = 1};
    return sendmsg(link->fd, &message, flags | MSG_DONTWAIT | MSG_NOSIGNAL);
}

static int send_copies(struct link *link, struct parts parts, int flags, struct vmm_error *err)
{
    for (advance(&parts, 0); parts.count;) {
        ssize_t sent = await_room(link, err);

        if (sent > 0)
            sent = after_send(link, send_once(link, parts, (size_t)sent, flags), err);
        if (sent < 0)
            return (int)sent;
        advance(&parts, (size_t)sent);
    }
    return 0;
}

static int drain_pipe(struct link *link, size_t bytes, struct vmm_error *err)
{
    while (bytes) {
        ssize_t sent = await_room(link, err);

        if (sent > 0)
            sent = after_send(link,
                              splice(link->pipe[0], NULL, link->fd, NULL,
                                     min_u64(bytes, (uint64_t)sent), SPLICE_F_NONBLOCK),
                              err);
        if (sent < 0)
            return (int)sent;
        bytes -= (size_t)sent;
    }
    return 0;
}

static int send_references(struct link *link, struct parts parts, struct vmm_error *err)
{
    int ret = 0;

    while (!ret && parts.count) {
        ssize_t lent =
            vmsplice(link->pipe[1], parts.next, min_u64(parts.count, IOV_MAX), SPLICE_F_NONBLOCK);

        if (lent <= 0) {
            close_pipe(link);
            return send_copies(link, parts, 0, err);
        }
        advance(&parts, (size_t)lent);
        ret = drain_pipe(link, (size_t)lent, err);
    }
    return ret;
}

static int flush_records(struct link *link, struct vmm_error *err)
{
    struct iovec output = tls_take_output(link->tls);

    return send_copies(link, (struct parts){&output, 1}, 0, err);
}

static int send_encrypted(struct link *link, struct parts parts, struct vmm_error *err)
{
    for (advance(&parts, 0); parts.count;) {
        ssize_t taken = tls_write(link->tls, parts.next->iov_base, parts.next->iov_len, err);

        if (!taken)
            taken = flush_records(link, err);
        if (taken < 0)
            return (int)taken;
        advance(&parts, (size_t)taken);
    }
    return flush_records(link, err);
}

int link_write(struct link *link, struct iovec *parts, size_t count, bool lend,
               struct vmm_error *err)
{
    size_t lent_bytes = 0;
    int ret;

    if (link->tls)
        return send_encrypted(link, (struct parts){parts, count}, err);
    for (size_t i = 1; lend && link->pipe[0] >= 0 && i < count; i++)
        lent_bytes += parts[i].iov_len;
    if (lent_bytes < MIN_LENT_BYTES)
        return send_copies(link, (struct parts){parts, count}, 0, err);
    ret = send_copies(link, (struct parts){parts, 1}, MSG_MORE, err);
    return ret ? ret : send_references(link, (struct parts){parts + 1, count - 1}, err);
}

int link_handshake(struct link *link, struct vmm_error *err)
{
    if (!link->tls)
        return 0;

    int ret = tls_handshake(link->tls, err);

    if (ret && ret != -EAGAIN)
        return ret;

    int flushed = flush_records(link, err);

    return flushed ? flushed : ret;
}

/* Over TCP the user is given as -1. */
bool link_is_to_own_user(const struct link *link)
{
    struct ucred peer;

    return !link->tls &&
           !getsockopt(link->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}) &&
           peer.pid && peer.uid == geteuid();
}

int link_send_fd(struct link *link, int fd, struct vmm_error *err)
{
    return socket_send_fd(link->fd, "", 1, fd) < 0 ? error_transfer(err) : 0;
}

int link_receive_fd(struct link *link, int *fd, struct vmm_error *err)
{
    int ret = link_await_input(link, link->timeout_ms, err);

    *fd = -1;
    if (!ret)
        socket_receive_fd(link->fd, &(char){0}, 1, fd);
    return ret || *fd >= 0 ? ret : error_set(err, EPROTO, "the source's memory did not arrive");
}
