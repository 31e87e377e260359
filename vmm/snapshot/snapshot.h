/* Snapshots, forks and checkpoints, as the public calls see them. Control threads only. */
#pragma once

#include "vmm/machine/machine.h"

/* What a VM keeps from its restore and its latest snapshot. */
struct snapshot_history;

/* NULL if out of memory. */
struct snapshot_history *snapshot_history_new(struct machine *machine);

/* After the machine has exited and its job has been joined, and before it is destroyed. */
void snapshot_history_free(struct snapshot_history *history);

int snapshot_start(struct snapshot_history *history, const struct vmm_snapshot *options,
                   struct vmm_job **job, struct vmm_error *err);

/*
 * Fills an empty machine and starts it. A failure after the options are checked ends the
 * machine.
 */
int snapshot_restore(struct snapshot_history *history, const struct vmm_restore *options,
                     struct vmm_error *err);

enum checkpoint_action {
    CHECKPOINT_TAKE,
    CHECKPOINT_DELETE,
    CHECKPOINT_ROLL_BACK
};

int checkpoint_start(struct snapshot_history *history, enum checkpoint_action action,
                     const char *tag, struct vmm_job **job, struct vmm_error *err);

int fork_start(struct machine *machine, const struct vmm_fork *options, struct vmm_job **job,
               struct vmm_error *err);

/* As snapshot_restore(), from a parent. */
int child_start(struct machine *machine, int socket, struct vmm_error *err);

int snapshot_inspect(const char *path, struct vmm_snapshot_info *info, vmm_device_fn report,
                     void *opaque, struct vmm_error *err);

int snapshot_verify(const char *path, const char *memory_path, struct vmm_error *err);
