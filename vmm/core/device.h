/*
 * All that a device sees of the machine: guest memory, the event loop, its registers and an
 * interrupt line. None of it is KVM, so a test or a fuzzer can stand in for the machine.
 */
#pragma once

#include "vmm/base/loop.h"
#include "vmm/core/bus.h"
#include "vmm/core/memory.h"

enum slot_kind {
    SLOT_UART,          /* a 16550 with eight byte-wide registers */
    SLOT_VIRTIO,        /* a virtio-mmio window */
    SLOT_GENERATION_ID, /* 16 bytes of reserved RAM at `base`; it has no registers */
};

/* The UART, the generation ID, and virtio devices. A platform may have interrupts for fewer. */
#define MAX_SLOTS (2 + VMM_MAX_DISKS)

/* Where the architecture has put a device. It describes each slot to the guest. */
struct device_slot {
    enum slot_kind kind;
    enum bus_space space;
    uint64_t base, size_bytes;
    uint32_t irq; /* KVM's GSI */
    /*
     * An eventfd: event_signal() on it is one edge. KVM may deliver an edge after the interrupt
     * controller has been saved, so a device that was loaded raises again whatever is pending.
     */
    int irq_fd;
};

/* Why a loaded guest is about to run again. */
enum wake_reason {
    WAKE_MIGRATED,    /* the only copy, moments later */
    WAKE_RESTORED,    /* perhaps one of many, and much later */
    WAKE_ROLLED_BACK, /* the same, in a machine that has run */
};

struct device_env {
    struct guest_memory *memory;
    struct loop *loop;
    const struct log *log;
    const struct spawner *spawner;
    bool creates_taps;
    bool forked; /* the devices of a shape get none of the host's things that it names */
    const char *disk_folder;                /* or NULL */
    atomic_bool halted;                     /* the guest will not run here again */
    struct disk *kept_disks[VMM_MAX_DISKS]; /* by device, across a reboot */
    struct json_t *metadata;                /* the loop's; may be NULL */
    bool paged;                             /* parts of memory may be slow to come */
    /* Gives out the next slot of a kind, which the machine owns. `handler` may be NULL. */
    int (*attach)(struct device_env *env, enum slot_kind kind, const struct bus_handler *handler,
                  const struct device_slot **slot, struct vmm_error *err);
    /* Makes a 4-byte write of `value` to `address` signal `event_fd` without leaving KVM. */
    int (*doorbell)(struct device_env *env, uint64_t address, uint32_t value, int event_fd,
                    struct vmm_error *err);
};
