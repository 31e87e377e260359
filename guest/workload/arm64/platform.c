/* arm64: the device tree, PSCI, GICv3 and the virtual timer. */
#include "guest/workload/runtime.h"
#include "guest/workload/spec.h"

#define UART_GPA 0x09000000UL

#define FDT_MAGIC          0xd00dfeed
#define FDT_STRUCT_OFFSET  2 /* in the header's cells */
#define FDT_STRINGS_OFFSET 3
#define FDT_BEGIN_NODE     1
#define FDT_END_NODE       2
#define FDT_PROPERTY       3
#define FDT_END            9

#define PSCI_CPU_ON       0xc4000003
#define PSCI_SYSTEM_OFF   0x84000008
#define PSCI_SYSTEM_RESET 0x84000009

#define GICD_CTLR          0x0000
#define GICD_ENABLE_GROUP1 0x12 /* with affinity routing */
#define GIC_IGROUPR        0x0080
#define GIC_ISENABLER      0x0100
#define GIC_ICFGR          0x0c00
#define GICD_IROUTER       0x6000
#define GICR_BYTES         0x20000UL
#define GICR_WAKER         0x0014
#define GICR_SGI_FRAME     0x10000
#define SGI_TO_ALL_OTHERS  (1ULL << 40)
#define WAKE_SGI           0
#define TIMER_PPI          27
#define FIRST_SPI          32
#define NO_INTERRUPT       1023
#define INTERRUPT_SOURCES  3

#define TABLE_ENTRIES 512
#define TABLE_BYTES   4096
#define TABLE_ENTRY   0x3
#define NORMAL_BLOCK  0x705
#define GIB           (1ULL << 30)

#define READ_SYSREG(name, value) __asm__ volatile("mrs %0, " name : "=r"(value))
#define WRITE_SYSREG(name, value)                                                                  \
    __asm__ volatile("msr " name ", %0; isb" : : "r"((uint64_t)(value)))

/* The properties of the node being read. Those of interest all come before any child. */
struct node {
    const char *compatible;
    const char *device_type;
    const uint32_t *reg;
    uint32_t reg_cells;
    const uint32_t *interrupts;
};

/* Shared with start.S. */
extern const char secondary_entry[];
extern uint64_t page_map[];
_Noreturn void secondary_main(unsigned cpu);

static uint64_t affinities[SPEC_MAX_CPUS];
static unsigned cpu_count;
static uint64_t distributor_gpa;
static uint64_t redistributors_gpa;
static uint32_t uart_interrupt;

/* Written out because KVM can emulate only plain loads and stores. */
static void mmio_write(uint64_t gpa, uint32_t value)
{
    __asm__ volatile("str %w0, [%1]" : : "r"(value), "r"(gpa) : "memory");
}

uint8_t platform_uart_read(unsigned reg)
{
    uint8_t value;
    __asm__ volatile("ldrb %w0, [%1]" : "=r"(value) : "r"(UART_GPA + reg));
    return value;
}

void platform_uart_write(unsigned reg, uint8_t value)
{
    __asm__ volatile("strb %w0, [%1]" : : "r"(value), "r"(UART_GPA + reg));
}

uint64_t platform_cycles(void)
{
    uint64_t cycles;
    READ_SYSREG("cntvct_el0", cycles);
    return cycles;
}

uint64_t platform_cycles_per_ms(void)
{
    uint64_t hz;
    READ_SYSREG("cntfrq_el0", hz);
    return hz / 1000;
}

static uint64_t psci(uint64_t function, uint64_t first, uint64_t second, uint64_t third)
{
    register uint64_t x0 __asm__("x0") = function;
    register uint64_t x1 __asm__("x1") = first;
    register uint64_t x2 __asm__("x2") = second;
    register uint64_t x3 __asm__("x3") = third;

    __asm__ volatile("dsb sy; hvc #0" : "+r"(x0), "+r"(x1), "+r"(x2), "+r"(x3) : : "memory");
    return x0;
}

static bool equals(const char *text, const char *name)
{
    for (; text && *text == *name; text++, name++) {
        if (!*name)
            return true;
    }
    return false;
}

static uint32_t cell(const uint32_t *cells, size_t index)
{
    return __builtin_bswap32(cells[index]);
}

static uint64_t two_cells(const uint32_t *cells, size_t index)
{
    return (uint64_t)cell(cells, index) << 32 | cell(cells, index + 1);
}

/* Addresses and sizes at the root are taken to be two cells each. */
static void use_node(const struct node *node)
{
    if (equals(node->device_type, "memory")) {
        for (size_t i = 0; i + 4 <= node->reg_cells; i += 4)
            ram_add(two_cells(node->reg, i), two_cells(node->reg, i + 2));
    } else if (equals(node->device_type, "cpu") && node->reg && cpu_count < SPEC_MAX_CPUS) {
        affinities[cpu_count++] =
            node->reg_cells > 1 ? two_cells(node->reg, 0) : cell(node->reg, 0);
    } else if (equals(node->compatible, "arm,gic-v3") && node->reg_cells >= 8) {
        distributor_gpa = two_cells(node->reg, 0);
        redistributors_gpa = two_cells(node->reg, 4);
    } else if (node->interrupts && node->reg_cells == 4 && two_cells(node->reg, 0) == UART_GPA) {
        uart_interrupt = FIRST_SPI + cell(node->interrupts, 1);
    }
}

const char *platform_discover(uint64_t boot_info_gpa)
{
    const uint32_t *header = at_address(boot_info_gpa);
    const char *command_line = "";
    struct node node = {0};

    if (cell(header, 0) != FDT_MAGIC)
        fail("no device tree in x0");
    const char *strings = at_address(boot_info_gpa + cell(header, FDT_STRINGS_OFFSET));
    const uint32_t *next = at_address(boot_info_gpa + cell(header, FDT_STRUCT_OFFSET));

    for (uint32_t token; (token = cell(next++, 0)) != FDT_END;) {
        if (token == FDT_BEGIN_NODE || token == FDT_END_NODE) {
            use_node(&node);
            node = (struct node){0};
            /* A name ends in the first cell whose last byte is zero. */
            while (token == FDT_BEGIN_NODE && cell(next++, 0) & 0xff)
                continue;
        } else if (token == FDT_PROPERTY) {
            uint32_t cells = (cell(next, 0) + 3) / 4;
            const char *name = strings + cell(next, 1);
            const void *value = next + 2;

            if (equals(name, "bootargs")) {
                command_line = value;
            } else if (equals(name, "compatible")) {
                node.compatible = value;
            } else if (equals(name, "device_type")) {
                node.device_type = value;
            } else if (equals(name, "interrupts")) {
                node.interrupts = value;
            } else if (equals(name, "reg")) {
                node.reg = value;
                node.reg_cells = cells;
            }
            next += 2 + cells;
        }
    }
    return command_line;
}

static void map_high_memory(void)
{
    for (uint64_t top = 1; top * TABLE_ENTRIES * GIB < ram_end_gpa(); top++) {
        uint64_t *table = ram_alloc(TABLE_BYTES);

        for (uint64_t i = 0; i < TABLE_ENTRIES; i++)
            table[i] = (top * TABLE_ENTRIES + i) * GIB | NORMAL_BLOCK;
        __atomic_store_n(&page_map[top], (uint64_t)table | TABLE_ENTRY, __ATOMIC_RELEASE);
    }
    __asm__ volatile("dsb ish; isb" : : : "memory");
}

static void enable_cpu_interrupts(unsigned cpu)
{
    uint64_t gpa = redistributors_gpa + cpu * GICR_BYTES;

    mmio_write(gpa + GICR_WAKER, 0);
    mmio_write(gpa + GICR_SGI_FRAME + GIC_IGROUPR, UINT32_MAX);
    mmio_write(gpa + GICR_SGI_FRAME + GIC_ISENABLER, 1U << WAKE_SGI | 1U << TIMER_PPI);
    WRITE_SYSREG("icc_sre_el1", 1);
    WRITE_SYSREG("icc_pmr_el1", 0xff);
    WRITE_SYSREG("icc_igrpen1_el1", 1);
}

void platform_init(void)
{
    uint64_t irq = uart_interrupt;

    if (!distributor_gpa || !irq)
        fail("the device tree lacks a GICv3 or the UART's interrupt");
    map_high_memory();
    mmio_write(distributor_gpa + GICD_CTLR, GICD_ENABLE_GROUP1);
    mmio_write(distributor_gpa + GIC_IGROUPR + irq / 32 * 4, UINT32_MAX);
    /* Edge-triggered, so that input which is left waiting does not keep the CPU awake. */
    mmio_write(distributor_gpa + GIC_ICFGR + irq / 16 * 4, 2U << irq % 16 * 2);
    mmio_write(distributor_gpa + GICD_IROUTER + irq * 8, 0);
    mmio_write(distributor_gpa + GIC_ISENABLER + irq / 32 * 4, 1U << irq % 32);
    enable_cpu_interrupts(0);
}

void platform_start_cpus(unsigned count, uint64_t stacks_gpa)
{
    for (uint64_t cpu = 1; cpu < count; cpu++) {
        if (cpu >= cpu_count || psci(PSCI_CPU_ON, affinities[cpu], (uint64_t)secondary_entry,
                                     cpu << 56 | (stacks_gpa + cpu * STACK_BYTES)))
            fail("a CPU did not start; cpus= must not exceed the machine's CPUs");
    }
}

void secondary_main(unsigned cpu)
{
    enable_cpu_interrupts(cpu);
    cpus_secondary(cpu);
}

void platform_sleep(uint64_t deadline)
{
    WRITE_SYSREG("cntv_cval_el0", deadline);
    WRITE_SYSREG("cntv_ctl_el0", deadline != NO_DEADLINE);
    __asm__ volatile("dsb sy; wfi" : : : "memory");
    WRITE_SYSREG("cntv_ctl_el0", 0);
    for (int i = 0; i < INTERRUPT_SOURCES; i++) {
        uint64_t interrupt;
        READ_SYSREG("icc_iar1_el1", interrupt);
        if (interrupt == NO_INTERRUPT)
            break;
        WRITE_SYSREG("icc_eoir1_el1", interrupt);
    }
    /* Whatever the waker wrote must be read after its interrupt was taken away. */
    __asm__ volatile("dsb sy" : : : "memory");
}

static void send_sgi(uint64_t targets)
{
    __asm__ volatile("dsb ish" : : : "memory");
    WRITE_SYSREG("icc_sgi1r_el1", targets | WAKE_SGI << 24);
}

/* CPU 0 has affinity 0.0.0.0. */
void platform_wake_first(void)
{
    send_sgi(1);
}

void platform_wake_others(void)
{
    send_sgi(SGI_TO_ALL_OTHERS);
}

void platform_reset(void)
{
    for (;;)
        psci(PSCI_SYSTEM_RESET, 0, 0, 0);
}

void platform_power_off(void)
{
    for (;;)
        psci(PSCI_SYSTEM_OFF, 0, 0, 0);
}
