#include "devices/block/block.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ids.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "devices/block/internal.h"

#define HEADER_BYTES      sizeof(struct virtio_blk_outhdr)
#define MAX_RANGE_SECTORS (GIB / SECTOR_BYTES) /* of a discard or a write of zeros */
#define DISCARD_SECTORS   (4 * KIB / SECTOR_BYTES)
#define RETRY_MS          10

struct request {
    struct io_operation op;
    uint64_t done_bytes;
    struct request *next_free;
    struct chain chain;
    struct iovec iov[QUEUE_MAX_SIZE];
};

struct block {
    struct virtio virtio;
    struct virtio_blk_config config;
    struct disk *disk;
    struct disk **keep; /* where it goes at the end, in place of being closed */
    /* The kernel reports lost writes only once, so every later flush must fail too. */
    atomic_bool writes_lost;
    unsigned in_flight;
    struct request *free; /* allocated as the guest's queue depth needs them */
};

static struct block *block_of(struct virtio *device)
{
    return CONTAINER_OF(device, struct block, virtio);
}

static void recycle(struct block *block, struct request *request)
{
    request->next_free = block->free;
    block->free = request;
}

static void answer(struct block *block, struct request *request, uint8_t status)
{
    struct chain *chain = &request->chain;

    chain_write(chain, chain->bytes[MEMORY_WRITE] - 1, &status, 1);
    queue_finish(block->virtio.queues, chain, chain->bytes[MEMORY_WRITE]);
    recycle(block, request);
}

/* Queues what is left of a request. */
static void start(struct block *block, struct request *request)
{
    struct io_operation *op = &request->op;

    op->iov = request->iov;
    if (op->kind == IO_READ)
        op->iov_count =
            chain_slice(&request->chain, MEMORY_WRITE, request->done_bytes, op->length, op->iov);
    else if (op->kind == IO_WRITE)
        op->iov_count = chain_slice(&request->chain, MEMORY_READ,
                                    HEADER_BYTES + request->done_bytes, op->length, op->iov);
    block->in_flight++;
    disk_queue(block->disk, op);
}

static uint8_t outcome(struct block *block, const struct io_operation *op)
{
    static const char *const actions[] = {"read the image", "write the image", "flush the image",
                                          "discard or zero part of the image"};

    if (op->kind == IO_ALLOCATE && op->result == -EOPNOTSUPP)
        return VIRTIO_BLK_S_UNSUPP;
    if (op->result < 0) {
        virtio_host_error(&block->virtio, actions[op->kind], (int)op->result);
        if (op->kind == IO_SYNC)
            block->writes_lost = true;
    }
    return op->result < 0 || (op->kind == IO_SYNC && block->writes_lost) ? VIRTIO_BLK_S_IOERR
                                                                         : VIRTIO_BLK_S_OK;
}

/* A driver that cannot flush expects each change to be durable when it completes. */
static bool writes_through(const struct block *block)
{
    return !virtio_has(&block->virtio, VIRTIO_BLK_F_FLUSH) && !block->virtio.spec->ignore_flush;
}

static void complete(struct block *block, struct request *request)
{
    struct io_operation *op = &request->op;
    bool transfer = op->kind == IO_READ || op->kind == IO_WRITE;

    block->in_flight--;
    if (transfer && op->result == 0)
        op->result = -ENODATA; /* the file has been cut short */
    if (transfer && op->result > 0 && (uint64_t)op->result < op->length) {
        request->done_bytes += op->result;
        op->offset += op->result;
        op->length -= op->result;
        start(block, request);
    } else if (op->result == -EINTR) {
        start(block, request);
    } else if (op->result >= 0 && op->kind != IO_READ && op->kind != IO_SYNC &&
               writes_through(block)) {
        op->kind = IO_SYNC;
        start(block, request);
    } else {
        answer(block, request, outcome(block, op));
    }
}

/*
 * Cached reads finish as they are submitted, and so are answered without another trip to the loop.
 */
static bool exchange(struct block *block)
{
    for (;;) {
        bool submitted = disk_submit(block->disk);
        struct io_operation *op = disk_take(block->disk);

        if (!op)
            return submitted;
        for (; op; op = disk_take(block->disk))
            complete(block, CONTAINER_OF(op, struct request, op));
    }
}

static uint8_t place(const struct block *block, struct io_operation *op, enum io_kind kind,
                     uint64_t sector, uint64_t length)
{
    if (length % SECTOR_BYTES || (kind != IO_READ && block->virtio.spec->read_only) ||
        !range_within(sector, length / SECTOR_BYTES, block->config.capacity))
        return VIRTIO_BLK_S_IOERR;
    *op = (struct io_operation){.kind = kind, .offset = sector * SECTOR_BYTES, .length = length};
    return VIRTIO_BLK_S_OK;
}

static uint8_t plan_range(const struct block *block, struct request *request, bool discard)
{
    struct virtio_blk_discard_write_zeroes range;
    uint8_t status;

    if (request->chain.bytes[MEMORY_READ] != HEADER_BYTES + sizeof(range))
        return VIRTIO_BLK_S_IOERR;
    chain_read(&request->chain, HEADER_BYTES, &range, sizeof(range));
    if (range.flags & ~(discard ? 0 : VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP))
        return VIRTIO_BLK_S_UNSUPP;
    if (range.num_sectors > MAX_RANGE_SECTORS)
        return VIRTIO_BLK_S_IOERR;
    status = place(block, &request->op, IO_ALLOCATE, range.sector,
                   (uint64_t)range.num_sectors * SECTOR_BYTES);
    request->op.flags = FALLOC_FL_KEEP_SIZE |
                        (discard || range.flags ? FALLOC_FL_PUNCH_HOLE : FALLOC_FL_ZERO_RANGE);
    return status;
}

/* Fills in the operation, if the request needs one, and returns its status so far. */
static uint8_t plan(struct block *block, struct request *request)
{
    const struct chain *chain = &request->chain;
    uint32_t in_bytes = chain->bytes[MEMORY_WRITE] - 1;
    char serial[VIRTIO_BLK_ID_BYTES] = {0};
    struct virtio_blk_outhdr header;

    chain_read(chain, 0, &header, HEADER_BYTES);
    switch (header.type) {
    case VIRTIO_BLK_T_IN:
        return place(block, &request->op, IO_READ, header.sector, in_bytes);
    case VIRTIO_BLK_T_OUT:
        return place(block, &request->op, IO_WRITE, header.sector,
                     chain->bytes[MEMORY_READ] - HEADER_BYTES);
    case VIRTIO_BLK_T_FLUSH:
        if (!block->virtio.spec->read_only)
            request->op.kind = IO_SYNC;
        return VIRTIO_BLK_S_OK;
    case VIRTIO_BLK_T_DISCARD:
    case VIRTIO_BLK_T_WRITE_ZEROES:
        return plan_range(block, request, header.type == VIRTIO_BLK_T_DISCARD);
    case VIRTIO_BLK_T_GET_ID:
        memcpy(serial, block->virtio.spec->id, strnlen(block->virtio.spec->id, sizeof(serial)));
        chain_write(chain, 0, serial, min_u64(sizeof(serial), in_bytes));
        return VIRTIO_BLK_S_OK;
    default:
        return VIRTIO_BLK_S_UNSUPP;
    }
}

static void begin(struct block *block, struct request *request)
{
    struct io_operation *op = &request->op;
    uint8_t status;

    if (request->chain.bytes[MEMORY_READ] < HEADER_BYTES || !request->chain.bytes[MEMORY_WRITE]) {
        queue_fail(block->virtio.queues, "a request has no header or no room for its status");
        chain_release(block->virtio.queues, &request->chain);
        recycle(block, request);
        return;
    }
    *op = (struct io_operation){0};
    request->done_bytes = 0;
    status = plan(block, request);
    virtio_account(&block->virtio, 0, op->kind == IO_READ ? DIRECTION_IN : DIRECTION_OUT,
                   op->kind == IO_ALLOCATE ? 0 : op->length);
    block->virtio.errors += status != VIRTIO_BLK_S_OK;
    if (status == VIRTIO_BLK_S_OK && (op->length || op->kind == IO_SYNC))
        start(block, request);
    else
        answer(block, request, status);
}

static void serve(struct virtio *device)
{
    struct block *block = block_of(device);
    bool short_of_memory = false;

    exchange(block);
    while (block->in_flight < IO_MAX_IN_FLIGHT && queue_pending(device->queues) &&
           virtio_admit(device, 0)) {
        struct request *request = block->free ? block->free : malloc(sizeof(*request));

        short_of_memory = !request;
        if (!request)
            break;
        block->free = block->free ? request->next_free : NULL;
        if (queue_pop(device->queues, &request->chain))
            begin(block, request);
        else
            recycle(block, request);
    }
    /* A full ring may empty below, and then no completion is left to bring the loop back. */
    bool full = block->in_flight == IO_MAX_IN_FLIGHT;

    if (!exchange(block) || short_of_memory)
        virtio_serve_at(device, deadline_after_ms(RETRY_MS));
    device->queues->look_again |= full && block->in_flight < IO_MAX_IN_FLIGHT;
}

static void completions_ready(void *opaque, uint32_t events)
{
    struct block *block = opaque;

    (void)events;
    exchange(block);
    virtio_serve(&block->virtio);
}

static bool drain(struct virtio *device, uint64_t deadline_ns)
{
    struct block *block = block_of(device);

    for (exchange(block); block->in_flight; exchange(block)) {
        if (monotonic_ns() >= deadline_ns)
            return false;
        disk_wait(block->disk, RETRY_MS);
    }
    return true;
}

static int block_open(struct virtio *device, struct vmm_error *err)
{
    struct block *block = block_of(device);
    struct device_spec *spec = device->spec;
    int ret;

    block->disk = spec->kept;
    spec->kept = NULL;
    ret = block->disk ? 0 : disk_open(spec, spec->path, device->env, &block->disk, err);
    if (ret)
        return ret;
    if (spec->saved && spec->capacity_bytes != block->disk->size_bytes)
        return error_set(err, EINVAL,
                         "the VM's disk '%s' has %" PRIu64 " bytes, but %s has %" PRIu64
                         "; give the same image or a copy",
                         spec->id, spec->capacity_bytes, spec->path, block->disk->size_bytes);
    spec->capacity_bytes = block->disk->size_bytes;
    block->config = (struct virtio_blk_config){
        .capacity = block->disk->size_bytes / SECTOR_BYTES,
        .seg_max = QUEUE_MAX_SIZE - 2, /* the header and the status take one each */
        .max_discard_sectors = MAX_RANGE_SECTORS,
        .max_discard_seg = 1,
        .discard_sector_alignment = DISCARD_SECTORS,
        .max_write_zeroes_sectors = MAX_RANGE_SECTORS,
        .max_write_zeroes_seg = 1,
        .write_zeroes_may_unmap = 1,
    };
    device->config = &block->config;
    device->config_bytes = sizeof(block->config);
    device->offered_features |=
        FEATURE(VIRTIO_BLK_F_SEG_MAX) |
        (spec->ignore_flush && !spec->saved ? 0 : FEATURE(VIRTIO_BLK_F_FLUSH)) |
        (spec->read_only ? FEATURE(VIRTIO_BLK_F_RO)
                         : FEATURE(VIRTIO_BLK_F_DISCARD) | FEATURE(VIRTIO_BLK_F_WRITE_ZEROES));
    ret = disk_connect(block->disk, completions_ready, block);
    return ret ? error_code(err, ret, "cannot watch disk '%s'", spec->id) : 0;
}

static void block_close(struct virtio *device)
{
    struct block *block = block_of(device);

    if (block->disk)
        disk_connect(block->disk, NULL, NULL);
    if (block->keep)
        *block->keep = block->disk;
    else
        disk_close(block->disk);
    for (struct request *request; (request = block->free); free(request))
        block->free = request->next_free;
}

static int claim(struct virtio *device, struct vmm_error *err)
{
    return disk_claim(block_of(device)->disk, err);
}

static int share(struct virtio *device, struct vmm_error *err)
{
    struct block *block = block_of(device);
    int ret = disk_share(block->disk, err);

    if (ret == -EIO)
        block->writes_lost = true;
    return ret;
}

static int release(struct virtio *device, struct vmm_error *err)
{
    int ret = share(device, err);

    if (!ret)
        disk_release(block_of(device)->disk);
    return ret;
}

static void code(struct virtio *device, struct codec *codec)
{
    bool lost = block_of(device)->writes_lost;

    codec_bool(codec, &lost);
    block_of(device)->writes_lost = lost;
}

struct disk *block_disk(struct virtio *device)
{
    return block_of(device)->disk;
}

void block_keep_disk(struct virtio *device, struct disk **place)
{
    struct disk *disk = block_disk(device);

    if (!disk->plain || disk_is_private(disk))
        block_of(device)->keep = place;
}

static bool same_file(const struct disk *a, const struct disk *b)
{
    struct stat first, second;

    return !fstat(a->volume->fd, &first) && !fstat(b->volume->fd, &second) &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

int block_prepare(struct virtio *device, const char *path, struct disk **disk, bool *same,
                  struct vmm_error *err)
{
    struct disk *old = block_of(device)->disk;
    int ret;

    if (!old->plain)
        return error_set(err, ENOTSUP, "only a raw image that was given as it is can be exchanged");
    ret = disk_open(device->spec, path, device->env, disk, err);
    *same = !ret && same_file(*disk, old);
    return ret || *same ? ret : disk_claim(*disk, err);
}

bool block_switch(struct virtio *device, struct disk **disk, bool same, uint64_t deadline_ns)
{
    struct block *block = block_of(device);
    struct disk *old = block->disk;

    if (!virtio_drain(device, deadline_ns))
        return false;
    if (same) {
        disk_resize(old, (*disk)->size_bytes);
    } else {
        disk_connect(old, NULL, NULL);
        block->disk = *disk;
        disk_connect(block->disk, completions_ready, block);
        block->writes_lost = false;
        *disk = old;
    }
    block->config.capacity = block->disk->size_bytes / SECTOR_BYTES;
    virtio_config_changed(device);
    return true;
}

const struct virtio_type block_type = {
    .id = VIRTIO_ID_BLOCK,
    .queue_count = 1,
    .size = sizeof(struct block),
    .open = block_open,
    .close = block_close,
    .claim = claim,
    .share = share,
    .release = release,
    .code = code,
    .serve = serve,
    .drain = drain,
};
