/* Describes the CPUs and interrupt lines to kernels without ACPI (MultiProcessor Spec. 1.4). */
#include "arch/x86/aml.h"
#include "arch/x86/x86.h"

#define REVISION      4
#define POINTER_BYTES 16
#define HEADER_BYTES  44

enum entry_type {
    ENTRY_CPU,
    ENTRY_BUS,
    ENTRY_IO_APIC,
    ENTRY_IO_INTERRUPT,
    ENTRY_LOCAL_INTERRUPT
};

enum interrupt_type {
    INTERRUPT_VECTORED = 0,
    INTERRUPT_NMI = 1,
    INTERRUPT_EXTERNAL = 3
};

#define LAPIC_VERSION  0x14
#define IOAPIC_VERSION 0x11
#define ENABLED        0x1
#define BOOTS          0x2
#define ALL_APICS      0xff

static void put_interrupt(struct codec *out, enum entry_type entry, enum interrupt_type type,
                          uint8_t irq, uint8_t apic_id, uint8_t pin)
{
    uint8_t bytes[] = {entry, type, 0, 0, 0, irq, apic_id, pin};

    codec_bytes(out, bytes, sizeof(bytes));
}

/* Returns how many there are. */
static unsigned put_entries(struct codec *out, unsigned cpus)
{
    /* KVM's I/O APIC has ID 0 until it is told otherwise, and it does not matter to delivery. */
    const uint8_t ioapic_id = 0;

    for (unsigned cpu = 0; cpu < cpus; cpu++) {
        uint8_t bytes[20] = {ENTRY_CPU, cpu, LAPIC_VERSION, cpu ? ENABLED : ENABLED | BOOTS};

        codec_bytes(out, bytes, sizeof(bytes));
    }
    put_little(out, ENTRY_BUS, 2);
    put_text(out, "ISA   ");
    codec_bytes(out, (uint8_t[]){ENTRY_IO_APIC, ioapic_id, IOAPIC_VERSION, ENABLED}, 4);
    put_little(out, IOAPIC_GPA, 4);
    for (uint8_t pin = 0; pin < IOAPIC_PINS; pin++)
        put_interrupt(out, ENTRY_IO_INTERRUPT, INTERRUPT_VECTORED, pin, ioapic_id, pin);
    put_interrupt(out, ENTRY_LOCAL_INTERRUPT, INTERRUPT_EXTERNAL, 0, 0, 0);
    put_interrupt(out, ENTRY_LOCAL_INTERRUPT, INTERRUPT_NMI, 0, ALL_APICS, 1);
    return cpus + 2 + IOAPIC_PINS + 2;
}

void mptable_write(const struct vm *vm, uint8_t *low)
{
    uint8_t *pointer = low + MP_TABLE_GPA, *table = pointer + POINTER_BYTES;
    struct codec out = codec_writer(table + HEADER_BYTES, 32 * KIB);
    unsigned count = put_entries(&out, vm->config.cpus);
    size_t length = HEADER_BYTES + out.position;

    out = codec_writer(table, HEADER_BYTES);
    put_text(&out, "PCMP");
    put_little(&out, length, 2);
    put_little(&out, REVISION, 2); /* and the checksum */
    put_text(&out, "LIBVMM  MICROVM     ");
    put_little(&out, 0, 6); /* no OEM table */
    put_little(&out, count, 2);
    put_little(&out, LAPIC_GPA, 4);
    table[7] = table_checksum(table, length);

    out = codec_writer(pointer, POINTER_BYTES);
    put_text(&out, "_MP_");
    put_little(&out, MP_TABLE_GPA + POINTER_BYTES, 4);
    put_little(&out, POINTER_BYTES / 16, 1);
    put_little(&out, REVISION, 1);
    put_little(&out, table_checksum(pointer, POINTER_BYTES), 1);
}
