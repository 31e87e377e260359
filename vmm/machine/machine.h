/*
 * A whole VM, as jobs see it; control.h has the rest. Boot, restore and incoming migration share
 * one path:
 *
 *   machine_create -> machine_boot                                          -> machine_start
 *                  -> machine_assemble -> (attach memory) -> machine_load   -> machine_start
 *
 * and snapshots and outgoing migrations another:
 *
 *   machine_save_shape ... machine_freeze -> machine_save -> machine_thaw
 *                                         -> machine_release -> machine_hand_over -> machine_exit
 *
 * Only control threads make these calls, unless one says otherwise.
 */
#pragma once

#include "devices/disk_set.h"
#include "vmm/machine/keeper.h"

#define MACHINE_MAX_MEMORY_BYTES (UINT64_C(1) << 41)

/* What the guest is made of, apart from its devices and CPU model. */
struct machine_shape {
    char arch[16];
    uint32_t page_bytes;
    uint32_t cpus;
    uint64_t memory_bytes;
    bool smt;
    bool builtin; /* the guest is the built-in workload */
};

struct machine;

/* ---- Any thread ---- */

const struct vmm_config *machine_config(const struct machine *machine);
const struct log *machine_log(const struct machine *machine);
const struct spawner *machine_spawner(const struct machine *machine);
struct keeper *machine_keeper(const struct machine *machine); /* or NULL */

/* NULL until the machine is assembled. */
const struct machine_shape *machine_shape(const struct machine *machine);
struct guest_memory *machine_memory(const struct machine *machine);

/* ---- Filling an empty machine. After a failure, call machine_fail(). ---- */

/* Adds to the abilities that its memory must have, or refuses. That alone leaves it usable. */
int machine_require(struct machine *machine, unsigned needs, struct vmm_error *err);

/* Whether this host could give it a source. */
int machine_check_paging(struct machine *machine, struct vmm_error *err);

/* Comes next, and succeeds once. `incoming` shows the machine as VMM_STATE_INCOMING. */
int machine_reserve(struct machine *machine, bool incoming, struct vmm_error *err);

/*
 * Whether its memory is of a kind that can pass from one process to another. A keeper rules that
 * out: a page stays charged to its first cgroup, and an evicted one cannot have two owners.
 */
bool machine_can_share(const struct machine *machine);

/* If so, has machine_assemble() use what pager_share() gave. Takes `fd`; -1 undoes it. */
void machine_adopt_memory(struct machine *machine, int fd);

/* Has machine_assemble() make a fork's child, which gets none of its parent's files or addresses.
 */
void machine_disinherit(struct machine *machine);

/*
 * Builds the machine that machine_save_shape() described, with zeroed memory, or names what this
 * host lacks. Its time does not grow with memory.
 */
int machine_assemble(struct machine *machine, struct state *shape, struct vmm_error *err);

/* Loads what machine_save() wrote and claims the devices' host files. Memory must be served. */
int machine_load(struct machine *machine, struct state *state, enum wake_reason wake,
                 struct vmm_error *err);

int machine_start(struct machine *machine, bool paused, struct vmm_error *err);

/* Shows a loaded machine as paused without claiming anything, which machine_resume() then does. */
void machine_await_resume(struct machine *machine);

/* ---- Saving ---- */

/* As disk_set_make(). Release the set even if it fails. */
int machine_list_disks(struct machine *machine, enum disk_choice choice, struct disk_set *disks,
                       struct vmm_error *err);

/* The guest may be running. `disks`, if not NULL, go along with it. */
int machine_save_shape(struct machine *machine, const struct disk_set *disks, struct state *shape,
                       struct vmm_error *err);

/* Reads and checks the first section of a saved shape, which may be for another host. */
int machine_read_shape(struct state *saved, struct machine_shape *shape, struct vmm_error *err);

/* Stops the guest for a job, without changing the state that users see. */
int machine_freeze(struct machine *machine, struct vmm_error *err);

/* Takes back what machine_release() gave up. If it cannot, the guest stays paused. */
int machine_thaw(struct machine *machine, struct vmm_error *err);

/* While frozen. It may dirty guest memory, so sync the dirty log afterwards. */
int machine_save(struct machine *machine, struct state *state, struct vmm_error *err);

/* While frozen. Until a machine_load() has succeeded, the guest can neither run nor be saved. */
void machine_forget(struct machine *machine);

/* As vmm_list_devices(). */
int machine_list_devices(struct machine *machine, vmm_device_fn report, void *opaque,
                         struct vmm_error *err);

/* Flushes disks while the guest runs, so that little is left for machine_release(). */
int machine_flush(struct machine *machine, struct vmm_error *err);

/* While frozen: lets a target claim the disks. */
int machine_release(struct machine *machine, struct vmm_error *err);

/* The commit point: the guest never runs here again. Fails if it has exited meanwhile. */
int machine_hand_over(struct machine *machine, bool *paused, struct vmm_error *err);

/* ---- Life cycle ---- */

int machine_resume(struct machine *machine, struct vmm_error *err);

/* Any thread; never blocks. The first reason stands. Aborts the job and shuts the pager down. */
void machine_exit(struct machine *machine, enum vmm_exit reason, const struct vmm_error *error);

/* While set, a guest that ends by itself only stops, so that a job can finish. Any thread. */
void machine_linger(struct machine *machine, bool linger);

/* machine_exit() with VMM_EXIT_FAILED. Returns the error's code. */
int machine_fail(struct machine *machine, const struct vmm_error *error);

/* Any thread. */
enum vmm_state machine_state(struct machine *machine);
const char *machine_state_name(enum vmm_state state);
bool machine_is_running(struct machine *machine); /* and not frozen */

/* Fails, naming the state, unless the guest is running or paused. */
int machine_require_live(struct machine *machine, struct vmm_error *err);

int machine_wait(struct machine *machine, uint64_t deadline_ns, enum vmm_exit *reason,
                 struct vmm_error *err);
