/* What CPUID tells a guest: the features on offer, and one socket of cores. */
#include <asm/kvm_para.h>
#include <string.h>

#include "arch/x86/x86.h"

#define LEAF_FEATURES      0x1
#define LEAF_CACHES        0x4
#define LEAF_MORE_FEATURES 0x7
#define LEAF_PMU           0xa
#define LEAF_TOPOLOGY      0xb
#define LEAF_XSAVE         0xd
#define LEAF_SGX           0x12
#define LEAF_TRACE         0x14
#define LEAF_TILES         0x1d
#define LEAF_TILE_MULTIPLY 0x1e
#define LEAF_TOPOLOGY_V2   0x1f
#define LEAF_AMD_FEATURES  0x80000001
#define LEAF_AMD_SIZES     0x80000008
#define LEAF_AMD_SVM       0x8000000a
#define LEAF_AMD_CACHES    0x8000001d
#define LEAF_AMD_TOPOLOGY  0x8000001e
#define LEAF_AMD_SEV       0x8000001f
#define LEAF_AMD_PMU       0x80000022

#define TSC_DEADLINE BIT(24)
#define CAPABILITIES BIT(29)
#define HYPERVISOR   BIT(31)
#define MANY_THREADS BIT(28)
#define AMD_VENDOR   0x68747541 /* "Auth" */
#define AMD_TOPOEXT  BIT(22)

#define XSAVE_HEAD_BYTES 576 /* the x87 and SSE registers, and the header */
#define TOPOLOGY_LEVELS  3   /* threads, cores and the end */

#define PARAVIRTUAL_ALWAYS                                                                         \
    (BIT(KVM_FEATURE_NOP_IO_DELAY) | BIT(KVM_FEATURE_CLOCKSOURCE2) | BIT(KVM_FEATURE_ASYNC_PF) |   \
     BIT(KVM_FEATURE_ASYNC_PF_INT) | BIT(KVM_FEATURE_STEAL_TIME) | BIT(KVM_FEATURE_PV_EOI) |       \
     BIT(KVM_FEATURE_PV_SEND_IPI) | BIT(KVM_FEATURE_POLL_CONTROL) |                                \
     BIT(KVM_FEATURE_CLOCKSOURCE_STABLE_BIT))
#define PARAVIRTUAL_SHARED                                                                         \
    (BIT(KVM_FEATURE_PV_UNHALT) | BIT(KVM_FEATURE_PV_TLB_FLUSH) | BIT(KVM_FEATURE_PV_SCHED_YIELD))

struct kvm_cpuid_entry2 *cpuid_find(struct cpuid_table *table, uint32_t leaf, uint32_t subleaf)
{
    for (uint32_t i = 0; i < table->count; i++)
        if (table->entries[i].function == leaf && table->entries[i].index == subleaf)
            return &table->entries[i];
    return NULL;
}

/* Zeros for a leaf that is not there, as the guest reads it. */
static struct kvm_cpuid_entry2 leaf_of(struct cpuid_table *table, uint32_t leaf)
{
    const struct kvm_cpuid_entry2 *entry = cpuid_find(table, leaf, 0);

    return entry ? *entry : (struct kvm_cpuid_entry2){0};
}

void cpuid_vendor(struct cpuid_table *table, char vendor[VENDOR_BYTES])
{
    struct kvm_cpuid_entry2 entry = leaf_of(table, 0);

    memcpy(vendor, (uint32_t[]){entry.ebx, entry.edx, entry.ecx, 0}, VENDOR_BYTES);
}

/* Bits 23:16, where given, are fewer bits that the host can really map. */
unsigned cpuid_address_bits(struct cpuid_table *table)
{
    uint32_t sizes = leaf_of(table, LEAF_AMD_SIZES).eax;

    return sizes >> 16 & 0xff ? sizes >> 16 & 0xff : sizes & 0xff;
}

bool cpuid_is_amd(struct cpuid_table *table)
{
    return leaf_of(table, 0).ebx == AMD_VENDOR;
}

bool cpuid_has_capabilities(struct cpuid_table *table)
{
    return leaf_of(table, LEAF_MORE_FEATURES).edx & CAPABILITIES;
}

bool cpuid_has_unhalt(struct cpuid_table *table)
{
    return leaf_of(table, KVM_CPUID_FEATURES).eax & BIT(KVM_FEATURE_PV_UNHALT);
}

void cpuid_drop_amx(struct cpuid_table *table)
{
    struct kvm_cpuid_entry2 *more = cpuid_find(table, LEAF_MORE_FEATURES, 1);
    struct kvm_cpuid_entry2 *xsave = cpuid_find(table, LEAF_XSAVE, 0);

    if (more) {
        more->eax &= ~BIT(21); /* FP16 */
        more->edx &= ~BIT(8);  /* COMPLEX */
    }
    if (xsave)
        xsave->eax &= ~(BIT(17) | BIT(18)); /* TILECFG, TILEDATA */
}

void cpuid_fit_xsave(struct cpuid_table *table)
{
    struct kvm_cpuid_entry2 *first = cpuid_find(table, LEAF_XSAVE, 0);
    uint64_t components;

    if (!first)
        return;
    components = (uint64_t)first->edx << 32 | first->eax;
    first->ecx = XSAVE_HEAD_BYTES;
    for (uint32_t i = 0; i < table->count; i++) {
        struct kvm_cpuid_entry2 *part = &table->entries[i];

        if (part->function != LEAF_XSAVE || part->index < 2 || part->index >= 64)
            continue;
        if (components >> part->index & 1)
            first->ecx = (uint32_t)max_u64(first->ecx, part->ebx + part->eax);
        else
            part->eax = part->ebx = part->ecx = part->edx = 0;
    }
}

/* Takes out what has state that vmm does not save. Returns whether the leaf stays at all. */
static bool restrict_leaf(struct kvm_cpuid_entry2 *entry)
{
    switch (entry->function) {
    case LEAF_FEATURES:
        entry->ecx &= ~(BIT(2) | BIT(3) | BIT(4)); /* DTES64, MONITOR, DS-CPL */
        entry->ecx &= ~(BIT(5) | BIT(15));         /* VMX, PDCM */
        entry->ecx |= TSC_DEADLINE | HYPERVISOR;
        entry->edx &= ~BIT(21); /* DS */
        return true;
    case LEAF_MORE_FEATURES:
        if (entry->index == 0) {
            entry->ebx &= ~(BIT(2) | BIT(25));            /* SGX, PT */
            entry->ecx &= ~(BIT(7) | BIT(30));            /* shadow stacks, SGX-LC */
            entry->edx &= ~(BIT(19) | BIT(20));           /* LBR, IBT */
            entry->edx &= ~(BIT(22) | BIT(24) | BIT(25)); /* AMX */
        }
        return true;
    case LEAF_XSAVE:
        if (entry->index == 1)
            entry->ecx = entry->edx = 0; /* supervisor state */
        return true;
    case LEAF_AMD_FEATURES:
        entry->ecx &= ~(BIT(2) | BIT(23)); /* SVM, core counters */
        return true;
    case KVM_CPUID_FEATURES:
        entry->eax &= PARAVIRTUAL_ALWAYS | PARAVIRTUAL_SHARED;
        return true;
    case LEAF_PMU:
    case LEAF_SGX:
    case LEAF_TRACE:
    case LEAF_TILES:
    case LEAF_TILE_MULTIPLY:
    case LEAF_AMD_SVM:
    case LEAF_AMD_SEV:
    case LEAF_AMD_PMU:
    case LEAF_TOPOLOGY:
    case LEAF_TOPOLOGY_V2:
        return false;
    default:
        return true;
    }
}

int cpuid_supported(int kvm_fd, struct cpuid_table *table, struct vmm_error *err)
{
    uint32_t kept = 0;
    int ret;

    table->count = MAX_CPUID_ENTRIES - TOPOLOGY_LEVELS;
    ret = kvm_ioctl(kvm_fd, KVM_GET_SUPPORTED_CPUID, table, err);
    for (uint32_t i = 0; !ret && i < table->count; i++)
        if (restrict_leaf(&table->entries[i]))
            table->entries[kept++] = table->entries[i];
    table->count = kept;
    cpuid_drop_amx(table);
    cpuid_fit_xsave(table);
    return ret;
}

void cpuid_choose_mode(struct cpuid_table *table, enum vmm_cpu_mode mode)
{
    struct kvm_cpuid_entry2 *features = cpuid_find(table, KVM_CPUID_FEATURES, 0);

    if (features && mode == VMM_CPU_DEDICATED) {
        features->eax &= ~PARAVIRTUAL_SHARED;
        features->edx |= BIT(KVM_HINTS_REALTIME);
    }
}

struct topology {
    uint32_t apic_id, cpus;
    uint32_t thread_bits, socket_bits; /* of an APIC ID */
    bool amd;
};

static void set_field(uint32_t *word, unsigned shift, unsigned bits, uint32_t value)
{
    uint32_t mask = BIT(bits) - 1;

    *word = (*word & ~(mask << shift)) | (uint32_t)min_u64(value, mask) << shift;
}

/* Levels 1 and 2 belong to a core, and the rest to the socket. */
static void place_cache(struct kvm_cpuid_entry2 *entry, const struct topology *topology)
{
    uint32_t type = entry->eax & 0x1f, level = entry->eax >> 5 & 7;

    if (!type)
        return;
    set_field(&entry->eax, 14, 12,
              BIT(level <= 2 ? topology->thread_bits : topology->socket_bits) - 1);
    if (entry->function == LEAF_CACHES)
        set_field(&entry->eax, 26, 6, BIT(topology->socket_bits - topology->thread_bits) - 1);
}

static void place_leaf(struct kvm_cpuid_entry2 *entry, const struct topology *topology)
{
    switch (entry->function) {
    case LEAF_FEATURES:
        set_field(&entry->ebx, 24, 8, topology->apic_id);
        set_field(&entry->ebx, 16, 8, topology->amd ? topology->cpus : BIT(topology->socket_bits));
        entry->edx |= MANY_THREADS;
        break;
    case LEAF_CACHES:
    case LEAF_AMD_CACHES:
        place_cache(entry, topology);
        break;
    case LEAF_AMD_SIZES:
        entry->ecx = topology->amd ? topology->socket_bits << 12 | (topology->cpus - 1) : 0;
        break;
    case LEAF_AMD_TOPOLOGY:
        entry->eax = topology->apic_id;
        entry->ebx = topology->thread_bits << 8 | topology->apic_id >> topology->thread_bits;
        entry->ecx = 0;
        break;
    default:
        break;
    }
}

static void add_levels(struct cpuid_table *table, const struct topology *topology)
{
    const uint32_t levels[TOPOLOGY_LEVELS][3] = {
        {topology->thread_bits, BIT(topology->thread_bits), 1},
        {topology->socket_bits, topology->cpus, 2},
    };

    for (uint32_t i = 0; i < TOPOLOGY_LEVELS && table->count < MAX_CPUID_ENTRIES; i++)
        table->entries[table->count++] =
            (struct kvm_cpuid_entry2){.function = LEAF_TOPOLOGY,
                                      .index = i,
                                      .flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                                      .eax = levels[i][0],
                                      .ebx = levels[i][1],
                                      .ecx = levels[i][2] << 8 | i,
                                      .edx = topology->apic_id};
}

int cpuid_apply(struct vcpu *vcpu, struct vmm_error *err)
{
    const struct vm_config *config = &vcpu->vm->config;
    struct cpuid_table table = vcpu->vm->arch->cpuid;
    struct kvm_cpuid_entry2 *amd_features = cpuid_find(&table, LEAF_AMD_FEATURES, 0);
    struct topology topology = {.apic_id = vcpu->index,
                                .cpus = config->cpus,
                                .thread_bits = config->smt && config->cpus > 1,
                                .amd = cpuid_is_amd(&table)};

    while (BIT(topology.socket_bits) < config->cpus)
        topology.socket_bits++;
    for (uint32_t i = 0; i < table.count; i++)
        place_leaf(&table.entries[i], &topology);
    if (topology.amd && amd_features && cpuid_find(&table, LEAF_AMD_TOPOLOGY, 0))
        amd_features->ecx |= AMD_TOPOEXT;
    add_levels(&table, &topology);
    return kvm_ioctl(vcpu->fd, KVM_SET_CPUID2, &table, err);
}
