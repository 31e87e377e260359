/* The CPU that a guest was promised, and whether this host can keep that promise. */
#include <asm/kvm_para.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "arch/x86/x86.h"

#define LEAF_ADDRESS_SIZES 0x80000008
/* KVM takes frequencies this close for the same. */
#define TSC_TOLERANCE_PPM 250

enum cpuid_register {
    EAX,
    EBX,
    ECX,
    EDX
};

static const struct feature_word {
    uint32_t leaf, subleaf;
    enum cpuid_register reg;
    const char *names; /* from bit 0 up, as in /proc/cpuinfo */
} feature_words[] = {
    {0x1, 0, ECX,
     "pni,pclmulqdq,,,,,,,,ssse3,,,fma,cx16,,,,pcid,,sse4_1,sse4_2,x2apic,movbe,popcnt,,aes,xsave,,"
     "avx,f16c,rdrand"},
    {0x1, 0, EDX, ""},
    {0x7, 0, EBX,
     "fsgsbase,tsc_adjust,,bmi1,hle,avx2,,smep,bmi2,erms,invpcid,rtm,,,mpx,,avx512f,avx512dq,"
     "rdseed,adx,smap,avx512ifma,,clflushopt,clwb,,,,avx512cd,sha_ni,avx512bw,avx512vl"},
    {0x7, 0, ECX,
     ",avx512vbmi,umip,pku,,waitpkg,avx512_vbmi2,,gfni,vaes,vpclmulqdq,avx512_vnni,avx512_bitalg,,"
     "avx512_vpopcntdq,,la57,,,,,,rdpid"},
    {0x7, 0, EDX, ""},
    {0x7, 1, EAX, ""},
    {0x7, 1, EDX, ""},
    {0x7, 2, EDX, ""},
    {0xd, 0, EAX, ""},
    {0xd, 0, EDX, ""},
    {0xd, 1, EAX, "xsaveopt,xsavec,xgetbv1,xsaves"},
    {KVM_CPUID_FEATURES, 0, EAX, ""},
    {0x80000001, 0, ECX, ""},
    {0x80000001, 0, EDX, ""},
    {0x80000007, 0, EDX, ""},
    {0x80000008, 0, EBX, ""},
    {0x80000021, 0, EAX, ""},
};

static uint32_t word_of(struct cpuid_table *table, uint32_t leaf, uint32_t subleaf,
                        enum cpuid_register reg)
{
    const struct kvm_cpuid_entry2 *entry = cpuid_find(table, leaf, subleaf);

    return entry ? (uint32_t[]){entry->eax, entry->ebx, entry->ecx, entry->edx}[reg] : 0;
}

static int refuse_feature(const struct feature_word *word, unsigned bit, struct vmm_error *err)
{
    const char *name = word->names;
    int length;

    for (unsigned i = 0; i < bit && *name; name++)
        i += *name == ',';
    length = (int)strcspn(name, ",");
    return error_set(err, ENOTSUP,
                     "the VM uses a CPU feature that this host lacks: %.*s%sCPUID %#x.%u E%cX bit "
                     "%u; choose a host with the same CPU or a later one",
                     length, name, length ? ", " : "", word->leaf, word->subleaf, "ABCD"[word->reg],
                     bit);
}

static void vendor_of(struct cpuid_table *table, char vendor[16])
{
    uint32_t words[4] = {word_of(table, 0, 0, EBX), word_of(table, 0, 0, EDX),
                         word_of(table, 0, 0, ECX)};

    memcpy(vendor, words, sizeof(words));
}

/* Bits 23:16, where given, are fewer bits that the host can really map. */
static unsigned address_bits(struct cpuid_table *table)
{
    uint32_t sizes = word_of(table, LEAF_ADDRESS_SIZES, 0, EAX);

    return sizes >> 16 & 0xff ? sizes >> 16 & 0xff : sizes & 0xff;
}

static int check_features(struct cpuid_table *guest, struct cpuid_table *host,
                          struct vmm_error *err)
{
    char guest_vendor[16], host_vendor[16];

    vendor_of(guest, guest_vendor);
    vendor_of(host, host_vendor);
    if (strcmp(guest_vendor, host_vendor) != 0)
        return error_set(err, ENOTSUP, "the VM's CPU vendor is %s, and this host's is %s",
                         guest_vendor, host_vendor);
    if (address_bits(guest) > address_bits(host))
        return error_set(err, ENOTSUP,
                         "the VM's CPU has %u physical address bits, and this host's has %u",
                         address_bits(guest), address_bits(host));
    for (size_t i = 0; i < ARRAY_SIZE(feature_words); i++) {
        const struct feature_word *word = &feature_words[i];
        uint32_t missing = word_of(guest, word->leaf, word->subleaf, word->reg) &
                           ~word_of(host, word->leaf, word->subleaf, word->reg);

        if (missing)
            return refuse_feature(word, (unsigned)__builtin_ctz(missing), err);
    }
    return 0;
}

static int code_model(struct state *state, struct arch_vm *arch, struct vmm_error *err)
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

int arch_save_model(struct vm *vm, struct state *state, struct vmm_error *err)
{
    return code_model(state, vm->arch, err);
}

int model_init(struct vm *vm, struct state *saved, struct vmm_error *err)
{
    const struct memory_region *last = &vm->memory->regions[vm->memory->region_count - 1];
    struct cpuid_table *guest = &vm->arch->cpuid;
    struct cpuid_table host;
    int ret = cpuid_supported(vm->config.kvm_fd, saved ? &host : guest, err);

    if (!ret && saved)
        ret = code_model(saved, vm->arch, err);
    if (!ret && saved)
        ret = check_features(guest, &host, err);
    if (ret)
        return ret;
    if (!saved)
        cpuid_choose_mode(guest, vm->config.cpu_mode);
    if (address_bits(guest) < 64 && (last->gpa + last->size_bytes - 1) >> address_bits(guest))
        return error_set(err, EINVAL,
                         "%" PRIu64 " MiB of memory is more than a CPU with %u physical address "
                         "bits can reach",
                         vm->memory->size_bytes / MIB, address_bits(guest));
    return 0;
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
