/* io_uring's operations bypass seccomp, so every ring is made here. */
#pragma once

#include <liburing.h>

#include "vmm/base/error.h"

#define RING_MAX_OPERATIONS 8

/* A ring that can do only these IORING_OP_*. False if the host does not allow one. */
bool ring_open(struct io_uring *ring, unsigned entries, const uint8_t *operations, size_t count);
