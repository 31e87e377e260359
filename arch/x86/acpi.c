/* Describes the machine as hardware-reduced ACPI: CPUs, devices, power-off and reset. */
#include <stdio.h>
#include <string.h>

#include "arch/x86/aml.h"
#include "arch/x86/x86.h"

#define OEM_ID          "LIBVMM"
#define RSDP_BYTES      36
#define RSDP_V1_BYTES   20
#define LENGTH_OFFSET   4
#define CHECKSUM_OFFSET 9

/* Offsets in the FADT. */
#define FADT_BOOT_FLAGS    109
#define FADT_FLAGS         112
#define FADT_X_DSDT        140
#define FADT_SLEEP_CONTROL 244
#define FADT_BYTES         276

#define BOOT_HAS_I8042 0x02
#define BOOT_NO_VGA    0x04

#define FLAG_NO_FIXED_BUTTONS 0x30
#define FLAG_RESET_REGISTER   0x400
#define FLAG_HARDWARE_REDUCED 0x100000

#define SPACE_PORTS     1
#define MADT_LOCAL_APIC 0
#define MADT_IO_APIC    1
#define MADT_ENABLED    1
#define NOTIFY_CHANGED  0x80

static void pad_to(struct codec *out, size_t position)
{
    while (!out->failure && out->position < position)
        put_little(out, 0, 1);
}

static size_t begin_table(struct codec *out, const char *signature, uint8_t revision)
{
    size_t start = align_up(out->position, 16);

    pad_to(out, start);
    put_text(out, signature);
    put_little(out, 0, 4); /* length */
    put_little(out, revision, 1);
    put_little(out, 0, 1); /* checksum */
    put_text(out, OEM_ID "MICROVM ");
    put_little(out, 1, 4);
    put_text(out, "LVMM");
    put_little(out, 1, 4);
    return start;
}

/* Returns the table's address. */
static uint64_t end_table(struct codec *out, size_t start)
{
    uint32_t length = (uint32_t)(out->position - start);

    if (!out->failure) {
        memcpy(out->data + start + LENGTH_OFFSET, &length, sizeof(length));
        out->data[start + CHECKSUM_OFFSET] = table_checksum(out->data + start, length);
    }
    return ACPI_GPA + start;
}

/* An event device turns the slot's interrupt into the notification that guests listen for. */
static void put_generation_id(struct codec *out, const struct device_slot *slot)
{
    size_t device = aml_device(out, "VGEN", "VMGENCTR"), method;

    aml_name_string(out, "_CID", "VM_Gen_Counter");
    aml_name_string(out, "_DDN", "VM_Gen_Counter");
    aml_name_pair(out, "ADDR", (uint32_t)slot->base, 0);
    aml_end(out, device);

    device = aml_device(out, "GED_", "ACPI0013");
    aml_resources(out, &(struct aml_resources){.irq = slot->irq});
    method = aml_method(out, "_EVT", 1);
    aml_notify(out, "VGEN", NOTIFY_CHANGED);
    aml_end(out, method);
    aml_end(out, device);
}

static void put_slot(struct codec *out, const struct device_slot *slot, unsigned index)
{
    struct aml_resources resources = {.irq = slot->irq};
    char name[16];
    size_t device;

    if (slot->kind == SLOT_GENERATION_ID) {
        put_generation_id(out, slot);
        return;
    }
    if (slot->space == BUS_PORT) {
        resources.ports[0].first = (uint16_t)slot->base;
        resources.ports[0].count = (uint8_t)slot->size_bytes;
    } else {
        resources.mmio_gpa = (uint32_t)slot->base;
        resources.mmio_bytes = (uint32_t)slot->size_bytes;
    }
    snprintf(name, sizeof(name), "D%03u", index);
    device = aml_device(out, name, slot->kind == SLOT_UART ? "PNP0501" : "LNRO0005");
    aml_name_number(out, "_UID", index);
    aml_resources(out, &resources);
    aml_end(out, device);
}

static void put_device(struct codec *out, const char *name, const char *hardware_id,
                       struct aml_resources resources)
{
    size_t device = aml_device(out, name, hardware_id);

    aml_resources(out, &resources);
    aml_end(out, device);
}

static uint64_t put_dsdt(struct codec *out, const struct vm *vm)
{
    size_t start = begin_table(out, "DSDT", 2);
    size_t scope = aml_scope(out, "_SB_");

    put_device(out, "KBD_", "PNP0303",
               (struct aml_resources){.ports = {{I8042_DATA_PORT, 1}, {I8042_COMMAND_PORT, 1}},
                                      .irq = KEYBOARD_IRQ});
    /* Linux loses ticks before it has a clock source, and reads this again once it has one. */
    put_device(out, "RTC_", "PNP0B00", (struct aml_resources){.ports = {{RTC_PORT, 2}}});
    put_device(out, "PANC", "QEMU0001", (struct aml_resources){.ports = {{PANIC_PORT, 1}}});
    for (unsigned i = 0; i < vm->slot_count; i++)
        put_slot(out, &vm->slots[i], i);
    aml_end(out, scope);
    aml_name_pair(out, "_S5_", SLEEP_TYPE_OFF, 0);
    return end_table(out, start);
}

static void put_port_address(struct codec *out, uint16_t port)
{
    put_little(out, SPACE_PORTS, 1);
    put_little(out, 8, 2); /* bits, from bit 0 */
    put_little(out, 1, 1); /* accessed as a byte */
    put_little(out, port, 8);
}

static uint64_t put_fadt(struct codec *out, uint64_t dsdt_gpa)
{
    size_t start = begin_table(out, "FACP", 6);

    pad_to(out, start + FADT_BOOT_FLAGS);
    put_little(out, BOOT_HAS_I8042 | BOOT_NO_VGA, 2);
    pad_to(out, start + FADT_FLAGS);
    put_little(out, FLAG_NO_FIXED_BUTTONS | FLAG_RESET_REGISTER | FLAG_HARDWARE_REDUCED, 4);
    put_port_address(out, I8042_COMMAND_PORT);
    put_little(out, I8042_RESET, 1);
    pad_to(out, start + FADT_X_DSDT);
    put_little(out, dsdt_gpa, 8);
    pad_to(out, start + FADT_SLEEP_CONTROL);
    put_port_address(out, SLEEP_PORT);
    put_port_address(out, SLEEP_PORT); /* status */
    pad_to(out, start + FADT_BYTES);
    return end_table(out, start);
}

static uint64_t put_madt(struct codec *out, unsigned cpus)
{
    size_t start = begin_table(out, "APIC", 5);

    put_little(out, LAPIC_GPA, 4);
    put_little(out, 0, 4); /* flags */
    for (unsigned cpu = 0; cpu < cpus; cpu++) {
        put_little(out, MADT_LOCAL_APIC, 1);
        put_little(out, 8, 1);   /* length */
        put_little(out, cpu, 1); /* ACPI's ID */
        put_little(out, cpu, 1); /* the APIC's */
        put_little(out, MADT_ENABLED, 4);
    }
    put_little(out, MADT_IO_APIC, 1);
    put_little(out, 12, 1); /* length */
    put_little(out, 0, 2);  /* ID */
    put_little(out, IOAPIC_GPA, 4);
    put_little(out, 0, 4); /* first interrupt */
    return end_table(out, start);
}

static void write_rsdp(uint8_t *bytes, uint64_t xsdt_gpa)
{
    struct codec out = codec_writer(bytes, RSDP_BYTES);

    put_text(&out, "RSD PTR ");
    put_little(&out, 0, 1); /* checksum */
    put_text(&out, OEM_ID);
    put_little(&out, 2, 1); /* revision */
    put_little(&out, 0, 4); /* no RSDT */
    put_little(&out, RSDP_BYTES, 4);
    put_little(&out, xsdt_gpa, 8);
    bytes[8] = table_checksum(bytes, RSDP_V1_BYTES);
    put_little(&out, table_checksum(bytes, RSDP_BYTES), 1);
}

int acpi_write(const struct vm *vm, uint8_t *low, struct vmm_error *err)
{
    struct codec out = codec_writer(low + ACPI_GPA, MP_TABLE_GPA - ACPI_GPA);
    uint64_t fadt_gpa, madt_gpa;
    size_t xsdt;

    pad_to(&out, RSDP_BYTES);
    fadt_gpa = put_fadt(&out, put_dsdt(&out, vm));
    madt_gpa = put_madt(&out, vm->config.cpus);
    xsdt = begin_table(&out, "XSDT", 1);
    put_little(&out, fadt_gpa, 8);
    put_little(&out, madt_gpa, 8);
    write_rsdp(out.data, end_table(&out, xsdt));
    return codec_finish(&out, "the ACPI description", err);
}
