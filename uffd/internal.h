/*
 * What the pager's files share. Inside the pager, memory is counted in units (see table.h), and a
 * block is the units of `huge_pages`. A block lies in one stripe, and so belongs to one queue.
 *
 * The files are layers, in the order below: each calls only those before it, and the backing.
 * Order of waiting: a lane, then a claim, then a queue's gate.
 */
#pragma once

#include "uffd/backing.h"

#define CACHE_LINE_BYTES 128
#define MONITOR_LANES    2 /* the event loop, and whoever waits for pages in its place */

/* A block is worth a huge page if at least one in this many of its pages has contents. */
#define HUGE_DENSITY 8

/* A userfaultfd, and the counters of the stripes that it covers. */
struct queue {
    _Alignas(CACHE_LINE_BYTES) int fd;
    /*
     * Shared by whoever maps, protects or saves the queue's pages, and never kept across a fetch.
     * Control calls take every gate alone to change the registration, sources or capture.
     */
    pthread_rwlock_t gate;
    /* Only their sums over all queues mean anything. */
    _Atomic uint64_t absent_units, evicted_units;
    _Atomic uint64_t installed_units, system_calls;
    unsigned readers; /* that were started */
};

struct block {
    _Atomic uint32_t loans; /* goes up before memory with contents can become a hole */
    /* What has happened since it was last whole. Only speed depends on these. */
    _Atomic uint8_t faults;
    atomic_bool together; /* it was last evicted in one piece */
    atomic_bool split;    /* it has a page table, so a huge page cannot be moved in */
};

/* What one thread needs to serve a fault without allocating. */
struct lane {
    _Alignas(CACHE_LINE_BYTES) struct pager *pager;
    unsigned index;
    struct queue *queue; /* of a handler */
    struct thread thread;
    pthread_mutex_t lock; /* of the monitor's */
    uint8_t *huge;        /* for a whole block that will be moved into place */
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

/* A source's place in the stack. It stays, empty, once the source has gone. */
struct attachment {
    struct pager *pager;
    struct attachment *below;
    struct page_source *source;
    uint64_t *has; /* by unit, and set under its claim; NULL for all that those above leave */
    struct thread finisher;
};

struct pager {
    struct pager_config config;
    struct mapping map;
    struct table table;

    struct queue *queues;
    uint64_t stripe_units;
    uint64_t stripe_skew_units; /* added to a unit before it is divided into stripes */
    unsigned modes;             /* as registered; changed with every gate closed */
    struct pager_features features;
    uint8_t *doorbells, *stages;
    struct block *blocks;
    struct lane *_Atomic lanes; /* NULL until the queues have started */
    atomic_uint bulk_lanes;     /* given out so far */

    pthread_mutex_t control_lock; /* the ager, a job and a finisher all make control calls */
    struct capture capture;
    struct page_store *_Atomic store;
    uint8_t *outgoing; /* room for the pages that are being evicted */

    pthread_mutex_t lock; /* with that and every gate, to change the stack */
    pthread_cond_t stopping;
    struct attachment *top;
    struct page_source *_Atomic sole; /* while there is just one, so that a fault need not look */
    atomic_bool prefilled, stopped, destroying;

    int delegate_fd;
    struct thread refuser;
};

static inline bool pages_valid(const struct pager *pager, uint64_t first, uint64_t count)
{
    return range_within(first, count, pager->map.layout.pages);
}

/* The units that a range of pages touches. */
static inline struct span span_of(const struct pager *pager, uint64_t first, uint64_t count)
{
    unsigned shift = (unsigned)__builtin_ctzll(pager->map.layout.unit_pages);

    return (struct span){first >> shift,
                         count ? ((first + count - 1) >> shift) + 1 : first >> shift};
}

static inline uint64_t pages_in(const struct pager *pager, uint64_t units)
{
    return units * pager->map.layout.unit_pages;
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
                         min_u64(span.end, (span.first | (pager->map.block_units - 1)) + 1)};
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
    return &pager->blocks[unit / pager->map.block_units];
}

static inline size_t block_bytes(const struct pager *pager)
{
    return pager->map.block_units * pager->map.unit_bytes;
}

static inline void count_up(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

/* ---- state.c ---- */

/* Fails unless the pages are whole units of memory. */
int check_range(const struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err);

/* Ends the guest, unless the pager has stopped already. */
void pager_fail(struct pager *pager, const struct vmm_error *error);
int error_stopped(struct vmm_error *err);

/* Sleeps. False, and at once, when the pager has stopped. */
bool pager_rest(struct pager *pager, int64_t timeout_ms);

/* Ends a claim within one block, keeps the counts, and wakes whoever waited for it. */
void publish(struct pager *pager, struct span span, enum place from, enum place to, uint32_t mark);

void gates_close(struct pager *pager);
void gates_open(struct pager *pager);

/* The backing's operations, on a span within one block. */
uint64_t find_data(struct pager *pager, struct span span, uint64_t *data); /* returns the count */
int drop_span(struct pager *pager, struct span span);
int protect_span(struct pager *pager, struct span span, bool protect); /* or one stripe */
int lend_span(struct pager *pager, struct loan *loan, struct vmm_error *err);

/* After the monitor has read guest memory. */
void cool_span(const struct pager *pager, struct span span);

/* ---- fetch.c ---- */

/* Who has the start of a span that is elsewhere, which is cut to what that has. Takes the gate. */
struct page_source *source_of(struct pager *pager, enum place place, struct span *span);

/* Fetches claimed units, or those of a source that cannot go, into `fetch`. `err` is needed. */
int fetch_span(struct pager *pager, struct span span, enum place place, struct page_fetch *fetch,
               struct vmm_error *err);

/* ---- owed.c. The caller has the claim and the gate. ---- */

bool capture_owes(const struct pager *pager, struct span span);
void capture_fail(struct pager *pager, const struct vmm_error *error);

/* Gives `sink` what is owed of a span, from `data` or, if that is NULL, as zeros. */
void capture_pay(struct pager *pager, struct page_sink *sink, struct span span,
                 const uint8_t *data);

/* The same for units that are here. `room` is for their whole block. */
void capture_pay_in_place(struct pager *pager, struct page_sink *sink, struct span span,
                          uint8_t *room);

/* ---- install.c ---- */

/* Pages for claimed units, as a source or a stage gives them. */
struct delivery {
    struct span span;
    enum place from;
    uint8_t *data;        /* NULL if they are in the alias already */
    const uint64_t *zero; /* by page */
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

/* Makes one huge page of a block that is split, if enough of it is in use. Says if it is one. */
bool install_mend(struct pager *pager, struct span block);

/* ---- prefetch.c ---- */

/*
 * What to bring in for a fault on a claimed unit, within its block. `source` is for an absent one.
 */
struct span prefetch_window(struct pager *pager, uint64_t unit, struct page_source *source);

/* The same for an evicted unit. */
struct span prefetch_evicted(struct pager *pager, uint64_t unit);

/* Whether a fault on a claimed, absent unit continues a scan of whole blocks. */
bool prefetch_sees_scan(const struct pager *pager, uint64_t unit, const struct page_source *source);

/* ---- fault.c ---- */

/* Serves a message from a userfaultfd. Never waits for another thread's claim. */
void fault_serve(struct lane *lane, uint64_t unit, uint64_t flags);

/* One of the monitor's lanes, locked. */
struct lane *lane_take(struct pager *pager);

/* ---- queues.c ---- */

/* With the control lock. Checks an ability, and the first time starts the handlers. */
int queues_start(struct pager *pager, unsigned needs, struct vmm_error *err);
void queues_stop(struct pager *pager);

/* The same. Registers memory for what the sources, the store, the capture and watching now need. */
int queues_register(struct pager *pager, struct vmm_error *err);

/* ---- walk.c ---- */

/* Gives a capture's own sink what is owed of a span within one block, claiming as it goes. */
void walk_settle(struct pager *pager, struct span span);

/* Above these are the calls of pager.h: access.c, aging.c, attach.c, capture.c and pager.c. */
