/*
 * The pager owns a guest's memory: its mapping, its userfaultfds and the state of every page. It
 * knows nothing of KVM. Memory is one flat range of host pages, addressed by page number.
 *
 * No userfaultfd is opened and no thread started until a call marked "control" needs one, so a
 * plain boot needs no permission for them. Control calls come from threads that may start threads,
 * one at a time. Everything else may be called by any thread, at any time.
 */
#pragma once

#include "vmm/base/histogram.h"
#include "vmm/base/log.h"
#include "vmm/base/thread.h"

struct pager;

enum pager_backing {
    PAGER_ANON_THP,
    PAGER_ANON,
    PAGER_MEMFD,
    PAGER_HUGETLB,
};

struct pager_config {
    uint64_t size_bytes;
    enum pager_backing backing;
    unsigned vcpus;
    unsigned queues;  /* userfaultfds; 0 means one for each vCPU */
    unsigned readers; /* handler threads for each queue; 0 means 1 */
    bool exits;       /* poison absent pages, so that vCPUs call pager_resolve() themselves */
    bool no_prefetch;
    /* If not 0, the stripes' size, and where queue 0's first begins. Multiples of a huge page. */
    uint64_t stripe_bytes, stripe_origin_bytes;
    bool watch;               /* pager_watch_start() may be called */
    int device_fd;            /* an open /dev/userfaultfd, which stays the caller's, or -1 */
    int pagemap_fd;           /* the same for /proc/self/pagemap, or 0 */
    const unsigned *pin_cpus; /* queue i's handlers run on pin_cpus[i % pin_count] */
    size_t pin_count;
    const struct spawner *spawner;
    const struct log *log;
    /* A page cannot be served, so the guest must end. Must not block. */
    void (*fatal)(void *opaque, const struct vmm_error *error);
    void *opaque;
};

/* Fixed for the pager's life. */
struct pager_layout {
    uint8_t *base;
    uint64_t pages;
    size_t page_bytes;
    uint64_t pmd_pages; /* pages in one of the kernel's huge pages */
    /*
     * What this header calls a huge page, and the most that one fetch or install takes. It is the
     * kernel's, or where that is too large to wait for, a power of two that divides it.
     */
    uint64_t huge_pages;
    uint64_t unit_pages; /* ranges that change state are multiples of this; 1 except on hugetlb */
    unsigned lanes;      /* see struct page_fetch */
};

/* All pages start present and zero. Takes the same time for any size. */
int pager_create(const struct pager_config *config, struct pager **pager, struct vmm_error *err);

/*
 * Gives up on absent pages without blocking: cancels the sources and releases every waiter with an
 * error, never with zeros. Held and present pages stay readable.
 */
void pager_shutdown(struct pager *pager);
void pager_destroy(struct pager *pager);

const struct pager_layout *pager_layout(const struct pager *pager);

/* The remedy for a kernel without `write_protect`. */
#define PAGER_WRITE_PROTECT_KERNEL "Linux 5.19 or later on x86-64, or 6.10 or later on arm64"

/*
 * What the kernel offers, found by trying. Fails, with the remedy, if userfaultfd is not
 * allowed.
 */
struct pager_features {
    bool minor, write_protect, poison, move, rwp, collapse;
};
int pager_probe(int device_fd, struct pager_features *features, struct vmm_error *err);

/* Whether a pager with this configuration could be given a source on this host. */
int pager_check_host(const struct pager_config *config, struct vmm_error *err);

/* ---- Access by the monitor ---- */

/*
 * Makes pages present, waiting if need be, and keeps them so until released. The monitor touches
 * only memory that it holds. Holds nest, and cost a few atomics when the pages are there.
 */
int pager_hold(struct pager *pager, uint64_t first, uint64_t count);
void pager_release(struct pager *pager, uint64_t first, uint64_t count);

/* Frees pages, wherever they are; they read as zeros afterwards. Held pages are left alone. */
int pager_discard(struct pager *pager, uint64_t first, uint64_t count);

/* Serves a memory-fault exit on the calling vCPU's thread. */
int pager_resolve(struct pager *pager, unsigned vcpu, uint64_t page, struct vmm_error *err);

enum page_kind {
    PAGE_RESIDENT,  /* hold it and read it in place; it may be zeros or swapped out */
    PAGE_ZERO,      /* never touched, or discarded */
    PAGE_ELSEWHERE, /* absent or evicted: use pager_read() */
};

/* The kind of page `first`, and how many of the `count` from there share it. Touches none. */
uint64_t pager_classify(struct pager *pager, uint64_t first, uint64_t count, enum page_kind *kind);

/* Copies pages of any kind out, without making them resident. */
int pager_read(struct pager *pager, uint64_t first, uint64_t count, void *buffer,
               struct vmm_error *err);

/* ---- Memory that is somewhere else ---- */

/*
 * A request to a source, within one huge page. Each handler, and in exit mode each vCPU, has a lane
 * of its own, and one last lane serves everyone else. A lane has one fetch at a time.
 */
struct page_fetch {
    unsigned lane;
    uint64_t first, count;
    bool demand;     /* someone is waiting, for `wanted` */
    uint64_t wanted; /* a page of the range */
    uint8_t *data;   /* page-aligned, for `count` pages */
    uint64_t *zero;  /* clear on entry; setting bit i says page first + i is zeros and unwritten */
};

/* What a source expects the guest to need of a huge page. */
enum page_hint {
    HINT_NONE,
    HINT_SPARSE, /* scattered faults are no reason to fetch more, until there are very many */
    HINT_WHOLE,
};

struct page_source {
    /* May block, through a reconnection for instance. A failure ends the guest. */
    int (*fetch)(struct page_source *source, struct page_fetch *fetch, struct vmm_error *err);
    /* Optional: makes current and later fetches fail promptly. Must not block. */
    void (*cancel)(struct page_source *source);
    /* Optional: the pager has finished with the source. */
    void (*release)(struct page_source *source);
    /*
     * What a fault should fetch. 0 leaves it to adaptive prefetch; otherwise the absent pages of
     * the aligned block of this many. The source may change it as it learns the link's speed.
     */
    _Atomic uint64_t block_pages;
    /* Optional: guides adaptive prefetch in one huge page. Must not block. */
    enum page_hint (*hint)(struct page_source *source, uint64_t first, uint64_t count);
    /* The contents are in pager_alias() already, so `fetch` need not write them. */
    bool prefilled;
};

/* A second mapping of a shared backing, which never faults to the pager; otherwise NULL. */
uint8_t *pager_alias(struct pager *pager);

/*
 * Control. Drops the pages set in `absent` (NULL: all, in the same time for any size) and serves
 * them from `source`. Nothing may be using those pages. There is one source at a time.
 */
int pager_attach(struct pager *pager, struct page_source *source, const uint64_t *absent,
                 struct vmm_error *err);

/* Control. Makes more pages absent, before the guest has run. */
int pager_invalidate(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Control. Releases the source. Fails while any page is absent. */
int pager_detach(struct pager *pager, struct vmm_error *err);

uint64_t pager_absent_pages(struct pager *pager);

/* Sets, in a zeroed bitmap, the pages that the source has yet to deliver. */
void pager_absent_bitmap(struct pager *pager, uint64_t *absent);

/* Room for one huge page, from which pages can be installed without a copy. One for each thread. */
struct page_stage {
    uint8_t *data;
    uint64_t *zero; /* as in struct page_fetch; pager_install() clears it */
};

int pager_stage_create(struct pager *pager, struct page_stage *stage, struct vmm_error *err);
void pager_stage_destroy(struct pager *pager, struct page_stage *stage);

/*
 * Installs pages that nobody asked for, from the start of `stage`, and within one huge page. Those
 * that are no longer absent, or are being fetched, are skipped. The stage's contents are spent.
 */
int pager_install(struct pager *pager, struct page_stage *stage, uint64_t first, uint64_t count,
                  struct vmm_error *err);

/* The same for a range of any length that is all zeros. It takes no memory. */
int pager_install_zero(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Control. Once nothing is absent, mends the huge pages that small installs split in a range. */
void pager_collapse(struct pager *pager, uint64_t first, uint64_t count);

/* Control, before any use. Maps a file privately over all of memory, which must be anonymous. */
int pager_map_file(struct pager *pager, int fd, uint64_t offset, struct vmm_error *err);

/*
 * Control, before any use. Registers all of memory with one userfaultfd that reports discards, for
 * an outside handler to serve. `*uffd` stays the pager's.
 */
int pager_delegate(struct pager *pager, int *uffd, struct vmm_error *err);

/* After pager_shutdown(): fails the accesses that wait for that handler. Repeat until none do. */
void pager_refuse_delegated(struct pager *pager);

/* ---- Capturing an instant, for live snapshots ---- */

/* Takes pages within one huge page; NULL `data` means zeros. Several threads call it at once. */
struct page_sink {
    int (*save)(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err);
};

/* Control. Does the slow part of the set-up while the guest runs. -ENOTSUP says why it cannot. */
int pager_capture_prepare(struct pager *pager, struct vmm_error *err);

/*
 * Control, with the guest paused. From now on each page set in `wanted` (NULL: all) goes to `sink`
 * once, as it is now, before anything can change it. A failing sink never harms the guest.
 */
int pager_capture_begin(struct pager *pager, const uint64_t *wanted, struct page_sink *sink,
                        struct vmm_error *err);

/* Sends what is still owed of a range. Returns the sink's first failure on any thread. */
int pager_capture_flush(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Control. Ends the capture, complete or not, and waits for calls to the sink to return. */
int pager_capture_end(struct pager *pager, struct vmm_error *err);

/* ---- Aging and eviction ---- */

/* Control. Starts noticing accesses, reads too. -ENOTSUP says why this backing cannot. */
int pager_watch_start(struct pager *pager, struct vmm_error *err);

/* Control. Forgets the accesses to a range so far. Each page's next access costs a minor fault. */
int pager_watch_arm(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Control. Sets the bits, by page number, of a range's pages accessed since they were armed. */
int pager_watch_scan(struct pager *pager, uint64_t first, uint64_t count, uint64_t *accessed,
                     struct vmm_error *err);

/* Where evicted pages go. `sink` is never given zero pages, which are simply dropped. */
struct page_store {
    struct page_sink sink;
    struct page_source source;
    /* The pages are back in memory or discarded, so their space is free. */
    void (*forget)(struct page_store *store, uint64_t first, uint64_t count);
};

/*
 * Control. Moves the resident pages of a range that nobody holds to `store`, which is always the
 * same one. A racing write is never lost, and a failing store loses nothing.
 */
int pager_evict(struct pager *pager, struct page_store *store, uint64_t first, uint64_t count,
                uint64_t *evicted_pages, struct vmm_error *err);

/*
 * While suspended, evicting and watching return -EBUSY. Waits for such a call in progress.
 * Nests.
 */
void pager_suspend_aging(struct pager *pager, bool suspend);

/* ---- Counters ---- */

struct pager_stats {
    uint64_t faults;     /* that had to wait for a page */
    uint64_t handovers;  /* of those, served by a handler thread */
    uint64_t refaults;   /* of those, on evicted pages */
    uint64_t refault_ns; /* spent serving those */
    uint64_t installed_pages, absent_pages, evicted_pages;
    uint64_t system_calls; /* made by the pager to serve faults */
};

/* `latency_ns`, if given, has each fault's service time added to it. */
void pager_get_stats(struct pager *pager, struct pager_stats *stats, struct histogram *latency_ns);

/* Asks the kernel, so it takes time in proportion to memory. */
uint64_t pager_resident_bytes(struct pager *pager);
