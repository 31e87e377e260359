/* Reads and checks a snapshot's frames: from the cache, or in few large requests. Any thread. */
#pragma once

#include "vmm/store/store.h"

struct reader;

/* It lasts as long as the process, and so must the manifest. It starts to fetch `hot`, if given. */
int reader_open(struct store *store, const struct manifest *manifest, const uint64_t *hot,
                struct reader **reader, struct vmm_error *err);

/* `pages` has FRAME_BYTES. One that is not on `demand` also has what follows fetched. */
int reader_read(struct reader *reader, uint32_t frame, bool demand, uint8_t *pages,
                struct vmm_error *err);

/* Whether those stored bytes, which it may change, give the frame's pages. */
bool frame_check(const struct store *store, const struct frame *frame, uint32_t page_bytes,
                 struct bytes stored, uint8_t *pages);
