/* Builds the arm64 board, and joins its parts to arch.h. */
#include <inttypes.h>
#include <stdlib.h>

#include "arch/arm64/arm64.h"

#define DEFAULT_ADDRESS_BITS 40

const char arch_name[] = "arm64";
const char arch_default_cmdline[] = "console=ttyS0 panic=-1 " PANIC_OPTION;

unsigned arch_memory_layout(uint64_t size_bytes, struct memory_region regions[MEMORY_MAX_REGIONS])
{
    regions[0] = (struct memory_region){RAM_GPA, size_bytes, 0};
    return 1;
}

int arch_vm_type(const struct vm_config *config, unsigned long *type, struct vmm_error *err)
{
    int limit = kvm_capability(config->kvm_fd, KVM_CAP_ARM_VM_IPA_SIZE);
    int bits = 64 - __builtin_clzll(RAM_GPA + config->memory->size_bytes - 1);

    if (bits > limit)
        return error_set(err, EINVAL,
                         "%" PRIu64 " MiB of memory needs %d address bits, and this host gives a "
                         "guest %d",
                         config->memory->size_bytes / MIB, bits, limit);
    *type = KVM_VM_TYPE_ARM_IPA_SIZE(max_u64(bits, min_u64(DEFAULT_ADDRESS_BITS, limit)));
    return 0;
}

int arch_vm_init(struct vm *vm, struct state *model, struct vmm_error *err)
{
    struct kvm_enable_cap explain_aborts = {.cap = KVM_CAP_ARM_NISV_TO_USER};
    int ret;

    vm->arch = calloc(1, sizeof(*vm->arch));
    if (!vm->arch)
        return error_no_memory(err);
    vm->arch->gic_fd = -1;
    ret = model_init(vm, model, err);
    if (!ret)
        ret = kvm_ioctl(vm->fd, KVM_ARM_PREFERRED_TARGET, &vm->arch->init, err);
    if (!ret)
        ret = kvm_ioctl(vm->fd, KVM_ENABLE_CAP, &explain_aborts, err);
    if (!ret)
        ret = gic_create(vm, err);
    if (!ret)
        ret = panic_init(vm, BUS_MMIO, PANIC_GPA, PANIC_MARK_GPA, err);
    return ret ? ret : rtc_init(vm, err);
}

/* SVE, pointer authentication and the PMU are each off unless asked for here. */
int arch_vcpu_init(struct vcpu *vcpu, struct vmm_error *err)
{
    uint64_t steal_time_gpa = STEAL_TIME_GPA + (uint64_t)vcpu->index * STEAL_TIME_BYTES;
    struct kvm_device_attr steal_time = {.group = KVM_ARM_VCPU_PVTIME_CTRL,
                                         .attr = KVM_ARM_VCPU_PVTIME_IPA,
                                         .addr = (uintptr_t)&steal_time_gpa};
    struct kvm_vcpu_init init = vcpu->vm->arch->init;
    int ret;

    init.features[0] = 1u << KVM_ARM_VCPU_PSCI_0_2 | (vcpu->index != 0) << KVM_ARM_VCPU_POWER_OFF;
    ret = kvm_ioctl(vcpu->fd, KVM_ARM_VCPU_INIT, &init, err);
    if (!ret && vm_capability(vcpu->vm, KVM_CAP_STEAL_TIME))
        ret = kvm_ioctl(vcpu->fd, KVM_SET_DEVICE_ATTR, &steal_time, err);
    return ret;
}

int arch_vm_finish(struct vm *vm, struct vmm_error *err)
{
    int ret = gic_start(vm, err);

    return ret ? ret : model_settle(vm, err);
}

void arch_vm_destroy(struct vm *vm)
{
    close_fd(&vm->arch->gic_fd);
    free(vm->arch);
    vm->arch = NULL;
}

_Static_assert(FIRST_VIRTIO_IRQ + MAX_SLOTS - 2 <= SHARED_IRQS, "too few interrupt lines");

int arch_place_slot(struct vm *vm, unsigned index, struct device_slot *slot, struct vmm_error *err)
{
    (void)vm, (void)err;
    slot->space = BUS_MMIO;
    switch (slot->kind) {
    case SLOT_UART:
        slot->base = UART_GPA;
        slot->size_bytes = 8;
        slot->irq = UART_IRQ;
        break;
    case SLOT_VIRTIO:
        slot->base = VIRTIO_GPA + (uint64_t)index * DEVICE_BYTES;
        slot->size_bytes = DEVICE_BYTES;
        slot->irq = FIRST_VIRTIO_IRQ + index;
        break;
    case SLOT_GENERATION_ID:
        slot->base = GENERATION_ID_GPA;
        slot->size_bytes = 16;
        slot->irq = GENERATION_ID_IRQ;
        break;
    }
    return 0;
}

/* The vCPUs come first: the GIC finds each by the affinity in its registers. */
static int transfer(struct vm *vm, struct state *state, struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < vm->vcpu_count; i++)
        ret = registers_transfer(&vm->vcpus[i], state, err);
    if (!ret)
        ret = gic_transfer(vm, state, err);
    return ret ? ret : rtc_transfer(vm, state, err);
}

int arch_save(struct vm *vm, struct state *state, struct vmm_error *err)
{
    return transfer(vm, state, err);
}

int arch_load(struct vm *vm, struct state *state, enum wake_reason wake, struct vmm_error *err)
{
    struct memory_span steal_time;
    int ret = memory_acquire(vm->memory, STEAL_TIME_GPA,
                             (uint64_t)vm->vcpu_count * STEAL_TIME_BYTES, MEMORY_READ, &steal_time);

    (void)wake;
    if (ret)
        return error_code(err, ret, "cannot fetch the guest's steal time");
    memory_release(vm->memory, &steal_time);
    return transfer(vm, state, err);
}

/* KVM logs its writes of steal time, and without an ITS it writes nothing else. */
void arch_mark_dirty(struct vm *vm)
{
    (void)vm;
}

void arch_vcpu_resuming(struct vcpu *vcpu)
{
    (void)vcpu;
}

uint64_t arch_vcpu_pc(struct vcpu *vcpu)
{
    uint64_t pc = 0;

    register_get(vcpu, CORE_REGISTER(pc), &pc, NULL);
    return pc;
}

bool arch_vcpu_has_stopped(struct vcpu *vcpu)
{
    struct kvm_mp_state mp;

    return !kvm_ioctl(vcpu->fd, KVM_GET_MP_STATE, &mp, NULL) && mp.mp_state == KVM_MP_STATE_STOPPED;
}

int arch_vcpu_exit(struct vcpu *vcpu, struct vmm_error *err)
{
    const struct kvm_run *run = vcpu->run;

    if (run->exit_reason == KVM_EXIT_ARM_NISV)
        return error_set(err, EIO,
                         "vCPU %u at %#" PRIx64 " touched %#" PRIx64 ", which is not RAM, with an "
                         "instruction that KVM cannot emulate; only plain loads and stores reach "
                         "devices",
                         vcpu->index, arch_vcpu_pc(vcpu), (uint64_t)run->arm_nisv.fault_ipa);
    return error_set(err, EIO,
                     "vCPU %u at %#" PRIx64 " left KVM for reason %u (%s); the host's kernel log "
                     "may say more",
                     vcpu->index, arch_vcpu_pc(vcpu), run->exit_reason,
                     run->exit_reason == KVM_EXIT_FAIL_ENTRY       ? "the CPU refused to enter it"
                     : run->exit_reason == KVM_EXIT_INTERNAL_ERROR ? "an internal error"
                                                                   : "unexpected");
}

int arch_ctrl_alt_del(struct vm *vm, struct vmm_error *err)
{
    (void)vm;
    return error_set(err, ENOTSUP, "an arm64 guest has no keyboard; shut it down from inside");
}

bool arch_has_nested_paging(int kvm_fd)
{
    (void)kvm_fd;
    return true; /* KVM does not load without stage 2 */
}

int arch_probe_linux(int kvm_fd, struct vmm_error *err)
{
    struct kvm_create_device gic = {.type = KVM_DEV_TYPE_ARM_VGIC_V3,
                                    .flags = KVM_CREATE_DEVICE_TEST};
    int limit = kvm_capability(kvm_fd, KVM_CAP_ARM_VM_IPA_SIZE);
    int fd = kvm_ioctl(kvm_fd, KVM_CREATE_VM, KVM_VM_TYPE_ARM_IPA_SIZE(limit), err);
    int ret = fd < 0 ? fd : 0;

    if (!ret && kvm_ioctl(fd, KVM_CREATE_DEVICE, &gic, NULL))
        ret = error_set(err, ENOTSUP, "this host has no GICv3");
    close_fd(&fd);
    return ret;
}

const uint64_t arch_boot_timer_gpa = BOOT_TIMER_GPA;
