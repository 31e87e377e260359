/* The table of what each backing can do: the choices made from it, and the manual's copy. */
#include <stdio.h>

#include "tests/unit/unit.h"
#include "uffd/backing.h"
#include "vmm/base/file.h"

static void the_manual_has_the_table(void **state UNUSED)
{
    static char manual[64 * KIB];

    assert_int_equal(read_text_file(FIXTURES "/../../docs/memory.md", manual, sizeof(manual)), 0);
    for (int i = -1; i < PAGER_BACKINGS; i++) {
        char row[512];
        int length =
            snprintf(row, sizeof(row), "\n| %s |", i < 0 ? "It can" : backing_kinds[i].name);

        for (unsigned ability = 1; ability < 1 << ABILITIES; ability <<= 1)
            length += snprintf(row + length, sizeof(row) - (size_t)length, " %s |",
                               i < 0                                  ? ability_verb(ability)
                               : backing_kinds[i].abilities & ability ? "yes"
                                                                      : "-");
        if (!strstr(manual, row))
            fail_msg("docs/memory.md lacks this row:%s", row);
    }
}

static void a_backing_has_the_operations_for_its_abilities(void **state UNUSED)
{
    for (const struct backing_kind *kind = backing_kinds; kind < backing_kinds + PAGER_BACKINGS;
         kind++) {
        const struct backing *ops = kind->ops;

        assert_true(ops->drop && ops->read && ops->resident_bytes);
        assert_int_equal(ops->protect && ops->lend,
                         !!(kind->abilities & (CAN_CAPTURE | CAN_EVICT)));
        assert_int_equal(ops->arm && ops->find_accessed, !!(kind->abilities & CAN_WATCH));
        assert_int_equal(!!ops->map_file, !!(kind->abilities & CAN_MAP));
    }
}

static void every_choice_fits_and_no_refusal_blames_what_was_not_asked_for(void **state UNUSED)
{
    for (unsigned i = 0; i < 16U << ABILITIES; i++) {
        struct pager_features host = {
            .minor = true, .poison = true, .write_protect = i & 1, .move = i & 2, .rwp = i & 2};
        enum vmm_backend backend = i >> 2 & 3;
        unsigned needs = i >> 4;
        enum pager_backing chosen;
        struct vmm_error error;

        if (!backing_choose(backend, needs, &host, &chosen, &error)) {
            assert_ok(backing_check(chosen, needs, &host, &error));
            assert_true(!backend || backing_kinds[chosen].backend == backend);
            continue;
        }
        assert_non_null(strstr(error.message, "; "));
        if (!backend && !(needs & CAN_PREFILL))
            assert_null(strstr(error.message, "backend"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_manual_has_the_table),
        cmocka_unit_test(a_backing_has_the_operations_for_its_abilities),
        cmocka_unit_test(every_choice_fits_and_no_refusal_blames_what_was_not_asked_for),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
