/* A snapshot in a store: its state, and where each of its pages is. See docs/store.md. */
#pragma once

#include "vmm/base/codec.h"
#include "vmm/common/store_wire.h"
#include "vmm/store/seal.h"

#define FRAME_PAGES        16    /* at most */
#define FRAME_BYTES        65536 /* at most, before it is packed */
#define PACK_BYTES         (16u << 20)
#define MAX_FRAMES         (1u << 27)
#define MAX_MANIFEST_BYTES (1u << 30)

struct id {
    uint8_t bytes[STORE_ID_BYTES];
};

/* A few pages that are compressed together. */
struct frame {
    struct id pack;
    uint32_t offset, length; /* in the pack */
    uint8_t pages;
    uint8_t digest[DIGEST_BYTES]; /* of its pages' digests */
};

/* Zeroed, it is empty. */
struct manifest {
    struct store_outline outline;
    struct bytes shape, state;
    uint64_t *hot, *present; /* bitmaps, of memory and of all pages */
    uint32_t *slots;      /* of a present page: its frame times FRAME_PAGES, plus its place there */
    struct frame *frames; /* once it has been read, in the order of compare_frames() */
    uint32_t frame_count;
};

/* Checks the outline, and makes the bitmaps and the slots. */
int manifest_start(struct manifest *manifest, const struct store_outline *outline,
                   struct vmm_error *err);
void manifest_free(struct manifest *manifest);

/* Leaves out the frames that no page is in. */
int manifest_write(const struct manifest *manifest, struct bytes *out, struct vmm_error *err);
int manifest_read(struct bytes in, struct manifest *manifest, struct vmm_error *err);

/* All of it but its pack. */
void frame_code(struct codec *codec, struct frame *frame, uint32_t page_bytes);

/* Runs of set bits. When reading, `map` starts zeroed. */
void bitmap_code(struct codec *codec, uint64_t *map, uint64_t bits);

bool id_is_same(const struct id *one, const struct id *other);
bool id_is_set(const struct id *id);
