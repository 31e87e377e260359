/* Where the monitor's own words go in a kernel's command line. */
#include <stdlib.h>

#include "tests/unit/unit.h"
#include "vmm/common/cmdline.h"

static void words_land_among_the_kernels_arguments(void **state UNUSED)
{
    static const char *const cases[][2] = {
        {"", "X"},
        {"a b", "a b X"},
        {"a -- b -- c", "a X -- b -- c"},
        {"-- b", "X -- b"},
        {"a --", "a X --"},
        {"a\t--\nb", "a\tX --\nb"},
        {"a \"--\" b", "a X \"--\" b"},
        {"a --b --=c d--", "a --b --=c d-- X"},
        {"job=\"a -- b\"", "job=\"a -- b\" X"},
        {"\"job=a -- b\" -- c", "\"job=a -- b\" X -- c"},
        {"a job=\"b -- c", "a X job=\"b -- c"},
    };

    for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
        char *with = cmdline_insert(cases[i][0], "X"), *without = cmdline_insert(cases[i][0], "");

        assert_string_equal(with, cases[i][1]);
        assert_string_equal(without, cases[i][0]);
        free(with);
        free(without);
    }
}

static void only_the_kernels_whole_words_count(void **state UNUSED)
{
    assert_true(cmdline_has("a\tb -- c", "b"));
    assert_false(cmdline_has("ab b=1 c=\"x b y\" -- b", "b"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(words_land_among_the_kernels_arguments),
        cmocka_unit_test(only_the_kernels_whole_words_count),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
