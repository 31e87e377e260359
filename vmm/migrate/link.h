/*
 * One connection, as a stream of bytes that may be encrypted. One thread may read while another
 * writes. A call that waits fails after `timeout_ms` without progress, or with -EINTR once
 * `wake_fd` is readable. After a failure the stream is out of step, and only fit to be closed.
 */
#pragma once

#include <stdatomic.h>

#include "vmm/migrate/tls.h"

struct link {
    int fd;
    int wake_fd;    /* not its own; may be -1 */
    int timeout_ms; /* -1 for none */
    struct tls *tls;
    int pipe[2];                                /* for sending without a copy, or -1 */
    _Atomic uint64_t *bytes;                    /* if set, counts both directions */
    bool remote;                                /* TCP to another host, and prepared for pages */
    uint64_t flight_bytes, drain_bytes_per_sec; /* see link_limit_flight() */

    /* For wire.c. */
    uint64_t frames_sent, frames_received;
    uint8_t *body; /* of the latest message with a blob */
};

/* Takes `fd`, a connected non-blocking socket, even if it fails. `key` may be NULL. */
int link_create(int fd, struct tls_key *key, bool server, struct link **link,
                struct vmm_error *err);

/* Sets `*link`, which may be NULL already, to NULL. */
void link_close(struct link **link);

/* Control. Fits a link for sending pages, as far as the host allows. */
void link_prepare_for_pages(struct link *link);

/*
 * The writer. Keeps little more unacknowledged than the path holds at this rate, so that the queue
 * at its bottleneck stays short for other connections. 0 lifts the limit.
 */
void link_limit_flight(struct link *link, uint64_t bytes_per_sec);

/* Does as much of the TLS handshake as it can: 0, -EAGAIN until there is input, or a failure. */
int link_handshake(struct link *link, struct vmm_error *err);

/* Whether there is input that polling `fd` would not show. */
bool link_buffered(const struct link *link);

int link_await_input(struct link *link, int timeout_ms, struct vmm_error *err);

/* Never waits. Returns how many bytes it read, -EAGAIN, or a failure such as the stream's end. */
ssize_t link_read_some(struct link *link, void *buffer, size_t length, struct vmm_error *err);

int link_read(struct link *link, void *buffer, size_t length, struct vmm_error *err);

/*
 * Sends all the parts, and changes the array. With `lend`, all but the first may go by reference,
 * and the peer then gets what they hold at the time when it reads them.
 */
int link_write(struct link *link, struct iovec *parts, size_t count, bool lend,
               struct vmm_error *err);

/* Whether the peer runs on this host as this user, with no TLS between. Only then do these work: */
bool link_is_to_own_user(const struct link *link);
int link_send_fd(struct link *link, int fd, struct vmm_error *err);
int link_receive_fd(struct link *link, int *fd, struct vmm_error *err);
