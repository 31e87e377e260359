#include "devices/block/io.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "vmm/base/ring.h"
#include "vmm/base/util.h"

struct io {
    bool has_ring;
    struct io_uring ring;

    /* Without a ring. */
    struct thread worker;
    int64_t (*perform)(void *opaque, struct io_operation *operation);
    void *opaque;
    pthread_mutex_t lock;
    pthread_cond_t work;
    struct io_list waiting, finished;
    bool stopping;
    int finished_fd;
};

void io_list_append(struct io_list *list, struct io_operation *operation)
{
    operation->next = NULL;
    *(list->first ? &list->last->next : &list->first) = operation;
    list->last = operation;
}

struct io_operation *io_list_take(struct io_list *list)
{
    struct io_operation *operation = list->first;

    if (operation)
        list->first = operation->next;
    return operation;
}

static ssize_t call(const struct io_operation *op)
{
    switch (op->kind) {
    case IO_READ:
        return preadv(op->fd, op->iov, (int)op->iov_count, (off_t)(op->offset + op->shift));
    case IO_WRITE:
        return pwritev(op->fd, op->iov, (int)op->iov_count, (off_t)(op->offset + op->shift));
    case IO_SYNC:
        return fdatasync(op->fd);
    default:
        return fallocate(op->fd, op->flags, (off_t)(op->offset + op->shift), (off_t)op->length);
    }
}

static int64_t perform_plainly(void *unused, struct io_operation *operation)
{
    ssize_t result = call(operation);

    (void)unused;
    return result < 0 ? -errno : result;
}

static void work(void *opaque)
{
    struct io *io = opaque;

    pthread_mutex_lock(&io->lock);
    while (!io->stopping) {
        struct io_operation *operation = io_list_take(&io->waiting);

        if (!operation) {
            pthread_cond_wait(&io->work, &io->lock);
            continue;
        }
        pthread_mutex_unlock(&io->lock);
        operation->result = io->perform(io->opaque, operation);
        pthread_mutex_lock(&io->lock);
        if (!io->finished.first)
            event_signal(io->finished_fd);
        io_list_append(&io->finished, operation);
    }
    pthread_mutex_unlock(&io->lock);
}

static bool open_ring(struct io_uring *ring)
{
    static const uint8_t only[] = {IORING_OP_READV, IORING_OP_WRITEV, IORING_OP_FSYNC,
                                   IORING_OP_FALLOCATE};

    return ring_open(ring, IO_MAX_IN_FLIGHT, only, ARRAY_SIZE(only));
}

int io_create_thread(int64_t (*perform)(void *opaque, struct io_operation *operation), void *opaque,
                     const struct spawner *spawner, struct io **out, struct vmm_error *err)
{
    struct io *io = *out = calloc(1, sizeof(*io));

    if (!io)
        return error_no_memory(err);
    io->perform = perform;
    io->opaque = opaque;
    pthread_mutex_init(&io->lock, NULL);
    pthread_cond_init(&io->work, NULL);
    io->finished_fd = event_create();
    if (io->finished_fd < 0)
        return error_code(err, io->finished_fd, "cannot make an event for a disk");
    return thread_start(&io->worker, spawner, THREAD_DEVICE, "vmm-disk", work, io, err);
}

int io_create(bool plain, const struct spawner *spawner, struct io **out, struct vmm_error *err)
{
    struct io *io = plain ? NULL : calloc(1, sizeof(*io));

    if (io && (io->has_ring = open_ring(&io->ring))) {
        *out = io;
        return 0;
    }
    free(io);
    return io_create_thread(perform_plainly, NULL, spawner, out, err);
}

void io_destroy(struct io *io)
{
    if (io && io->has_ring) {
        io_uring_queue_exit(&io->ring);
    } else if (io) {
        pthread_mutex_lock(&io->lock);
        io->stopping = true;
        pthread_mutex_unlock(&io->lock);
        pthread_cond_signal(&io->work);
        thread_join(&io->worker);
        close_fd(&io->finished_fd);
    }
    free(io);
}

int io_fd(const struct io *io)
{
    return io->has_ring ? io->ring.ring_fd : io->finished_fd;
}

static void prepare(struct io_uring_sqe *entry, struct io_operation *op)
{
    switch (op->kind) {
    case IO_READ:
        io_uring_prep_readv(entry, op->fd, op->iov, op->iov_count, op->offset + op->shift);
        break;
    case IO_WRITE:
        io_uring_prep_writev(entry, op->fd, op->iov, op->iov_count, op->offset + op->shift);
        break;
    case IO_SYNC:
        io_uring_prep_fsync(entry, op->fd, IORING_FSYNC_DATASYNC);
        break;
    default:
        io_uring_prep_fallocate(entry, op->fd, op->flags, (off_t)(op->offset + op->shift),
                                (off_t)op->length);
    }
    io_uring_sqe_set_data(entry, op);
}

void io_queue(struct io *io, struct io_operation *operation)
{
    if (io->has_ring) {
        prepare(io_uring_get_sqe(&io->ring), operation);
        return;
    }
    pthread_mutex_lock(&io->lock);
    io_list_append(&io->waiting, operation);
    pthread_mutex_unlock(&io->lock);
    pthread_cond_signal(&io->work);
}

bool io_submit(struct io *io)
{
    while (io->has_ring && io_uring_sq_ready(&io->ring))
        if (io_uring_submit(&io->ring) <= 0)
            return false;
    return true;
}

struct io_operation *io_take(struct io *io)
{
    struct io_operation *operation;
    struct io_uring_cqe *entry;

    if (io->has_ring) {
        if (io_uring_peek_cqe(&io->ring, &entry) < 0)
            return NULL;
        operation = io_uring_cqe_get_data(entry);
        operation->result = entry->res;
        io_uring_cqe_seen(&io->ring, entry);
        return operation;
    }
    pthread_mutex_lock(&io->lock);
    operation = io_list_take(&io->finished);
    if (operation && !io->finished.first)
        event_drain(io->finished_fd);
    pthread_mutex_unlock(&io->lock);
    return operation;
}
