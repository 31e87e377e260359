/* The CPU that a guest was promised, and whether this host can keep that promise. */
#include <inttypes.h>
#include <string.h>

#include "arch/x86/x86.h"

/* KVM takes frequencies this close for the same. */
#define TSC_TOLERANCE_PPM 250

void list_missing_address_bits(unsigned bits, struct cpuid_table *host, struct shortfall *shortfall)
{
    if (bits > cpuid_address_bits(host))
        shortfall_add(shortfall, "%u physical address bits (it has %u)", bits,
                      cpuid_address_bits(host));
}

static void list_missing(struct arch_vm *arch, struct shortfall *shortfall)
{
    struct features wanted = features_of(&arch->cpuid, arch->capabilities);

    features_list_missing(&wanted, &arch->offered, shortfall);
}

static int check_host(struct vm *vm, struct cpuid_table *host, struct vmm_error *err)
{
    struct cpuid_table *guest = &vm->arch->cpuid;
    struct shortfall shortfall = {.log = vm->config.log};
    char guest_vendor[VENDOR_BYTES], host_vendor[VENDOR_BYTES];

    cpuid_vendor(guest, guest_vendor);
    cpuid_vendor(host, host_vendor);
    if (strcmp(guest_vendor, host_vendor) != 0)
        return error_set(err, ENOTSUP, "the VM's CPU vendor is %s, and this host's is %s",
                         guest_vendor, host_vendor);
    list_missing_address_bits(cpuid_address_bits(guest), host, &shortfall);
    list_missing(vm->arch, &shortfall);
    return shortfall_refuse_vm(&shortfall, err);
}

int model_take_capabilities(struct vm *vm, uint64_t capabilities, struct vmm_error *err)
{
    struct shortfall shortfall = {.log = vm->config.log};

    vm->arch->capabilities = cpuid_has_capabilities(&vm->arch->cpuid) ? capabilities : 0;
    list_missing(vm->arch, &shortfall);
    return shortfall_refuse_vm(&shortfall, err);
}

static int code_cpuid(struct state *state, struct arch_vm *arch, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "CPUM", 0, 1);

    codec_u32(codec, &arch->tsc_khz);
    codec_require(codec, arch->tsc_khz != 0, "its TSC stands still");
    codec_count(codec, &arch->cpuid.count, MAX_CPUID_ENTRIES);
    for (uint32_t i = 0; i < arch->cpuid.count; i++) {
        struct kvm_cpuid_entry2 *entry = &arch->cpuid.entries[i];
        uint32_t *fields[] = {&entry->function, &entry->index, &entry->flags, &entry->eax,
                              &entry->ebx,      &entry->ecx,   &entry->edx};

        for (size_t field = 0; field < ARRAY_SIZE(fields); field++)
            codec_u32(codec, fields[field]);
    }
    return state_end(state, err);
}

static int code_model(struct state *state, struct arch_vm *arch, struct vmm_error *err)
{
    int ret = code_cpuid(state, arch, err);
    struct codec *codec;

    if (ret)
        return ret;
    if (state_reading(state) && !state_has(state, "CPUX", 0)) {
        arch->counters = true;
        return 0;
    }
    codec = state_begin(state, "CPUX", 0, 1);
    codec_u64(codec, &arch->capabilities);
    codec_bool(codec, &arch->counters);
    return state_end(state, err);
}

int arch_save_model(struct vm *vm, struct state *state, struct vmm_error *err)
{
    return code_model(state, vm->arch, err);
}

/* Replaces this host's model with a saved one. */
static int load_model(struct vm *vm, struct state *saved, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    struct cpuid_table host = arch->cpuid;
    int ret = code_model(saved, arch, err);

    if (ret)
        return ret;
    cpuid_drop_amx(&arch->cpuid); /* version 0.1 left them in */
    if (!cpuid_has_capabilities(&arch->cpuid))
        arch->capabilities = 0;
    return check_host(vm, &host, err);
}

int model_init(struct vm *vm, struct state *saved, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    unsigned bits;
    int ret = cpuid_supported(vm->config.kvm_fd, &arch->cpuid, err);

    if (ret)
        return ret;
    if (cpuid_has_capabilities(&arch->cpuid))
        arch->capabilities = msrs_host_capabilities(vm->config.kvm_fd);
    arch->offered = features_of(&arch->cpuid, arch->capabilities);
    if (saved)
        ret = load_model(vm, saved, err);
    else if (vm->config.baseline)
        ret = baseline_apply(vm->config.baseline, vm, err);
    if (!saved)
        cpuid_choose_mode(&arch->cpuid, vm->config.cpu_mode);
    bits = cpuid_address_bits(&arch->cpuid);
    if (!ret && bits < ram_address_bits(vm->memory))
        return error_set(err, EINVAL,
                         "%" PRIu64 " MiB of memory is more than a CPU with %u physical address "
                         "bits can reach",
                         vm->memory->size_bytes / MIB, bits);
    return ret;
}

static int set_tsc_rate(struct vcpu *vcpu, struct vmm_error *err)
{
    struct arch_vm *arch = vcpu->vm->arch;
    int host_khz = kvm_ioctl(vcpu->fd, KVM_GET_TSC_KHZ, 0, err);
    uint64_t difference;

    if (host_khz < 0)
        return host_khz;
    if (!arch->tsc_khz)
        arch->tsc_khz = (uint32_t)host_khz;
    difference = max_u64(arch->tsc_khz, host_khz) - min_u64(arch->tsc_khz, host_khz);
    if (!difference)
        return 0;
    /* Without scaling KVM accepts a higher rate, and then makes the TSC jump to keep up. */
    if ((difference * 1000000 > (uint64_t)host_khz * TSC_TOLERANCE_PPM &&
         !vm_capability(vcpu->vm, KVM_CAP_TSC_CONTROL)) ||
        kvm_ioctl(vcpu->fd, KVM_SET_TSC_KHZ, arch->tsc_khz, NULL))
        return error_set(err, ENOTSUP,
                         "the VM's TSC frequency is %u kHz, and this host's is %d kHz and cannot "
                         "be scaled to it",
                         arch->tsc_khz, host_khz);
    return 0;
}

int model_apply(struct vcpu *vcpu, struct vmm_error *err)
{
    int ret = set_tsc_rate(vcpu, err);

    return ret ? ret : cpuid_apply(vcpu, err);
}
