/* Where things are in an x86 guest. A saved guest remembers these, so none may ever move. */
#pragma once

#include "vmm/base/util.h"

/* Used for booting only. */
#define GDT_GPA         0x500
#define BOOT_INFO_GPA   0x7000
#define PAGE_TABLES_GPA 0x9000
#define CMDLINE_GPA     0x20000

/* RAM that the memory map calls reserved. */
#define FIRMWARE_GPA      0x9fc00
#define GENERATION_ID_GPA 0xdf010 /* off the boundaries at which guests look for option ROMs */
#define PANIC_MARK_GPA    0xdf020
#define ACPI_GPA          0xe0000
#define MP_TABLE_GPA      0xf0000
#define RESET_VECTOR_GPA  0xffff0
#define KERNEL_MIN_GPA    0x100000

#define LOW_RAM_END_GPA (3 * GIB)
#define BOOT_TIMER_GPA  0xc0000000
#define VIRTIO_GPA      0xd0000000
#define VIRTIO_BYTES    0x1000
#define IOAPIC_GPA      0xfec00000
#define LAPIC_GPA       0xfee00000
#define KVM_TSS_GPA     0xfffbd000
#define HIGH_RAM_GPA    (4 * GIB)

#define I8042_DATA_PORT    0x60
#define I8042_COMMAND_PORT 0x64
#define RTC_PORT           0x70
#define UART_PORT          0x3f8
#define UART_PORTS         8
#define PANIC_PORT         0x505
#define SLEEP_PORT         0x600

#define I8042_RESET      0xfe /* written to I8042_COMMAND_PORT */
#define SLEEP_TYPE_OFF   5
#define SLEEP_TYPE_SHIFT 2
#define SLEEP_ENABLE     0x20

#define KEYBOARD_IRQ      1
#define UART_IRQ          4
#define FIRST_VIRTIO_IRQ  5
#define RTC_IRQ           8 /* never raised, but the driver claims it, so virtio skips it */
#define GENERATION_ID_IRQ 23
#define IOAPIC_PINS       24
