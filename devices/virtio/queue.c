#include "devices/virtio/queue.h"

#include <linux/virtio_ring.h>
#include <string.h>

#include "vmm/base/util.h"

/* Flags, index and event index, around each ring's entries. */
#define RING_FIELD_BYTES (3 * sizeof(uint16_t))

static struct vring_avail *avail_ring(const struct queue *queue)
{
    return queue->avail.host;
}

static struct vring_used *used_ring(const struct queue *queue)
{
    return queue->used.host;
}

static uint16_t ring_load(const uint16_t *field)
{
    return __atomic_load_n(field, __ATOMIC_SEQ_CST);
}

/* Sequentially consistent: each side stores its index and then loads the other's. */
static void ring_store(struct queue *queue, uint16_t *field, uint16_t value)
{
    __atomic_store_n(field, value, __ATOMIC_SEQ_CST);
    memory_mark_dirty(queue->memory, field, sizeof(*field));
}

void queue_fail(struct queue *queue, const char *fault)
{
    if (!queue->fault)
        queue->fault = fault;
}

static bool refuse(struct queue *queue, const char *fault)
{
    queue_fail(queue, fault);
    return false;
}

/* An empty fault is not the driver's: the VM is ending. */
static bool hold(struct queue *queue, uint64_t gpa, size_t length, enum memory_access access,
                 struct memory_span *span)
{
    int ret = (queue->wait && !queue->wait->failed ? memory_try_acquire : memory_acquire)(
        queue->memory, gpa, length, access, span);

    if (ret != -EAGAIN || !queue->wait)
        return !ret || refuse(queue, ret == -EFAULT ? "an address is outside guest memory" : "");
    wait_add(queue->wait, gpa, length);
    queue->waiting = true;
    return false;
}

static bool hold_ring(struct queue *queue, uint64_t gpa, size_t length, enum memory_access access,
                      struct memory_span *span)
{
    return span->host || hold(queue, gpa, length, access, span);
}

static bool hold_rings(struct queue *queue)
{
    size_t size = queue->size;

    if (queue->used.host)
        return true;
    if (!queue->ready || queue->fault || queue->waiting)
        return false;
    if (size > QUEUE_MAX_SIZE || __builtin_popcountl(size) != 1)
        return refuse(queue, "its size is impossible");
    if (queue->table_gpa % VRING_DESC_ALIGN_SIZE || queue->avail_gpa % VRING_AVAIL_ALIGN_SIZE ||
        queue->used_gpa % VRING_USED_ALIGN_SIZE)
        return refuse(queue, "a ring is misaligned");
    return hold_ring(queue, queue->table_gpa, size * sizeof(struct vring_desc), MEMORY_READ,
                     &queue->table) &&
           hold_ring(queue, queue->avail_gpa, RING_FIELD_BYTES + size * sizeof(uint16_t),
                     MEMORY_READ, &queue->avail) &&
           hold_ring(queue, queue->used_gpa,
                     RING_FIELD_BYTES + size * sizeof(struct vring_used_elem), MEMORY_WRITE,
                     &queue->used);
}

void queue_stop(struct queue *queue)
{
    if (queue->wait)
        wait_cancel(queue->wait);
    memory_release(queue->memory, &queue->table);
    memory_release(queue->memory, &queue->avail);
    memory_release(queue->memory, &queue->used);
    queue->ready = false;
    queue->next_avail = queue->next_used = queue->published_used = 0;
}

/* Asks for a ring when entry `index` is filled. Returns the driver's index as it is after that. */
static uint16_t listen_at(struct queue *queue, uint16_t index)
{
    uint16_t *avail_event = (uint16_t *)&used_ring(queue)->ring[queue->size];

    if (queue->event_index && ring_load(avail_event) != index)
        ring_store(queue, avail_event, index);
    return ring_load(&avail_ring(queue)->idx);
}

uint16_t queue_listen(struct queue *queue)
{
    uint16_t index, now;

    if (!hold_rings(queue))
        return queue->next_avail;
    index = ring_load(&avail_ring(queue)->idx);
    now = listen_at(queue, index);
    /* The driver got in between, and may not ring again. Have the device look once more. */
    queue->look_again |= now != index;
    return now;
}

static bool has_chain(struct queue *queue)
{
    uint16_t index;

    if (!hold_rings(queue) || queue->fault || queue->waiting)
        return false;
    index = ring_load(&avail_ring(queue)->idx);
    if (index == queue->next_avail)
        index = listen_at(queue, index);
    if ((uint16_t)(index - queue->next_avail) > queue->size)
        return refuse(queue, "its available index is impossible");
    return index != queue->next_avail;
}

bool queue_pending(struct queue *queue)
{
    if (!has_chain(queue))
        return false;
    if (!queue->budget) {
        queue->look_again = true;
        return false;
    }
    queue->budget--;
    return true;
}

static bool add_part(struct queue *queue, struct chain *chain, const struct vring_desc *desc)
{
    enum memory_access side = desc->flags & VRING_DESC_F_WRITE ? MEMORY_WRITE : MEMORY_READ;
    uint64_t total_bytes = (uint64_t)chain->bytes[MEMORY_READ] + chain->bytes[MEMORY_WRITE];
    uint64_t offset;

    if (chain->count == QUEUE_MAX_SIZE)
        return refuse(queue, "a chain loops or is too long");
    if (total_bytes + desc->len > UINT32_MAX)
        return refuse(queue, "a chain is over 4 GiB");
    if (side == MEMORY_READ && chain->bytes[MEMORY_WRITE])
        return refuse(queue, "a readable buffer follows a writable one");
    if (desc->len && !memory_offset(queue->memory, desc->addr, desc->len, &offset))
        return refuse(queue, "an address is outside guest memory");
    chain->bytes[side] += desc->len;
    chain->parts[chain->count++] = (struct chain_part){desc->addr, {NULL, desc->len, side}};
    return true;
}

/*
 * Follows a chain through one table. It stops at an indirect descriptor, which is left in
 * `desc`.
 */
static bool walk(struct queue *queue, struct chain *chain, const struct memory_span *table,
                 size_t index, struct vring_desc *desc)
{
    for (;; index = desc->next) {
        if (index >= table->length / sizeof(*desc))
            return refuse(queue, "a descriptor's number is out of range");
        memcpy(desc, (const char *)table->host + index * sizeof(*desc), sizeof(*desc));
        /* The compiler must use the copy, and never read the table again in its place. */
        __asm__ volatile("" ::: "memory");
        if (desc->flags & VRING_DESC_F_INDIRECT)
            return true;
        if (!add_part(queue, chain, desc))
            return false;
        if (!(desc->flags & VRING_DESC_F_NEXT))
            return true;
    }
}

static bool walk_indirect(struct queue *queue, struct chain *chain, struct vring_desc desc)
{
    struct memory_span table;
    bool sound;

    if (desc.flags & VRING_DESC_F_NEXT || desc.len % sizeof(desc) ||
        desc.len > (UINT16_MAX + 1) * sizeof(desc))
        return refuse(queue, "an indirect descriptor is malformed");
    if (!hold(queue, desc.addr, desc.len, MEMORY_READ, &table))
        return false;
    sound = walk(queue, chain, &table, 0, &desc);
    memory_release(queue->memory, &table);
    if (sound && desc.flags & VRING_DESC_F_INDIRECT)
        return refuse(queue, "indirect descriptors are nested");
    return sound;
}

bool queue_pop_addresses(struct queue *queue, struct chain *chain)
{
    struct vring_desc last;

    if (!has_chain(queue))
        return false;
    chain->head = ring_load(&avail_ring(queue)->ring[queue->next_avail & (queue->size - 1)]);
    chain->count = chain->bytes[MEMORY_READ] = chain->bytes[MEMORY_WRITE] = 0;
    if (!walk(queue, chain, &queue->table, chain->head, &last) ||
        (last.flags & VRING_DESC_F_INDIRECT && !walk_indirect(queue, chain, last)))
        return false;
    queue->next_avail++;
    return true;
}

bool queue_pop(struct queue *queue, struct chain *chain)
{
    bool whole = queue_pop_addresses(queue, chain);

    if (!whole)
        return false;
    /* It goes on past an absent buffer, so that one wait brings them all. */
    for (struct chain_part *part = chain->parts; part < chain->parts + chain->count; part++)
        if (part->span.length)
            whole &= hold(queue, part->gpa, part->span.length, part->span.access, &part->span);
    if (!whole) {
        chain_release(queue, chain);
        queue->next_avail--;
    }
    return whole;
}

bool queue_push(struct queue *queue, uint16_t head, uint32_t written_bytes)
{
    struct vring_used_elem *entry;

    if (!hold_rings(queue))
        return false;
    entry = &used_ring(queue)->ring[queue->next_used++ & (queue->size - 1)];
    *entry = (struct vring_used_elem){head, written_bytes};
    memory_mark_dirty(queue->memory, entry, sizeof(*entry));
    return true;
}

void queue_finish(struct queue *queue, struct chain *chain, uint32_t written_bytes)
{
    chain_release(queue, chain);
    queue_push(queue, chain->head, written_bytes);
}

void queue_rewind(struct queue *queue, unsigned pops, unsigned pushes)
{
    queue->next_avail -= pops;
    queue->next_used -= pushes;
}

bool queue_publish(struct queue *queue)
{
    uint16_t before = queue->published_used;

    if (before == queue->next_used)
        return false;
    queue->published_used = queue->next_used;
    ring_store(queue, &used_ring(queue)->idx, queue->next_used);
    if (!queue->event_index)
        return !(ring_load(&avail_ring(queue)->flags) & VRING_AVAIL_F_NO_INTERRUPT);
    return vring_need_event(ring_load(&avail_ring(queue)->ring[queue->size]), queue->next_used,
                            before);
}

/* What is loaded is no more trusted than what the driver writes, and gets the same checks. */
void queue_code(struct queue *queue, struct codec *codec)
{
    codec_bool(codec, &queue->ready);
    codec_u32(codec, &queue->size);
    codec_u64(codec, &queue->table_gpa);
    codec_u64(codec, &queue->avail_gpa);
    codec_u64(codec, &queue->used_gpa);
    codec_u16(codec, &queue->next_avail);
    codec_u16(codec, &queue->next_used);
    if (codec->reading)
        queue->published_used = queue->next_used;
}

void chain_release(struct queue *queue, struct chain *chain)
{
    for (unsigned i = 0; i < chain->count; i++)
        memory_release(queue->memory, &chain->parts[i].span);
    chain->count = 0;
}

unsigned chain_slice(const struct chain *chain, enum memory_access side, size_t offset,
                     size_t length, struct iovec iov[QUEUE_MAX_SIZE])
{
    unsigned count = 0;

    for (unsigned i = 0; i < chain->count && length; i++) {
        const struct memory_span *span = &chain->parts[i].span;

        if (span->access != side)
            continue;
        if (offset >= span->length) {
            offset -= span->length;
            continue;
        }
        iov[count] =
            (struct iovec){(char *)span->host + offset, min_u64(span->length - offset, length)};
        length -= iov[count++].iov_len;
        offset = 0;
    }
    return count;
}

size_t chain_read(const struct chain *chain, size_t offset, void *buffer, size_t length)
{
    struct iovec iov[QUEUE_MAX_SIZE];
    unsigned count = chain_slice(chain, MEMORY_READ, offset, length, iov);
    size_t done = 0;

    for (unsigned i = 0; i < count; done += iov[i++].iov_len)
        memcpy((char *)buffer + done, iov[i].iov_base, iov[i].iov_len);
    __asm__ volatile("" ::: "memory"); /* as in walk() */
    return done;
}

size_t chain_write(const struct chain *chain, size_t offset, const void *buffer, size_t length)
{
    struct iovec iov[QUEUE_MAX_SIZE];
    unsigned count = chain_slice(chain, MEMORY_WRITE, offset, length, iov);
    size_t done = 0;

    for (unsigned i = 0; i < count; done += iov[i++].iov_len)
        memcpy(iov[i].iov_base, (const char *)buffer + done, iov[i].iov_len);
    return done;
}
