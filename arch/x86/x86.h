/* What the files of arch/x86 share. arch.h says which thread calls what. */
#pragma once

#include "arch/x86/compat.h"
#include "arch/x86/features.h"
#include "arch/x86/layout.h"
#include "vmm/core/arch.h"

#define BIT(n) (UINT32_C(1) << (n))

#define MSR_ARCH_CAPABILITIES 0x10a

#define MAX_CPUID_ENTRIES 256
#define MAX_MSRS          512
#define I8042_QUEUE_BYTES 16

/* struct kvm_cpuid2, with room. */
struct cpuid_table {
    uint32_t count, padding;
    struct kvm_cpuid_entry2 entries[MAX_CPUID_ENTRIES];
};

/* A vCPU's model-specific registers, read when the host's clock showed `realtime_ns`. */
struct msr_values {
    uint64_t realtime_ns;
    uint32_t count;
    struct kvm_msr_entry entries[MAX_MSRS];
};

struct i8042 {
    pthread_mutex_t lock;
    uint8_t control;
    uint8_t command; /* that awaits its parameter, or 0 */
    uint32_t queued;
    uint8_t queue[I8042_QUEUE_BYTES];
};

struct arch_vm {
    /* The model: what every vCPU is promised, before its place in the topology is filled in. */
    struct cpuid_table cpuid;
    uint32_t tsc_khz;
    uint64_t capabilities; /* IA32_ARCH_CAPABILITIES: the flaws that the guest need not fear */
    bool counters;         /* AMD's first four, which a guest of version 0.1 has */

    struct features offered; /* by this host */

    uint32_t msr_count; /* 0 until the first save */
    uint32_t msr_indices[MAX_MSRS];
    struct i8042 i8042;
    _Atomic uint8_t rtc_index;
};

/* How many physical address bits it takes to reach all of RAM. */
static inline unsigned ram_address_bits(const struct guest_memory *memory)
{
    const struct memory_region *last = &memory->regions[memory->region_count - 1];

    return 64 - (unsigned)__builtin_clzll(last->gpa + last->size_bytes - 1);
}

/* ---- cpuid.c ---- */

/* The entry, or NULL. */
struct kvm_cpuid_entry2 *cpuid_find(struct cpuid_table *table, uint32_t leaf, uint32_t subleaf);

/* 0 to 3 are EAX to EDX. */
static inline uint32_t *cpuid_register(struct kvm_cpuid_entry2 *entry, unsigned reg)
{
    return (uint32_t *[]){&entry->eax, &entry->ebx, &entry->ecx, &entry->edx}[reg];
}

#define VENDOR_BYTES 13

void cpuid_vendor(struct cpuid_table *table, char vendor[VENDOR_BYTES]);
unsigned cpuid_address_bits(struct cpuid_table *table);
bool cpuid_is_amd(struct cpuid_table *table);
bool cpuid_has_capabilities(struct cpuid_table *table);
bool cpuid_has_unhalt(struct cpuid_table *table);

/* All that this host can offer and vmm can migrate. */
int cpuid_supported(int kvm_fd, struct cpuid_table *table, struct vmm_error *err);

/* Takes out the lesser bits of AMX, which are of no use without its tiles. */
void cpuid_drop_amx(struct cpuid_table *table);

/* Makes the account of the XSAVE area agree with the components that are left. */
void cpuid_fit_xsave(struct cpuid_table *table);
void cpuid_choose_mode(struct cpuid_table *table, enum vmm_cpu_mode mode);
int cpuid_apply(struct vcpu *vcpu, struct vmm_error *err);

/* ---- model.c ---- */

/* Takes the model from `saved`, or with NULL from this host. */
int model_init(struct vm *vm, struct state *saved, struct vmm_error *err);
int model_apply(struct vcpu *vcpu, struct vmm_error *err);

/* Version 0.1 saves this part of the model with each vCPU. Refuses what this host lacks. */
int model_take_capabilities(struct vm *vm, uint64_t capabilities, struct vmm_error *err);

void list_missing_address_bits(unsigned bits, struct cpuid_table *host,
                               struct shortfall *shortfall);

/* ---- baseline.c ---- */

/* Narrows the model, which is this host's, or names what this host lacks. */
int baseline_apply(const struct cpu_baseline *baseline, struct vm *vm, struct vmm_error *err);

/* ---- msr.c ---- */

/* The IA32_ARCH_CAPABILITIES that this host can offer. */
uint64_t msrs_host_capabilities(int kvm_fd);

/* Sets the model's, and what firmware would. */
int msrs_init(struct vcpu *vcpu, struct vmm_error *err);
int msrs_get(struct vcpu *vcpu, struct msr_values *values, struct vmm_error *err);

/* Moves the TSC on by the time since `values` were read. */
int msrs_set(struct vcpu *vcpu, struct msr_values *values, struct vmm_error *err);
void msrs_mark_dirty(struct vcpu *vcpu);

/* ---- boot.c ---- */

#define BOOT_TABLES_END_GPA (PAGE_TABLES_GPA + 0x6000)

/*
 * Puts a vCPU in flat protected mode, or in long mode with 4 GiB mapped. `low` is guest memory from
 * address 0 to BOOT_TABLES_END_GPA, zeroed.
 */
int boot_set_mode(int vcpu_fd, uint8_t *low, bool long_mode, struct vmm_error *err);

/* ---- Firmware tables. `low` is the first MiB of guest memory, zeroed. ---- */

int acpi_write(const struct vm *vm, uint8_t *low, struct vmm_error *err);
void mptable_write(const struct vm *vm, uint8_t *low);

/* The byte that makes a table sum to zero. */
static inline uint8_t table_checksum(const uint8_t *bytes, size_t length)
{
    uint8_t sum = 0;

    for (size_t i = 0; i < length; i++)
        sum -= bytes[i];
    return sum;
}

/* ---- The platform's own devices ---- */

int i8042_init(struct vm *vm, struct vmm_error *err);
void i8042_code(struct i8042 *i8042, struct codec *codec);
/* On a vCPU's thread. */
void platform_reset(struct vm *vm);

int rtc_init(struct vm *vm, struct vmm_error *err);
