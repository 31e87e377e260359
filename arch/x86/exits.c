/* Explains the exits that mean a guest cannot go on. */
#include <asm/processor-flags.h>
#include <inttypes.h>
#include <stdio.h>

#include "arch/x86/x86.h"

#define MAX_INSTRUCTION_BYTES 15

void arch_vcpu_resuming(struct vcpu *vcpu)
{
    /* Tells the guest's watchdogs that it was stopped. It fails if there is no kvmclock. */
    kvm_ioctl(vcpu->fd, KVM_KVMCLOCK_CTRL, 0, NULL);
}

uint64_t arch_vcpu_pc(struct vcpu *vcpu)
{
    struct kvm_regs regs = {0};
    struct kvm_sregs sregs = {0};

    kvm_ioctl(vcpu->fd, KVM_GET_REGS, &regs, NULL);
    kvm_ioctl(vcpu->fd, KVM_GET_SREGS, &sregs, NULL);
    return sregs.cs.base + regs.rip;
}

bool arch_vcpu_has_stopped(struct vcpu *vcpu)
{
    struct kvm_mp_state mp;
    struct kvm_regs regs;

    if (kvm_ioctl(vcpu->fd, KVM_GET_MP_STATE, &mp, NULL) ||
        kvm_ioctl(vcpu->fd, KVM_GET_REGS, &regs, NULL))
        return false;
    return mp.mp_state == KVM_MP_STATE_UNINITIALIZED || mp.mp_state == KVM_MP_STATE_INIT_RECEIVED ||
           (mp.mp_state == KVM_MP_STATE_HALTED && !(regs.rflags & X86_EFLAGS_IF));
}

static void describe_instruction(struct vcpu *vcpu, uint64_t pc, char *text, size_t capacity)
{
    size_t length = 0;

    snprintf(text, capacity, " unreadable");
    for (unsigned i = 0; i < MAX_INSTRUCTION_BYTES; i++) {
        struct kvm_translation where = {.linear_address = pc + i};
        uint8_t byte;

        if (kvm_ioctl(vcpu->fd, KVM_TRANSLATE, &where, NULL) || !where.valid ||
            memory_read(vcpu->vm->memory, where.physical_address, &byte, 1))
            break;
        length += (size_t)snprintf(text + length, capacity - length, " %02x", byte);
    }
}

static const char *likely_cause(uint32_t suberror)
{
    switch (suberror) {
    case KVM_INTERNAL_ERROR_EMULATION:
        return "KVM cannot emulate this instruction: either this host's KVM is software-based and "
               "cannot run such a guest (see `vmm doctor`), or the guest ran code outside its RAM";
    case KVM_INTERNAL_ERROR_SIMUL_EX:
    case KVM_INTERNAL_ERROR_DELIVERY_EV:
        return "the guest's interrupt table or stack is probably outside its RAM";
    default:
        return "the host's kernel log may say more";
    }
}

int arch_vcpu_exit(struct vcpu *vcpu, struct vmm_error *err)
{
    const struct kvm_run *run = vcpu->run;
    uint64_t pc = arch_vcpu_pc(vcpu);
    char bytes[3 * MAX_INSTRUCTION_BYTES + 1];

    switch (run->exit_reason) {
    case KVM_EXIT_SHUTDOWN:
        /* A PC resets, and some guests reboot that way on purpose. */
        log_warning(vcpu->vm->config.log, "vCPU %u reset the VM by a triple fault", vcpu->index);
        platform_reset(vcpu->vm);
        return 0;
    case KVM_EXIT_FAIL_ENTRY:
        return error_set(err, EIO,
                         "the CPU refused to enter vCPU %u at %#" PRIx64 " (reason %#" PRIx64
                         "); its registers are probably invalid",
                         vcpu->index, pc, (uint64_t)run->fail_entry.hardware_entry_failure_reason);
    case KVM_EXIT_INTERNAL_ERROR:
        describe_instruction(vcpu, pc, bytes, sizeof(bytes));
        return error_set(err, EIO, "KVM internal error %u on vCPU %u at %#" PRIx64 " (bytes%s); %s",
                         run->internal.suberror, vcpu->index, pc, bytes,
                         likely_cause(run->internal.suberror));
    default:
        return error_set(err, EIO,
                         "vCPU %u at %#" PRIx64 " left KVM for reason %u, which vmm never asks for",
                         vcpu->index, pc, run->exit_reason);
    }
}
