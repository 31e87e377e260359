/*
 * A split virtqueue, on the event loop's thread. Everything in it is the guest's to change at any
 * moment, so each value is read once and checked. The first impossible one sets `fault`, after
 * which nothing more is taken. Both architectures are little-endian, as virtio is.
 */
#pragma once

#include <sys/uio.h>

#include "devices/virtio/fetcher.h"
#include "vmm/base/codec.h"

#define QUEUE_MAX_SIZE 256 /* also the most buffers in a chain */

struct queue {
    struct guest_memory *memory;
    struct wait *wait; /* NULL if memory is never slow to come */
    bool waiting;      /* for memory, so that it seems empty until the device's next turn */
    /* As the driver set them. Only `ready` may change while it is set. */
    uint32_t size;
    uint64_t table_gpa, avail_gpa, used_gpa;
    bool ready, event_index;

    uint16_t next_avail, next_used;
    uint16_t published_used;
    struct memory_span table, avail, used; /* held from first use until queue_stop() */
    const char *fault;                     /* constant text */
    unsigned budget;                       /* see queue_pending() */
    bool look_again; /* there may be work for which the driver will not ring */
};

/* One request: the buffers that the device reads, then those that it writes. */
struct chain {
    uint16_t head;
    unsigned count;
    uint32_t bytes[2]; /* by enum memory_access */
    struct chain_part {
        uint64_t gpa;
        struct memory_span span; /* `host` is NULL unless it is held */
    } parts[QUEUE_MAX_SIZE];
};

void queue_fail(struct queue *queue, const char *fault);

/* Lets go of the rings and rewinds to their start. */
void queue_stop(struct queue *queue);

/*
 * Whether a chain is waiting; if not, the driver will ring for the next. Each yes spends one of
 * `budget`, so that a driver which keeps the queue full cannot keep the loop to itself.
 */
bool queue_pending(struct queue *queue);

/* Has the driver ring when it next adds a chain, and returns its count of chains so far. */
uint16_t queue_listen(struct queue *queue);

/* Takes the next chain, if there is one, and holds its buffers until chain_release(). */
bool queue_pop(struct queue *queue, struct chain *chain);

/* The same without touching the buffers, which need no release. */
bool queue_pop_addresses(struct queue *queue, struct chain *chain);

/*
 * Gives a chain back. The driver sees it after queue_publish(). False if the rings are not there.
 */
bool queue_push(struct queue *queue, uint16_t head, uint32_t written_bytes);

/* chain_release() and queue_push(). */
void queue_finish(struct queue *queue, struct chain *chain, uint32_t written_bytes);

/* Undoes the latest pops, and the latest pushes that are not yet published. */
void queue_rewind(struct queue *queue, unsigned pops, unsigned pushes);

/* Returns whether the driver wants an interrupt for it. */
bool queue_publish(struct queue *queue);

/* Saves or loads, without touching guest memory. */
void queue_code(struct queue *queue, struct codec *codec);

void chain_release(struct queue *queue, struct chain *chain);

/* Lists up to `length` bytes from `offset` of one side. Returns how many entries that took. */
unsigned chain_slice(const struct chain *chain, enum memory_access side, size_t offset,
                     size_t length, struct iovec iov[QUEUE_MAX_SIZE]);

/* These copy as much as there is, and return how much that was. */
size_t chain_read(const struct chain *chain, size_t offset, void *buffer, size_t length);
size_t chain_write(const struct chain *chain, size_t offset, const void *buffer, size_t length);
