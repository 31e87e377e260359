/*
 * Looking host names up. The C library hands that to whatever modules the host has configured, and
 * no allow-list can foresee their system calls, so it never happens on a control thread. A filter
 * is inherited, hence one idle thread is kept from before the first; it starts a thread for each
 * lookup. All of those have the role THREAD_LOOKUP.
 */
#pragma once

#include <netdb.h>

#include "vmm/base/error.h"

/* Starts the kept thread unless the process has it. Call it before the caller is confined. */
int lookup_prepare(struct vmm_error *err);

/* Whether `host` is more than an IP address, and so needs the above in a sandboxed VM. */
bool lookup_is_needed(const char *host);

/*
 * Finds where a stream to `host` can go; freeaddrinfo() frees `*list`. It gives up with -EINTR when
 * `wake_fd`, which may be -1, becomes readable.
 */
int lookup_host(const char *host, uint16_t port, int wake_fd, struct addrinfo **list,
                struct vmm_error *err);
