/* Model-specific registers: which are state, and the order in which KVM must be given them. */
#include <asm/kvm_para.h>
#include <inttypes.h>
#include <string.h>

#include "arch/x86/x86.h"

#define MSR_TSC               0x10
#define MSR_SMBASE            0x9e
#define MSR_TSX_CTRL          0x122
#define MSR_MISC_ENABLE       0x1a0
#define MSR_MTRR_DEFAULT      0x2ff
#define MSR_PERF_CAPABILITIES 0x345
#define MSR_TSC_DEADLINE      0x6e0
#define MSR_AMD_TSC_RATIO     0xc0000104
#define MSR_AMD_HWCR          0xc0010015

#define SMBASE_AT_RESET     0x30000
#define HAS_TSX_CTRL        0x80 /* in IA32_ARCH_CAPABILITIES */
#define MISC_FAST_STRINGS   0x1
#define MTRR_ON_WRITE_BACK  0x806
#define HWCR_TSC_AT_P0_RATE 0x1000000

/* KVM refuses 256 in one call. */
#define BATCH_MSRS 128

struct msr_range {
    uint32_t first, last;
};

/* KVM lists these, but they belong to features that are not offered, or hold no state. */
static const struct msr_range unsaved[] = {
    {MSR_KVM_WALL_CLOCK, MSR_KVM_SYSTEM_TIME},      /* aliases of the new ones */
    {MSR_ARCH_CAPABILITIES, MSR_ARCH_CAPABILITIES}, /* part of the model */
    {MSR_PERF_CAPABILITIES, MSR_PERF_CAPABILITIES}, /* refused for a guest without a PMU */
    {MSR_AMD_TSC_RATIO, MSR_AMD_TSC_RATIO},         /* SVM */
    {0x480, 0x493},                                 /* VMX */
    {0x40000000, 0x400001ff},                       /* Hyper-V and Xen */
    {MSR_KVM_WALL_CLOCK_NEW, MSR_KVM_WALL_CLOCK_NEW},
    {MSR_KVM_ASYNC_PF_ACK, MSR_KVM_ASYNC_PF_ACK},
};

/* KVM does not list the MTRRs. */
static const struct msr_range unlisted[] = {
    {0x200, 0x20f}, {0x250, 0x250}, {0x258, 0x259}, {0x268, 0x26f}, {0x2ff, 0x2ff},
};

/* Bits that no guest sets or needs, and that some kernels refuse. */
static const struct {
    uint32_t index;
    uint64_t bits;
} dispensable[] = {
    {MSR_SMBASE, SMBASE_AT_RESET},       /* without CONFIG_KVM_SMM */
    {MSR_AMD_HWCR, HWCR_TSC_AT_P0_RATE}, /* before Linux 6.7 */
};

/* Each holds an address that KVM writes to, and in bit 0 whether it does. */
static const uint32_t paravirtual[] = {MSR_KVM_SYSTEM_TIME_NEW, MSR_KVM_ASYNC_PF_EN,
                                       MSR_KVM_STEAL_TIME, MSR_KVM_PV_EOI_EN};

/* KVM_GET_MSRS or KVM_SET_MSRS. Returns how many it did before the first that KVM refused. */
static uint32_t transfer(int fd, unsigned long request, struct kvm_msr_entry *entries,
                         uint32_t count)
{
    struct {
        uint32_t count, padding;
        struct kvm_msr_entry entries[BATCH_MSRS];
    } batch;
    uint32_t done = 0;

    while (done < count) {
        int ret;

        batch.count = (uint32_t)min_u64(count - done, BATCH_MSRS);
        batch.padding = 0;
        memcpy(batch.entries, entries + done, batch.count * sizeof(*entries));
        ret = kvm_ioctl(fd, request, &batch, NULL);
        if (ret <= 0)
            break;
        memcpy(entries + done, batch.entries, (size_t)ret * sizeof(*entries));
        done += (uint32_t)ret;
        if ((uint32_t)ret < batch.count)
            break;
    }
    return done;
}

static bool set_one(struct vcpu *vcpu, uint32_t index, uint64_t value)
{
    return transfer(vcpu->fd, KVM_SET_MSRS, &(struct kvm_msr_entry){index, 0, value}, 1) == 1;
}

/* A register that this host lacks is no loss if the guest left it alone. */
static int set_refused(struct vcpu *vcpu, const struct kvm_msr_entry *msr, struct vmm_error *err)
{
    uint64_t rest = msr->data;

    for (size_t i = 0; i < ARRAY_SIZE(dispensable); i++)
        if (msr->index == dispensable[i].index && !(~rest & dispensable[i].bits))
            rest &= ~dispensable[i].bits;
    if (!rest || (rest != msr->data && set_one(vcpu, msr->index, rest)))
        return 0;
    return error_set(err, ENOTSUP, "this host's KVM refuses the VM's MSR %#x = %#" PRIx64,
                     msr->index, (uint64_t)msr->data);
}

static int set_all(struct vcpu *vcpu, struct kvm_msr_entry *entries, uint32_t count,
                   struct vmm_error *err)
{
    int ret = 0;

    for (uint32_t done = 0; !ret && done < count; done++) {
        done += transfer(vcpu->fd, KVM_SET_MSRS, entries + done, count - done);
        if (done < count)
            ret = set_refused(vcpu, &entries[done], err);
    }
    return ret;
}

uint64_t msrs_host_capabilities(int kvm_fd)
{
    struct kvm_msr_entry msr = {.index = MSR_ARCH_CAPABILITIES};

    transfer(kvm_fd, KVM_GET_MSRS, &msr, 1);
    return msr.data;
}

static int set_capabilities(struct vcpu *vcpu, struct vmm_error *err)
{
    struct kvm_msr_entry msr = {MSR_ARCH_CAPABILITIES, 0, vcpu->vm->arch->capabilities};

    return set_all(vcpu, &msr, 1, err);
}

int msrs_init(struct vcpu *vcpu, struct vmm_error *err)
{
    struct kvm_msr_entry misc = {.index = MSR_MISC_ENABLE};

    /* A guest does without any of these three. */
    if (transfer(vcpu->fd, KVM_GET_MSRS, &misc, 1))
        set_one(vcpu, MSR_MISC_ENABLE, misc.data | MISC_FAST_STRINGS);
    set_one(vcpu, MSR_MTRR_DEFAULT, MTRR_ON_WRITE_BACK);
    if (cpuid_is_amd(&vcpu->vm->arch->cpuid))
        set_one(vcpu, MSR_AMD_HWCR, HWCR_TSC_AT_P0_RATE);
    return set_capabilities(vcpu, err);
}

static bool is_saved(uint32_t index)
{
    for (size_t i = 0; i < ARRAY_SIZE(unsaved); i++)
        if (index >= unsaved[i].first && index <= unsaved[i].last)
            return false;
    return true;
}

static int list_msrs(struct vm *vm, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    struct {
        uint32_t count, indices[MAX_MSRS];
    } list = {.count = MAX_MSRS - 32};
    int ret = kvm_ioctl(vm->config.kvm_fd, KVM_GET_MSR_INDEX_LIST, &list, err);

    if (ret)
        return ret;
    for (uint32_t i = 0; i < list.count; i++)
        if (is_saved(list.indices[i]) && list.indices[i] != MSR_TSX_CTRL)
            arch->msr_indices[arch->msr_count++] = list.indices[i];
    /* Linux 6.1 keeps this one for a guest, and does not list it. */
    if (arch->capabilities & HAS_TSX_CTRL)
        arch->msr_indices[arch->msr_count++] = MSR_TSX_CTRL;
    for (size_t i = 0; i < ARRAY_SIZE(unlisted); i++)
        for (uint32_t index = unlisted[i].first; index <= unlisted[i].last; index++)
            arch->msr_indices[arch->msr_count++] = index;
    return 0;
}

int msrs_get(struct vcpu *vcpu, struct msr_values *values, struct vmm_error *err)
{
    struct arch_vm *arch = vcpu->vm->arch;
    struct kvm_msr_entry *entries = values->entries;
    int ret = arch->msr_count ? 0 : list_msrs(vcpu->vm, err);
    uint32_t count = arch->msr_count, done = 0;

    for (uint32_t i = 0; i < count; i++)
        entries[i] = (struct kvm_msr_entry){.index = arch->msr_indices[i]};
    values->realtime_ns = realtime_ns();
    /* One that KVM will not read does not exist with this CPUID. */
    while ((done += transfer(vcpu->fd, KVM_GET_MSRS, entries + done, count - done)) < count)
        memmove(entries + done, entries + done + 1, (--count - done) * sizeof(*entries));
    values->count = count;
    return ret;
}

/* Acquiring a page makes it present, and releasing it marks it dirty. */
static void touch_paravirtual(struct vcpu *vcpu, const struct kvm_msr_entry *msr)
{
    struct memory_span span;

    for (size_t i = 0; i < ARRAY_SIZE(paravirtual); i++)
        if (msr->index == paravirtual[i] && msr->data & KVM_MSR_ENABLED &&
            !memory_acquire(vcpu->vm->memory, msr->data, 1, MEMORY_WRITE, &span))
            memory_release(vcpu->vm->memory, &span);
}

void msrs_mark_dirty(struct vcpu *vcpu)
{
    struct guest_memory *memory = vcpu->vm->memory;
    struct kvm_msr_entry entries[ARRAY_SIZE(paravirtual)] = {0};
    uint64_t offset;

    for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
        entries[i].index = paravirtual[i];
    transfer(vcpu->fd, KVM_GET_MSRS, entries, ARRAY_SIZE(entries));
    for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
        if (entries[i].data & KVM_MSR_ENABLED && memory_offset(memory, entries[i].data, 1, &offset))
            memory_mark_dirty(memory, memory->layout.base + offset, 1);
}

/*
 * KVM gives vCPUs whose TSCs are written within a second of each other the same offset, which
 * keeps them in step. Before Linux 6.7 the zero of a new vCPU counts as such a write, so the first
 * vCPU is taken far from it and then back.
 */
static int set_tsc(struct vcpu *vcpu, uint64_t tsc, uint64_t read_ns, struct vmm_error *err)
{
    uint32_t khz = vcpu->vm->arch->tsc_khz;

    if (vcpu->index == 0)
        set_one(vcpu, MSR_TSC, tsc ^ UINT64_C(1) << 60);
    tsc += (uint64_t)((unsigned __int128)realtime_since_ns(read_ns) * khz / NS_PER_MS);
    return set_one(vcpu, MSR_TSC, tsc) ? 0 : error_set(err, EINVAL, "KVM refuses the saved TSC");
}

static int take_capabilities(struct vcpu *vcpu, uint64_t capabilities, struct vmm_error *err)
{
    int ret = model_take_capabilities(vcpu->vm, capabilities, err);

    return ret ? ret : set_capabilities(vcpu, err);
}

int msrs_set(struct vcpu *vcpu, struct msr_values *values, struct vmm_error *err)
{
    struct kvm_msr_entry deadline = {.index = MSR_TSC_DEADLINE};
    uint32_t others = 0;
    uint64_t tsc = 0;
    int ret = 0;

    for (uint32_t i = 0; !ret && i < values->count; i++) {
        struct kvm_msr_entry entry = values->entries[i];

        touch_paravirtual(vcpu, &entry);
        if (entry.index == MSR_TSC)
            tsc = entry.data;
        else if (entry.index == MSR_TSC_DEADLINE)
            deadline = entry;
        else if (entry.index == MSR_ARCH_CAPABILITIES)
            ret = take_capabilities(vcpu, entry.data, err);
        else if (is_saved(entry.index))
            values->entries[others++] = entry;
    }
    /* The deadline is armed against the TSC as it is at that moment. */
    if (!ret)
        ret = set_tsc(vcpu, tsc, values->realtime_ns, err);
    if (!ret)
        ret = set_all(vcpu, values->entries, others, err);
    return ret ? ret : set_all(vcpu, &deadline, 1, err);
}
