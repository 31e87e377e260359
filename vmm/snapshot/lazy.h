/*
 * A snapshot as a source. It notes in the heat record which pages the guest asks for. Any thread.
 */
#pragma once

#include "vmm/snapshot/image.h"

struct lazy_source {
    struct page_source source;
    struct image *image;
    struct heat *heat;
    _Atomic int64_t allowance; /* how many more pages are noted */
    _Atomic uint64_t faults;
    uint64_t *_Atomic known; /* the record as it was found, once it has been read */
    atomic_uint users;
    atomic_bool released; /* by the pager */
};

/* Control. Makes all of memory absent. The pager has one reference, and the caller another. */
int lazy_attach(struct guest_memory *memory, struct image *image, uint64_t record_pages,
                struct lazy_source **lazy, struct vmm_error *err);

/* NULL is allowed. */
void lazy_put(struct lazy_source *lazy);
