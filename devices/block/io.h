/*
 * Disk I/O that never blocks the event loop: io_uring or, where that is forbidden, a thread that
 * makes plain system calls. Apart from creating and destroying, one thread uses it.
 */
#pragma once

#include <sys/uio.h>

#include "vmm/base/thread.h"

#define IO_MAX_IN_FLIGHT 256

enum io_kind {
    IO_READ,
    IO_WRITE,
    IO_SYNC,
    IO_ALLOCATE
};

/* The caller's, and untouched by it from io_queue() until io_take() gives it back. */
struct io_operation {
    enum io_kind kind;
    int fd;
    int flags; /* fallocate()'s mode */
    uint64_t offset, length;
    uint64_t shift; /* added to `offset`, for the place in the file */
    struct iovec *iov;
    unsigned iov_count;
    int64_t result; /* bytes, perhaps fewer than asked, or a negative errno */
    struct io_operation *next;
};

struct io_list {
    struct io_operation *first, *last;
};

void io_list_append(struct io_list *list, struct io_operation *operation);
struct io_operation *io_list_take(struct io_list *list);

struct io;

/* After a failure, destroy whatever `*io` is. */
int io_create(bool plain, const struct spawner *spawner, struct io **io, struct vmm_error *err);
/* The same with a thread that has `perform` give each operation's result. */
int io_create_thread(int64_t (*perform)(void *opaque, struct io_operation *operation), void *opaque,
                     const struct spawner *spawner, struct io **io, struct vmm_error *err);
void io_destroy(struct io *io);

/* Readable while io_take() may have something. */
int io_fd(const struct io *io);

void io_queue(struct io *io, struct io_operation *operation);

/* Starts what has been queued. False if the kernel is short of memory: try again later. */
bool io_submit(struct io *io);

/* A finished operation, or NULL. */
struct io_operation *io_take(struct io *io);
