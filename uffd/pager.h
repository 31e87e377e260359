/*
 * The pager owns a guest's memory: its mapping, its userfaultfds and the state of every page. It
 * knows nothing of KVM. Memory is one flat range of host pages, addressed by page number.
 *
 * No userfaultfd is opened and no thread started until a call marked "control" needs one, so a
 * plain boot needs no permission for them. Control calls come from threads that may start
 * threads. Everything else may be called by any thread, at any time.
 */
#pragma once

#include "uffd/abilities.h"
#include "uffd/source.h"
#include "vmm/base/histogram.h"
#include "vmm/base/log.h"
#include "vmm/base/thread.h"

struct pager_config {
    uint64_t size_bytes;
    enum pager_backing backing;
    unsigned vcpus;
    unsigned queues;  /* userfaultfds; 0 means one for each vCPU */
    unsigned readers; /* handler threads for each queue; 0 means 1 */
    bool exits;       /* poison absent pages, so that vCPUs call pager_resolve() themselves */
    bool no_prefetch;
    bool small_pages; /* even where the backing could have huge ones */
    bool kernel_aged; /* the kernel must not take the monitor's reads for use */
    /* If not 0, the stripes' size, and where queue 0's first begins. Multiples of a huge page. */
    uint64_t stripe_bytes, stripe_origin_bytes;
    int device_fd;            /* an open /dev/userfaultfd, which stays the caller's, or -1 */
    int pagemap_fd;           /* the same for /proc/self/pagemap, or 0 */
    int memory_fd;            /* the same for what pager_share() gave another process, or 0 */
    const unsigned *pin_cpus; /* queue i's handlers run on pin_cpus[i % pin_count] */
    size_t pin_count;
    const struct spawner *spawner;
    const struct log *log;
    /* A page cannot be served, so the guest must end. Must not block. */
    void (*fatal)(void *opaque, const struct vmm_error *error);
    /* Optional. Keeps all vCPUs out of the guest, or with false lets them go on. */
    int (*hold_vcpus)(void *opaque, bool hold, struct vmm_error *err);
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
    uint64_t unit_pages; /* ranges that change state are multiples of this; usually 1 */
    unsigned lanes;      /* see struct page_fetch */
    bool huge;       /* a block can be one huge page, which is armed, accessed and mended as one */
    bool arms_aside; /* an access to an armed page waits for a handler */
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

/*
 * Of a shareable backing whose pages are all here, and stay so: its file, for another process to go
 * on with. The descriptor stays the pager's.
 */
int pager_share(struct pager *pager);

/* Puts memory that another process has too out of reach, so that not even KVM writes to it. */
void pager_disown(struct pager *pager);

/* ---- Access by the monitor ---- */

/*
 * Makes pages present, waiting if need be, and keeps them so until released. The monitor touches
 * only memory that it holds. Holds nest, and cost a few atomics when the pages are there.
 */
int pager_hold(struct pager *pager, uint64_t first, uint64_t count);
/* The same, but -EAGAIN in place of waiting for a source or the store. */
int pager_try_hold(struct pager *pager, uint64_t first, uint64_t count);
void pager_release(struct pager *pager, uint64_t first, uint64_t count);

/* Frees pages, wherever they are; they read as zeros afterwards. Held pages are left alone. */
int pager_discard(struct pager *pager, uint64_t first, uint64_t count);

/* Serves a memory-fault exit on the calling vCPU's thread. */
int pager_resolve(struct pager *pager, unsigned vcpu, uint64_t page, struct vmm_error *err);

enum page_kind {
    PAGE_RESIDENT,  /* it may be zeros or swapped out */
    PAGE_ZERO,      /* never touched, or discarded */
    PAGE_ELSEWHERE, /* absent or evicted */
};

/* The kind of page `first`, and how many of the `count` from there share it. Touches none. */
uint64_t pager_classify(struct pager *pager, uint64_t first, uint64_t count, enum page_kind *kind);

/* ---- The walk: the contents of pages, wherever they are ---- */

struct page_run {
    uint64_t first, count;
    const uint8_t *data; /* NULL means zeros */
    bool copied;         /* `data` is the walker's, and not guest memory */
    bool elsewhere;
};

/* One for each thread. It has a lane of its own. */
struct page_walker;

/*
 * One that is `captured` must walk whole blocks, and gives what a capture is still owed, as it was.
 * After a failure, destroy whatever `*walker` is.
 */
int pager_walker_create(struct pager *pager, bool captured, struct page_walker **walker,
                        struct vmm_error *err);
void pager_walker_destroy(struct page_walker *walker);

/*
 * Gives, in order, the pages of a range within one of the kernel's huge pages. Bit i of `wanted`,
 * if given, is about page first + i. No page comes back, is allocated or looks used for it, and a
 * failure does not harm the guest. Returns the number of runs, which last until pager_walk_end().
 */
int pager_walk(struct page_walker *walker, uint64_t first, uint64_t count, const uint64_t *wanted,
               const struct page_run **runs, struct vmm_error *err);
void pager_walk_end(struct page_walker *walker);

/* ---- Memory that is another's. Control, before any use. ---- */

struct page_checker {
    /*
     * Any thread, one at a time. Neither may allocate, and a failure ends the guest. The first
     * waits until the file has the pages. Either may be NULL.
     */
    int (*await)(struct page_checker *checker, uint64_t first, uint64_t count,
                 struct vmm_error *err);
    int (*check)(struct page_checker *checker, uint64_t first, uint64_t count, const uint8_t *data,
                 struct vmm_error *err);
    void (*release)(struct page_checker *checker);
};

/*
 * Maps a file privately over all of memory. With CAN_WATCH it takes a `checker`, even if it fails,
 * which sees each page before its first use.
 */
int pager_map_file(struct pager *pager, int fd, uint64_t offset, struct page_checker *checker,
                   struct vmm_error *err);

/*
 * Registers all of memory with one userfaultfd that reports discards, for an outside handler to
 * serve. `*uffd` stays the pager's.
 */
int pager_delegate(struct pager *pager, int *uffd, struct vmm_error *err);

/* ---- Capturing an instant, for live snapshots ---- */

/* Takes pages within one huge page; NULL `data` means zeros. Several threads call it at once. */
struct page_sink {
    int (*save)(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err);
};

/* Control. Does the slow part of the set-up while the guest runs. -ENOTSUP says why it cannot. */
int pager_capture_prepare(struct pager *pager, struct vmm_error *err);

/*
 * Control, with the guest paused. Each page set in `wanted` (NULL: all) is given out once, as it is
 * now: to a captured walk, or to `sink` if something is about to change it first. A failing sink
 * never harms the guest, and fails the walks.
 */
int pager_capture_begin(struct pager *pager, const uint64_t *wanted, struct page_sink *sink,
                        struct vmm_error *err);

/* Control. Ends the capture, complete or not, and waits for calls to the sink to return. */
int pager_capture_end(struct pager *pager, struct vmm_error *err);

/* ---- Aging and eviction, which go on beneath walks and captures ---- */

/* Control. Starts noticing accesses, reads too. */
int pager_watch_start(struct pager *pager, struct vmm_error *err);

/*
 * Forgets the accesses to a range so far. Each page's next access costs a minor fault. A huge page
 * counts as one, unless the range has only a part of it, which splits it.
 */
int pager_watch_arm(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Sets the bits, by page number, of a range's pages accessed since they were armed. */
int pager_watch_scan(struct pager *pager, uint64_t first, uint64_t count, uint64_t *accessed,
                     struct vmm_error *err);

/* With layout.huge, for the block that starts at `first` and is not armed. */
bool pager_is_huge(struct pager *pager, uint64_t first);

/*
 * The same, but makes it one if the kernel can and it is not nearly empty. Either way all its pages
 * may be resident, and look accessed, afterwards.
 */
bool pager_mend(struct pager *pager, uint64_t first);

/* Where evicted pages go. Pages of zeros are simply dropped, where a unit is one page. */
struct page_store {
    struct page_sink sink;
    struct page_source source;
    /* The pages are back in memory or discarded, so their space is free. */
    void (*forget)(struct page_store *store, uint64_t first, uint64_t count);
};

/* Control. A pager has one store, for good. From then on a touch of a hole goes to a handler. */
int pager_use_store(struct pager *pager, struct page_store *store, struct vmm_error *err);

/*
 * One thread at a time. Moves the resident pages of a range that nobody holds to the store; where a
 * unit is larger than a page, only armed ones. A racing write is never lost, and a failing store
 * loses nothing.
 */
int pager_evict(struct pager *pager, uint64_t first, uint64_t count, uint64_t *evicted_pages,
                struct vmm_error *err);

/* Brings back the evicted pages of a range ahead of need. A failure ends the guest. */
int pager_recall(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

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

/* The same for what is in huge pages. -1 if the kernel cannot tell. */
int64_t pager_huge_bytes(struct pager *pager);
