/* What a machine's owner can do with it, beyond what a job can. Control threads only. */
#pragma once

#include "devices/devices.h"
#include "vmm/machine/machine.h"

struct vcpu;

/* `config` has this version's size. */
int machine_create(const struct vmm_config *config, struct machine **machine,
                   struct vmm_error *err);
void machine_destroy(struct machine *machine);

/* These two are for before it is reserved. All but the size and the vCPUs may be adjusted. */
struct pager_config *machine_paging(struct machine *machine);
void machine_set_keeper(struct machine *machine, struct keeper *keeper);

int machine_boot(struct machine *machine, const struct vmm_boot *boot, struct vmm_error *err);

/* Of a machine that has exited: keeps its shape, and makes it empty for machine_boot() again. */
int machine_reset(struct machine *machine, struct vmm_error *err);

void machine_run_until(struct machine *machine, uint64_t boottime_ns);
int machine_pause(struct machine *machine, struct vmm_error *err);
int machine_ctrl_alt_del(struct machine *machine, struct vmm_error *err);

/* As vmm_event_fd() and vmm_take_events(). */
int machine_event_fd(const struct machine *machine);
unsigned machine_take_events(struct machine *machine);

/* As vmm_get_note() and vmm_set_metadata(). */
const char *machine_note(const struct machine *machine);
int machine_set_metadata(struct machine *machine, const char *text, struct vmm_error *err);

enum vmm_backend machine_backend(struct machine *machine);

/* NULL until it is assembled, or if there is no such vCPU. */
struct devices *machine_devices(const struct machine *machine);
const struct vcpu *machine_vcpu(const struct machine *machine, unsigned index);

/* Fails, and says why, if this host is found to be unable to run the guest, which is Linux. */
int machine_check_linux(struct machine *machine, struct vmm_error *err);

/*
 * Brackets a change to a live machine's devices; the second follows whatever the first returns, and
 * returns `result`. A change that is `exclusive` is refused during a job.
 */
int machine_begin_change(struct machine *machine, bool exclusive, struct vmm_error *err);
int machine_end_change(struct machine *machine, int result);
