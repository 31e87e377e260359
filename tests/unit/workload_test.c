/* The parts of the bare-metal guest that are plain arithmetic and parsing. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <lz4.h>

#include "guest/builtin.h"
#include "guest/workload/spec.h"
#include "guest/workload/stalls.h"
#include "guest/workload/walk.h"
#include "vmm/base/error.h"
#include "vmm/base/util.h"

#define MAX_SLOTS 1100

static void visits_follow_from_the_number_of_touches(void **state)
{
    (void)state;
    static const uint64_t sizes[] = {1, 2, 3, 7, 64, 65, 1000, 1025};

    for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
        struct walk walk = {.pages = 4096, .slots = sizes[i / 2], .seed = i, .random = i % 2};
        uint64_t visits[MAX_SLOTS] = {0};

        for (uint64_t touches = 0; touches < 3 * walk.slots; touches++) {
            uint64_t pass = touches / walk.slots;
            uint64_t slot = walk_slot(&walk, pass, touches % walk.slots);

            assert_in_range(slot, 0, walk.slots - 1);
            assert_int_equal(visits[slot]++, pass);
            for (uint64_t other = touches % 13; other < walk.slots; other += 13)
                assert_int_equal(walk_visits(&walk, touches + 1, other), visits[other]);
        }
    }
}

/* A prefetcher must not be able to guess the next page from the last. */
static void random_order_has_no_locality(void **state)
{
    (void)state;
    struct walk walk = {.pages = 32768, .slots = 32768, .random = true};
    unsigned neighbours = 0;

    for (uint64_t i = 1; i < walk.slots; i++)
        neighbours += walk_slot(&walk, 0, i) / 512 == walk_slot(&walk, 0, i - 1) / 512;
    assert_in_range(neighbours, 32768 / 64 * 3 / 4, 32768 / 64 * 5 / 4);
}

static void hot_and_read_only_sets_have_their_exact_size(void **state)
{
    (void)state;
    struct walk walk = {.pages = 10007, .slots = 1000, .readonly_slots = 333};
    uint64_t readonly = 0;

    for (uint64_t slot = 0; slot < walk.slots; slot++) {
        assert_in_range(walk_hot_page(&walk, slot), walk_run_start(&walk, slot),
                        walk_run_start(&walk, slot + 1) - 1);
        readonly += walk_is_readonly(&walk, slot);
    }
    assert_int_equal(walk_run_start(&walk, walk.slots), walk.pages);
    assert_int_equal(readonly, walk.readonly_slots);
}

static void pages_do_not_compress(void **state)
{
    (void)state;
    static uint64_t pages[16][512];
    static char packed[2 * sizeof(pages)];

    for (uint64_t i = 0; i < ARRAY_SIZE(pages); i++)
        pattern_fill(pages[i], 0, 512, pattern_key(0, i / 2 * 4096, i % 2));
    assert_true(LZ4_compress_default((char *)pages, packed, sizeof(pages), sizeof(packed)) >=
                (int)sizeof(pages));
}

static void percentiles_are_at_most_a_sixteenth_high(void **state)
{
    (void)state;
    static struct stalls one;
    static struct stalls all;

    assert_int_equal(stalls_percentile(&all, 500), 0);
    for (uint64_t i = 1; i <= 100000; i++)
        stalls_record(&one, i);
    stalls_drain(&all, &one);
    assert_int_equal(one.count, 0);
    assert_in_range(stalls_percentile(&all, 500), 50000, 50000 * 17 / 16);
    assert_in_range(stalls_percentile(&all, 999), 99900, 100000);
    stalls_record(&all, UINT64_MAX);
    assert_int_equal(stalls_percentile(&all, 1000), UINT64_MAX);
}

static void command_lines_are_parsed(void **state)
{
    (void)state;
    struct spec spec;
    struct spec_error error;

    assert_true(spec_parse("memory,size=1.5GiB,hot=64mb,rest=20ms,access=read x=y cpus=255 quiet",
                           &spec, &error));
    assert_int_equal(spec.workload, SPEC_MEMORY);
    assert_int_equal(spec.size_bytes, 1536 * MIB);
    assert_int_equal(spec.hot_bytes, 64 * MIB);
    assert_int_equal(spec.rest_ns, 20 * NS_PER_MS);
    assert_int_equal(spec.write, 0);
    assert_int_equal(spec.cpus, 255);
    assert_false(spec_parse("idle cpus=256", &spec, &error));
}

static void mistakes_are_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "the workloads are: hello idle echo memory"},
        {"memroy", "unknown workload 'memroy'"},
        {"memory,sise=1M", "no key 'sise'; its keys are: size base"},
        {"idle,size=1M", "its keys are: tick"},
        {"memory,pattern=zigzag", "use sequential or random"},
        {"memory,size=", "a size such as"},
        {"memory,size=99999999999999999999G", "a size such as"},
        {"memory,size=64", "whole pages"},
        {"memory,rest=5", "a duration such as"},
        {"memory,passes=1.5", "a whole number"},
        {"memory,size=1M,hot=2M", "hot must not exceed"},
        {"memory, size=1M", "without spaces"},
        {"\033[2J", "'?[2J'"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct vmm_error err;

        assert_int_equal(builtin_check(cases[i][0], &err), -EINVAL);
        if (!strstr(err.message, cases[i][1]))
            fail_msg("%s: %s", cases[i][0], err.message);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(visits_follow_from_the_number_of_touches),
        cmocka_unit_test(random_order_has_no_locality),
        cmocka_unit_test(hot_and_read_only_sets_have_their_exact_size),
        cmocka_unit_test(pages_do_not_compress),
        cmocka_unit_test(percentiles_are_at_most_a_sixteenth_high),
        cmocka_unit_test(command_lines_are_parsed),
        cmocka_unit_test(mistakes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
