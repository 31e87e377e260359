/*
 * The prefetch record: a bitmap of the pages that a restored guest is likely to need. A snapshot
 * may carry one, and restores keep a newer one beside it. It is only a hint. Control threads only.
 */
#pragma once

#include "vmm/snapshot/layer.h"

uint64_t record_bytes(uint64_t pages);

/* Writes a record of the snapshot that `metadata` describes. `set` may be changing. */
int record_write(int fd, uint64_t offset, const struct snapshot_metadata *metadata,
                 const uint64_t *set);

/* The record in the snapshot itself, or NULL if there is no sound one. free() it. */
uint64_t *record_read_carried(const struct layer *layer);

/* The one beside the snapshot at `path`, or else the one in it, or NULL. free() it. */
uint64_t *record_load(const struct layer *layer, const char *path);

/* Whether the folder of the snapshot at `path`, which is canonical, can be written. */
bool record_can_store(const char *path);

/* Replaces the one beside the snapshot at `path`. */
int record_store(const struct layer *layer, const char *path, const uint64_t *set,
                 struct vmm_error *err);
