/*
 * Saves and loads vCPUs, interrupt controllers and clocks. Most of it is stored as the structures
 * of KVM's own interface, whose layout Linux never changes.
 */
#include <stdlib.h>

#include "arch/x86/x86.h"

#define MAX_XSAVE_BYTES 16384
#define XCR0_AT_RESET   1

struct vcpu_state {
    struct kvm_mp_state mp;
    struct kvm_regs regs;
    struct kvm_sregs sregs;
    struct kvm_xcrs xcrs;
    struct kvm_debugregs debug;
    struct kvm_lapic_state lapic;
    struct kvm_vcpu_events events;
    uint32_t xsave_bytes;
    _Alignas(8) uint8_t xsave[MAX_XSAVE_BYTES];
    struct msr_values msrs;
};

struct board_state {
    struct kvm_irqchip chips[KVM_NR_IRQCHIPS];
    struct kvm_pit_state2 pit;
    uint64_t kvmclock_ns, realtime_ns;
};

/* Makes a call unless an earlier one has failed. kvm_ioctl() would be given the name expanded. */
#define THEN(ret, fd, request, argument)                                                           \
    ((ret) = (ret) ? (ret) : kvm_ioctl_named(fd, request, (unsigned long)(argument), #request, err))

static int get_xsave(struct vcpu *vcpu, struct vcpu_state *saved, struct vmm_error *err)
{
    int size_bytes = vm_capability(vcpu->vm, KVM_CAP_XSAVE2);

    if (size_bytes > MAX_XSAVE_BYTES)
        return error_set(err, ENOTSUP, "this CPU has %d bytes of XSAVE state, and vmm saves %d",
                         size_bytes, MAX_XSAVE_BYTES);
    saved->xsave_bytes = size_bytes ? (uint32_t)size_bytes : sizeof(struct kvm_xsave);
    return size_bytes ? kvm_ioctl(vcpu->fd, KVM_GET_XSAVE2, saved->xsave, err)
                      : kvm_ioctl(vcpu->fd, KVM_GET_XSAVE, saved->xsave, err);
}

/*
 * Reading the MP state accepts a pending INIT or SIPI, and reading the rest can change events. A
 * TSC deadline can fire even now, which moves it from its MSR to the APIC, so the MSRs come first.
 */
static int get_vcpu(struct vcpu *vcpu, struct vcpu_state *saved, struct vmm_error *err)
{
    int ret = kvm_ioctl(vcpu->fd, KVM_GET_MP_STATE, &saved->mp, err);

    THEN(ret, vcpu->fd, KVM_GET_REGS, &saved->regs);
    THEN(ret, vcpu->fd, KVM_GET_SREGS, &saved->sregs);
    if (!ret)
        ret = get_xsave(vcpu, saved, err);
    THEN(ret, vcpu->fd, KVM_GET_XCRS, &saved->xcrs);
    THEN(ret, vcpu->fd, KVM_GET_DEBUGREGS, &saved->debug);
    if (!ret)
        ret = msrs_get(vcpu, &saved->msrs, err);
    THEN(ret, vcpu->fd, KVM_GET_LAPIC, &saved->lapic);
    return THEN(ret, vcpu->fd, KVM_GET_VCPU_EVENTS, &saved->events);
}

/*
 * The special registers hold the APIC's base and mode, so they come before the APIC, which must be
 * in deadline mode before the MSRs arm it. Setting registers clears pending exceptions, so events
 * come last.
 */
static int set_vcpu(struct vcpu *vcpu, struct vcpu_state *saved, struct vmm_error *err)
{
    int ret = kvm_ioctl(vcpu->fd, KVM_SET_MP_STATE, &saved->mp, err);

    THEN(ret, vcpu->fd, KVM_SET_REGS, &saved->regs);
    THEN(ret, vcpu->fd, KVM_SET_SREGS, &saved->sregs);
    THEN(ret, vcpu->fd, KVM_SET_XSAVE, saved->xsave);
    /* A host without XSAVE refuses the call, whatever it is given. */
    if (saved->xcrs.nr_xcrs && saved->xcrs.xcrs[0].value != XCR0_AT_RESET)
        THEN(ret, vcpu->fd, KVM_SET_XCRS, &saved->xcrs);
    THEN(ret, vcpu->fd, KVM_SET_DEBUGREGS, &saved->debug);
    THEN(ret, vcpu->fd, KVM_SET_LAPIC, &saved->lapic);
    if (!ret)
        ret = msrs_set(vcpu, &saved->msrs, err);
    return THEN(ret, vcpu->fd, KVM_SET_VCPU_EVENTS, &saved->events);
}

static int code_vcpu(struct state *state, unsigned index, struct vcpu_state *saved,
                     struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "VCPU", index, 1);

    codec_u32(codec, &saved->mp.mp_state);
    codec_bytes(codec, &saved->regs, sizeof(saved->regs));
    codec_bytes(codec, &saved->sregs, sizeof(saved->sregs));
    codec_bytes(codec, &saved->xcrs, sizeof(saved->xcrs));
    codec_bytes(codec, &saved->debug, sizeof(saved->debug));
    codec_bytes(codec, &saved->lapic, sizeof(saved->lapic));
    codec_bytes(codec, &saved->events, sizeof(saved->events));
    codec_count(codec, &saved->xsave_bytes, MAX_XSAVE_BYTES);
    codec_bytes(codec, saved->xsave, saved->xsave_bytes);
    codec_u64(codec, &saved->msrs.realtime_ns);
    codec_count(codec, &saved->msrs.count, MAX_MSRS);
    for (uint32_t i = 0; i < saved->msrs.count; i++) {
        struct kvm_msr_entry *msr = &saved->msrs.entries[i];

        codec_u32(codec, &msr->index);
        codec_bytes(codec, &msr->data, sizeof(msr->data));
    }
    return state_end(state, err);
}

static int code_board(struct state *state, struct arch_vm *arch, struct board_state *saved,
                      struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "BORD", 0, 1);
    uint8_t rtc_index = arch->rtc_index;

    for (unsigned i = 0; i < KVM_NR_IRQCHIPS; i++)
        codec_bytes(codec, &saved->chips[i].chip,
                    i == KVM_IRQCHIP_IOAPIC ? sizeof(struct kvm_ioapic_state)
                                            : sizeof(struct kvm_pic_state));
    codec_bytes(codec, &saved->pit, sizeof(saved->pit));
    codec_u64(codec, &saved->kvmclock_ns);
    codec_u64(codec, &saved->realtime_ns);
    i8042_code(&arch->i8042, codec);
    codec_u8(codec, &rtc_index);
    arch->rtc_index = rtc_index;
    return state_end(state, err);
}

static int save_board(struct vm *vm, struct state *state, struct vmm_error *err)
{
    struct board_state saved = {0};
    struct kvm_clock_data clock = {0};
    int ret = 0;

    for (unsigned i = 0; i < KVM_NR_IRQCHIPS; i++) {
        saved.chips[i].chip_id = i;
        THEN(ret, vm->fd, KVM_GET_IRQCHIP, &saved.chips[i]);
    }
    THEN(ret, vm->fd, KVM_GET_PIT2, &saved.pit);
    saved.realtime_ns = realtime_ns();
    THEN(ret, vm->fd, KVM_GET_CLOCK, &clock);
    saved.kvmclock_ns = clock.clock;
    return ret ? ret : code_board(state, vm->arch, &saved, err);
}

/* After the vCPUs: the I/O APIC delivers to them, and kvmclock is reckoned from their TSC. */
static int load_board(struct vm *vm, struct state *state, struct vmm_error *err)
{
    struct board_state saved = {0};
    struct kvm_clock_data clock = {0};
    int ret = code_board(state, vm->arch, &saved, err);

    for (unsigned i = 0; i < KVM_NR_IRQCHIPS; i++) {
        saved.chips[i].chip_id = i;
        THEN(ret, vm->fd, KVM_SET_IRQCHIP, &saved.chips[i]);
    }
    THEN(ret, vm->fd, KVM_SET_PIT2, &saved.pit);
    clock.clock = saved.kvmclock_ns + realtime_since_ns(saved.realtime_ns);
    return THEN(ret, vm->fd, KVM_SET_CLOCK, &clock);
}

static int transfer_vcpu(struct vcpu *vcpu, struct state *state, struct vmm_error *err)
{
    struct vcpu_state *saved = calloc(1, sizeof(*saved));
    bool loading = state_reading(state);
    int ret;

    if (!saved)
        return error_no_memory(err);
    ret = loading ? 0 : get_vcpu(vcpu, saved, err);
    if (!ret)
        ret = code_vcpu(state, vcpu->index, saved, err);
    if (!ret && loading)
        ret = set_vcpu(vcpu, saved, err);
    if (ret)
        error_prefix(err, "cannot %s vCPU %u", loading ? "load" : "save", vcpu->index);
    free(saved);
    return ret;
}

int arch_save(struct vm *vm, struct state *state, struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < vm->vcpu_count; i++)
        ret = transfer_vcpu(&vm->vcpus[i], state, err);
    return ret ? ret : save_board(vm, state, err);
}

/* Whatever woke the guest, its clocks move on by the time it was away, so its date stays right. */
int arch_load(struct vm *vm, struct state *state, enum wake_reason wake, struct vmm_error *err)
{
    int ret = 0;

    (void)wake;
    for (unsigned i = 0; !ret && i < vm->vcpu_count; i++)
        ret = transfer_vcpu(&vm->vcpus[i], state, err);
    return ret ? ret : load_board(vm, state, err);
}

void arch_mark_dirty(struct vm *vm)
{
    for (unsigned i = 0; i < vm->vcpu_count; i++)
        msrs_mark_dirty(&vm->vcpus[i]);
}
