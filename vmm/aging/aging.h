/*
 * The ager finds a VM's working set and gives its idle memory back to the host, on a thread of its
 * own. It works page by page through the pager (pages.h), or leaves the pages to the kernel and
 * drives its reclaim (kernel.h). It never pauses a vCPU.
 *
 * Any thread may make these calls. All accept the NULL ager of a VM that asks for none.
 */
#pragma once

#include "vmm/machine/control.h"

struct ager;

struct ager_stats {
    bool known; /* whether working_set_bytes is */
    uint64_t working_set_bytes, working_set_age_ms;
    uint64_t cold_store_bytes;
    uint64_t passes;
    uint64_t pass_ns; /* spent in all of them, apart from eviction */
    int thread_id;
};

/*
 * Comes before the machine is reserved, because it chooses the backing. It enters the cgroup and
 * opens its files now, and begins to age once the guest runs.
 */
int ager_create(struct machine *machine, struct ager **ager, struct vmm_error *err);

/* Ends the thread. Comes after machine_exit() and before machine_destroy(). */
void ager_stop(struct ager *ager);

/* Comes after machine_destroy(), since the pager uses the cold store to the last. */
void ager_destroy(struct ager *ager);

/* While held, the ager begins no pass. */
void ager_hold(struct ager *ager, bool held);

void ager_get_stats(struct ager *ager, struct ager_stats *stats);

/* As vmm_get_heat() and vmm_reclaim(). */
int ager_get_heat(struct ager *ager, struct vmm_heat_cell *cells, size_t count,
                  struct vmm_error *err);
int ager_reclaim(struct ager *ager, uint64_t bytes, uint64_t *reclaimed_bytes,
                 struct vmm_error *err);

/* Reports on cgroups, MGLRU, swap and the cold store, and changes nothing. No check FAILS. */
void aging_doctor(vmm_check_fn report, void *opaque);

/* After ager_stop() and machine_reset(). Its cgroup and its store stay, as privileges may not. */
void ager_reset(struct ager *ager);
