/*
 * Guest memory by guest-physical address, on top of the pager's flat range. It needs no KVM. Any
 * thread may call it, but a call can wait for an absent page, so control threads should not.
 */
#pragma once

#include "uffd/pager.h"
#include "vmm/core/dirty.h"
#include "vmm/core/heat.h"

#define MEMORY_MAX_REGIONS 2

struct memory_region {
    uint64_t gpa, size_bytes;
    uint64_t offset; /* in the flat range */
};

struct guest_memory {
    struct pager *pager;
    struct pager_layout layout;
    uint64_t size_bytes;
    struct memory_region regions[MEMORY_MAX_REGIONS];
    unsigned region_count;
    struct dirty_log dirty;
    struct heat heat;
};

enum memory_access {
    MEMORY_READ,
    MEMORY_WRITE
};

/* A held range. Zeroed, it holds nothing. */
struct memory_span {
    void *host;
    size_t length;
    enum memory_access access;
};

/* The regions must tile the pager's range. */
int memory_create(const struct pager_config *config, const struct memory_region *regions,
                  unsigned region_count, struct guest_memory **memory, struct vmm_error *err);
void memory_destroy(struct guest_memory *memory);

/* Finds a range in the flat one. False unless it lies within one region. */
bool memory_offset(const struct guest_memory *memory, uint64_t gpa, uint64_t length,
                   uint64_t *offset);

/*
 * Makes a range present and holds it. -EFAULT if it is not RAM; other errors mean the VM is
 * ending.
 */
int memory_acquire(struct guest_memory *memory, uint64_t gpa, uint64_t length,
                   enum memory_access access, struct memory_span *span);

/* The same, but -EAGAIN in place of waiting. */
int memory_try_acquire(struct guest_memory *memory, uint64_t gpa, uint64_t length,
                       enum memory_access access, struct memory_span *span);

/* Marks a MEMORY_WRITE span dirty, drops the hold and zeroes `span`. */
void memory_release(struct guest_memory *memory, struct memory_span *span);

/* For spans that stay held, such as rings: call it after writing. */
void memory_mark_dirty(struct guest_memory *memory, const void *host, size_t length);

int memory_read(struct guest_memory *memory, uint64_t gpa, void *buffer, size_t length);
int memory_write(struct guest_memory *memory, uint64_t gpa, const void *buffer, size_t length);

/* Gives the whole host pages of a range back to the host. They read as zeros afterwards. */
int memory_discard(struct guest_memory *memory, uint64_t gpa, uint64_t length);
