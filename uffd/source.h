/*
 * A source serves memory that is somewhere else. To add one, fill in a struct page_source and
 * attach it. Faults then fetch from it, its owner may push pages through a stage, and
 * pager_finish() ends it.
 *
 * Sources stack: an absent page belongs to the last one that was attached with it. Calls marked
 * "control" are as in pager.h. A source's own run on THREAD_PAGER and THREAD_VCPU, many at once.
 */
#pragma once

#include <stdatomic.h>

#include "vmm/base/error.h"

struct pager;

/*
 * A request within one huge page. A lane has one fetch at a time. Those below pager_layout.lanes
 * are for faults: of each handler, of each vCPU in exit mode, and of the monitor. Each caller that
 * does bulk work has one beyond them, so a source that keeps lanes apart never lets a fault wait
 * for it.
 */
struct page_fetch {
    unsigned lane;
    uint64_t first, count;
    bool demand;    /* the guest is waiting */
    uint8_t *data;  /* page-aligned, for `count` pages */
    uint64_t *zero; /* clear on entry; setting bit i says page first + i is zeros and unwritten */
};

/* What a source expects the guest to need of a huge page. */
enum page_hint {
    HINT_NONE,
    HINT_SPARSE, /* scattered faults are no reason to fetch more, until there are very many */
    HINT_WHOLE,
};

struct page_source {
    /* May block, through a reconnection for instance. A failure on demand ends the guest. */
    int (*fetch)(struct page_source *source, struct page_fetch *fetch, struct vmm_error *err);
    /* Optional: makes current and later fetches fail promptly. Must not block. */
    void (*cancel)(struct page_source *source);
    /* Optional: the pager has finished with the source. */
    void (*release)(struct page_source *source);
    /* Optional: guides adaptive prefetch in one huge page. Must not block. */
    enum page_hint (*hint)(struct page_source *source, uint64_t first, uint64_t count);
    /* Optional: whether pages within one huge page are known to be zeros, without reading them. */
    bool (*is_hole)(struct page_source *source, uint64_t first, uint64_t count);
    /*
     * What a fault should fetch. 0 leaves it to adaptive prefetch; otherwise the absent pages of
     * the aligned block of this many. The source may change it as it learns the link's speed.
     */
    _Atomic uint64_t block_pages;
    atomic_bool pull; /* see pager_finish(); it may change at any time */
    /* The contents are in pager_alias(), so `fetch` need not write them. It cannot be stacked. */
    bool prefilled;
};

/* With CAN_PREFILL: a second mapping of memory, which never faults to the pager. Otherwise NULL. */
uint8_t *pager_alias(struct pager *pager);

/*
 * Control. Drops the pages set in `absent` (NULL: all, in the same time for any size) and serves
 * them from `source`. Nothing may be using those pages.
 */
int pager_attach(struct pager *pager, struct page_source *source, const uint64_t *absent,
                 struct vmm_error *err);

/* Control. Gives the topmost source more pages, before the guest has run. */
int pager_invalidate(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/*
 * Control, once. A thread fetches the source's pages while `pull` is set, and otherwise waits until
 * only holes are left. Then it detaches the source and mends the huge pages that small installs
 * split. If a fetch fails there, the source just stays.
 */
int pager_finish(struct pager *pager, struct page_source *source, struct vmm_error *err);

/* Control, in place of that. Releases the source, or fails while any of its pages is absent. */
int pager_detach(struct pager *pager, struct page_source *source, struct vmm_error *err);

/* Of all sources. The bitmap starts zeroed, and has no page that was used before the call. */
uint64_t pager_absent_pages(struct pager *pager);
void pager_absent_bitmap(struct pager *pager, uint64_t *absent);

/* Room for one huge page, from which pages can be installed without a copy. One for each thread. */
struct page_stage {
    /* Only its absent pages are installed. With NULL any page is replaced, before the guest has
     * run. */
    struct page_source *source;
    uint8_t *data;
    uint64_t *zero; /* as in struct page_fetch */
    uint64_t *cold; /* in the same way, pages with data that go to the store, if it takes them */
};

int pager_stage_create(struct pager *pager, struct page_source *source, struct page_stage *stage,
                       struct vmm_error *err);
void pager_stage_destroy(struct pager *pager, struct page_stage *stage);

/*
 * Installs pages that nobody asked for, from the start of `stage`, and within one huge page. Those
 * that are being fetched are skipped. The stage's contents are spent, and its bitmaps cleared.
 */
int pager_install(struct pager *pager, struct page_stage *stage, uint64_t first, uint64_t count,
                  struct vmm_error *err);
