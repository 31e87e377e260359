/*
 * Aging at two sizes. A huge page is armed as one, so one fault tells that all of it is in use or
 * none that all is idle. Which of a hot one's pages are used takes a look inside, which splits it:
 *
 *   HUGE -> PROBED -> OPEN -> SMALL -> HUGE
 *
 * A probe arms a few pages. If nearly all come back the block is dense, and is mended at once.
 * Otherwise the rest are armed for one window. It is then mended too, unless it is mostly cold and
 * memory is wanted. What a look found stands for the block until the next, and the blocks that have
 * had none are taken to be like the others.
 */
#include <stdlib.h>

#include "vmm/aging/page_aging.h"

/* A fault on a huge page is taken to cost this many on small ones. */
#define HUGE_FAULT_TIMES 8
/* And one on small pages that go as one, this many of those. */
#define SMALL_FAULT_TIMES 4
/* A split, a probe and a mend. */
#define LOOK_NS (3 * NS_PER_MS)

/* Shares of the time, as divisors. */
#define ARMING_SHARE        400 /* for faults on hot blocks */
#define URGENT_ARMING_SHARE 100
#define LOOK_SHARE          400
#define RUSH_SHARE          8 /* for looks that are sure to free wanted memory */
#define MEND_SHARE          16

#define MAX_BUDGET_NS    ((int64_t)(48 * NS_PER_MS))
#define PROBE_PAGES      UINT64_C(0x100000001) /* of each word */
#define PROBE_MISS_SHARE 8                     /* of them may stay idle in a dense block */
#define RELOOK_WINDOWS   8                     /* the least time between two looks into a block */
#define FILLING_SHARE    8 /* a block that gains this much in a pass is not armed until it stops */
#define MAX_MEND_LEVEL   8
#define VERDICT_WEIGHT   8 /* how many verdicts a share is an average of */
#define TOLERATED_WASTE  0.3

static uint64_t block_pages(const struct page_aging *aging)
{
    return aging->block_words * AGES_WORD_PAGES;
}

static uint64_t count_in(const struct page_aging *aging, const uint64_t *map, uint64_t index)
{
    struct extent extent = extent_of(aging, index);

    return bitmap_count(map, extent.first, extent.end);
}

static bool is_sparse(const struct page_aging *aging, uint64_t hot_pages)
{
    return 2 * hot_pages < block_pages(aging);
}

int huge_init(struct page_aging *aging, struct vmm_error *err)
{
    if (!aging->memory->layout.huge)
        return 0;
    aging->huge = (struct huge_aging){.blocks = calloc(aging->blocks, sizeof(struct block_age)),
                                      .pattern = bitmap_new(aging->ages.pages),
                                      .stride = ages_stride(aging->blocks),
                                      .budget_ns = MAX_BUDGET_NS,
                                      .density = 1,
                                      .sparse_share = 0.5,
                                      .waste_share = 0.5};
    return aging->huge.blocks && aging->huge.pattern ? 0 : error_no_memory(err);
}

void huge_free(struct page_aging *aging)
{
    free(aging->huge.blocks);
    free(aging->huge.pattern);
}

/* ---- Choosing where to look ---- */

static bool is_new(const struct page_aging *aging, uint64_t index)
{
    return !aging->huge.blocks[index].known;
}

static bool may_free_memory(const struct page_aging *aging, uint64_t index)
{
    return is_new(aging, index) || is_sparse(aging, count_in(aging, aging->huge.pattern, index));
}

static bool is_stale(const struct page_aging *aging, uint64_t index)
{
    return aging->ages.now - aging->huge.blocks[index].opened >=
           (uint64_t)RELOOK_WINDOWS * aging->ages.window;
}

static void choose(struct page_aging *aging, bool (*fits)(const struct page_aging *, uint64_t),
                   int64_t *budget_ns, int64_t price_ns)
{
    struct huge_aging *huge = &aging->huge;

    for (uint64_t i = 0; *budget_ns > 0 && i < aging->blocks; i++) {
        struct block_age *block = &huge->blocks[huge->hand];

        if (block->state == BLOCK_HUGE && block->proven && !block->chosen &&
            fits(aging, huge->hand)) {
            block->chosen = true;
            *budget_ns -= price_ns;
        }
        huge->hand = (huge->hand + huge->stride) % aging->blocks;
    }
}

/* An idle guest gets only what it asks for, so that its wakings are remembered as they are. */
void huge_advise(struct page_aging *aging)
{
    bool dense = aging->huge.blocks && aging->huge.waste_share < TOLERATED_WASTE;

    if (aging->store)
        cold_store_expect(aging->store, aging->thrift.idle ? HINT_SPARSE
                                        : dense            ? HINT_WHOLE
                                                           : HINT_NONE);
}

void huge_begin(struct page_aging *aging)
{
    struct huge_aging *huge = &aging->huge;
    uint64_t period_ns = aging->ages.period_ns;
    uint64_t share = aging->demand == DEMAND_HIGH ? URGENT_ARMING_SHARE : ARMING_SHARE;

    if (!huge->blocks)
        return;
    huge->rest_passes = div_round_up(
        huge->hot_blocks * HUGE_FAULT_TIMES * aging->ages.fault_ns * share + 1, period_ns);
    /* When hot blocks turn out to have cooled, others will have too. */
    huge->surveying = !huge->surveying && huge->cooled * 2 > huge->tested;
    huge->hot_blocks = huge->tested = huge->cooled = huge->mend_ns = 0;
    huge->pass++;
    huge_advise(aging);
    if (aging->ages.stalled)
        return;

    if (huge->budget_ns < MAX_BUDGET_NS)
        huge->budget_ns += (int64_t)(period_ns / LOOK_SHARE);
    choose(aging, is_new, &huge->budget_ns, LOOK_NS);
    if (aging->demand != DEMAND_NONE) {
        double faults = huge->density * (double)block_pages(aging) * huge->sparse_share;

        huge->rush_ns = (huge->rush_ns < 0 ? huge->rush_ns : 0) +
                        (int64_t)((double)period_ns / RUSH_SHARE * huge->sparse_share);
        choose(aging, may_free_memory, &huge->rush_ns,
               (int64_t)LOOK_NS + (int64_t)(faults * (double)aging->ages.fault_ns));
    }
    /* What is left over is not spent all at once. */
    int64_t spare_ns = huge->budget_ns - MAX_BUDGET_NS / 2;

    choose(aging, is_stale, &spare_ns, LOOK_NS);
    huge->budget_ns = spare_ns + MAX_BUDGET_NS / 2;
}

/* ---- A block's way through the states ---- */

static void assume_used(struct page_aging *aging, uint64_t index)
{
    struct extent extent = extent_of(aging, index);

    for (uint64_t word = extent.word; word < extent.end_word; word++)
        ages_assume(&aging->ages, word,
                    aging->huge.blocks[index].known ? aging->huge.pattern[word] : UINT64_MAX);
}

static int open_block(struct page_aging *aging, uint64_t index, enum block_state state,
                      uint64_t pages, struct vmm_error *err)
{
    struct block_age *block = &aging->huge.blocks[index];
    struct extent extent = extent_of(aging, index);
    int ret = 0;

    block->state = state;
    block->armed = block->chosen = block->tested = false;
    block->ever_opened = true;
    block->opened = aging->ages.now;
    for (uint64_t word = extent.word; !ret && word < extent.end_word; word++)
        ret = watch_arm(aging, word, pages & ~aging->ages.words[word].proven, err);
    return ret;
}

/* Takes its hot pages to be what a huge page's accesses are to, from now on. */
static void learn(struct page_aging *aging, uint64_t index)
{
    struct block_age *block = &aging->huge.blocks[index];
    struct extent extent = extent_of(aging, index);

    for (uint64_t word = extent.word; word < extent.end_word; word++)
        aging->huge.pattern[word] = ages_hot(&aging->ages, word);
    block->known = count_in(aging, aging->huge.pattern, index);
    block->looked_ns = monotonic_ns();
    block->unused_pages = 0;
}

static void judge(double *share, bool verdict)
{
    *share += (verdict - *share) / VERDICT_WEIGHT;
}

static void end_look(struct page_aging *aging, uint64_t index, uint64_t hot_pages)
{
    struct huge_aging *huge = &aging->huge;
    struct block_age *block = &huge->blocks[index];
    bool sparse = is_sparse(aging, hot_pages);

    learn(aging, index);
    block->state = BLOCK_SMALL;
    if (hot_pages)
        judge(&huge->sparse_share, sparse);
    /* Few of those that return get a look, so one speaks for many. */
    if (hot_pages && sparse && block->returned)
        huge->waste_share = (1 + huge->waste_share) / 2;
    block->returned = false;
}

static uint64_t own_cpu_ns(void)
{
    return thread_cpu_ns(&(struct thread){pthread_self(), .started = true});
}

/*
 * The kernel may have no huge page to give. Pages that are moved aside can go as one all the same.
 * Otherwise those that were idle are armed again.
 */
static int mend(struct page_aging *aging, uint64_t index, struct vmm_error *err)
{
    struct block_age *block = &aging->huge.blocks[index];
    struct extent extent = extent_of(aging, index);
    uint64_t start_ns = own_cpu_ns();
    int ret = 0;

    block->mend_at = aging->ages.now +
                     (uint32_t)min_u64((uint64_t)aging->ages.window << block->mends, INT32_MAX);
    block->mends += block->mends < MAX_MEND_LEVEL;
    block->small = !pager_mend(aging->pager, extent.first);
    if (!block->small || aging->memory->layout.arms_aside) {
        block->state = BLOCK_HUGE;
        block->armed = false;
    }
    for (uint64_t word = extent.word; !ret && word < extent.end_word; word++) {
        struct ages_word *ages = &aging->ages.words[word];
        uint64_t idle = ages->armed | ages->settled;

        ages->settled = 0;
        if (block->state == BLOCK_HUGE)
            ages_assume(&aging->ages, word, ages_hot(&aging->ages, word));
        else
            ret = watch_arm(aging, word, idle, err);
    }
    aging->huge.mend_ns += own_cpu_ns() - start_ns;
    return ret;
}

static bool mend_must_wait(const struct page_aging *aging, const struct block_age *block)
{
    return (int32_t)(aging->ages.now - block->mend_at) < 0;
}

static bool has_time_to_mend(const struct page_aging *aging)
{
    return aging->huge.mend_ns <= aging->settings.period_ms * NS_PER_MS / MEND_SHARE;
}

static bool is_worth_mending(const struct page_aging *aging, uint64_t index, uint64_t hot_pages)
{
    struct extent extent = extent_of(aging, index);
    uint64_t missing = 0;
    enum page_kind kind;

    if (extent.end - extent.first < block_pages(aging))
        return false;
    for (uint64_t word = extent.word; word < extent.end_word; word++)
        missing |= ~(aging->accessed[word] | aging->ages.words[word].armed);
    if (4 * hot_pages >= 3 * block_pages(aging))
        return true;
    if (missing || (aging->demand != DEMAND_NONE && is_sparse(aging, hot_pages)))
        return false;
    /* An armed page may have gone to the balloon since. */
    return pager_classify(aging->pager, extent.first, block_pages(aging), &kind) ==
               block_pages(aging) &&
           kind == PAGE_RESIDENT;
}

static int age_small(struct page_aging *aging, uint64_t index, struct vmm_error *err)
{
    struct block_age *block = &aging->huge.blocks[index];
    uint64_t to_arm[MAX_BLOCK_WORDS], hot_pages, were_hot = count_in(aging, aging->ages.hot, index);
    bool looked =
        block->state == BLOCK_OPEN && aging->ages.now - block->opened >= aging->ages.window;
    int ret = 0;

    watch_observe(aging, index, to_arm);
    hot_pages = count_in(aging, aging->ages.hot, index);
    if (looked) {
        end_look(aging, index, hot_pages);
        aging->huge.budget_ns -= (int64_t)(hot_pages * aging->ages.fault_ns);
    }
    if (block->state != BLOCK_SMALL)
        return watch_arm_all(aging, index, to_arm, err);
    if (is_worth_mending(aging, index, hot_pages) && !mend_must_wait(aging, block)) {
        /* Its turn will come, and arming its pages meanwhile would cost more than that. */
        if (!has_time_to_mend(aging))
            return 0;
        /* Pages that have only just come in look hot, whether they are or not. */
        if (!looked) {
            learn(aging, index);
            block->known &= is_sparse(aging, hot_pages);
        }
        ret = mend(aging, index, err);
    }
    if (ret || block->state == BLOCK_HUGE ||
        hot_pages >= were_hot + block_pages(aging) / FILLING_SHARE)
        return ret;
    return watch_arm_all(aging, index, to_arm, err);
}

static int age_probed(struct page_aging *aging, uint64_t index, struct vmm_error *err)
{
    struct extent extent = extent_of(aging, index);
    uint64_t probed = aging->block_words * (uint64_t)__builtin_popcountll(PROBE_PAGES);
    uint64_t missed = block_pages(aging) - count_in(aging, aging->accessed, index);
    bool dense = missed * PROBE_MISS_SHARE <= probed;

    for (uint64_t word = extent.word; word < extent.end_word; word++) {
        uint64_t back = aging->accessed[word] & PROBE_PAGES;

        ages_assume(&aging->ages, word, dense ? UINT64_MAX : ages_hot(&aging->ages, word) | back);
        aging->ages.words[word].proven = back;
    }
    if (!dense)
        return open_block(aging, index, BLOCK_OPEN, UINT64_MAX, err);
    end_look(aging, index, block_pages(aging));
    aging->huge.blocks[index].unused_pages = (uint16_t)(missed * block_pages(aging) / probed);
    return mend(aging, index, err);
}

static int age_used(struct page_aging *aging, uint64_t index, struct vmm_error *err)
{
    struct huge_aging *huge = &aging->huge;
    struct block_age *block = &huge->blocks[index];
    struct extent extent = extent_of(aging, index);
    bool back = block->armed;

    block->proven |= back;
    /* It has outlasted a fault, so mending it was not in vain. */
    if (back && !block->small) {
        block->mend_at = aging->ages.now;
        block->mends = 0;
    }
    block->armed = false;
    assume_used(aging, index);
    /* One that has not just come back may be idle, and would cost a fault a page once it is not. */
    if (block->chosen && back) {
        bool sure = block->known && may_free_memory(aging, index);

        block->mend_at = aging->ages.now;
        return sure ? open_block(aging, index, BLOCK_OPEN, UINT64_MAX, err)
                    : open_block(aging, index, BLOCK_PROBED, PROBE_PAGES, err);
    }
    if (block->small && block->proven && !mend_must_wait(aging, block) && has_time_to_mend(aging))
        return mend(aging, index, err);
    if (block->proven)
        huge->hot_blocks += block->small ? SMALL_FAULT_TIMES : 1;
    if (block->proven && !block->chosen && !huge->surveying &&
        (huge->pass + index) % huge->rest_passes)
        return 0;
    block->armed = true;
    block->tested = block->proven;
    for (uint64_t word = extent.word; word < extent.end_word; word++)
        ages_armed(&aging->ages, word, UINT64_MAX);
    return pager_watch_arm(aging->pager, extent.first, block_pages(aging), err);
}

int huge_age(struct page_aging *aging, uint64_t index, struct vmm_error *err)
{
    struct huge_aging *huge = &aging->huge;
    struct block_age *block = &huge->blocks[index];
    uint64_t accessed = count_in(aging, aging->accessed, index), to_arm[MAX_BLOCK_WORDS];

    huge->tested += block->tested;
    huge->cooled += block->tested && !accessed;
    block->tested = false;
    if (block->returning && block->armed) {
        judge(&huge->waste_share, !accessed);
        block->returning = false;
        block->returned = true;
    }
    /* Faults, discards and the kernel split and make huge pages too. */
    if (accessed && block->state <= BLOCK_HUGE) {
        bool whole = accessed == block_pages(aging);
        bool small = !whole || !pager_is_huge(aging->pager, extent_of(aging, index).first);
        bool goes_as_one = whole && block->state == BLOCK_HUGE && aging->memory->layout.arms_aside;
        enum block_state state = !small || goes_as_one ? BLOCK_HUGE : BLOCK_SMALL;

        if (state != block->state)
            *block = (struct block_age){state, block->mends, .returning = block->returning,
                                        .mend_at = block->mend_at};
        block->small = small;
    }
    if (block->state == BLOCK_PROBED)
        return age_probed(aging, index, err);
    if (block->state != BLOCK_HUGE)
        return age_small(aging, index, err);
    if (accessed)
        return age_used(aging, index, err);
    watch_observe(aging, index, to_arm);
    block->proven &= count_in(aging, aging->ages.hot, index) > 0;
    block->chosen &= block->proven;
    return 0;
}

int huge_split(struct page_aging *aging, uint64_t index, struct vmm_error *err)
{
    struct block_age *block = &aging->huge.blocks[index];
    bool used = count_in(aging, aging->accessed, index);

    block->mend_at = aging->ages.now + 2 * aging->ages.window;
    if (block->state != BLOCK_HUGE && block->state != BLOCK_PROBED)
        return 0;
    if (used)
        return open_block(aging, index, BLOCK_OPEN, UINT64_MAX, err);
    block->state = BLOCK_SMALL;
    return 0;
}

void huge_estimate(struct page_aging *aging)
{
    struct huge_aging *huge = &aging->huge;
    struct aging_gauges *gauges = aging->settings.gauges;
    uint64_t sure = 0, guessed = 0, known = 0, known_blocks = 0, oldest_ns = UINT64_MAX;

    for (uint64_t index = 0; index < aging->blocks; index++) {
        const struct block_age *block = huge->blocks ? &huge->blocks[index] : NULL;
        uint64_t hot_pages = count_in(aging, aging->ages.hot, index);

        if (!block || !hot_pages || (block->state == BLOCK_SMALL && !block->known)) {
            sure += hot_pages;
        } else if (!block->known) {
            guessed += hot_pages;
        } else {
            known += hot_pages - min_u64(hot_pages, block->unused_pages);
            known_blocks++;
            if (block->state != BLOCK_SMALL)
                oldest_ns = min_u64(oldest_ns, block->looked_ns);
        }
    }
    huge->density = known_blocks ? (double)known / (double)(known_blocks * block_pages(aging)) : 1;
    gauges->working_set_bytes = (sure + known + (uint64_t)((double)guessed * huge->density)) *
                                aging->memory->layout.page_bytes;
    gauges->looked_ns = oldest_ns;
}
