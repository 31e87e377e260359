/*
 * A vCPU that has stopped can still be woken by another. So all are asked, and their answers count
 * only if none has entered the guest since before the question. A guest that runs is never asked.
 */
#include "vmm/core/halt.h"

#include "vmm/base/file.h"
#include "vmm/core/arch.h"

#define ANSWER_MS 100

static bool has_run(struct vcpu *vcpu)
{
    uint64_t before = vcpu->halt.exits;

    if (!vcpu->halt.exits_offset)
        vcpu->halt.exits_offset = vcpu_find_kvm_stat(vcpu, "exits");
    return vcpu->halt.exits_offset < 0 ||
           pread_exact(vcpu->stats_fd, &vcpu->halt.exits, sizeof(before),
                       (uint64_t)vcpu->halt.exits_offset) ||
           vcpu->halt.exits != before;
}

static bool ask(struct vcpu *vcpu)
{
    struct vm *vm = vcpu->vm;

    pthread_mutex_lock(&vm->lock);
    bool asking = vcpu->active && vcpu->halt.answer == HALT_UNKNOWN;

    if (asking) {
        vcpu->halt.answer = HALT_ASKED;
        pthread_kill(vcpu->thread.handle, VCPU_KICK_SIGNAL);
    }
    pthread_mutex_unlock(&vm->lock);
    return asking;
}

int halt_check(struct vm *vm)
{
    bool ran = false, stopped = vm->order == VCPUS_RUN, asked = false;
    struct vmm_error error;

    for (unsigned i = 0; i < vm->vcpu_count; i++)
        stopped &= vm->vcpus[i].halt.answer == HALT_STOPPED;
    for (unsigned i = 0; i < vm->vcpu_count; i++)
        ran |= has_run(&vm->vcpus[i]);
    for (unsigned i = 0; i < vm->vcpu_count; i++) {
        if (ran)
            vm->vcpus[i].halt.answer = HALT_UNKNOWN;
        else
            asked |= ask(&vm->vcpus[i]);
    }
    if (stopped && !ran) {
        error_write(&error, -EOWNERDEAD,
                    "the guest has halted all its CPUs and can never run again; its console says "
                    "why. To end it cleanly, power it off");
        vm_exit(vm, VMM_EXIT_FAILED, &error);
    }
    return asked ? ANSWER_MS : HALT_CHECK_MS;
}

void halt_answer(struct vcpu *vcpu)
{
    enum halt_answer asked = HALT_ASKED;

    if (vcpu->halt.answer == asked)
        atomic_compare_exchange_strong(&vcpu->halt.answer, &asked,
                                       arch_vcpu_has_stopped(vcpu) ? HALT_STOPPED : HALT_WAITING);
}
