/*
 * The target's listening socket, and the connections that have yet to say HELLO. Nothing here
 * waits, so a stranger can stall nobody. One control thread at a time.
 */
#pragma once

#include <poll.h>

#include "vmm/base/log.h"
#include "vmm/migrate/address.h"
#include "vmm/migrate/wire.h"

/* When there are more, the one that has waited longest is dropped. */
#define LISTENER_MAX_WAITING 64
#define LISTENER_MAX_FDS     (LISTENER_MAX_WAITING + 1)

struct listener;

/* Completes `address`. `key` may be NULL, and must outlive the listener and its links. */
int listener_create(struct address *address, struct tls_key *key, const struct log *log,
                    struct listener **listener, struct vmm_error *err);

/* Also removes a Unix socket's file. NULL is allowed. */
void listener_destroy(struct listener *listener);

/* Says what to poll for, and returns how many entries that takes. */
size_t listener_watch(struct listener *listener, struct pollfd fds[LISTENER_MAX_FDS]);

/* After the poll: returns a connection that has said HELLO, or NULL once there are no more. */
struct link *listener_take(struct listener *listener, struct pollfd *fds, struct message *hello);
