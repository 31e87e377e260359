/* Each rule names the function of Linux's arch/x86/kvm in which it is found. */
#ifdef __x86_64__
#include "tests/unit/fake_kvm.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_FDS           256
#define TSC_KHZ           2500000
#define PERF_CAPABILITIES 0x2000 /* full-width counters, which any Intel host with a PMU has */

int (*fake_kvm_hook)(int fd, unsigned long request);

static const struct fake_host *latest_host;

static struct object {
    enum {
        SYSTEM,
        VM,
        VCPU
    } kind;
    const struct fake_host *host;
    struct fake_vm vm;
    struct fake_vcpu vcpu;
} objects[MAX_FDS];

enum presence {
    ALWAYS,
    INTEL,
    AMD,
    WITH_MPX,
    WITH_TSX_CTRL,
    WITH_SMM
};

/* msrs_to_save and emulated_msrs, as kvm_init_msr_lists() filters them. */
static const struct known_msr {
    uint32_t index;
    enum presence presence;
    uint64_t at_reset;
} known[] = {
    {0x10, ALWAYS, 0},           {0x3a, INTEL, 0},
    {0x3b, ALWAYS, 0},           {0x48, ALWAYS, 0},
    {0x8b, ALWAYS, 0x100000000}, {0x9e, WITH_SMM, 0x30000},
    {0xce, ALWAYS, 0x80000000},  {0x10a, ALWAYS, 0},
    {0x122, WITH_TSX_CTRL, 0},   {0x174, ALWAYS, 0},
    {0x1a0, ALWAYS, 0x1800},     {0x277, ALWAYS, 0x7040600070406},
    {0x2ff, ALWAYS, 0},          {0x345, ALWAYS, 0},
    {0x38f, INTEL, 0},           {0x480, INTEL, 0},
    {0x6e0, ALWAYS, 0},          {0xd90, WITH_MPX, 0},
    {0x4b564d01, ALWAYS, 0},     {0x4b564d05, ALWAYS, 1},
    {0xc0000082, ALWAYS, 0},     {0xc0000104, AMD, 0x100000000},
    {0xc0010004, AMD, 0},        {0xc0010015, ALWAYS, 0},
};

static bool exists(const struct fake_host *host, const struct known_msr *msr)
{
    const bool present[] = {
        [ALWAYS] = true,
        [INTEL] = !host->cpu.amd,
        [AMD] = host->cpu.amd,
        [WITH_MPX] = host->cpu.l7_ebx >> 14 & 1,
        [WITH_TSX_CTRL] = host->cpu.arch_capabilities >> 7 & 1,
        [WITH_SMM] = !host->no_smm,
    };

    return present[msr->presence];
}

uint64_t *fake_msr(struct fake_vcpu *vcpu, uint32_t index)
{
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (known[i].index == index && exists(vcpu->vm->host, &known[i]))
            return &vcpu->msrs[i];
    return NULL;
}

static int list_msrs(const struct fake_host *host, struct kvm_msr_list *list)
{
    list->nmsrs = 0;
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (exists(host, &known[i]) && known[i].index != 0x2ff &&
            (known[i].index != 0x122 || host->kernel != LINUX_6_1))
            list->indices[list->nmsrs++] = known[i].index;
    return 0;
}

static bool may_set(struct fake_vcpu *vcpu, uint32_t index, uint64_t value)
{
    const struct kvm_cpuid_entry2 *pmu = cpuid_find(&vcpu->cpuid, 0xa, 0);

    switch (index) {
    case 0x345: /* vmx_set_msr(), with the version that intel_pmu_refresh() takes from CPUID */
        return !value || (value == PERF_CAPABILITIES && vcpu->vm->pmu && pmu && pmu->eax & 0xff);
    case 0xc0000104: /* svm_set_msr(), for a guest that cannot scale the TSC itself */
        return !value || value == *fake_msr(vcpu, index);
    case 0xc0010015: /* kvm_set_msr_common() */
        return !(value & ~(vcpu->vm->host->kernel == LINUX_6_1 ? 0x40000 : 0x1040000));
    default:
        return true;
    }
}

/* __msr_io() stops at the first refusal, and returns the number before it. */
static int transfer_msrs(struct fake_vcpu *vcpu, struct kvm_msrs *msrs, bool set)
{
    int done = 0;

    for (; done < (int)msrs->nmsrs; done++) {
        struct kvm_msr_entry *entry = &msrs->entries[done];
        uint64_t *value = fake_msr(vcpu, entry->index);

        if (!value || (set && !may_set(vcpu, entry->index, entry->data)))
            break;
        if (!set)
            entry->data = *value;
        else if (entry->index != 0xc0010004 || vcpu->vm->pmu) /* kvm_set_msr_common() drops it */
            *value = entry->data;
    }
    return done;
}

static int create(int kind, const struct fake_host *host)
{
    int fd = memfd_create("fake-kvm", MFD_CLOEXEC);

    if (fd < 0 || fd >= MAX_FDS || ftruncate(fd, (off_t)host_page_bytes()))
        abort();
    objects[fd] = (struct object){.kind = kind, .host = host};
    objects[fd].vm = (struct fake_vm){.host = host, .pmu = true};
    return fd;
}

int fake_kvm_open(const struct fake_host *host)
{
    latest_host = host;
    return create(SYSTEM, host);
}

bool fake_kvm_parameter(const char *path)
{
    return latest_host->avic && !strcmp(path, "/sys/module/kvm_amd/parameters/avic");
}

struct fake_vm *fake_vm_of(int fd)
{
    return &objects[fd].vm;
}

struct fake_vcpu *fake_vcpu_of(int fd)
{
    return &objects[fd].vcpu;
}

/* kvm_arch_vcpu_create() */
static int create_vcpu(struct fake_vm *vm)
{
    int fd = create(VCPU, vm->host);
    struct fake_vcpu *vcpu = fake_vcpu_of(fd);

    vm->vcpus++;
    vcpu->vm = vm;
    vcpu->xcr0 = 1;
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        vcpu->msrs[i] = known[i].at_reset;
    *fake_msr(vcpu, 0x10a) = vm->host->cpu.arch_capabilities;
    *fake_msr(vcpu, 0x345) = vm->host->cpu.amd ? 0 : PERF_CAPABILITIES;
    return fd;
}

static int capability(unsigned long which)
{
    switch (which) {
    case KVM_CAP_MAX_VCPUS:
        return 1024;
    case KVM_CAP_XSAVE2:
        return sizeof(struct kvm_xsave);
    case KVM_CAP_X86_DISABLE_EXITS:
        return KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE;
    case KVM_CAP_PMU_CAPABILITY:
        return KVM_PMU_CAP_DISABLE;
    default:
        return 0;
    }
}

static int system_call(const struct fake_host *host, unsigned long request, void *data)
{
    struct kvm_msrs *msrs = data;

    switch (request) {
    case KVM_CREATE_VM:
        return create(VM, host);
    case KVM_GET_VCPU_MMAP_SIZE:
        return (int)host_page_bytes();
    case KVM_GET_SUPPORTED_CPUID:
        fake_supported_cpuid(host, data);
        return 0;
    case KVM_GET_MSR_INDEX_LIST:
        return list_msrs(host, data);
    case KVM_GET_MSRS: /* kvm_get_feature_msr() */
        if (msrs->nmsrs != 1 || msrs->entries[0].index != 0x10a)
            return 0;
        msrs->entries[0].data = host->cpu.arch_capabilities;
        return 1;
    default:
        return -EINVAL;
    }
}

/* kvm_vm_ioctl_enable_cap() */
static int enable(struct fake_vm *vm, const struct kvm_enable_cap *cap)
{
    if (vm->vcpus || cap->args[0] & ~(uint64_t)capability(cap->cap))
        return -EINVAL;
    if (cap->cap == KVM_CAP_PMU_CAPABILITY)
        vm->pmu = !cap->args[0];
    if (cap->cap == KVM_CAP_X86_DISABLE_EXITS)
        vm->disabled_exits |= cap->args[0];
    return 0;
}

static int vm_call(struct fake_vm *vm, unsigned long request, void *data)
{
    switch (request) {
    case KVM_CREATE_VCPU:
        return create_vcpu(vm);
    case KVM_ENABLE_CAP:
        return enable(vm, data);
    case KVM_CREATE_PIT2: /* kvm_create_pit() */
        vm->pit_reinjects = true;
        return 0;
    case KVM_REINJECT_CONTROL:
        vm->pit_reinjects = ((struct kvm_reinject_control *)data)->pit_reinject;
        return 0;
    default:
        return 0;
    }
}

/* kvm_check_cpuid() */
static int set_cpuid(struct fake_vcpu *vcpu, struct cpuid_table *table)
{
    const struct kvm_cpuid_entry2 *sizes = cpuid_find(table, 0x80000008, 0);
    const struct kvm_cpuid_entry2 *xsave = cpuid_find(table, 0xd, 0);
    uint32_t virtual_bits = sizes ? sizes->eax >> 8 & 0xff : 0;

    if (virtual_bits && virtual_bits != 48 && virtual_bits != 57)
        return -EINVAL;
    if (xsave && xsave->eax >> 18 & 1)
        return -EPERM;
    vcpu->cpuid = *table;
    return 0;
}

/* kvm_vcpu_ioctl_x86_set_xcrs() and __kvm_set_xcr() */
static int set_xcrs(struct fake_vcpu *vcpu, const struct kvm_xcrs *xcrs)
{
    const struct fake_host *host = vcpu->vm->host;
    const struct kvm_cpuid_entry2 *xsave = cpuid_find(&vcpu->cpuid, 0xd, 0);
    uint64_t valid = 1 | (xsave ? xsave->eax & host->cpu.xcr0[host->kernel] : 0);

    if (host->no_xsave || (xcrs->nr_xcrs && xcrs->xcrs[0].value & ~valid))
        return -EINVAL;
    if (xcrs->nr_xcrs)
        vcpu->xcr0 = xcrs->xcrs[0].value;
    return 0;
}

static int vcpu_call(struct fake_vcpu *vcpu, unsigned long request, void *data)
{
    switch (request) {
    case KVM_GET_STATS_FD:
        return -EINVAL;
    case KVM_GET_TSC_KHZ:
        return TSC_KHZ;
    case KVM_SET_CPUID2:
        return set_cpuid(vcpu, data);
    case KVM_GET_MSRS:
    case KVM_SET_MSRS:
        return transfer_msrs(vcpu, data, request == KVM_SET_MSRS);
    case KVM_GET_XCRS: /* kvm_vcpu_ioctl_x86_get_xcrs() */
        *(struct kvm_xcrs *)data =
            (struct kvm_xcrs){.nr_xcrs = !vcpu->vm->host->no_xsave, .xcrs[0].value = vcpu->xcr0};
        return 0;
    case KVM_SET_XCRS:
        return set_xcrs(vcpu, data);
    case KVM_GET_LAPIC:
        memcpy(data, &vcpu->lapic, sizeof(vcpu->lapic));
        return 0;
    case KVM_SET_LAPIC:
        memcpy(&vcpu->lapic, data, sizeof(vcpu->lapic));
        return 0;
    case KVM_GET_SREGS:
        memset(data, 0, sizeof(struct kvm_sregs));
        return 0;
    default:
        return 0;
    }
}

int fake_kvm_call(int fd, unsigned long request, unsigned long argument)
{
    struct object *object = &objects[fd];
    void *data = (void *)argument; // NOLINT(performance-no-int-to-ptr)
    int ret = fake_kvm_hook ? -fake_kvm_hook(fd, request) : 0;

    if (!ret && request == KVM_CHECK_EXTENSION)
        ret = capability(argument);
    else if (!ret)
        ret = object->kind == SYSTEM ? system_call(object->host, request, data)
              : object->kind == VM   ? vm_call(&object->vm, request, data)
                                     : vcpu_call(&object->vcpu, request, data);
    if (ret < 0)
        errno = -ret;
    return ret < 0 ? -1 : ret;
}
#endif
