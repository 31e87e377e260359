/* The inside of a machine, for this folder alone. */
#pragma once

#include "devices/devices.h"
#include "vmm/machine/control.h"
#include "vmm/machine/guest.h"
#include "vmm/machine/job.h"

struct machine {
    struct vmm_config config; /* a private, checked copy */
    struct log log;
    struct spawner spawner;
    int kvm_fd;
    struct pager_config paging;
    unsigned needs; /* of the backing */
    struct keeper *keeper;
    char *note;                 /* NULL, or set before `assembled` and then for good */
    struct state *former_shape; /* from machine_reset() until the boot */

    /* Valid once `assembled` is set, and then until the machine is destroyed. */
    struct machine_shape shape;
    struct guest_memory *memory;
    struct vm *vm;
    struct loop *loop;
    struct devices *devices;
    struct device_env device_env;
    struct loop_watch halt_timer;
    atomic_bool reserved, assembled;
    _Atomic uint64_t run_until_ns;

    /* Held across a pause or a resume, and taken before `lock`. */
    pthread_mutex_t transition;
    atomic_bool frozen; /* by a job */
    bool stopped;       /* the vCPUs are parked and the devices paused */
    atomic_bool torn;   /* see machine_forget() */

    /* Never held across anything that can block. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum vmm_state state;
    enum vmm_exit exit_reason;
    struct vmm_error exit_error;
    bool lingers;
    enum vmm_exit late_reason; /* how the guest has ended meanwhile */
    struct vmm_error late_error;
    int event_fd;
    unsigned events;
    struct vmm_job *job; /* the latest */
};

/* With `lock` held: raises VMM_EVENT_ bits. */
void machine_notify(struct machine *machine, unsigned events);

int machine_check_whole(const struct machine *machine, struct vmm_error *err);

/* Undoes any part of the assembly of a machine that has exited. */
void machine_take_apart(struct machine *machine);

void job_abort(struct machine *machine);
