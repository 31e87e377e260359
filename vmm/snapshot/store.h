/* Snapshots in a store, through the program vmm-store, which has its format. Control threads only.
 */
#pragma once

#include "vmm/common/store_wire.h"
#include "vmm/snapshot/history.h"

/* As snapshot_start() and snapshot_restore(). */
int store_save_start(struct snapshot_history *history, const struct vmm_snapshot *options,
                     struct vmm_job **job, struct vmm_error *err);
int store_restore(struct snapshot_history *history, const struct vmm_restore *options,
                  struct vmm_error *err);

/* Before the pager is destroyed. NULL is allowed. */
void store_source_stop(struct store_source *source);

/* The snapshot's ID. */
const uint8_t *store_source_origin(const struct store_source *source);

/* Sets the bits of the pages and blocks that are as they are there, and have not been fetched. */
int store_source_find_unchanged(struct store_source *source, const struct disk_set *disks,
                                uint64_t *pages, struct vmm_error *err);
