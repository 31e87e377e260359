/* x86-64: PVH start info, local and I/O APIC, kvmclock for the TSC's rate. All in ring 3. */
#include <cpuid.h>

#include "guest/workload/runtime.h"

#define PVH_MAGIC      0x336ec578
#define PVH_MEMORY_RAM 1

#define COM1_PORT   0x3f8
#define COM1_IRQ    4
#define I8042_PORT  0x64
#define I8042_RESET 0xfe
/* QEMU's microvm has no keyboard controller, but an ACPI sleep register here. */
#define MICROVM_SLEEP_GPA 0xfea00200
#define MICROVM_SLEEP_OFF 0x34

#define LAPIC_GPA          0xfee00000
#define LAPIC_EOI          0x0b0
#define LAPIC_SPURIOUS     0x0f0
#define LAPIC_ICR_LOW      0x300
#define LAPIC_ICR_HIGH     0x310
#define LAPIC_LVT_TIMER    0x320
#define LAPIC_LVT_LINT0    0x350
#define LAPIC_TIMER_COUNT  0x380
#define LAPIC_TIMER_DIVIDE 0x3e0
#define LAPIC_ENABLE       0x100
#define LVT_MASKED         0x10000
#define TIMER_DIVIDE_BY_1  0xb /* KVM's timer then counts nanoseconds */
#define ICR_INIT           0x4500
#define ICR_STARTUP        0x4600
#define ICR_ALL_BUT_SELF   0xc0000
#define IOAPIC_SELECT_GPA  0xfec00000
#define IOAPIC_WINDOW_GPA  0xfec00010
#define IOAPIC_REDIRECT    0x10

#define INVALID_OPCODE       6
#define EXCEPTION_COUNT      32
#define EXCEPTION_STUB_BYTES 16
#define WAKE_VECTOR          63
#define KERNEL_CS            0x08
#define USER_CS              0x23
#define INTERRUPT_GATE       0x8e00
#define TRAMPOLINE_GPA       0x8000

#define TABLE_ENTRIES 512
#define TABLE_BYTES   4096
#define TABLE_ENTRY   0x27
#define LARGE_PAGE    0xe7
#define GIB           (1ULL << 30)

#define CPUID_KVM_SIGNATURE 0x40000000
#define KVM_SIGNATURE_EBX   0x4b4d564b
#define MSR_KVM_SYSTEM_TIME 0x4b564d01

struct pvh_start_info {
    uint32_t magic, version, flags, module_count;
    uint64_t modules_gpa, cmdline_gpa, rsdp_gpa, memory_map_gpa;
    uint32_t memory_map_entries;
};

struct pvh_memory {
    uint64_t gpa, size_bytes;
    uint32_t type, reserved;
};

struct pvclock {
    uint32_t version, reserved;
    uint64_t tsc, system_ns;
    uint32_t tsc_to_ns_multiplier;
    int8_t tsc_shift;
};

struct gate {
    uint16_t offset_low, selector, type, offset_middle;
    uint64_t offset_high;
};

/* Shared with start.S. */
extern const char trampoline[], trampoline_end[], exception_entries[], call_entry[], wake_entry[];
extern uint64_t page_map[];
struct gate idt[WAKE_VECTOR + 1];
uint64_t secondary_stacks_gpa;
void ring0_halt(void);
void ring0_write_msr(uint32_t msr, uint32_t value);
_Noreturn void secondary_main(unsigned cpu);

static uint64_t tsc_khz;

static void port_write(uint16_t port, uint8_t value)
{
    __asm__ volatile("outb %0, %1" : : "a"(value), "Nd"(port));
}

static void mmio_write(uint64_t gpa, uint32_t value)
{
    __asm__ volatile("movl %0, (%1)" : : "r"(value), "r"(gpa) : "memory");
}

static void lapic_write(unsigned reg, uint32_t value)
{
    mmio_write(LAPIC_GPA + (uint64_t)reg, value);
}

uint8_t platform_uart_read(unsigned reg)
{
    uint8_t value;
    __asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"((uint16_t)(COM1_PORT + reg)));
    return value;
}

void platform_uart_write(unsigned reg, uint8_t value)
{
    port_write((uint16_t)(COM1_PORT + reg), value);
}

uint64_t platform_cycles(void)
{
    return __builtin_ia32_rdtsc();
}

uint64_t platform_cycles_per_ms(void)
{
    return tsc_khz;
}

static void set_gate(unsigned vector, const char *entry, uint16_t selector)
{
    uint64_t gpa = (uint64_t)entry;
    idt[vector] = (struct gate){(uint16_t)gpa, selector, INTERRUPT_GATE, (uint16_t)(gpa >> 16), 0};
}

const char *platform_discover(uint64_t boot_info_gpa)
{
    const struct pvh_start_info *info = at_address(boot_info_gpa);

    for (size_t vector = 0; vector < EXCEPTION_COUNT; vector++)
        set_gate((unsigned)vector, exception_entries + vector * EXCEPTION_STUB_BYTES, USER_CS);
    set_gate(INVALID_OPCODE, call_entry, KERNEL_CS);
    set_gate(WAKE_VECTOR, wake_entry, KERNEL_CS);

    if (info->magic != PVH_MAGIC || info->version < 1)
        fail("no PVH start info with a memory map");
    const struct pvh_memory *map = at_address(info->memory_map_gpa);
    for (uint32_t i = 0; i < info->memory_map_entries; i++) {
        if (map[i].type == PVH_MEMORY_RAM)
            ram_add(map[i].gpa, map[i].size_bytes);
    }
    return info->cmdline_gpa ? at_address(info->cmdline_gpa) : "";
}

static void map_high_memory(void)
{
    for (uint64_t gib = 4; gib * GIB < ram_end_gpa(); gib++) {
        uint64_t *directory = ram_alloc(TABLE_BYTES);
        uint64_t *top_entry = &page_map[gib / TABLE_ENTRIES];

        for (uint64_t i = 0; i < TABLE_ENTRIES; i++)
            directory[i] = (gib * GIB + i * (GIB / TABLE_ENTRIES)) | LARGE_PAGE;
        if (!*top_entry)
            *top_entry = (uint64_t)ram_alloc(TABLE_BYTES) | TABLE_ENTRY;
        uint64_t *gib_table = at_address(*top_entry & ~(TABLE_BYTES - 1ULL));
        __atomic_store_n(&gib_table[gib % TABLE_ENTRIES], (uint64_t)directory | TABLE_ENTRY,
                         __ATOMIC_RELEASE);
    }
}

/* kvmclock is turned off again at once, so that the host never writes to this guest's memory. */
static void read_tsc_rate(void)
{
    static _Alignas(32) volatile struct pvclock clock;
    unsigned eax, ebx, ecx, edx;

    __cpuid(CPUID_KVM_SIGNATURE, eax, ebx, ecx, edx);
    if (ebx != KVM_SIGNATURE_EBX)
        fail("this workload needs KVM, to learn the clock rate");
    ring0_write_msr(MSR_KVM_SYSTEM_TIME, (uint32_t)(uint64_t)&clock | 1);
    while (!clock.tsc_to_ns_multiplier || clock.version & 1)
        continue;
    ring0_write_msr(MSR_KVM_SYSTEM_TIME, 0);

    uint64_t khz = (NS_PER_MS << 32) / clock.tsc_to_ns_multiplier;
    tsc_khz = clock.tsc_shift < 0 ? khz << -clock.tsc_shift : khz >> clock.tsc_shift;
}

static void enable_lapic(void)
{
    lapic_write(LAPIC_SPURIOUS, LAPIC_ENABLE | WAKE_VECTOR);
    lapic_write(LAPIC_LVT_LINT0, LVT_MASKED);
    lapic_write(LAPIC_TIMER_DIVIDE, TIMER_DIVIDE_BY_1);
    lapic_write(LAPIC_LVT_TIMER, WAKE_VECTOR);
}

void platform_init(void)
{
    map_high_memory();
    read_tsc_rate();
    enable_lapic();
    mmio_write(IOAPIC_SELECT_GPA, IOAPIC_REDIRECT + 2 * COM1_IRQ);
    mmio_write(IOAPIC_WINDOW_GPA, WAKE_VECTOR);
}

static void send_ipi(unsigned cpu, uint32_t command)
{
    lapic_write(LAPIC_ICR_HIGH, cpu << 24);
    lapic_write(LAPIC_ICR_LOW, command);
}

void platform_start_cpus(unsigned count, uint64_t stacks_gpa)
{
    secondary_stacks_gpa = stacks_gpa;
    memcpy(at_address(TRAMPOLINE_GPA), trampoline, (uint64_t)trampoline_end - (uint64_t)trampoline);
    for (unsigned cpu = 1; cpu < count; cpu++) {
        send_ipi(cpu, ICR_INIT);
        send_ipi(cpu, ICR_STARTUP | TRAMPOLINE_GPA >> 12);
    }
}

void secondary_main(unsigned cpu)
{
    enable_lapic();
    cpus_secondary(cpu);
}

void platform_sleep(uint64_t deadline)
{
    if (deadline != NO_DEADLINE) {
        uint64_t now = platform_cycles();
        if (now >= deadline)
            return;
        lapic_write(LAPIC_TIMER_COUNT,
                    (uint32_t)min_u64(cycles_to_ns(deadline - now) + 1, UINT32_MAX));
    }
    ring0_halt();
    lapic_write(LAPIC_EOI, 0);
}

void platform_wake_first(void)
{
    send_ipi(0, WAKE_VECTOR);
}

void platform_wake_others(void)
{
    lapic_write(LAPIC_ICR_LOW, ICR_ALL_BUT_SELF | WAKE_VECTOR);
}

void platform_reset(void)
{
    port_write(I8042_PORT, I8042_RESET);
    /* Failing that, a triple fault. */
    memset(idt, 0, sizeof(idt));
    __asm__ volatile("ud2" : : : "memory");
    __builtin_unreachable();
}

/* There is no ACPI interpreter here. A monitor that exits on reset needs none. */
void platform_power_off(void)
{
    port_write(I8042_PORT, I8042_RESET);
    *(volatile uint8_t *)at_address(MICROVM_SLEEP_GPA) = MICROVM_SLEEP_OFF;
    for (;;)
        ring0_halt();
}
