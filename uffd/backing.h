/*
 * A backing is the memory beneath the pager. To add one, fill in a struct backing, and give it a
 * row in abilities.c: nothing above asks which one it has.
 *
 * Spans are in units, and lie within one block unless an operation says otherwise. Any thread may
 * call an operation, with only the system calls of THREAD_PAGER, and several do at once on
 * different units. An operation that has no `err` returns 0 or a negative errno.
 */
#pragma once

#include <sys/mman.h>

#include "uffd/pager.h"
#include "uffd/table.h"
#include "vmm/base/bitmap.h"

#define MAX_BLOCK_PAGES 8192 /* on hugetlb, with 64 KiB pages */
#define BLOCK_MAP_WORDS (MAX_BLOCK_PAGES / 64)

struct mapping {
    const struct backing *ops;
    const struct pager_config *config;
    struct pager_layout layout;
    size_t unit_bytes;
    uint64_t units, block_units;
    int pagemap_fd; /* or -1 */
    atomic_bool watched;
    bool huge;   /* the backing is, and the configuration allows it */
    bool shared; /* with another process */
    void (*lost)(struct mapping *map, const struct vmm_error *error); /* ends the guest */
    struct page_checker *checker; /* of a mapped file, or NULL */
    uint64_t *aside; /* with `disarm`, by unit: it is a hole only because it is armed */

    /* The backing's own. mapping_destroy() closes, unmaps and frees them. */
    int fd;
    uint8_t *alias; /* as long as memory */
    void *state;
};

/* The contents of units that have data, on their way out of the backing. */
struct loan {
    struct span span;
    int uffd;            /* that covers them */
    uint8_t *room;       /* for a copy, if the backing makes one */
    const uint8_t *data; /* set by the backing */
    bool evict;
    int (*use)(struct loan *loan, struct vmm_error *err); /* NULL for `read` */
};

struct backing {
    /*
     * Control. Optional: layout.base is small anonymous pages already, and a unit is one of them.
     */
    int (*create)(struct mapping *map, struct vmm_error *err);
    /* Makes claimed units zeros, with no markers left. The span may be all of memory. */
    int (*drop)(struct mapping *map, struct span span);
    /* Sets the bits, from bit 0, of the units that may not be zeros. NULL means all of them. */
    void (*find_data)(struct mapping *map, struct span span, uint64_t *data);
    /* Gives held units' contents, which may be changing. It allocates none, and none looks used. */
    int (*read)(struct mapping *map, struct loan *loan, struct vmm_error *err);
    uint64_t (*resident_bytes)(struct mapping *map);
    /* Optional: waits until held units can be touched. */
    int (*reach)(struct mapping *map, struct span span);
    bool shareable; /* all of it is in `fd`, and `create` takes config->memory_fd */

    /* ---- With CAN_FETCH or CAN_EVICT. By default, pages are installed with UFFDIO_COPY. ---- */
    bool huge;      /* a whole block is better moved in, and a split one collapsed */
    bool zero_page; /* UFFDIO_ZEROPAGE takes no memory */
    int (*fill)(struct mapping *map, int uffd, struct span span,
                const uint8_t *data); /* optional */

    /* ---- With CAN_CAPTURE or CAN_EVICT ---- */
    uint64_t uffd_features;
    unsigned
        protection_mode;  /* to register for; with 0, `protect` registers, and stops any access */
    bool protection_arms; /* so that it is lifted only for a unit that the guest touches */
    /* Sends writes to a handler, or lifts that and wakes them. The span lies within a stripe. */
    int (*protect)(struct mapping *map, int uffd, struct span span, bool protect);
    /*
     * Keeps claimed units still while loan->use() runs, and with `evict` frees them if that
     * succeeds. Otherwise they are protected already. It may cut the span short, or to nothing with
     * -EBUSY.
     */
    int (*lend)(struct mapping *map, struct loan *loan, struct vmm_error *err);
    /* Optional, before eviction: clears the bits of units that are not to be lent, and frees those
     * that need no saving. Returns how many pages that freed. */
    uint64_t (*shed)(struct mapping *map, struct span span, uint64_t *data);

    /* ---- With CAN_WATCH. The span lies within a stripe. ---- */
    bool arms_stopped; /* only claimed units can be armed, and only while no vCPU runs */
    int (*arm)(struct mapping *map, int uffd, struct span span);
    /*
     * For a backing whose armed units are holes; it arms only claimed ones. Brings claimed units
     * back and wakes them or, if their block was armed in one piece, all of `if_whole`.
     */
    void (*disarm)(struct mapping *map, int uffd, struct span span, struct span if_whole);
    /* Sets the bits, by page number, of what has been accessed since. Any span. */
    int (*find_accessed)(struct mapping *map, struct span span, uint64_t *accessed);

    /* ---- With CAN_MAP. Control. ---- */
    int (*map_file)(struct mapping *map, int fd, uint64_t offset, struct vmm_error *err);
};

extern const struct backing backing_huge, backing_small, backing_rwp, backing_aside, backing_memfd,
    backing_hugetlb, backing_file, backing_trapped, backing_outside, backing_outside_shared;

static inline uint8_t *address_of(const struct mapping *map, uint64_t unit)
{
    return map->layout.base + unit * map->unit_bytes;
}

static inline size_t bytes_in(const struct mapping *map, struct span span)
{
    return span_length(span) * map->unit_bytes;
}

/* ---- mapping.c: what backings are made of ---- */

#define PAGEMAP_PRESENT   (UINT64_C(1) << 63)
#define PAGEMAP_SWAPPED   (UINT64_C(1) << 62)
#define PAGEMAP_FILE      (UINT64_C(1) << 61)
#define PAGEMAP_PROTECTED (UINT64_C(1) << 57)
#define PAGEMAP_EXCLUSIVE (UINT64_C(1) << 56)

/* Needs `ops`, `config` and `lost`. Call mapping_destroy() even if it fails. */
int mapping_create(struct mapping *map, struct vmm_error *err);
void mapping_destroy(struct mapping *map);

/* The size of a block, other than on hugetlb. */
uint64_t block_pages_for(size_t page_bytes, uint64_t pmd_pages);

/* Private memory that no child inherits, aligned to a huge page; NULL with errno on failure. */
uint8_t *map_aligned(const struct mapping *map, size_t bytes, int advice);

/* Maps over a range, with the same care. An `fd` of -1 gives anonymous memory. */
int map_over(void *start, size_t bytes, int flags, int fd, uint64_t offset);

/* Sets a bit, from bit 0, for each page whose entry has a bit of `any` and none of `unless`. */
int scan_pagemap(const struct mapping *map, const uint8_t *start, uint64_t pages, uint64_t any,
                 uint64_t unless, uint64_t *found);

/* A `find_accessed`, for pages that are mapped and of these categories of PAGEMAP_SCAN too. */
int find_present(struct mapping *map, struct span span, uint64_t categories, uint64_t *found);

/* How much of a private range takes memory. */
uint64_t count_resident(const struct mapping *map, const uint8_t *start, size_t bytes);

/* How much of a range is mapped in huge pages. Fails before Linux 6.7. */
int64_t count_huge(const struct mapping *map, const uint8_t *start, size_t bytes);

/* Operations that several backings share. */
void find_anonymous_data(struct mapping *map, struct span span, uint64_t *data);
uint64_t spare_swapped(struct mapping *map, struct span span, uint64_t *data);
int drop_entries(struct mapping *map, struct span span);
int read_in_place(struct mapping *map, struct loan *loan, struct vmm_error *err);
uint64_t resident_privately(struct mapping *map);
int protect_writes(struct mapping *map, int uffd, struct span span, bool protect);
int lend_protected(struct mapping *map, struct loan *loan, struct vmm_error *err);
int reach_by_touching(struct mapping *map, struct span span);

/* ---- alias.c. A `place` is a unit of the alias. ---- */

int alias_create(struct mapping *map, struct vmm_error *err);

/* Frees the page table of an empty block of the alias, which would split a huge page. */
int alias_renew(struct mapping *map, struct span block);

/* Moves units that have data out of the guest's reach. Returns how many, up to a pinned one. */
uint64_t alias_take(struct mapping *map, struct span span, uint64_t place);

/* Puts them back, and wakes them. A failure ends the guest. */
void alias_return(struct mapping *map, int uffd, struct span span, uint64_t place);

int error_pinned(struct vmm_error *err);
