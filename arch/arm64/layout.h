/* Where things are in an arm64 guest. A saved guest remembers these, so none may ever move. */
#pragma once

#include "vmm/base/util.h"

#define GIC_DISTRIBUTOR_GPA    0x08000000
#define UART_GPA               0x09000000
#define RTC_GPA                0x09010000
#define PANIC_GPA              0x09020000
#define VIRTIO_GPA             0x0a000000
#define GIC_REDISTRIBUTORS_GPA 0x10000000
#define BOOT_TIMER_GPA         0x40000000
#define DEVICE_BYTES           0x1000

#define GIC_DISTRIBUTOR_BYTES   (64 * KIB)
#define GIC_REDISTRIBUTOR_BYTES (128 * KIB) /* for each vCPU */

#define RAM_GPA (2 * GIB)

/* RAM that the guest is not told is RAM. Each part has a 64 KiB page to itself. */
#define STEAL_TIME_GPA    RAM_GPA
#define STEAL_TIME_BYTES  64 /* for each vCPU */
#define GENERATION_ID_GPA (RAM_GPA + 64 * KIB)
#define PANIC_MARK_GPA    (GENERATION_ID_GPA + 16)

#define GUEST_RAM_GPA  (RAM_GPA + 128 * KIB)
#define FDT_GPA        GUEST_RAM_GPA
#define KERNEL_MIN_GPA (RAM_GPA + MIB)
#define IMAGE_GPA      (RAM_GPA + 2 * MIB)

/* Shared interrupts, counted from 0 as KVM and the device tree count them. */
#define UART_IRQ          1
#define GENERATION_ID_IRQ 3
#define FIRST_VIRTIO_IRQ  8
#define SHARED_IRQS       32
#define PRIVATE_IRQS      32
