/* Builds the PC: memory layout, interrupt controllers, timer, power-off and device slots. */
#include <inttypes.h>
#include <stdlib.h>

#include "arch/x86/x86.h"

#define PIC_ALL_MASKED 0xff

/* Where a PC's firmware is told to skip its memory test. */
#define RESET_FLAG_GPA  0x472
#define RESET_FLAG_WARM 0x1234

const char arch_name[] = "x86_64";
const char arch_default_cmdline[] = "console=ttyS0 reboot=k panic=-1 " PANIC_OPTION " pci=off";

unsigned arch_memory_layout(uint64_t size_bytes, struct memory_region regions[MEMORY_MAX_REGIONS])
{
    uint64_t low_bytes = min_u64(size_bytes, LOW_RAM_END_GPA);

    regions[0] = (struct memory_region){0, low_bytes, 0};
    regions[1] = (struct memory_region){HIGH_RAM_GPA, size_bytes - low_bytes, low_bytes};
    return size_bytes > low_bytes ? 2 : 1;
}

int arch_vm_type(const struct vm_config *config, unsigned long *type, struct vmm_error *err)
{
    (void)config, (void)err;
    *type = 0;
    return 0;
}

static uint64_t sleep_read(void *opaque, uint64_t offset, unsigned size)
{
    (void)opaque, (void)offset, (void)size;
    return 0;
}

static void sleep_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    (void)offset, (void)size;
    if (value == (SLEEP_TYPE_OFF << SLEEP_TYPE_SHIFT | SLEEP_ENABLE))
        vm_exit(opaque, VMM_EXIT_POWER_OFF, NULL);
}

void platform_reset(struct vm *vm)
{
    uint16_t flag = 0;

    memory_read(vm->memory, RESET_FLAG_GPA, &flag, sizeof(flag));
    vm_reset(vm, flag == RESET_FLAG_WARM);
}

static int disable_exits(struct vm *vm, struct vmm_error *err)
{
    struct kvm_enable_cap cap = {.cap = KVM_CAP_X86_DISABLE_EXITS};

    cap.args[0] = (unsigned)vm_capability(vm, KVM_CAP_X86_DISABLE_EXITS) &
                  (KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE);
    if (!cap.args[0])
        return error_set(err, ENOTSUP, "this KVM cannot give a guest dedicated CPUs");
    /* A guest that booted on shared CPUs halts to wait for a lock, and only KVM can wake it. */
    if (cpuid_has_unhalt(&vm->arch->cpuid)) {
        log_info(vm->config.log, "HLT exits stay on, as the guest was booted on shared CPUs");
        cap.args[0] &= ~(uint64_t)KVM_X86_DISABLE_EXITS_HLT;
    }
    return kvm_ioctl(vm->fd, KVM_ENABLE_CAP, &cap, err);
}

/* KVM gives an AMD guest four counters whatever CPUID says. This fails where there are none. */
static void disable_counters(struct vm *vm)
{
    struct kvm_enable_cap cap = {.cap = KVM_CAP_PMU_CAPABILITY, .args = {KVM_PMU_CAP_DISABLE}};

    kvm_ioctl(vm->fd, KVM_ENABLE_CAP, &cap, NULL);
}

/*
 * While the PIT makes up for lost ticks, KVM keeps AVIC off. Stopping that waits for two grace
 * periods, which is milliseconds, so only a host that uses AVIC does it.
 */
static int create_pit(struct vm *vm, struct vmm_error *err)
{
    struct kvm_pit_config pit = {.flags = KVM_PIT_SPEAKER_DUMMY};
    struct kvm_reinject_control lose_ticks = {.pit_reinject = 0};
    int ret = kvm_ioctl(vm->fd, KVM_CREATE_PIT2, &pit, err);

    if (!ret && cpuid_is_amd(&vm->arch->cpuid) &&
        kvm_parameter("/sys/module/kvm_amd/parameters/avic"))
        ret = kvm_ioctl(vm->fd, KVM_REINJECT_CONTROL, &lose_ticks, err);
    return ret;
}

/* As firmware leaves it. A guest that ACPI tells there is no PIC never masks it itself. */
static int mask_pic(struct vm *vm, struct vmm_error *err)
{
    struct kvm_irqchip chip = {.chip_id = KVM_IRQCHIP_PIC_MASTER};
    int ret = kvm_ioctl(vm->fd, KVM_GET_IRQCHIP, &chip, err);

    chip.chip.pic.imr = PIC_ALL_MASKED;
    return ret ? ret : kvm_ioctl(vm->fd, KVM_SET_IRQCHIP, &chip, err);
}

int arch_vm_init(struct vm *vm, struct state *model, struct vmm_error *err)
{
    const struct bus_handler sleep_register = {sleep_read, sleep_write, vm};
    int ret;

    vm->arch = calloc(1, sizeof(*vm->arch));
    if (!vm->arch)
        return error_no_memory(err);
    ret = model_init(vm, model, err);
    if (!ret && vm->config.cpu_mode == VMM_CPU_DEDICATED)
        ret = disable_exits(vm, err);
    if (!ret && !vm->arch->counters)
        disable_counters(vm);
    if (!ret)
        ret = kvm_ioctl(vm->fd, KVM_SET_TSS_ADDR, KVM_TSS_GPA, err);
    if (!ret)
        ret = kvm_ioctl(vm->fd, KVM_CREATE_IRQCHIP, 0, err);
    if (!ret)
        ret = mask_pic(vm, err);
    if (!ret)
        ret = create_pit(vm, err);
    if (!ret)
        ret = i8042_init(vm, err);
    if (!ret)
        ret = rtc_init(vm, err);
    if (!ret)
        ret = panic_init(vm, BUS_PORT, PANIC_PORT, PANIC_MARK_GPA, err);
    return ret ? ret : bus_add(&vm->bus, BUS_PORT, SLEEP_PORT, 1, &sleep_register, err);
}

int arch_vcpu_init(struct vcpu *vcpu, struct vmm_error *err)
{
    int ret = model_apply(vcpu, err);

    return ret ? ret : msrs_init(vcpu, err);
}

int arch_vm_finish(struct vm *vm, struct vmm_error *err)
{
    (void)vm, (void)err;
    return 0;
}

void arch_vm_destroy(struct vm *vm)
{
    free(vm->arch);
    vm->arch = NULL;
}

#define VIRTIO_IRQS (GENERATION_ID_IRQ - FIRST_VIRTIO_IRQ - 1)

int arch_place_slot(struct vm *vm, unsigned index, struct device_slot *slot, struct vmm_error *err)
{
    (void)vm;
    if (index >= VIRTIO_IRQS)
        return error_set(err, E2BIG, "an x86-64 VM has interrupts for at most %d virtio devices",
                         VIRTIO_IRQS);
    slot->space = slot->kind == SLOT_UART ? BUS_PORT : BUS_MMIO;
    switch (slot->kind) {
    case SLOT_UART:
        slot->base = UART_PORT;
        slot->size_bytes = UART_PORTS;
        slot->irq = UART_IRQ;
        break;
    case SLOT_VIRTIO:
        slot->base = VIRTIO_GPA + (uint64_t)index * VIRTIO_BYTES;
        slot->size_bytes = VIRTIO_BYTES;
        slot->irq = FIRST_VIRTIO_IRQ + index + (FIRST_VIRTIO_IRQ + index >= RTC_IRQ);
        break;
    case SLOT_GENERATION_ID:
        slot->base = GENERATION_ID_GPA;
        slot->size_bytes = 16;
        slot->irq = GENERATION_ID_IRQ;
        break;
    }
    return 0;
}

const uint64_t arch_boot_timer_gpa = BOOT_TIMER_GPA;
