/* "unix:PATH" and "tcp:HOST:PORT": parsing, listening and connecting. Control threads only. */
#pragma once

#include <sys/socket.h>

#include "vmm/base/error.h"

#define ADDRESS_MAX_BYTES 288

struct address {
    char text[ADDRESS_MAX_BYTES];
    bool tcp;
    char name[256]; /* the path or the host */
    uint16_t port;
    /* Where the first connection went, so that the rest of a session reach the same host. */
    struct sockaddr_storage resolved;
    socklen_t resolved_bytes;
};

int address_parse(const char *text, struct address *address, struct vmm_error *err);

/* Returns a non-blocking socket or a negative errno. TCP port 0 is replaced by the one chosen. */
int address_listen(struct address *address, struct vmm_error *err);

/* The same for a connection. It gives up with -EINTR when `wake_fd` becomes readable. */
int address_connect(struct address *address, int wake_fd, int timeout_ms, struct vmm_error *err);

/* Whether the other end of a connected socket is on this host. */
bool socket_is_local(int fd);
