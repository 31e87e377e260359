/* A snapshot as the pager's source. It notes which pages the guest asks for. */
#pragma once

#include "vmm/snapshot/image.h"

struct lazy_source {
    struct page_source source;
    struct image *image;
    /* The pages that faults fetched, for as long as `allowance` is positive. Any thread. */
    uint64_t *needed;
    _Atomic int64_t allowance;
    _Atomic uint64_t faults;
    uint64_t *_Atomic known; /* the record as it was found, once it has been read */
};

/* Control. Makes all of memory absent. The pager owns the result, and frees it with itself. */
int lazy_attach(struct pager *pager, struct image *image, uint64_t record_pages,
                struct lazy_source **lazy, struct vmm_error *err);
