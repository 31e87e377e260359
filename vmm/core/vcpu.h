/*
 * One thread for each vCPU around KVM_RUN. While the vCPUs are parked, their pending I/O is
 * complete and a control thread may use their descriptors.
 */
#pragma once

#include <signal.h>
#include <time.h>

#include "vmm/core/compat.h"
#include "vmm/core/vm.h"

#define VCPU_KICK_SIGNAL SIGRTMIN

/* From Linux 6.8. */
#ifndef KVM_EXIT_MEMORY_FAULT
#define KVM_EXIT_MEMORY_FAULT 39
#endif

enum exit_kind {
    EXIT_IO,
    EXIT_MMIO,
    EXIT_MEMORY_FAULT,
    EXIT_SIGNAL,
    EXIT_OTHER,
    EXIT_KINDS
};

enum halt_answer {
    HALT_UNKNOWN,
    HALT_ASKED,
    HALT_WAITING, /* for something that can come from outside */
    HALT_STOPPED,
};

struct vcpu {
    _Alignas(64) struct vm *vm;
    unsigned index;
    int fd;
    int stats_fd; /* opened early, since a vCPU ioctl waits for KVM_RUN; negative if none */
    struct kvm_run *run;
    size_t run_bytes;
    struct thread thread;
    bool active;       /* not parked; under the VM's lock */
    uint64_t until_ns; /* its timer kicks it then; 0 if it has none */
    timer_t timer;
    bool io_pending;      /* KVM has yet to see the result of the last exit */
    uint64_t last_fault;  /* the page of the last memory fault... */
    unsigned same_faults; /* ...and how often it has come in a row */
    _Atomic uint64_t exits[EXIT_KINDS];
    struct {
        int64_t exits_offset;
        uint64_t exits; /* from the guest to KVM, when last looked at */
        _Atomic enum halt_answer answer;
    } halt;
};

int vcpu_create(struct vm *vm, struct vcpu *vcpu, unsigned index, struct vmm_error *err);
void vcpu_destroy(struct vcpu *vcpu);

/* Starts the threads, parked. */
int vcpus_start(struct vm *vm, const unsigned *pin_cpus, size_t pin_count, struct vmm_error *err);

/* Tells every vCPU what to do, without waiting. VCPUS_QUIT is final. */
void vcpus_order(struct vm *vm, enum vcpu_order order);

/* After the limit on their running has moved. */
void vcpus_look_again(struct vm *vm);

/* On the vCPU's thread: whether vm->run should go on. */
bool vcpu_may_run(const struct vcpu *vcpu);

/* False if a vCPU is still not parked at the deadline. */
bool vcpus_wait_parked(struct vm *vm, uint64_t deadline_ns);

void vcpus_join(struct vm *vm);

/* KVM's vm->run. */
int vcpu_run(struct vcpu *vcpu, struct vmm_error *err);

/* On the vCPU's thread: KVM_RUN once, and whatever its exit needs. */
int vcpu_step(struct vcpu *vcpu, struct vmm_error *err);

void vcpu_get_stats(const struct vcpu *vcpu, struct vmm_vcpu_stats *stats);
int vcpu_get_kvm_stats(const struct vcpu *vcpu, vmm_counter_fn report, void *opaque,
                       struct vmm_error *err);

/* Where a counter is in `stats_fd`, or -1. */
int64_t vcpu_find_kvm_stat(const struct vcpu *vcpu, const char *name);
