#include "guest/workload/slice.h"

#include "guest/workload/runtime.h"

#define LINE_WORDS         8
#define MAX_REPORTED_PAGES 4
#define NEAR_GENERATIONS   4096

/* CPU `cpu`'s share of `total` begins here. */
static uint64_t share_start(const struct spec *spec, uint64_t total, unsigned cpu)
{
    return total * cpu / spec->cpus;
}

static uint64_t page_share(const struct spec *spec, uint64_t pages, unsigned cpu)
{
    return spec->overlap ? pages
                         : share_start(spec, pages, cpu + 1) - share_start(spec, pages, cpu);
}

void slice_init(struct slice *slice, const struct spec *spec, uint64_t total_pages, unsigned cpu)
{
    uint64_t words = spec->page_bytes / sizeof(uint64_t);
    struct walk *walk = &slice->walk;

    slice->spec = spec;
    slice->first_page = spec->overlap ? 0 : share_start(spec, total_pages, cpu);
    slice->first_word = spec->overlap ? share_start(spec, words, cpu) : 0;
    slice->end_word = spec->overlap ? share_start(spec, words, cpu + 1) : words;
    slice->touched_end_word =
        spec->light ? min_u64(slice->first_word + LINE_WORDS, slice->end_word) : slice->end_word;

    walk->pages = page_share(spec, total_pages, cpu);
    walk->random = spec->random;
    walk->seed = spec->seed + (spec->overlap ? 0 : cpu);
    if (spec->hot_bytes) {
        walk->slots = page_share(spec, spec->hot_bytes / spec->page_bytes, cpu);
        walk->slots = min_u64(walk->slots, walk->pages);
        walk->stride_pages = spec->cluster;
    } else {
        walk->stride_pages = spec->stride_bytes ? spec->stride_bytes / spec->page_bytes : 1;
        walk->slots = (walk->pages + walk->stride_pages - 1) / walk->stride_pages;
    }
    if (!walk->slots)
        fail("size and hot must give every CPU at least one page");
    walk->readonly_slots =
        min_u64(page_share(spec, spec->readonly_bytes / spec->page_bytes, cpu), walk->slots);
}

static uint64_t *page_at(const struct slice *slice, uint64_t page)
{
    return at_address(ram_arena_gpa((slice->first_page + page) * slice->spec->page_bytes));
}

static uint64_t key_of(const struct slice *slice, const uint64_t *page, uint64_t generation)
{
    return pattern_key(slice->spec->seed, gpa_of(page), generation);
}

static bool is_written(const struct slice *slice, uint64_t slot)
{
    return slice->spec->write && !walk_is_readonly(&slice->walk, slot);
}

/* Tells from a bad page's first word what happened to it. */
static const char *diagnose(const struct slice *slice, const uint64_t *page, uint64_t found,
                            uint64_t generation)
{
    uint64_t oldest = generation - min_u64(generation, NEAR_GENERATIONS);

    if (!found)
        return "zero";
    for (uint64_t other = oldest; other <= generation + NEAR_GENERATIONS; other++) {
        if (found != pattern_word(key_of(slice, page, other), slice->first_word))
            continue;
        if (other == generation)
            return "torn";
        return other < generation ? "stale" : "future";
    }
    return "wrong";
}

static void report_bad(struct slice *slice, const uint64_t *page, uint64_t found,
                       uint64_t generation)
{
    if (__atomic_add_fetch(&slice->bad_pages, 1, __ATOMIC_RELAXED) <= MAX_REPORTED_PAGES)
        print("bad gpa=0x%lx kind=%s generation=%lu\n", gpa_of(page),
              diagnose(slice, page, found, generation), generation);
}

void slice_fill(const struct slice *slice)
{
    for (uint64_t i = 0; i < slice->walk.pages; i++) {
        uint64_t *page = page_at(slice, i);
        pattern_fill(page, slice->first_word, slice->end_word, key_of(slice, page, 0));
        platform_wrote(page, slice->spec->page_bytes);
    }
}

void slice_touch(struct slice *slice)
{
    uint64_t slot = walk_slot(&slice->walk, slice->pass, slice->position);
    uint64_t *page = page_at(slice, walk_hot_page(&slice->walk, slot));
    bool write = is_written(slice, slot);
    uint64_t generation = write ? slice->pass : 0;
    uint64_t key = key_of(slice, page, generation);
    uint64_t next_key = key_of(slice, page, generation + 1);
    uint64_t first = slice->first_word;

    /* An exchange makes the very first access a write, so the host sees one fault and not two. */
    uint64_t found =
        write ? __atomic_exchange_n(&page[first], pattern_word(next_key, first), __ATOMIC_RELAXED)
              : page[first];
    if (found != pattern_word(key, first) ||
        pattern_differs(page, first + 1, slice->touched_end_word, key))
        report_bad(slice, page, found, generation);
    if (write) {
        pattern_fill(page, first + 1, slice->touched_end_word, next_key);
        platform_wrote(page, slice->touched_end_word * sizeof(*page));
    }

    if (++slice->position == slice->walk.slots) {
        slice->position = 0;
        slice->pass++;
    }
    __atomic_store_n(&slice->touches, slice->touches + 1, __ATOMIC_RELAXED);
}

static void verify_page(struct slice *slice, const uint64_t *page, uint64_t generation)
{
    if (pattern_differs(page, slice->first_word, slice->touched_end_word,
                        key_of(slice, page, generation)) ||
        pattern_differs(page, slice->touched_end_word, slice->end_word, key_of(slice, page, 0)))
        report_bad(slice, page, page[slice->first_word], generation);
}

void slice_verify(struct slice *slice)
{
    const struct walk *walk = &slice->walk;

    for (uint64_t slot = 0; slot < walk->slots; slot++) {
        uint64_t hot = walk_hot_page(walk, slot);
        uint64_t generation = is_written(slice, slot) ? walk_visits(walk, slice->touches, slot) : 0;
        uint64_t end = walk_run_start(walk, slot + 1);

        for (uint64_t i = walk_run_start(walk, slot); i < end; i++)
            verify_page(slice, page_at(slice, i), i == hot ? generation : 0);
    }
}
