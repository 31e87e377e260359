/* The ager's decisions, against a simulated guest: which pages are hot, and when to back off. */
#include <stdlib.h>

#include "tests/unit/unit.h"
#include "vmm/aging/ages.h"
#include "vmm/aging/backoff.h"
#include "vmm/aging/mglru.h"
#include "vmm/aging/need.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define WORDS  1024
#define PAGES  ((uint64_t)WORDS * AGES_WORD_PAGES)
#define WINDOW 4

struct model {
    struct ages ages;
    uint64_t used[WORDS]; /* in every period */
    uint64_t armed[WORDS], hot[WORDS];
    unsigned seed;
};

static void use_pages(struct model *model, unsigned percent, bool used)
{
    for (uint64_t page = 0; page < PAGES; page++)
        if ((unsigned)rand_r(&model->seed) % 100 < percent)
            (used ? bitmap_set : bitmap_clear)(model->used, page, 1);
}

/* Returns the faults that the guest took. No page in use may ever look idle. */
static uint64_t run_passes(struct model *model, unsigned passes)
{
    uint64_t faults = 0;

    while (passes--) {
        ages_begin(&model->ages);
        for (uint64_t word = 0; word < WORDS; word++) {
            faults += (uint64_t)__builtin_popcountll(model->armed[word] & model->used[word]);
            model->armed[word] &= ~model->used[word];

            uint64_t chosen = ages_observe(&model->ages, word, ~model->armed[word]);
            ages_armed(&model->ages, word, chosen);
            model->armed[word] |= chosen;
        }
        ages_end(&model->ages, 1);
        for (uint64_t word = 0; word < WORDS; word++) {
            assert_int_equal(ages_idle(&model->ages, word, 1) & model->used[word], 0);
            assert_int_equal(model->used[word] & ~model->hot[word], 0);
        }
    }
    return faults;
}

static void assert_working_set(const struct model *model, unsigned error_percent)
{
    uint64_t used = bitmap_count(model->used, 0, PAGES);

    assert_in_range(bitmap_count(model->hot, 0, PAGES), used, used + used * error_percent / 100);
}

static void the_working_set_is_followed_at_little_cost(void **state UNUSED)
{
    for (unsigned seed = 1; seed <= 5; seed++) {
        struct model *model = calloc(1, sizeof(*model));
        struct vmm_error error;

        assert_non_null(model);
        model->seed = seed;
        assert_ok(ages_init(&model->ages, PAGES, NS_PER_SEC, WINDOW, model->hot, &error));
        use_pages(model, 10 * seed, true);
        run_passes(model, WINDOW + 2);
        assert_working_set(model, 0);
        assert_in_range(run_passes(model, 50) * AGES_FAULT_NS, 1, 50 * NS_PER_SEC / 200);

        use_pages(model, 10, false);
        run_passes(model, 6 * WINDOW);
        assert_working_set(model, 5);
        use_pages(model, 10, true);
        run_passes(model, 1);
        assert_working_set(model, 5);
        ages_free(&model->ages);
        free(model);
    }
}

static void pages_age_only_as_the_guest_progresses(void **state UNUSED)
{
    struct vmm_error error;
    struct ages ages;
    uint64_t hot = 0;
    unsigned passes = 0;

    assert_ok(ages_init(&ages, AGES_WORD_PAGES, NS_PER_SEC, WINDOW, &hot, &error));
    for (; !ages_idle(&ages, 0, WINDOW); passes++) {
        ages_begin(&ages);
        ages_armed(&ages, 0, ages_observe(&ages, 0, passes ? 0 : UINT64_MAX));
        ages_end(&ages, 1.0 / 8);
        assert_int_equal(ages_idle(&ages, 0, WINDOW), ~hot);
    }
    assert_int_equal(passes, 8 * WINDOW + 1);
    ages_free(&ages);
}

static void backing_off_follows_refaults(void **state UNUSED)
{
    const struct aging_settings settings = {.period_ms = 1000, .reclaim_after_ms = 4000};
    struct backoff backoff = {0};
    uint64_t refaults = 0;

    for (unsigned pass = 0; pass < 100; pass++)
        backoff_update(&backoff, refaults += 50, &settings);
    assert_int_equal(backoff.level, 0);
    assert_false(backoff.busy);
    for (unsigned pass = 0; pass < 1000; pass++)
        backoff_update(&backoff, refaults += 500, &settings);
    assert_int_equal(backoff.level, 5);
    assert_true(backoff.busy);
    backoff_update(&backoff, refaults, &settings);
    assert_false(backoff.busy);
    for (unsigned pass = 0; pass < 3000; pass++)
        backoff_update(&backoff, refaults, &settings);
    assert_int_equal(backoff.level, 0);
}

static int percent_of_pressure(uint64_t total, uint64_t free, uint64_t available, double stall)
{
    return (int)(need_judge(&(struct supply){total, free, available, stall}).pressure * 100 + 0.5);
}

static void pressure_follows_what_is_left_and_stalls(void **state UNUSED)
{
    assert_int_equal(percent_of_pressure(64 * GIB, GIB, 9 * GIB, 0), 0);
    assert_int_equal(percent_of_pressure(64 * GIB, GIB, 5 * GIB, 0), 50);
    assert_int_equal(percent_of_pressure(64 * GIB, GIB, 2 * GIB, 0), 100);
    assert_int_equal(percent_of_pressure(1024 * GIB, GIB, 17 * GIB, 0), 0);
    /* The page cache is thrashing; or someone else is at a limit, with plenty free. */
    assert_int_equal(percent_of_pressure(64 * GIB, GIB, 20 * GIB, 0.2), 25);
    assert_int_equal(percent_of_pressure(64 * GIB, 20 * GIB, 20 * GIB, 0.2), 0);
}

static void generations_are_read_for_every_node(void **state UNUSED)
{
    char listing[] = "memcg     1 /\n node     0\n          3        900         70         80\n"
                     "memcg    12 /a b/libvmm-7\n"
                     " node     0\n          5       2000         11         99\n"
                     "          6       1000         22         99\n"
                     " node     2\n          9          5         33         99\n"
                     "memcg    13 /c/libvmm-7\n node     0\n          1          1          1  1\n";
    struct mglru_view view;

    assert_true(mglru_parse(listing, "/a b/libvmm-7", &view));
    assert_int_equal(view.cgroup_id, 12);
    assert_int_equal(view.node_count, 2);
    assert_int_equal(view.nodes[0].youngest, 6);
    assert_int_equal(view.nodes[0].pages[0], 22);
    assert_int_equal(view.nodes[0].pages[1], 11);
    assert_int_equal(view.nodes[1].id, 2);
    assert_int_equal(view.nodes[1].generations, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_working_set_is_followed_at_little_cost),
        cmocka_unit_test(pages_age_only_as_the_guest_progresses),
        cmocka_unit_test(backing_off_follows_refaults),
        cmocka_unit_test(pressure_follows_what_is_left_and_stalls),
        cmocka_unit_test(generations_are_read_for_every_node),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
