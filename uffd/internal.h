/*
 * What the pager's files share. Inside the pager, memory is counted in units (see table.h), and a
 * block is the units of `huge_pages`. A block lies in one stripe, and so belongs to one queue.
 *
 * Order of waiting: the shared lane, then a claim, then a queue's gate.
 */
#pragma once

#include "uffd/kernel.h"
#include "uffd/pager.h"
#include "uffd/table.h"
#include "vmm/base/bitmap.h"

#define CACHE_LINE_BYTES 128
#define MAX_BLOCK_PAGES  8192 /* on hugetlb, with 64 KiB pages */
#define BLOCK_MAP_WORDS  (MAX_BLOCK_PAGES / 64)

/* A userfaultfd, and the counters of the stripes that it covers. */
struct queue {
    _Alignas(CACHE_LINE_BYTES) int fd;
    /*
     * Shared by whoever maps, protects or saves the queue's pages, and never kept across a fetch.
     * Control calls take every gate alone to change the registration or the capture.
     */
    pthread_rwlock_t gate;
    /* Only their sums over all queues mean anything. */
    _Atomic uint64_t absent_units, evicted_units;
    _Atomic uint64_t installed_units, system_calls;
    pthread_mutex_t bench_lock; /* see rwp.c; taken inside the gate */
    unsigned readers;           /* that were started */
};

/* What has happened to a block since it was last whole. Only speed depends on it. */
struct block {
    _Atomic uint8_t faults;
    atomic_bool split; /* it has a page table, so a huge page cannot be moved in */
};

/* What one thread needs to serve a fault without allocating. */
struct lane {
    _Alignas(CACHE_LINE_BYTES) struct pager *pager;
    unsigned index;
    struct queue *queue; /* of a handler */
    struct thread thread;
    uint8_t *huge; /* for a whole block that will be moved into place */
    uint8_t *small;
    _Atomic uint64_t faults, handovers, refaults, refault_ns;
    struct histogram latency_ns;
};

struct capture {
    struct page_sink *sink; /* NULL unless one is under way; changed with every gate closed */
    uint64_t *owed;         /* by unit; a bit is cleared by the unit's claimer */
    _Atomic int status;     /* set once `error` is written */
    atomic_bool failing;
    struct vmm_error error;
};

struct pager {
    struct pager_config config;
    struct pager_layout layout;
    struct table table;
    size_t unit_bytes;
    uint64_t block_units;

    int memfd, pagemap_fd;
    uint8_t *alias;
    bool file_mapped;
    _Atomic unsigned remaps;
    int delegate_fd;

    struct queue *queues;
    uint64_t stripe_units;
    uint64_t stripe_skew_units; /* added to a unit before it is divided into stripes */
    unsigned modes;             /* as registered; changed with every gate closed */
    struct pager_features features;
    uint8_t *doorbells, *stages, *benches;
    atomic_bool rwp; /* the protection is read-write protection; set before the queues start */
    struct block *blocks;
    struct lane *_Atomic lanes; /* NULL until the queues have started */
    pthread_mutex_t shared_lane;

    pthread_mutex_t source_lock; /* keeps a source from being released while it is cancelled */
    struct page_source *_Atomic source;
    struct page_store *_Atomic store;
    atomic_bool stopped;

    struct capture capture;

    pthread_mutex_t control_lock; /* the ager and a job are both control threads */
    pthread_mutex_t aging_lock;
    unsigned aging_suspended;
    uint8_t *outgoing; /* a copy of the shared pages that are being evicted */
    atomic_bool watching;
    _Atomic uint64_t evictions; /* goes up before memory with contents becomes a hole */
};

static inline bool pages_valid(const struct pager *pager, uint64_t first, uint64_t count)
{
    return range_within(first, count, pager->layout.pages);
}

/* The units that a range of pages touches. */
static inline struct span span_of(const struct pager *pager, uint64_t first, uint64_t count)
{
    unsigned shift = (unsigned)__builtin_ctzll(pager->layout.unit_pages);

    return (struct span){first >> shift,
                         count ? ((first + count - 1) >> shift) + 1 : first >> shift};
}

static inline uint64_t pages_in(const struct pager *pager, uint64_t units)
{
    return units * pager->layout.unit_pages;
}

static inline uint8_t *address_of(const struct pager *pager, uint64_t unit)
{
    return pager->layout.base + unit * pager->unit_bytes;
}

static inline size_t bytes_in(const struct pager *pager, struct span span)
{
    return span_length(span) * pager->unit_bytes;
}

/* The aligned group of `units` that `unit` is in, cut at the end of memory. */
static inline struct span group_of(const struct pager *pager, uint64_t unit, uint64_t units)
{
    uint64_t first = align_down(unit, units);

    return (struct span){first, min_u64(first + units, pager->table.units)};
}

/* As much of the start of `span` as lies in one block. */
static inline struct span within_block(const struct pager *pager, struct span span)
{
    return (struct span){span.first,
                         min_u64(span.end, (span.first | (pager->block_units - 1)) + 1)};
}

static inline struct queue *queue_of(const struct pager *pager, uint64_t unit)
{
    return &pager->queues[(unit + pager->stripe_skew_units) / pager->stripe_units %
                          pager->config.queues];
}

/* The same for one stripe, which is as far as a call to a userfaultfd reaches. */
static inline struct span within_stripe(const struct pager *pager, struct span span)
{
    uint64_t before = (span.first + pager->stripe_skew_units) % pager->stripe_units;

    return (struct span){span.first, min_u64(span.end, span.first + pager->stripe_units - before)};
}

static inline struct block *block_of(const struct pager *pager, uint64_t unit)
{
    return &pager->blocks[unit / pager->block_units];
}

/* The size of a block, other than on hugetlb. */
uint64_t block_pages_for(size_t page_bytes, uint64_t pmd_pages);

static inline size_t block_bytes(const struct pager *pager)
{
    return pager->block_units * pager->unit_bytes;
}

static inline void count_up(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

/* ---- pager.c ---- */

/* Fails unless the pages are whole units of memory. */
int check_range(const struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Ends the guest, unless the pager has stopped already. */
void pager_fail(struct pager *pager, const struct vmm_error *error);
int error_stopped(struct vmm_error *err);

/* Ends a claim within one block, keeps the counts, and wakes whoever waited for it. */
void publish(struct pager *pager, struct span span, enum place from, enum place to, uint32_t mark);

/* ---- backing.c ---- */

/* Private memory that no child inherits, aligned to a huge page; NULL with errno on failure. */
uint8_t *map_aligned(const struct pager *pager, size_t bytes, int advice);

int backing_create(struct pager *pager, struct vmm_error *err);
void backing_destroy(struct pager *pager);

/* Makes holes, with no markers left in them. */
int backing_drop(struct pager *pager, struct span span);

/* Drops only the page-table entries of a shared backing. */
int backing_unmap(struct pager *pager, struct span span);

/* Writes a bitmap, from bit 0, of the units of a span within one block that may not be holes. */
void backing_find_data(struct pager *pager, struct span span, uint64_t *data);

/* Sets the bits, by unit, of those that have page-table entries which let them be read. */
int backing_find_mapped(struct pager *pager, struct span span, uint64_t *mapped);

/* Where units with data can be read without a fault to the pager. End with backing_end_view(). */
const uint8_t *backing_view(const struct pager *pager, uint64_t unit);
void backing_end_view(const struct pager *pager, struct span span);

/* ---- queues.c ---- */

/* Control. Opens the userfaultfds and starts their handlers, the first time. */
int queues_start(struct pager *pager, struct vmm_error *err);
void queues_stop(struct pager *pager);

/* Control. The same, for a user of write protection. -ENOTSUP says why there is none. */
int protection_start(struct pager *pager, struct vmm_error *err);

/* Control. Registers memory for what the source, the store, the capture and watching now need. */
int queues_register(struct pager *pager, struct vmm_error *err);

void gates_close(struct pager *pager);
void gates_open(struct pager *pager);

/* ---- install.c ---- */

/* Pages for claimed units, as a source or a stage gives them. */
struct delivery {
    struct span span;
    enum place from;
    uint8_t *data;        /* NULL if they are in the alias already */
    const uint64_t *zero; /* by page; NULL if all are zeros */
    uint64_t zero_offset; /* the bit of the first page */
    bool demand;          /* the guest is about to use them */
};

/* Whether a span could arrive as one huge page. */
bool install_can_move(const struct pager *pager, struct span span);

/* Writes out the pages that were only marked as zeros, so that the span can be used as one. */
void install_write_zeros(const struct pager *pager, const struct delivery *delivery);

/* Puts the pages in place and ends the claim. A failure ends the guest. */
int install_claimed(struct pager *pager, const struct delivery *delivery, struct vmm_error *err);

/* One counted uffd_fill(), within a stripe. */
int64_t install_once(struct pager *pager, enum uffd_fill how, struct span span, const void *from);

/* Repeats that until `span` is empty or the kernel refuses its first unit. */
int install_fill(struct pager *pager, enum uffd_fill how, struct span *span, const uint8_t *from);

int protect_span(struct pager *pager, struct span span, bool protect);

/* ---- fault.c ---- */

/* Serves a message from a userfaultfd. Never waits for another thread's claim. */
void fault_serve(struct lane *lane, uint64_t unit, uint64_t flags);

/* Makes progress towards the start of `wanted` being here and unclaimed, on the shared lane. */
int fault_for_monitor(struct pager *pager, struct span wanted);

/* Fetches claimed units into `data`, with `zero` as in struct page_fetch. */
int fault_fetch(struct lane *lane, struct span span, enum place place, const uint64_t *wanted_unit,
                uint8_t *data, uint64_t *zero, struct vmm_error *err);

static inline struct lane *shared_lane(const struct pager *pager)
{
    return &pager->lanes[pager->layout.lanes - 1];
}

/* ---- prefetch.c ---- */

/* What to bring in for a fault on `unit`, within its block. The caller has claimed `unit`. */
struct span prefetch_window(struct pager *pager, uint64_t unit, enum place place);

/* Whether a fault on a claimed, absent unit continues a scan of whole blocks. */
bool prefetch_sees_scan(const struct pager *pager, uint64_t unit);

/* ---- rwp.c ---- */

int rwp_open_bench(struct pager *pager, struct queue *queue);
void rwp_close_benches(struct pager *pager);

/* Control. Whether touching a protected page goes to a handler. Does nothing without `rwp`. */
int rwp_ask_handlers(struct pager *pager, bool ask);

/*
 * Moves claimed units with data out of the guest's reach, and returns where they can be read. Cuts
 * `*span` short at a page that is pinned. The caller has the gate, and goes on to rwp_finish().
 */
const uint8_t *rwp_take_out(struct pager *pager, struct span *span);
void rwp_finish(struct pager *pager, struct span span, bool put_back);

/* ---- capture.c ---- */

/* Whether the capture still wants any of a claimed span. The caller has the gate. */
bool capture_owes(const struct pager *pager, struct span span);

/* Sends what is owed of claimed units, from `data` or, if that is NULL, as zeros. The same. */
void capture_save(struct pager *pager, struct span span, const uint8_t *data);

/* The same for units that are here. */
void capture_save_in_place(struct pager *pager, struct span span);

/* Sends what is owed of any span, claiming as it goes. Fails only if a source does. */
int capture_settle(struct pager *pager, struct span span, struct vmm_error *err);
