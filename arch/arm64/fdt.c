/* Describes the board in a device tree. */
#include <inttypes.h>
#include <libfdt.h>
#include <stdarg.h>
#include <stdio.h>

#include "arch/arm64/arm64.h"

enum phandle {
    PHANDLE_GIC = 1,
    PHANDLE_CLOCK,
    PHANDLE_FIRST_CPU
};

#define INTERRUPT_SHARED  0
#define INTERRUPT_PRIVATE 1
#define RISING_EDGE       1
#define HIGH_LEVEL        4

#define UART_HZ      1843200
#define BUS_CLOCK_HZ 24000000

/* A failure sticks. */
struct tree {
    void *fdt;
    int error;
};

static void check(struct tree *tree, int result)
{
    if (!tree->error)
        tree->error = result;
}

static void begin(struct tree *tree, const char *format, ...) PRINTF_LIKE(2);
static void begin(struct tree *tree, const char *format, ...)
{
    char name[64];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(name, sizeof(name), format, arguments);
    va_end(arguments);
    check(tree, fdt_begin_node(tree->fdt, name));
}

static void end(struct tree *tree)
{
    check(tree, fdt_end_node(tree->fdt));
}

static void put_bytes(struct tree *tree, const char *name, const void *bytes, size_t length)
{
    check(tree, fdt_property(tree->fdt, name, bytes, (int)length));
}

static void put_string(struct tree *tree, const char *name, const char *text)
{
    put_bytes(tree, name, text, strlen(text) + 1);
}

static void put_cells(struct tree *tree, const char *name, uint32_t *cells, size_t count)
{
    for (size_t i = 0; i < count; i++)
        cells[i] = cpu_to_fdt32(cells[i]);
    put_bytes(tree, name, cells, count * sizeof(*cells));
}

#define CELLS(tree, name, ...)                                                                     \
    put_cells(tree, name, (uint32_t[]){__VA_ARGS__}, ARRAY_SIZE(((uint32_t[]){__VA_ARGS__})))
#define WIDE(value)                    (uint32_t)((uint64_t)(value) >> 32), (uint32_t)(value)
#define STRINGS(tree, name, separated) put_bytes(tree, name, separated, sizeof(separated))
#define FLAG(tree, name)               put_bytes(tree, name, "", 0)

static void put_chosen(struct tree *tree, const struct boot_image *image, uint64_t initrd_gpa)
{
    uint64_t seed[9];

    begin(tree, "chosen");
    put_string(tree, "bootargs", image->cmdline);
    put_string(tree, "stdout-path", "/serial");
    if (image->initrd.data) {
        CELLS(tree, "linux,initrd-start", WIDE(initrd_gpa));
        CELLS(tree, "linux,initrd-end", WIDE(initrd_gpa + image->initrd.size_bytes));
    }
    if (!random_bytes(seed, sizeof(seed))) {
        put_bytes(tree, "kaslr-seed", seed, sizeof(*seed));
        put_bytes(tree, "rng-seed", seed + 1, sizeof(seed) - sizeof(*seed));
    }
    end(tree);
}

static void put_topology(struct tree *tree, unsigned cpus, unsigned threads)
{
    begin(tree, "cpu-map");
    begin(tree, "cluster0");
    for (unsigned cpu = 0; cpu < cpus; cpu++) {
        if (cpu % threads == 0)
            begin(tree, "core%u", cpu / threads);
        if (threads > 1)
            begin(tree, "thread%u", cpu % threads);
        CELLS(tree, "cpu", PHANDLE_FIRST_CPU + cpu);
        if (threads > 1)
            end(tree);
        if ((cpu + 1) % threads == 0 || cpu + 1 == cpus)
            end(tree);
    }
    end(tree);
    end(tree);
}

static void put_cpus(struct tree *tree, const struct vm_config *config)
{
    begin(tree, "cpus");
    CELLS(tree, "#address-cells", 1);
    CELLS(tree, "#size-cells", 0);
    for (unsigned cpu = 0; cpu < config->cpus; cpu++) {
        begin(tree, "cpu@%x", affinity_of(cpu));
        put_string(tree, "device_type", "cpu");
        put_string(tree, "compatible", "arm,armv8");
        put_string(tree, "enable-method", "psci");
        CELLS(tree, "reg", affinity_of(cpu));
        CELLS(tree, "phandle", PHANDLE_FIRST_CPU + cpu);
        end(tree);
    }
    put_topology(tree, config->cpus, config->smt ? 2 : 1);
    end(tree);

    begin(tree, "psci");
    STRINGS(tree, "compatible", "arm,psci-1.0\0arm,psci-0.2");
    put_string(tree, "method", "hvc");
    end(tree);
}

static void put_interrupts(struct tree *tree, unsigned cpus)
{
    begin(tree, "interrupt-controller@%x", GIC_DISTRIBUTOR_GPA);
    put_string(tree, "compatible", "arm,gic-v3");
    FLAG(tree, "interrupt-controller");
    CELLS(tree, "#interrupt-cells", 3);
    CELLS(tree, "#address-cells", 0);
    CELLS(tree, "reg", WIDE(GIC_DISTRIBUTOR_GPA), WIDE(GIC_DISTRIBUTOR_BYTES),
          WIDE(GIC_REDISTRIBUTORS_GPA), WIDE((uint64_t)cpus * GIC_REDISTRIBUTOR_BYTES));
    CELLS(tree, "phandle", PHANDLE_GIC);
    end(tree);

    /* The secure, physical, virtual and hypervisor timers, where KVM has them by default. */
    begin(tree, "timer");
    put_string(tree, "compatible", "arm,armv8-timer");
    CELLS(tree, "interrupts", INTERRUPT_PRIVATE, 13, HIGH_LEVEL, INTERRUPT_PRIVATE, 14, HIGH_LEVEL,
          INTERRUPT_PRIVATE, 11, HIGH_LEVEL, INTERRUPT_PRIVATE, 10, HIGH_LEVEL);
    FLAG(tree, "always-on");
    end(tree);
}

/* Linux probes no PrimeCell device that lacks a bus clock. */
static void put_rtc(struct tree *tree)
{
    begin(tree, "clock");
    put_string(tree, "compatible", "fixed-clock");
    CELLS(tree, "#clock-cells", 0);
    CELLS(tree, "clock-frequency", BUS_CLOCK_HZ);
    CELLS(tree, "phandle", PHANDLE_CLOCK);
    end(tree);

    begin(tree, "rtc@%x", RTC_GPA);
    STRINGS(tree, "compatible", "arm,pl031\0arm,primecell");
    CELLS(tree, "reg", WIDE(RTC_GPA), WIDE(DEVICE_BYTES));
    CELLS(tree, "clocks", PHANDLE_CLOCK);
    put_string(tree, "clock-names", "apb_pclk");
    end(tree);
}

static void put_slot(struct tree *tree, const struct device_slot *slot)
{
    static const char *const names[][2] = {
        [SLOT_UART] = {"serial", "ns16550a"},
        [SLOT_VIRTIO] = {"virtio", "virtio,mmio"},
        [SLOT_GENERATION_ID] = {"vmgenid", "microsoft,vmgenid"},
    };

    begin(tree, "%s@%" PRIx64, names[slot->kind][0], slot->base);
    put_string(tree, "compatible", names[slot->kind][1]);
    CELLS(tree, "reg", WIDE(slot->base), WIDE(slot->size_bytes));
    CELLS(tree, "interrupts", INTERRUPT_SHARED, slot->irq, RISING_EDGE);
    if (slot->kind == SLOT_UART)
        CELLS(tree, "clock-frequency", UART_HZ);
    if (slot->kind == SLOT_VIRTIO)
        FLAG(tree, "dma-coherent");
    end(tree);
}

int fdt_write(const struct vm *vm, const struct boot_image *image, uint64_t initrd_gpa, void *fdt,
              size_t capacity, struct vmm_error *err)
{
    struct tree tree = {fdt, fdt_create(fdt, (int)capacity)};

    check(&tree, fdt_finish_reservemap(fdt));
    check(&tree, fdt_begin_node(fdt, ""));
    put_string(&tree, "compatible", "linux,dummy-virt");
    CELLS(&tree, "#address-cells", 2);
    CELLS(&tree, "#size-cells", 2);
    CELLS(&tree, "interrupt-parent", PHANDLE_GIC);
    put_chosen(&tree, image, initrd_gpa);

    begin(&tree, "memory@%" PRIx64, GUEST_RAM_GPA);
    put_string(&tree, "device_type", "memory");
    CELLS(&tree, "reg", WIDE(GUEST_RAM_GPA),
          WIDE(RAM_GPA + vm->memory->size_bytes - GUEST_RAM_GPA));
    end(&tree);

    put_cpus(&tree, &vm->config);
    put_interrupts(&tree, vm->config.cpus);
    put_rtc(&tree);
    begin(&tree, "pvpanic@%x", PANIC_GPA);
    put_string(&tree, "compatible", "qemu,pvpanic-mmio");
    CELLS(&tree, "reg", WIDE(PANIC_GPA), WIDE(PANIC_DEVICE_BYTES));
    end(&tree);
    for (unsigned i = 0; i < vm->slot_count; i++)
        put_slot(&tree, &vm->slots[i]);
    end(&tree);
    check(&tree, fdt_finish(fdt));
    if (tree.error)
        return error_set(err, EINVAL, "cannot make the device tree: %s", fdt_strerror(tree.error));
    return 0;
}
