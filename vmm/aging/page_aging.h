/*
 * What the files of aging page by page share. All of it is for the ager's thread. Each calls only
 * those before it: watch.c, huge.c, evict.c, thrift.c, pages.c.
 */
#pragma once

#include "vmm/aging/ages.h"
#include "vmm/aging/backoff.h"
#include "vmm/aging/pages.h"
#include "vmm/aging/store.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

/* In a block of 16 KiB pages. */
#define MAX_BLOCK_WORDS 32

/* How much the guest's cold memory is wanted. */
enum demand {
    DEMAND_NONE,
    DEMAND_SOME, /* huge pages that are mostly cold are split */
    DEMAND_HIGH, /* and hot ones are armed more often */
};

enum block_state {
    BLOCK_SMALL,  /* its pages are aged one by one */
    BLOCK_HUGE,   /* it is aged as one */
    BLOCK_PROBED, /* it was huge, and a few of its pages are armed */
    BLOCK_OPEN,   /* it was huge, and all were armed at `opened` */
};

struct block_age {
    uint8_t state;
    uint8_t mends;            /* in a row that did not last */
    bool armed, proven;       /* as for a page, while it is huge */
    bool tested;              /* the last pass armed it although it was proven */
    bool returning;           /* it was evicted whole, and has not been armed since */
    bool small;               /* it is aged as one, although the kernel had no huge page */
    bool returned;            /* after that, until its first look */
    bool chosen;              /* to be looked into */
    bool known;               /* `pattern` has what a look found hot */
    bool ever_opened;         /* so its pages' ages are sure only since `opened` */
    uint16_t unused_pages;    /* of `pattern`, by what a probe found */
    uint32_t opened, mend_at; /* in the ages' time */
    uint64_t looked_ns;
};

struct huge_aging {
    struct block_age *blocks; /* NULL where memory has no huge pages */
    uint64_t *pattern;        /* by page */
    uint64_t hand, stride, pass;
    uint64_t rest_passes;                /* between armings of a proven block */
    uint64_t hot_blocks, tested, cooled; /* of this pass */
    bool surveying;
    uint64_t mend_ns;           /* spent in this pass */
    int64_t budget_ns, rush_ns; /* for looks; for those that may free wanted memory */
    double density;             /* of the hot blocks that are known */
    double sparse_share;        /* of recent looks, those that found a block mostly cold */
    double waste_share; /* of the blocks that came back whole, those that were little used */
};

struct thrift {
    uint64_t polled_ns, cpu_ns, refault_cost_ns; /* at the last poll */
    int64_t stall_credit_ns, busy_ns;
    uint64_t wanted_until_ns;
    uint64_t woken_ns;
    bool idle;
    bool keeping;         /* the pages of the guest's wakings are not armed, and so stay */
    uint32_t pass, depth; /* in this pass nothing was left that is idle for longer than this */
};

struct cpu_time {
    int64_t user_us, system_us;
};

/* The last time that reclaim took pages of the working set. */
struct raid {
    uint64_t time_ns, refault_cost_ns;
    uint32_t pass;
};

struct page_aging {
    struct aging_method method;
    struct aging_settings settings;
    struct guest_memory *memory;
    struct pager *pager;
    struct ages ages;
    uint64_t *accessed;
    uint64_t blocks, block_words; /* the last block may be short */
    struct cpu_time cpu_time;     /* at the last pass */
    enum demand demand;
    struct huge_aging huge;

    struct cold_store_settings store_settings;
    int own_store_fd;
    struct cold_store *store;
    struct vmm_error store_failure; /* its disk has failed, and it is not used again */
    bool refused;                   /* it was full at the last attempt */
    uint32_t refused_at;
    uint64_t hand; /* the block at which the next sweep starts */
    struct backoff backoff;
    struct raid raid;

    struct thrift thrift;
    struct wake *wake; /* only when reclaiming by need */
};

static inline struct page_aging *aging_of(struct aging_method *method)
{
    return CONTAINER_OF(method, struct page_aging, method);
}

static inline uint32_t passes_in(const struct page_aging *aging, uint64_t ms)
{
    return (uint32_t)min_u64(div_round_up(ms, aging->settings.period_ms), INT32_MAX);
}

/* A block's pages, and their words. */
struct extent {
    uint64_t first, end, word, end_word;
};

static inline struct extent extent_of(const struct page_aging *aging, uint64_t block)
{
    uint64_t word = block * aging->block_words, first = word * AGES_WORD_PAGES;
    uint64_t end = min_u64(first + aging->block_words * AGES_WORD_PAGES, aging->ages.pages);

    return (struct extent){first, end, word, bitmap_words(end)};
}

/* ---- watch.c ---- */

/* Takes over what a migration has brought to a block. */
void watch_adopt(struct page_aging *aging, uint64_t block);

/* Fills in `accessed`. */
int watch_scan(struct page_aging *aging, uint64_t block, struct vmm_error *err);

/* After a scan. */
int watch_arm(struct page_aging *aging, uint64_t word, uint64_t pages, struct vmm_error *err);

/* Ages a scanned block's pages one by one, and leaves in `to_arm`, by word, those to be armed. */
void watch_observe(struct page_aging *aging, uint64_t block, uint64_t *to_arm);
int watch_arm_all(struct page_aging *aging, uint64_t block, const uint64_t *to_arm,
                  struct vmm_error *err);

/* Keeps the word's age for a migration, if any page that was `hot` is no longer. */
void watch_note_cooling(struct page_aging *aging, uint64_t word, uint64_t hot, uint64_t idle_ms);

/* ---- huge.c ---- */

int huge_init(struct page_aging *aging, struct vmm_error *err);
void huge_free(struct page_aging *aging);

/* A pass is huge_begin(), then huge_age() for each block once it is scanned. */
void huge_begin(struct page_aging *aging);
int huge_age(struct page_aging *aging, uint64_t block, struct vmm_error *err);

/* Tells the store how much a refault should bring back. */
void huge_advise(struct page_aging *aging);

/* Before a part of a scanned block is evicted. */
int huge_split(struct page_aging *aging, uint64_t block, struct vmm_error *err);

/* Sets the working set's gauges. */
void huge_estimate(struct page_aging *aging);

/* ---- evict.c ---- */

/* One round of eviction. */
struct sweep {
    uint32_t idle_passes;
    uint64_t wanted_pages, evicted_pages;
    uint64_t deadline_ns;
    bool forced; /* takes exactly what is wanted, and believes what an old look found */
};

/* Goes on from the hand, once round at most. */
int evict_sweep(struct page_aging *aging, struct sweep *sweep, struct vmm_error *err);

/* Sweeps for ever younger pages, down to those idle for `least_passes`. */
int evict_coldest(struct page_aging *aging, struct sweep *sweep, uint32_t least_passes,
                  struct vmm_error *err);

/* After eviction that nobody asked for. A store that is full or broken stops it, with a warning. */
void evict_conclude(struct page_aging *aging, const struct sweep *sweep, int result,
                    struct vmm_error *err);
bool evict_is_resting(const struct page_aging *aging);

uint64_t evict_refault_cost_ns(const struct page_aging *aging);

/* The method's. */
int evict_trim(struct aging_method *method, uint64_t deadline_ns, struct vmm_error *err);
int evict_reclaim(struct aging_method *method, uint64_t bytes, uint64_t *reclaimed_bytes,
                  struct vmm_error *err);

/* ---- thrift.c ---- */

uint64_t thrift_tend(struct aging_method *method, uint64_t guest_cpu_ns);
