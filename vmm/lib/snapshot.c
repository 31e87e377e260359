/* The public calls for snapshots, forks and checkpoints. */
#include "vmm/snapshot/snapshot.h"

#include "vmm/lib/handle.h"
#include "vmm/snapshot/store.h"

static int make_history(struct vmm *vm, struct vmm_error *err)
{
    struct snapshot_history *none = NULL,
                            *made = vm->history ? NULL : snapshot_history_new(vm->machine);

    if (made && !atomic_compare_exchange_strong(&vm->history, &none, made))
        snapshot_history_free(made);
    return vm->history ? 0 : error_no_memory(err);
}

int vmm_snapshot(struct vmm *vm, const struct vmm_snapshot *theirs, struct vmm_job **job,
                 struct vmm_error *err)
{
    struct vmm_snapshot options;
    int ret = abi_import(&options, theirs, err);

    if (job)
        *job = NULL;
    if (!ret)
        ret = make_history(vm, err);
    return ret ? ret
               : (options.store_fd ? store_save_start : snapshot_start)(vm->history, &options, job,
                                                                        err);
}

int vmm_restore(struct vmm *vm, const struct vmm_restore *theirs, struct vmm_error *err)
{
    struct vmm_restore options;
    int ret = abi_import(&options, theirs, err);

    if (!ret)
        ret = make_history(vm, err);
    return ret ? ret
               : (options.store_fd ? store_restore : snapshot_restore)(vm->history, &options, err);
}

int vmm_fork(struct vmm *vm, const struct vmm_fork *theirs, struct vmm_job **job,
             struct vmm_error *err)
{
    struct vmm_fork options;
    int ret = abi_import(&options, theirs, err);

    if (job)
        *job = NULL;
    return ret ? ret : fork_start(vm->machine, &options, job, err);
}

int vmm_start_child(struct vmm *vm, int socket, struct vmm_error *err)
{
    return child_start(vm->machine, socket, err);
}

static int act(struct vmm *vm, enum checkpoint_action action, const char *tag, struct vmm_job **job,
               struct vmm_error *err)
{
    int ret = make_history(vm, err);

    if (job)
        *job = NULL;
    return ret ? ret : checkpoint_start(vm->history, action, tag, job, err);
}

int vmm_checkpoint(struct vmm *vm, const char *tag, struct vmm_job **job, struct vmm_error *err)
{
    return act(vm, CHECKPOINT_TAKE, tag, job, err);
}

int vmm_delete_checkpoint(struct vmm *vm, const char *tag, struct vmm_job **job,
                          struct vmm_error *err)
{
    return act(vm, CHECKPOINT_DELETE, tag, job, err);
}

int vmm_rollback(struct vmm *vm, const char *tag, struct vmm_job **job, struct vmm_error *err)
{
    return act(vm, CHECKPOINT_ROLL_BACK, tag, job, err);
}

int vmm_inspect(const char *path, struct vmm_snapshot_info *theirs, vmm_device_fn report,
                void *opaque, struct vmm_error *err)
{
    struct vmm_snapshot_info info;
    int ret = path ? snapshot_inspect(path, &info, report, opaque, err)
                   : error_set(err, EINVAL, "give the path of a snapshot");

    return ret || !theirs ? ret : abi_export(theirs, &info, err);
}

int vmm_verify(const char *path, const char *memory_path, struct vmm_error *err)
{
    return path ? snapshot_verify(path, memory_path, err)
                : error_set(err, EINVAL, "give the path of a snapshot");
}
