/* The guest's requests: straight to a file where that is all they need, or else to a thread. */
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "devices/block/internal.h"

#define FULL_RETRY_MS 200

/* ---- The thread ---- */

static void copy_iov(const struct io_operation *op, uint8_t *data, size_t length)
{
    for (const struct iovec *part = op->iov; length; part++) {
        size_t step = min_u64(part->iov_len, length);

        if (op->kind == IO_WRITE)
            memcpy(data, part->iov_base, step);
        else if (data)
            memcpy(part->iov_base, data, step);
        else
            memset(part->iov_base, 0, step);
        data = data ? data + step : NULL;
        length -= step;
    }
}

int disk_flush(struct disk *disk, bool durable, struct vmm_error *err)
{
    struct volume *top = disk->volume;

    pthread_mutex_lock(&disk->lock);

    bool dirty = top->dirty;
    int ret = dirty ? top->ops->flush(top, durable, err) : 0;

    pthread_mutex_unlock(&disk->lock);
    return !dirty && durable && fdatasync(top->fd)
               ? error_set(err, EIO, "cannot flush %s: %s", volume_name(top),
                           strerrordesc_np(errno))
               : ret;
}

/* A guest takes a failed write for a broken disk, and would lose what it was writing. */
bool disk_await_room(struct disk *disk, const struct vmm_error *error)
{
    if (disk->plain || (error->code != -ENOSPC && error->code != -EDQUOT) || disk->env->halted)
        return false;
    log_limited(disk->env->log, &disk->complaints, "%s: %s; the guest waits until there is room",
                disk->id, error->message);
    poll(NULL, 0, FULL_RETRY_MS);
    return true;
}

static int transfer(struct disk *disk, struct io_operation *op, size_t length,
                    struct vmm_error *err)
{
    uint8_t *data = disk->bounce, *room = data + DISK_MAX_BYTES;
    int ret;

    if (op->kind == IO_WRITE) {
        copy_iov(op, data, length);
        return blocks_write(disk, data, op->offset, length, room, err);
    }
    ret = blocks_fetch(disk, op->offset, length, room, err);
    if (ret)
        return ret;
    pthread_mutex_lock(&disk->lock);
    ret = volume_read(disk->volume, data, op->offset, length, err);
    pthread_mutex_unlock(&disk->lock);
    if (!ret)
        copy_iov(op, data, length);
    return ret;
}

static int64_t perform(void *opaque, struct io_operation *op)
{
    struct disk *disk = opaque;
    struct vmm_error error;
    size_t length = 0;
    int ret;

    for (unsigned i = 0; op->kind <= IO_WRITE && i < op->iov_count; i++)
        length = min_u64(length + op->iov[i].iov_len, DISK_MAX_BYTES);
    do {
        if (op->kind == IO_SYNC)
            ret = disk_flush(disk, !disk->ignore_flush, &error);
        else if (op->kind == IO_ALLOCATE)
            ret = blocks_write(disk, NULL, op->offset, op->length, disk->bounce, &error);
        else
            ret = transfer(disk, op, length, &error);
    } while (ret && disk_await_room(disk, &error));
    if (ret && !disk->env->halted)
        log_limited(disk->env->log, &disk->complaints, "%s: %s", disk->id, error.message);
    return ret ? -EIO : (int64_t)length;
}

static int watch(struct disk *disk, struct loop_watch *ready, struct io *io)
{
    ready->fd = io_fd(io);
    return loop_watch(disk->env->loop, ready, ready->ready ? EPOLLIN : 0);
}

int disk_start_thread(struct disk *disk, struct vmm_error *err)
{
    struct io *io = NULL;
    int ret;

    if (disk->slow)
        return 0;
    if (!disk->bounce && !(disk->bounce = reserve_memory(2 * DISK_MAX_BYTES)))
        return error_no_memory(err);
    ret = io_create_thread(perform, disk, disk->env->spawner, &io, err);
    if (!ret && disk->slow_ready.ready && (ret = watch(disk, &disk->slow_ready, io)))
        ret = error_code(err, ret, "cannot watch disk '%s'", disk->id);
    if (ret)
        io_destroy(io);
    else
        disk->slow = io;
    return ret;
}

/* ---- The loop ---- */

int disk_connect(struct disk *disk, void (*ready)(void *, uint32_t), void *opaque)
{
    disk->direct_ready.ready = disk->slow_ready.ready = ready;
    disk->direct_ready.opaque = disk->slow_ready.opaque = opaque;

    int ret = disk->direct ? watch(disk, &disk->direct_ready, disk->direct) : 0;

    return ret || !disk->slow ? ret : watch(disk, &disk->slow_ready, disk->slow);
}

static void shorten(struct io_operation *op, uint64_t length)
{
    for (op->iov_count = 0; length; length -= op->iov[op->iov_count++].iov_len)
        op->iov[op->iov_count].iov_len = min_u64(op->iov[op->iov_count].iov_len, length);
}

static void finish(struct disk *disk, struct io_operation *op, uint64_t result)
{
    op->result = (int64_t)result;
    io_list_append(&disk->finished, op);
}

/* With the lock held. Returns whether the operation is on its way. */
static bool start_directly(struct disk *disk, struct io_operation *op)
{
    struct piece piece = {PIECE_FILE, op->length, op->offset, disk->volume};
    bool read = op->kind == IO_READ;

    if (op->kind == IO_SYNC ? disk->volume->dirty || disk->ignore_flush
                            : blocks_in_the_way(disk, op->offset, op->length, !read))
        return false;
    if (op->kind != IO_SYNC && !disk->plain &&
        (op->kind == IO_ALLOCATE ||
         volume_find(disk->volume, op->offset, op->length, FIND_NOW, &piece, NULL)))
        return false;
    if (read && piece.kind == PIECE_ZEROS) {
        copy_iov(op, NULL, piece.length);
        finish(disk, op, piece.length);
        return true;
    }
    if (piece.kind != PIECE_FILE || (!read && piece.volume != disk->volume))
        return false;
    if (piece.length < op->length)
        shorten(op, piece.length);
    op->fd = piece.volume->fd;
    op->shift = piece.offset - op->offset;
    io_queue(disk->direct, op);
    return true;
}

void disk_queue(struct disk *disk, struct io_operation *op)
{
    bool started = false;

    if (op->kind == IO_SYNC &&
        (disk->temporary || (disk->ignore_flush && !disk->volume->ops->flush))) {
        finish(disk, op, 0);
        return;
    }
    /* Without the thread there is no job either, so the lock is never held for long. */
    if (!(disk->slow ? pthread_mutex_trylock : pthread_mutex_lock)(&disk->lock)) {
        started = start_directly(disk, op);
        pthread_mutex_unlock(&disk->lock);
    }
    if (!started)
        io_queue(disk->slow, op);
}

bool disk_submit(struct disk *disk)
{
    return io_submit(disk->direct);
}

struct io_operation *disk_take(struct disk *disk)
{
    struct io_operation *op = io_list_take(&disk->finished);

    while (!op && (op = io_take(disk->direct))) {
        if (op->kind == IO_READ || op->kind == IO_SYNC)
            break;
        blocks_note_write(disk, op->offset, op->result > 0 ? (uint64_t)op->result : op->length);
        /* It fell into a hole, and the thread can wait for room. */
        if (!disk->plain && (op->result == -ENOSPC || op->result == -EDQUOT)) {
            io_queue(disk->slow, op);
            op = NULL;
        }
    }
    return op || !disk->slow ? op : io_take(disk->slow);
}

void disk_wait(struct disk *disk, int timeout_ms)
{
    struct pollfd fds[] = {{io_fd(disk->direct), POLLIN, 0},
                           {disk->slow ? io_fd(disk->slow) : -1, POLLIN, 0}};

    poll(fds, ARRAY_SIZE(fds), timeout_ms);
}
