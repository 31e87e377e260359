/* A CPU that several hosts can all offer: the features of a level, or those that they share. */
#include <asm/kvm_para.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "arch/x86/x86.h"

#define LEAF_ADDRESS_SIZES 0x80000008
#define MIN_ADDRESS_BITS   32
#define MAX_ADDRESS_BITS   52
#define LEVEL_ADDRESS_BITS 36 /* the fewest that an x86-64 CPU has had */

/* What the x86-64 psABI, and Linux, take for granted. */
#define ESSENTIAL "fpu pse tsc msr pae cx8 apic pge cmov mmx fxsr sse sse2 syscall lm"
#define LEVEL_2   ESSENTIAL " cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"
#define LEVEL_3                                                                                    \
    LEVEL_2 " avx avx2 bmi1 bmi2 f16c fma abm movbe xsave xstate_x87 xstate_sse xstate_avx"
/* Any real CPU has these, or KVM supplies them, so a level keeps them without insisting. */
#define UNIVERSAL                                                                                  \
    "vme de mce sep mtrr mca pat pse36 clflush nx x2apic tsc_deadline_timer tsc_adjust arat "      \
    "hypervisor kvm_*"

/* What Firecracker's templates leave a guest besides. They only hide, and require nothing. */
#define TEMPLATE                                                                                   \
    " aes pclmulqdq rdrand pcid fsgsbase smep smap erms rdtscp invtsc xsaveopt avx f16c xsave "    \
    "xstate_x87 xstate_sse xstate_avx"
#define DEFENCES                                                                                   \
    " md_clear spec_ctrl* intel_stibp arch_capabilities amd_ib* amd_s* virt_ssbd "                 \
    "lfence_rdtsc"

static const struct {
    const char *name, *required, *allowed;
} levels[] = {
    {"x86-64-v2", LEVEL_2, LEVEL_2 " " UNIVERSAL},
    {"x86-64-v3", LEVEL_3, LEVEL_3 " " UNIVERSAL},
    {"x86-64-c3", "", LEVEL_2 " " UNIVERSAL TEMPLATE DEFENCES},
    {"x86-64-t2", "", LEVEL_3 " " UNIVERSAL TEMPLATE DEFENCES " invpcid"},
};

struct cpu_baseline {
    struct features allowed;
    struct features required;  /* of those, the ones that the host must have */
    char vendor[VENDOR_BYTES]; /* empty, like the next, until a file has given it */
    unsigned address_bits;
    bool has_level;
};

const char arch_baseline_levels[] = "the levels are x86-64-v2, x86-64-v3, x86-64-c3 and x86-64-t2";

/* A guest that lacks any of `needs` loses all of `users`, which would fault or mislead it. */
static const struct {
    const char *needs, *users;
} dependencies[] = {
    {"xsave xstate_x87 xstate_sse", "xsave* xstate_* xgetbv1 xfd"},
    {"avx xstate_avx", "avx* xstate_avx fma fma4 xop f16c vaes vpclmulqdq sha512 sm3 sm4"},
    {"avx512f xstate_opmask xstate_zmm_*", "avx512* xstate_opmask xstate_zmm_*"},
    {"mpx xstate_bnd*", "mpx xstate_bnd*"},
    {"pku xstate_pkru", "pku xstate_pkru"},
    {"apx_f xstate_apx", "apx_f xstate_apx"},
    /* Its version is in a leaf that a baseline does not describe. AVX-512 has all of the first. */
    {"", "avx10"},
};

static void intersect(struct features *set, const struct features *other)
{
    for (size_t i = 0; i < FEATURE_WORDS; i++)
        set->words[i] &= other->words[i];
}

static bool has_all(const struct features *set, const char *names)
{
    struct features wanted = features_named(names), found = wanted;

    intersect(&found, set);
    return *names && !memcmp(&found, &wanted, sizeof(found));
}

static void drop_orphans(struct features *set)
{
    for (size_t i = 0; i < ARRAY_SIZE(dependencies); i++) {
        struct features users = features_named(dependencies[i].users);

        if (has_all(set, dependencies[i].needs))
            continue;
        for (size_t word = 0; word < FEATURE_WORDS; word++)
            set->words[word] &= ~users.words[word];
    }
}

static int narrow(struct cpu_baseline **baseline, const struct cpu_baseline *by,
                  struct vmm_error *err)
{
    struct cpu_baseline *common = *baseline;

    if (!common) {
        common = *baseline = malloc(sizeof(*common));
        if (!common)
            return error_no_memory(err);
        *common = *by;
    }
    if (*common->vendor && *by->vendor && strcmp(common->vendor, by->vendor) != 0)
        return error_set(err, EINVAL,
                         "its CPU vendor is %s, and an earlier file's is %s; a VM cannot move "
                         "between the two",
                         by->vendor, common->vendor);
    if (*by->vendor && (!*common->vendor || by->address_bits < common->address_bits)) {
        memcpy(common->vendor, by->vendor, VENDOR_BYTES);
        common->address_bits = by->address_bits;
    }
    common->has_level |= by->has_level;
    intersect(&common->allowed, &by->allowed);
    drop_orphans(&common->allowed);
    intersect(&common->required, &by->required);
    intersect(&common->required, &common->allowed);
    return 0;
}

int arch_baseline_add_level(struct cpu_baseline **baseline, const char *name, struct vmm_error *err)
{
    for (size_t i = 0; i < ARRAY_SIZE(levels); i++)
        if (!strcmp(name, levels[i].name))
            return narrow(baseline,
                          &(struct cpu_baseline){.allowed = features_named(levels[i].allowed),
                                                 .required = features_named(levels[i].required),
                                                 .has_level = true},
                          err);
    return -ENOENT;
}

static int read_features(const json_t *names, struct features *set, struct vmm_error *err)
{
    struct features essential = features_named(ESSENTIAL);
    struct shortfall shortfall = {0};

    if (!json_is_array(names))
        return error_set(err, EINVAL, "it needs \"features\", a list of names");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));

        if (!name)
            return error_set(err, EINVAL, "feature %zu is not a name in quotes", i + 1);
        if (!features_add(set, name))
            return error_set(err, EINVAL,
                             "there is no feature \"%.40s\"; `vmm doctor --cpu` shows how they are "
                             "spelled",
                             name);
    }
    features_list_missing(&essential, set, &shortfall);
    return shortfall_refuse(&shortfall, "it leaves out features that every guest needs",
                            "add them to \"features\"", err);
}

int arch_baseline_add_host(struct cpu_baseline **baseline, const json_t *file,
                           struct vmm_error *err)
{
    const char *vendor = json_string_value(json_object_get(file, "vendor"));
    json_int_t bits = json_integer_value(json_object_get(file, "physical_address_bits"));
    struct cpu_baseline host = {.address_bits = (unsigned)bits};
    int ret;

    if (!vendor || strlen(vendor) != VENDOR_BYTES - 1)
        return error_set(err, EINVAL, "it needs a \"vendor\" of 12 characters, such as %s",
                         "\"GenuineIntel\" or \"AuthenticAMD\"");
    if (bits < MIN_ADDRESS_BITS || bits > MAX_ADDRESS_BITS)
        return error_set(err, EINVAL,
                         "it needs \"physical_address_bits\", a whole number from %d to %d",
                         MIN_ADDRESS_BITS, MAX_ADDRESS_BITS);
    memcpy(host.vendor, vendor, VENDOR_BYTES);
    ret = read_features(json_object_get(file, "features"), &host.allowed, err);
    host.required = host.allowed;
    return ret ? ret : narrow(baseline, &host, err);
}

int arch_baseline_describe(struct vm *vm, json_t *file, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    char vendor[VENDOR_BYTES], name[FEATURE_NAME_BYTES];
    json_t *names = json_array();
    int failed = 0;

    for (unsigned feature = 0; feature < FEATURE_COUNT; feature++) {
        feature_name(feature, name);
        if (features_have(&arch->offered, feature))
            failed |= json_array_append_new(names, json_string(name));
    }
    cpuid_vendor(&arch->cpuid, vendor);
    failed |= json_object_set_new(file, "vendor", json_string(vendor));
    failed |= json_object_set_new(file, "physical_address_bits",
                                  json_integer(cpuid_address_bits(&arch->cpuid)));
    failed |= json_object_set_new(file, "features", names);
    return failed ? error_no_memory(err) : 0;
}

/* Whether a leaf tells of names, caches, topology or sizes, on which no guest can trip. */
static bool is_descriptive(uint32_t leaf)
{
    return leaf <= 4 || leaf == 0xd || leaf == KVM_CPUID_SIGNATURE ||
           (leaf >= 0x80000000 && leaf <= 0x80000006) || leaf == LEAF_ADDRESS_SIZES ||
           leaf == 0x80000019 || leaf == 0x8000001d || leaf == 0x8000001e;
}

/* A later kernel may offer features in registers of which this version knows nothing. */
static void blank_the_unknown(struct cpuid_table *table)
{
    for (uint32_t i = 0; i < table->count; i++) {
        struct kvm_cpuid_entry2 *entry = &table->entries[i];

        for (unsigned reg = 0; reg < 4 && !is_descriptive(entry->function); reg++) {
            bool counts_subleaves = entry->function == 7 && entry->index == 0 && reg == 0;

            if (!counts_subleaves && !features_cover(entry->function, entry->index, reg))
                *cpuid_register(entry, reg) = 0;
        }
    }
}

static int check_host(const struct cpu_baseline *baseline, struct vm *vm, unsigned address_bits,
                      struct vmm_error *err)
{
    struct shortfall shortfall = {.log = vm->config.log};
    struct arch_vm *arch = vm->arch;
    char vendor[VENDOR_BYTES];

    cpuid_vendor(&arch->cpuid, vendor);
    if (*baseline->vendor && strcmp(baseline->vendor, vendor) != 0)
        return error_set(err, ENOTSUP, "the baseline's CPU vendor is %s, and this host's is %s",
                         baseline->vendor, vendor);
    list_missing_address_bits(address_bits, &arch->cpuid, &shortfall);
    features_list_missing(&baseline->required, &arch->offered, &shortfall);
    return shortfall_refuse(&shortfall, "the baseline has CPU features that this host lacks",
                            "add this host's file from `vmm doctor --cpu`", err);
}

int baseline_apply(const struct cpu_baseline *baseline, struct vm *vm, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    struct kvm_cpuid_entry2 *sizes = cpuid_find(&arch->cpuid, LEAF_ADDRESS_SIZES, 0);
    uint32_t bits = *baseline->vendor ? baseline->address_bits : cpuid_address_bits(&arch->cpuid);
    int ret;

    if (baseline->has_level)
        bits = (uint32_t)min_u64(bits, max_u64(LEVEL_ADDRESS_BITS, ram_address_bits(vm->memory)));
    ret = check_host(baseline, vm, bits, err);
    if (ret)
        return ret;
    features_keep(&baseline->allowed, &arch->cpuid, &arch->capabilities);
    blank_the_unknown(&arch->cpuid);
    cpuid_fit_xsave(&arch->cpuid);
    if (sizes)
        sizes->eax = bits | (has_all(&baseline->allowed, "la57") ? 57 : 48) << 8;
    return 0;
}
