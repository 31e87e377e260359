/*
 * What a parent (fork.c) tells each child (child.c) over their socket. The parent copies its
 * instant into two files, which all children share: one in memory, and one on disk for blocks that
 * are not as in a disk's base. A child starts at once. For a chunk that is not ready it sends the
 * number of a page in it, and gets one byte back when it is. The parent hangs up when it has done,
 * or failed.
 *
 * The first file has guest memory, a bitmap of the chunks that are ready, one of the pages that the
 * second holds, and then the shape and the state. The second has each block at its page's offset.
 */
#pragma once

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define FORK_MAGIC UINT64_C(0x316b726f666d6d76) /* "vmmfork1" */

/* In this order, each but the last with a descriptor. */
enum fork_message_kind {
    FORK_SHAPE,
    FORK_BLOCKS, /* if there are disks; then for each disk one of the next three */
    FORK_NO_BASE,
    FORK_RAW_BASE,
    FORK_QCOW2_BASE,
    FORK_STATE,
};

struct fork_message {
    uint64_t magic, kind;
    uint64_t memory_bytes, pages, chunk_pages;
    uint64_t offset, length; /* of the shape or the state */
};

static inline uint64_t fork_ready_words(const struct fork_message *message)
{
    return bitmap_words(div_round_up(message->pages, message->chunk_pages));
}

static inline uint64_t fork_maps_bytes(const struct fork_message *message)
{
    return (fork_ready_words(message) + bitmap_words(message->pages)) * sizeof(uint64_t);
}
