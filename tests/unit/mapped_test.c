/* A mapped file that is aged, evicted and captured while a thread writes to it. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/paging.h"
#include "tests/unit/unit.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"
#include "vmm/base/util.h"

#define HANG_S         120
#define LEAST_REFAULTS 200

static struct {
    struct rig *rig;
    pthread_mutex_t running; /* held for each of the vCPU's steps */
    atomic_bool wanted, done;
    uint64_t *heads;
    unsigned wrong;
} the = {.running = PTHREAD_MUTEX_INITIALIZER};

static int hold_vcpus(void *opaque UNUSED, bool hold, struct vmm_error *err UNUSED)
{
    the.wanted = hold;
    return hold ? pthread_mutex_lock(&the.running) : pthread_mutex_unlock(&the.running);
}

static struct rig *map_rig(void)
{
    struct rig *rig =
        rig_create((struct pager_config){.backing = PAGER_FILE_WATCHED, .hold_vcpus = hold_vcpus});
    size_t page_bytes = rig->layout.page_bytes;
    int file = memfd_create("memory", MFD_CLOEXEC);
    uint64_t *words = malloc(page_bytes);
    struct vmm_error error;

    for (uint64_t page = 0; page < rig->layout.pages; page++) {
        for (size_t i = 0; i < page_bytes / sizeof(*words); i++)
            words[i] = page + 1;
        assert_ok(write_all(file, words, page_bytes));
    }
    assert_ok(pager_map_file(rig->pager, file, 0, NULL, &error));
    close(file);
    free(words);
    return rig;
}

static struct pager_stats stats_of(const struct rig *rig)
{
    struct pager_stats stats;

    pager_get_stats(rig->pager, &stats, NULL);
    return stats;
}

static void only_written_units_are_stored_and_the_rest_is_shared_again(void **state UNUSED)
{
    struct rig *rig = map_rig();
    uint64_t pages = rig->layout.pages, unit = rig->layout.unit_pages, evicted, entry;
    uint64_t *accessed = bitmap_new(pages);
    FILE *pagemap = fopen("/proc/self/pagemap", "re");
    struct vmm_error error;

    assert_int_equal(rig_peek(rig, unit, 0), unit + 1);
    rig_poke(rig, 3, 0);
    assert_ok(pager_watch_scan(rig->pager, 0, pages, accessed, &error));
    assert_int_equal(bitmap_count(accessed, 0, pages), 2 * unit);
    assert_ok(rig_evict(rig, 0, pages, &evicted));
    assert_int_equal(evicted, 0);

    assert_ok(pager_watch_arm(rig->pager, 0, pages, &error));
    assert_ok(rig_evict(rig, 0, pages, &evicted));
    assert_int_equal(stats_of(rig).evicted_pages, unit);
    assert_int_equal(pager_resident_bytes(rig->pager), 0);
    assert_true(rig_page_is(rig, rig->layout.base + 3 * rig->layout.page_bytes, 0, 4));
    for (uint64_t page = 0; page < unit; page++) {
        assert_ok(pread_exact(fileno(pagemap), &entry, 8,
                              ((uintptr_t)rig->layout.base / rig->layout.page_bytes + page) * 8));
        assert_int_equal(entry >> 61 & 1, page != 3); /* a page of the file */
    }
    fclose(pagemap);
    free(accessed);
    rig_destroy(rig);
}

static void vcpu_main(void *opaque UNUSED)
{
    unsigned short seed[3] = {1, 2, 3};

    while (!the.done) {
        uint64_t page = (uint64_t)nrand48(seed) % the.rig->layout.pages;

        while (the.wanted)
            usleep(10);
        pthread_mutex_lock(&the.running);
        the.wrong += !rig_page_is(the.rig, the.rig->layout.base + page * the.rig->layout.page_bytes,
                                  the.heads[page], page + 1);
        if (page % 3 == 0)
            rig_poke(the.rig, page, ++the.heads[page]);
        pthread_mutex_unlock(&the.running);
    }
}

static void no_write_is_lost_and_each_capture_is_of_one_instant(void **state UNUSED)
{
    struct rig *rig = the.rig = map_rig();
    uint64_t pages = rig->layout.pages, huge = rig->layout.huge_pages, evicted;
    uint64_t *instant = calloc(pages, sizeof(*instant));
    struct thread vcpu = {0};
    struct vmm_error error;

    the.heads = calloc(pages, sizeof(*the.heads));
    for (uint64_t page = 0; page < pages; page++)
        the.heads[page] = page + 1;
    assert_ok(thread_start(&vcpu, NULL, THREAD_VCPU, "vcpu", vcpu_main, NULL, &error));
    while (stats_of(rig).refaults < LEAST_REFAULTS) {
        hold_vcpus(NULL, true, NULL);
        memcpy(instant, the.heads, pages * sizeof(*instant));
        assert_ok(pager_capture_begin(rig->pager, NULL, &rig->sink, &error));
        hold_vcpus(NULL, false, NULL);
        for (uint64_t first = 0; first < pages; first += huge) {
            assert_ok(pager_watch_arm(rig->pager, 0, pages, &error));
            assert_ok(rig_evict(rig, 0, pages, &evicted));
            assert_ok(rig_flush(rig, first, 1, &error));
        }
        assert_ok(pager_capture_end(rig->pager, &error));
        for (uint64_t page = 0; page < pages; page++) {
            assert_int_equal(atomic_exchange(&rig->captures[page], 0), 1);
            assert_true(rig_page_is(rig, rig->captured + page * rig->layout.page_bytes,
                                    instant[page], page + 1));
        }
    }
    the.done = true;
    thread_join(&vcpu);
    assert_int_equal(the.wrong, 0);
    free(instant);
    free(the.heads);
    rig_destroy(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_written_units_are_stored_and_the_rest_is_shared_again),
        cmocka_unit_test(no_write_is_lost_and_each_capture_is_of_one_instant),
    };

    alarm(HANG_S);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
