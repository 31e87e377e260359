/* What KVM offers on five server CPUs. The words are those that such hosts report. */
#ifdef __x86_64__
#include "tests/unit/fake_kvm.h"

const struct fake_cpu cascade_lake = {
    .name = "Cascade Lake",
    .signature = 0x50657,
    .l7_ebx = 0xd19f67eb,
    .l7_ecx = 0x80c,
    .l7_edx = {0xac000400, 0xbc000400},
    .xcr0 = {0x2ff, 0x2ff},
    .ld_1_eax = 0xf,
    .x8_eax = 0x302e,
    .x8_ebx = 0x100d000,
    .arch_capabilities = 0xc0aa0eb,
};

const struct fake_cpu ice_lake = {
    .name = "Ice Lake",
    .signature = 0x606a6,
    .l7_ebx = 0xf1bf27eb,
    .l7_ecx = 0x415f4e,
    .l7_edx = {0xac000410, 0xbc000410},
    .l7_2_edx = 0x1,
    .xcr0 = {0x2e7, 0x2e7},
    .ld_1_eax = 0xf,
    .x8_eax = 0x392e,
    .x8_ebx = 0x100d200,
    .arch_capabilities = 0xc02a0eb,
};

/* To a process that has not asked for AMX, the older kernel offers the tiles' configuration. */
const struct fake_cpu sapphire_rapids = {
    .name = "Sapphire Rapids",
    .signature = 0x806f8,
    .l7_ebx = 0xf1bf27eb,
    .l7_ecx = 0x1b415f4e,
    .l7_edx = {0xafc14410, 0xbfc14410},
    .l7_1_eax = {0x30, 0x1c30},
    .l7_2_edx = 0x17,
    .xcr0 = {0x202e7, 0x2e7},
    .ld_1_eax = 0x1f,
    .x8_eax = 0x392e,
    .x8_ebx = 0x100d200,
    .arch_capabilities = 0x400000000c08e0eb,
};

/* The newer kernel no longer passes AMD's branch barrier off as Intel's. */
const struct fake_cpu milan = {
    .name = "Milan",
    .amd = true,
    .signature = 0xa00f11,
    .l7_ebx = 0x219c05ab,
    .l7_ecx = 0x40060c,
    .l7_edx = {0xac000000, 0xa8000000},
    .xcr0 = {0x207, 0x207},
    .ld_1_eax = 0xf,
    .x8_eax = 0x3030,
    .x8_ebx = 0x1302d205,
    .x21_eax = {0x265, 0x18000265},
    .arch_capabilities = 0x400000000c000069,
};

const struct fake_cpu genoa = {
    .name = "Genoa",
    .amd = true,
    .signature = 0xa10f11,
    .l7_ebx = 0xf1bf07ab,
    .l7_ecx = 0x415f4e,
    .l7_edx = {0xac000010, 0xbc000010},
    .l7_1_eax = {0x20, 0x20},
    .xcr0 = {0x2e7, 0x2e7},
    .ld_1_eax = 0xf,
    .x8_eax = 0x3934,
    .x8_ebx = 0x1302d205,
    .x21_eax = {0x265, 0x18000367},
    .arch_capabilities = 0x400000000c000069,
};

static void add(struct cpuid_table *table, uint32_t leaf, uint32_t subleaf, uint32_t eax,
                uint32_t ebx, uint32_t ecx, uint32_t edx)
{
    uint32_t flags = leaf == 7 || leaf == 0xd ? KVM_CPUID_FLAG_SIGNIFCANT_INDEX : 0;

    table->entries[table->count++] =
        (struct kvm_cpuid_entry2){leaf, subleaf, flags, eax, ebx, ecx, edx, {0}};
}

static void add_xsave(const struct fake_host *host, struct cpuid_table *table)
{
    static const struct {
        uint32_t component, size_bytes, intel_offset, amd_offset;
    } parts[] = {
        {2, 0x100, 0x240, 0x240}, {3, 0x40, 0x3c0, 0},      {4, 0x40, 0x400, 0},
        {5, 0x40, 0x440, 0x340},  {6, 0x200, 0x480, 0x380}, {7, 0x400, 0x680, 0x580},
        {9, 0x8, 0xa80, 0x980},   {17, 0x40, 0xac0, 0},
    };
    uint32_t xcr0 = host->cpu.xcr0[host->kernel], end = 0;
    struct kvm_cpuid_entry2 *first = &table->entries[table->count];

    add(table, 0xd, 0, xcr0, 0x240, 0, 0);
    add(table, 0xd, 1, host->cpu.ld_1_eax, 0x240, 0, 0);
    for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
        uint32_t offset = host->cpu.amd ? parts[i].amd_offset : parts[i].intel_offset;

        if (!(xcr0 >> parts[i].component & 1))
            continue;
        add(table, 0xd, parts[i].component, parts[i].size_bytes, offset, 0, 0);
        end = offset + parts[i].size_bytes;
    }
    first->ecx = end;
}

void fake_supported_cpuid(const struct fake_host *host, struct cpuid_table *table)
{
    const struct fake_cpu *cpu = &host->cpu;
    enum fake_kernel kernel = host->kernel;
    /* Without XSAVE a kernel also gives up all that has state there, such as AVX. */
    uint32_t l1_ecx = host->no_xsave ? 0xc3fa2203 : 0xf7fa3203;

    table->count = 0;
    if (cpu->amd) {
        add(table, 0, 0, 0x10, 0x68747541, 0x444d4163, 0x69746e65);
        add(table, 1, 0, cpu->signature, 0x800, l1_ecx, 0x78bfbff);
    } else {
        add(table, 0, 0, 0x1f, 0x756e6547, 0x6c65746e, 0x49656e69);
        add(table, 1, 0, cpu->signature, 0x800, l1_ecx | 0x8024, 0xfabfbff); /* PDCM, VMX, DS */
        add(table, 0xa, 0, 0x7300802, 0, 0, 0x8603);
    }
    add(table, 6, 0, 4, 0, 0, 0);
    if (host->no_xsave) {
        add(table, 7, 0, 0, cpu->l7_ebx & 0x219c278b, cpu->l7_ecx & 0x400004, 0xa0000000);
    } else {
        add(table, 7, 0, 2, cpu->l7_ebx, cpu->l7_ecx, cpu->l7_edx[kernel]);
        add(table, 7, 1, cpu->l7_1_eax[kernel], 0, 0, cpu->l7_1_edx);
        add(table, 7, 2, 0, 0, 0, cpu->l7_2_edx);
        add_xsave(host, table);
    }
    if (cpu->l7_edx[kernel] >> 24 & 1) {
        add(table, 0x1d, 0, 1, 0, 0, 0);
        add(table, 0x1e, 0, 0, 0x4010, 0, 0);
    }
    add(table, 0x40000000, 0, 0x40000001, 0x4b4d564b, 0x564b4d56, 0x4d);
    add(table, 0x40000001, 0, 0x1007efb, 0, 0, 0);
    add(table, 0x80000000, 0, cpu->amd ? 0x80000021 : 0x80000008, 0, 0, 0);
    add(table, 0x80000001, 0, 0, 0, cpu->amd ? 0xc003f7 : 0x121,
        cpu->amd ? 0x2fd3fbff : 0x2c100800);
    add(table, 0x80000007, 0, 0, 0, 0, 0x100);
    add(table, 0x80000008, 0, cpu->x8_eax, cpu->x8_ebx, 0, 0);
    if (cpu->amd)
        add(table, 0x80000021, 0, cpu->x21_eax[kernel], 0, 0, 0);
}
#endif
