/*
 * A stand-in for the machine and for a guest's driver, around one virtio device. It needs no KVM,
 * and a socket pair takes the place of a tap.
 */
#pragma once

#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>
#include <linux/virtio_ring.h>

#include "devices/devices.h"
#include "devices/virtio/virtio.h"
#include "vmm/base/util.h"

#define MOCK_MEMORY_BYTES (2 * MIB)
#define MOCK_RING_BYTES   (16 * KIB) /* for each queue, from address 0 */
#define MOCK_HEAP_GPA     (128 * KIB)
#define MOCK_QUEUE_SIZE   64

struct mock_queue {
    struct vring ring;
    uint16_t next_desc, seen_used;
};

struct mock {
    struct device_env env;
    struct log log;
    struct devices *devices;
    uint8_t *ram;
    struct vmm_config config;
    struct vmm_boot boot;
    struct vmm_disk disk;
    struct vmm_net net;
    struct vmm_balloon balloon;
    char folder[64], path[96]; /* the image or the vsock socket, in a private folder */

    struct device_slot slots[SLOT_GENERATION_ID + 1];
    struct bus_handler registers;
    int acknowledged_fd;
    struct mock_queue queues[VIRTIO_MAX_QUEUES];
    uint64_t heap_gpa, heap_top_gpa;
    unsigned log_lines;
    char last_log[512];
};

/* A buffer that the device reads, or with NULL `data` writes. mock_add() fills in `host`. */
struct mock_buffer {
    const void *data;
    uint32_t length;
    uint8_t *host;
};

/* The host's end of the latest tap, and the offloads last set on it. */
extern int mock_wire;
extern unsigned mock_offloads;

/* Fills in a configuration with one device, which may be adjusted before mock_create(). */
void mock_init(struct mock *mock, enum vmm_device_kind kind);
void mock_free(struct mock *mock);

/* Creates, claims and resumes the devices. */
int mock_create(struct mock *mock, struct vmm_error *err);

/* Pauses and saves. The states are ready for reading. */
void mock_save(struct mock *mock, struct state **shape, struct state **state);

/* Replaces the devices with loaded ones, on the same memory, and frees the states. */
int mock_load(struct mock *mock, struct state *shape, struct state *state, struct vmm_error *err);
int mock_migrate(struct mock *mock, struct vmm_error *err);

uint32_t mock_read(struct mock *mock, uint64_t offset);
void mock_write(struct mock *mock, uint64_t offset, uint32_t value);

/* Resets the device and sets it up with all of its features but `refused`. */
void mock_drive(struct mock *mock, uint64_t refused);

/* Buffers come from a heap that wraps around. */
uint64_t mock_alloc(struct mock *mock, uint32_t length);

/* Makes a chain available, and rings if the device has asked for that. */
void mock_add(struct mock *mock, unsigned queue, struct mock_buffer *buffers, unsigned count);
void mock_offer(struct mock *mock, unsigned queue, uint16_t head);

/* Runs the loop until it is idle. False if it never is. */
bool mock_settle(struct mock *mock);

/* Runs the loop until a chain is used, and returns the bytes written; -1 after the time. */
int64_t mock_take(struct mock *mock, unsigned queue, int timeout_ms);

/* Destroys the devices and wipes memory. True if they had let go of all of it. */
bool mock_all_released(struct mock *mock);
