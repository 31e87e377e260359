#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/abi.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"
#include "vmm/base/histogram.h"
#include "vmm/base/log.h"
#include "vmm/base/thread.h"
#include "vmm/base/util.h"

static void bitmaps_match_an_array_of_flags(UNUSED void **state)
{
    enum {
        BITS = 300
    };
    uint64_t *map = bitmap_new(BITS);
    bool flags[BITS] = {0};
    unsigned seed = 1;

    for (int round = 0; round < 5000; round++) {
        uint64_t first = rand_r(&seed) % BITS, count = rand_r(&seed) % (BITS - first + 1);
        uint64_t from = rand_r(&seed) % BITS, end = from + rand_r(&seed) % (BITS - from + 1);
        uint64_t set = 0, next = end, run = 0;
        bool value = rand_r(&seed) % 2;

        (value ? bitmap_set : bitmap_clear)(map, first, count);
        memset(flags + first, value, count);
        for (uint64_t bit = end; bit-- > from;) {
            set += flags[bit];
            next = flags[bit] ? bit : next;
        }
        while (next + run < end && flags[next + run])
            run++;
        assert_int_equal(bitmap_count(map, from, end), set);
        assert_int_equal(bitmap_next_run(map, &from, end), run);
        assert_int_equal(from, next);
    }
    free(map);
}

static void percentiles_are_within_four_percent(UNUSED void **state)
{
    static struct histogram histogram;

    assert_int_equal(histogram_percentile(&histogram, 50), 0);
    for (uint64_t value = 1; value <= 100000; value++)
        histogram_add(&histogram, value);
    assert_in_range(histogram_percentile(&histogram, 50), 48000, 52000);
    assert_in_range(histogram_percentile(&histogram, 99), 95000, 103000);
    histogram_add(&histogram, UINT64_MAX);
    assert_int_equal(histogram_count(&histogram), 100001);
}

static void sizes_are_read_as_people_write_them(UNUSED void **state)
{
    static const char *const same[] = {"512M", "512m", "512MiB", "512MB", "0.5G", "512 mb", "512"};
    static const char *const bad[] = {"", "M", "-1M", "1X", "1.2.3G", "1e3M", "0x10", "1MiBs"};
    struct vmm_error error;
    uint64_t value;

    for (size_t i = 0; i < ARRAY_SIZE(same); i++) {
        assert_ok(vmm_parse_size(same[i], MIB, &value, &error));
        assert_int_equal(value, 512 * MIB);
    }
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        assert_refused(vmm_parse_size(bad[i], MIB, &value, &error), "not a size");
    assert_refused(vmm_parse_size("512", 0, &value, &error), "needs a unit");
    assert_refused(vmm_parse_size("99999999999T", 0, &value, &error), "too large");

    assert_ok(vmm_parse_duration("1.5s", &value, &error));
    assert_int_equal(value, 1500);
    assert_ok(vmm_parse_duration("5m", &value, &error));
    assert_int_equal(value, 300000);
    assert_refused(vmm_parse_duration("30", &value, &error), "not a duration");
}

static void an_error_is_one_line_and_keeps_its_cause(UNUSED void **state)
{
    struct vmm_error error;
    char path[2000];

    assert_int_equal(error_set(&error, EINVAL, "bad %s", "a\nb\033[2J\xc2\x9b"), -EINVAL);
    error_prefix(&error, "disk %d", 1);
    assert_string_equal(error.message, "disk 1: bad a?b?[2J??");

    memset(path, 'x', sizeof(path) - 1);
    path[sizeof(path) - 1] = '\0';
    assert_refused(error_code(&error, ENOENT, "cannot open %s", path), ": No such file");
}

static void a_flood_of_log_lines_is_cut(UNUSED void **state)
{
    struct log_limit limit = {0};
    int allowed = 0;

    for (int i = 0; i < 1000; i++)
        allowed += log_allowed(&limit);
    assert_in_range(allowed, 10, 20); /* the loop may straddle two windows */
}

static struct {
    char path[64];
    struct thread thread;
    atomic_bool begun, ended;
    int result;
} rival;

static void listen_too(UNUSED void *opaque)
{
    rival.result = unix_listen(rival.path, NULL);
    rival.ended = true;
}

/* The linker takes this before the C library's. A socket that is only bound looks stale. */
int listen(int fd, int backlog)
{
    if (!atomic_exchange(&rival.begun, true) &&
        !thread_start(&rival.thread, NULL, THREAD_CONTROL, "rival", listen_too, NULL, NULL))
        for (int ms = 0; ms < 50 && !rival.ended; ms++)
            usleep(1000);
    return (int)syscall(SYS_listen, fd, backlog);
}

static void of_two_that_take_one_socket_path_only_one_has_it(UNUSED void **state)
{
    char folder[] = "/tmp/vmm-base-XXXXXX";
    struct vmm_error error;
    int fd;

    snprintf(rival.path, sizeof(rival.path), "%s/socket", mkdtemp(folder));
    assert_ok(fd = unix_listen(rival.path, &error));
    assert_true(rival.thread.started);
    thread_join(&rival.thread);
    assert_int_equal(rival.result, -EADDRINUSE);
    close(fd);
    unlink(rival.path);
    rmdir(folder);
}

static void structs_of_other_versions_are_understood(UNUSED void **state)
{
    struct {
        size_t size, a;
    } older = {sizeof(older), 1};
    struct {
        size_t size, a, b;
    } ours;
    struct {
        size_t size, a, b, c;
    } newer = {sizeof(newer), 1, 2, 0};
    struct vmm_error error;

    assert_ok(abi_import(&ours, &older, &error));
    assert_true(ours.size == sizeof(ours) && ours.a == 1 && ours.b == 0);
    assert_ok(abi_import(&ours, &newer, &error));
    newer.c = 3;
    assert_refused(abi_import(&ours, &newer, &error), "newer libvmm");

    ours.a = 7;
    ours.b = 8;
    assert_ok(abi_export(&older, &ours, &error));
    assert_true(older.size == sizeof(older) && older.a == 7);
    assert_ok(abi_export(&newer, &ours, &error));
    assert_true(newer.b == 8 && newer.c == 0);
    older.size = 0;
    assert_refused(abi_import(&ours, &older, &error), "sizeof");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bitmaps_match_an_array_of_flags),
        cmocka_unit_test(percentiles_are_within_four_percent),
        cmocka_unit_test(sizes_are_read_as_people_write_them),
        cmocka_unit_test(an_error_is_one_line_and_keeps_its_cause),
        cmocka_unit_test(a_flood_of_log_lines_is_cut),
        cmocka_unit_test(of_two_that_take_one_socket_path_only_one_has_it),
        cmocka_unit_test(structs_of_other_versions_are_understood),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
