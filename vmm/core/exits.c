/* One KVM_RUN, and what each way out of it needs. */
#include <inttypes.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/core/arch.h"
#include "vmm/core/halt.h"

/* What kvm_run holds for KVM_EXIT_MEMORY_FAULT. */
struct memory_fault_exit {
    uint64_t flags, gpa, size;
};

/* And for KVM_EXIT_SYSTEM_EVENT, whose fields have other names in each kernel's header. */
struct system_event_exit {
    uint32_t type, count;
    uint64_t flags;
};
#define RESET_FLAG_WARM 1 /* PSCI's SYSTEM_RESET2 */

/* A page that faults this often in a row, though the pager has it, will never work. */
#define MAX_SAME_FAULTS 1000

static void count_exit(struct vcpu *vcpu, enum exit_kind kind)
{
    atomic_fetch_add_explicit(&vcpu->exits[kind], 1, memory_order_relaxed);
    if (kind != EXIT_MEMORY_FAULT)
        vcpu->same_faults = 0;
}

static int resolve_fault(struct vcpu *vcpu, uint64_t offset, struct vmm_error *err)
{
    struct guest_memory *memory = vcpu->vm->memory;
    uint64_t page = offset / memory->layout.page_bytes;

    count_exit(vcpu, EXIT_MEMORY_FAULT);
    vcpu->same_faults = page == vcpu->last_fault ? vcpu->same_faults + 1 : 0;
    vcpu->last_fault = page;
    if (vcpu->same_faults > MAX_SAME_FAULTS)
        return error_set(err, EHWPOISON,
                         "vCPU %u cannot use guest page %#" PRIx64 " although it "
                         "is present; the host's memory may be faulty (see dmesg)",
                         vcpu->index, page);
    return pager_resolve(memory->pager, vcpu->index, page, err);
}

/* Delivers a signal that was meant for the program, as if this thread had never taken it. */
static void pass_on(siginfo_t *info)
{
    sigset_t only;

    sigemptyset(&only);
    sigaddset(&only, info->si_signo);
    syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), info->si_signo, info);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    pthread_sigmask(SIG_BLOCK, &only, NULL);
}

/* A kick, or the SIGBUS by which KVM reports a poisoned page. Either is still pending. */
static int take_signal(struct vcpu *vcpu, struct vmm_error *err)
{
    const struct guest_memory *memory = vcpu->vm->memory;
    const struct timespec no_wait = {0};
    sigset_t wanted;
    siginfo_t info;

    sigemptyset(&wanted);
    sigaddset(&wanted, VCPU_KICK_SIGNAL);
    sigaddset(&wanted, SIGBUS);
    if (sigtimedwait(&wanted, &info, &no_wait) == SIGBUS) {
        uint64_t offset = (uintptr_t)info.si_addr - (uintptr_t)memory->layout.base;

        if (info.si_code == BUS_MCEERR_AR && offset < memory->size_bytes)
            return resolve_fault(vcpu, offset, err);
        pass_on(&info);
    }
    count_exit(vcpu, EXIT_SIGNAL);
    halt_answer(vcpu);
    return 0;
}

static int memory_fault(struct vcpu *vcpu, struct vmm_error *err)
{
    struct memory_fault_exit fault;
    uint64_t offset;

    if (vcpu->run->exit_reason != KVM_EXIT_MEMORY_FAULT)
        return error_set(err, EFAULT,
                         "vCPU %u at %#" PRIx64 " touched memory that the host could "
                         "not supply, and KVM gave no address; likely causes are too few huge "
                         "pages, a full tmpfs, or a mapped snapshot that was truncated",
                         vcpu->index, arch_vcpu_pc(vcpu));
    memcpy(&fault, vcpu->run->padding, sizeof(fault));
    if (fault.flags || !memory_offset(vcpu->vm->memory, fault.gpa, 1, &offset))
        return error_set(err, EFAULT,
                         "vCPU %u faulted on address %#" PRIx64 " (flags %#" PRIx64
                         "), which is not ordinary guest memory",
                         vcpu->index, fault.gpa, fault.flags);
    return resolve_fault(vcpu, offset, err);
}

static void port_io(struct vcpu *vcpu)
{
    struct kvm_run *run = vcpu->run;
    uint8_t *data = (uint8_t *)run + run->io.data_offset;

    for (uint32_t i = 0; i < run->io.count; i++, data += run->io.size)
        bus_access(&vcpu->vm->bus, BUS_PORT, run->io.port, data, run->io.size,
                   run->io.direction == KVM_EXIT_IO_OUT);
}

static int mmio(struct vcpu *vcpu, struct vmm_error *err)
{
    struct guest_memory *memory = vcpu->vm->memory;
    struct kvm_run *run = vcpu->run;
    uint64_t gpa = run->mmio.phys_addr, offset;
    int ret;

    if (!memory_offset(memory, gpa, run->mmio.len, &offset)) {
        bus_access(&vcpu->vm->bus, BUS_MMIO, gpa, run->mmio.data, run->mmio.len,
                   run->mmio.is_write);
        return 0;
    }
    /* KVM's emulator takes an operand on a poisoned page for a device. */
    ret = run->mmio.is_write ? memory_write(memory, gpa, run->mmio.data, run->mmio.len)
                             : memory_read(memory, gpa, run->mmio.data, run->mmio.len);
    return ret ? error_code(err, ret, "cannot fetch guest memory at %#" PRIx64, gpa) : 0;
}

static int system_event(struct vcpu *vcpu, struct vmm_error *err)
{
    uint32_t type = vcpu->run->system_event.type;
    struct system_event_exit event;

    memcpy(&event, vcpu->run->padding, sizeof(event));
    if (type != KVM_SYSTEM_EVENT_SHUTDOWN && type != KVM_SYSTEM_EVENT_RESET)
        return error_set(err, EIO, "vCPU %u at %#" PRIx64 " reported %s (system event %u)",
                         vcpu->index, arch_vcpu_pc(vcpu),
                         type == KVM_SYSTEM_EVENT_CRASH ? "a crash" : "something unknown", type);
    if (type == KVM_SYSTEM_EVENT_RESET)
        vm_reset(vcpu->vm, event.flags & RESET_FLAG_WARM);
    else
        vm_exit(vcpu->vm, VMM_EXIT_POWER_OFF, NULL);
    return 0;
}

static int run_failed(struct vcpu *vcpu, int code, struct vmm_error *err)
{
    switch (code) {
    case EINTR:
        return take_signal(vcpu, err);
    case EAGAIN: /* an x86 secondary has been sent INIT */
        return 0;
    case EFAULT:
    case EHWPOISON:
        return memory_fault(vcpu, err);
    default:
        return error_code(err, code, "KVM cannot run vCPU %u at %#" PRIx64, vcpu->index,
                          arch_vcpu_pc(vcpu));
    }
}

int vcpu_step(struct vcpu *vcpu, struct vmm_error *err)
{
    struct kvm_run *run = vcpu->run;

    /* KVM leaves the reason alone when it has none for an EFAULT. */
    if (run->exit_reason == KVM_EXIT_MEMORY_FAULT)
        run->exit_reason = KVM_EXIT_UNKNOWN;
    vcpu->io_pending = false;
    if (ioctl(vcpu->fd, KVM_RUN, 0) < 0)
        return run_failed(vcpu, errno, err);

    vcpu->io_pending = true;
    switch (run->exit_reason) {
    case KVM_EXIT_IO:
        count_exit(vcpu, EXIT_IO);
        port_io(vcpu);
        return 0;
    case KVM_EXIT_MMIO:
        count_exit(vcpu, EXIT_MMIO);
        return mmio(vcpu, err);
    case KVM_EXIT_INTR:
        return take_signal(vcpu, err);
    case KVM_EXIT_SYSTEM_EVENT:
        count_exit(vcpu, EXIT_OTHER);
        return system_event(vcpu, err);
    default:
        count_exit(vcpu, EXIT_OTHER);
        return arch_vcpu_exit(vcpu, err);
    }
}
