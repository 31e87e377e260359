#include "vmm/aging/ages.h"

#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

/* Shares of one CPU's time, as divisors. */
#define BUDGET_SHARE 100 /* for all faults, in the long run */
#define SAMPLE_SHARE 200 /* of that, for the sample */
#define STALL_SHARE  8   /* above this, a page may be idle only because the guest is held up */

#define MAX_BUDGET_NS ((int64_t)(300 * NS_PER_MS))
#define MAX_PATIENCE  (UINT32_C(1) << 20)
#define SAMPLE_LIMIT  48 /* pages in a pass; a larger working set needs no larger sample */
#define SAMPLE_PAGES  8  /* neighbours that are sampled together */
#define SURVEY_SHARE  32 /* of the sample has to cool to start a survey */

#define for_each_bit(bit, bits)                                                                    \
    for (uint64_t left_ = (bits), bit; left_ && ((bit) = __builtin_ctzll(left_), true);            \
         left_ &= left_ - 1)

static uint64_t count_bits(uint64_t bits)
{
    return (uint64_t)__builtin_popcountll(bits);
}

static bool coprime(uint64_t a, uint64_t b)
{
    while (b) {
        uint64_t rest = a % b;

        a = b;
        b = rest;
    }
    return a == 1;
}

/* The golden ratio. */
uint64_t ages_stride(uint64_t count)
{
    uint64_t stride = count * 618 / 1000;

    while (!coprime(stride, count))
        stride++;
    return stride;
}

int ages_init(struct ages *ages, uint64_t pages, uint64_t period_ns, uint32_t window, uint64_t *hot,
              struct vmm_error *err)
{
    uint64_t words = bitmap_words(pages), groups = div_round_up(pages, SAMPLE_PAGES);

    *ages = (struct ages){
        .pages = pages, .period_ns = period_ns, .fault_ns = AGES_FAULT_NS, .window = window};
    ages->hot = hot;
    ages->words = calloc(words, sizeof(*ages->words));
    ages->seen = calloc(pages, sizeof(*ages->seen));
    if (!ages->words || !ages->seen) {
        ages_free(ages);
        return error_no_memory(err);
    }
    if (pages % AGES_WORD_PAGES)
        ages->words[words - 1].settled = ~word_mask(0, pages % AGES_WORD_PAGES);
    ages->stride = ages_stride(groups);
    return 0;
}

void ages_free(struct ages *ages)
{
    free(ages->words);
    free(ages->seen);
    ages->words = NULL;
    ages->seen = NULL;
}

static void choose_sample(struct ages *ages)
{
    uint64_t groups = div_round_up(ages->pages, SAMPLE_PAGES);

    ages->sample_ns +=
        (int64_t)min_u64(ages->period_ns / SAMPLE_SHARE, SAMPLE_LIMIT * ages->fault_ns);
    for (uint64_t i = 0; i < groups && ages->sample_ns > 0; i++) {
        uint64_t page = ages->hand * SAMPLE_PAGES;
        struct ages_word *word = &ages->words[page / AGES_WORD_PAGES];
        uint64_t chosen =
            word_mask(page % AGES_WORD_PAGES, SAMPLE_PAGES) & word->proven & ~word->armed;

        word->sampled |= chosen;
        ages->sample_ns -= (int64_t)(count_bits(chosen) * ages->fault_ns);
        ages->hand = (ages->hand + ages->stride) % groups;
    }
    if (ages->sample_ns > 0)
        ages->sample_ns = 0;
}

static bool survey_due(const struct ages *ages)
{
    return !ages->stalled && ages->cooled * SURVEY_SHARE > ages->cooled + ages->confirmed &&
           ages->now - ages->surveyed >= ages->patience;
}

void ages_begin(struct ages *ages)
{
    ages->faults = 0;
    if (ages->budget_ns >= 0)
        ages->patience = 0;
    if (survey_due(ages)) {
        ages->surveying = true;
        ages->surveyed = ages->now;
        ages->patience =
            (uint32_t)min_u64(max_u64(UINT64_C(2) * ages->patience, ages->window), MAX_PATIENCE);
        ages->cooled = ages->confirmed = 0;
    }
    if (!ages->surveying)
        choose_sample(ages);
}

static void set_hot(struct ages *ages, uint64_t index, uint64_t hot)
{
    __atomic_store_n(&ages->hot[index], hot, __ATOMIC_RELAXED);
}

void ages_assume(struct ages *ages, uint64_t index, uint64_t used)
{
    for_each_bit(bit, used) ages->seen[index * AGES_WORD_PAGES + bit] = ages->now;
    ages->words[index] = (struct ages_word){0};
    set_hot(ages, index, used);
}

void ages_adopt(struct ages *ages, uint64_t index, uint64_t pages, uint32_t idle_passes)
{
    for_each_bit(bit, pages) ages->seen[index * AGES_WORD_PAGES + bit] = ages->now - idle_passes;
    ages->words[index].armed |= pages;
    ages->words[index].settled &= ~pages;
    set_hot(ages, index, ages_hot(ages, index) & ~pages);
}

uint64_t ages_observe(struct ages *ages, uint64_t index, uint64_t accessed)
{
    struct ages_word *word = &ages->words[index];
    uint32_t *seen = ages->seen + index * AGES_WORD_PAGES;
    uint64_t hot = ages_hot(ages, index), back = accessed & word->armed, cooled = 0;

    if (!accessed && !hot)
        return 0;
    for_each_bit(bit, accessed) seen[bit] = ages->now;
    for_each_bit(bit, hot & ~accessed) cooled |= (uint64_t)(ages->now - seen[bit] >= ages->window)
                                                 << bit;
    set_hot(ages, index, (hot | accessed) & ~cooled);

    if (ages->surveying)
        word->sampled = 0;
    ages->faults += count_bits(back);
    ages->confirmed += count_bits(back & word->sampled);
    ages->cooled += count_bits(cooled & word->sampled);
    word->sampled &= ~(back | cooled);
    word->armed &= ~accessed;
    word->settled &= ~accessed;
    /* A page that returns from the cold is rarely used: keep watching it, if that is affordable. */
    word->proven = (word->proven & ~cooled) | (ages->budget_ns > 0 ? back & hot : back);
    return ages->surveying ? accessed : accessed & (word->sampled | ~word->proven);
}

void ages_armed(struct ages *ages, uint64_t index, uint64_t pages)
{
    ages->words[index].armed |= pages;
}

void ages_end(struct ages *ages, double progress)
{
    uint64_t cost_ns = ages->faults * ages->fault_ns;

    ages->surveying = false;
    ages->budget_ns += (int64_t)(ages->period_ns / BUDGET_SHARE) - (int64_t)cost_ns;
    if (ages->budget_ns > MAX_BUDGET_NS)
        ages->budget_ns = MAX_BUDGET_NS;
    ages->stalled = cost_ns > ages->period_ns / STALL_SHARE;
    ages->fraction += ages->stalled ? 0 : progress;
    ages->lagging = ages->fraction < 1;
    if (ages->lagging)
        return;
    ages->fraction -= 1;
    if (++ages->now % ages->window == 0) {
        ages->confirmed /= 2;
        ages->cooled /= 2;
    }
}

uint64_t ages_idle(const struct ages *ages, uint64_t index, uint32_t passes)
{
    const uint32_t *seen = ages->seen + index * AGES_WORD_PAGES;
    uint64_t idle = 0;

    for_each_bit(bit, ~ages->words[index].settled) idle |=
        (uint64_t)ages_older(ages, seen[bit], passes) << bit;
    return idle;
}

void ages_settle(struct ages *ages, uint64_t index, uint64_t tried, uint64_t kept)
{
    struct ages_word *word = &ages->words[index];
    uint64_t gone = tried & ~kept;

    for_each_bit(bit, kept) ages->seen[index * AGES_WORD_PAGES + bit] = ages->now;
    word->settled |= gone;
    word->armed &= ~gone;
    word->proven &= ~gone;
    word->sampled &= ~gone;
    set_hot(ages, index, ages_hot(ages, index) & ~gone);
}
