/* A pager with a source, a store and a sink in memory, and threads that stand in for vCPUs. */
#pragma once

#include "uffd/pager.h"

/* Part of a huge page at the end, and more stripes than queues. */
#define RIG_BLOCKS     4
#define RIG_TAIL_PAGES 37
#define RIG_VCPUS      4

struct rig {
    struct pager *pager;
    struct pager_layout layout;
    bool exits;
    struct page_source source;
    struct page_store store;
    struct page_sink sink;
    uint8_t *stored, *captured;             /* images of all memory */
    _Atomic unsigned *fetches, *captures;   /* by page; only demand fetches count */
    atomic_bool stalled, broken, cancelled; /* the source waits, fails, or was told to give up */
    atomic_bool store_full, sink_full;
    _Atomic unsigned stalls, fatals, releases;
};

/* Skips the test where the host lacks what `config` needs. Fills in the size and the vCPUs. */
struct rig *rig_create(struct pager_config config);
void rig_destroy(struct rig *rig);

/* The anonymous backing that this kernel ages. Skips the test if there is none. */
enum pager_backing aged_anonymous_backing(void);

/* Makes all memory absent. With `prefilled` its contents are put into the alias first. */
void rig_attach(struct rig *rig, bool prefilled);

/* Every word of a page has this value at the source. Some pages, and one whole block, are zeros. */
uint64_t rig_word(const struct rig *rig, uint64_t page);

/* Pushes pages as a migration would. */
int rig_install(struct rig *rig, struct page_stage *stage, uint64_t first, uint64_t count);

/* Walks the blocks of a range for a capture, and gives the sink what they yield. */
int rig_flush(struct rig *rig, uint64_t first, uint64_t count, struct vmm_error *err);

int rig_evict(struct rig *rig, uint64_t first, uint64_t count, uint64_t *evicted_pages);

/* Copies out pages within one huge page. */
int walk_copy(struct pager *pager, uint64_t first, uint64_t count, void *buffer,
              struct vmm_error *err);

/* Faults a page in from the kernel, as KVM does, and serves an exit. False if that fails. */
bool rig_fault(struct rig *rig, unsigned vcpu, uint64_t page, bool write);

/* The guest's own accesses, whose ordering by the kernel ThreadSanitizer cannot see. */
uint64_t rig_peek(const struct rig *rig, uint64_t page, size_t word);
void rig_poke(const struct rig *rig, uint64_t page, uint64_t value);

/* Whether a page has `head` in its first word and `rest` in all the others. */
bool rig_page_is(const struct rig *rig, const uint8_t *data, uint64_t head, uint64_t rest);
