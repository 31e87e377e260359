/*
 * The ager's eviction and the real cold store, against threads that stand in for vCPUs and
 * devices.
 */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/unit/paging.h"
#include "tests/unit/unit.h"
#include "vmm/aging/backoff.h"
#include "vmm/aging/pages.h"
#include "vmm/aging/store.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

/* The kernel orders a guest's accesses, out of ThreadSanitizer's sight. */
#define AS_THE_GUEST __attribute__((no_sanitize("thread"), noinline))

#define PAGES       700 /* more than a huge page, and not whole words */
#define WRITERS     4
#define RACE_PAGES  48
#define RACE_ROUNDS 150

struct bench {
    struct guest_memory *memory;
    struct aging_method *method;
    struct aging_gauges gauges;
    int store_fd;
    size_t words; /* in a page */
    uint64_t versions[PAGES];
    atomic_bool finish;
    _Atomic unsigned wrong, fatals;
};

static void fatal(void *opaque, const struct vmm_error *error UNUSED)
{
    ((struct bench *)opaque)->fatals++;
}

static struct bench *bench_create_for(enum pager_backing backing, uint64_t limit_bytes,
                                      uint64_t reclaim_after_ms)
{
    struct memory_region region = {.size_bytes = PAGES * host_page_bytes()};
    struct pager_features has;
    struct vmm_error error;

    if (pager_probe(-1, &has, &error) || !has.write_protect || !has.poison) {
        print_message("needs userfaultfd with poison markers and write protection\n");
        skip();
    }
    struct bench *bench = calloc(1, sizeof(*bench));
    assert_non_null(bench);
    struct pager_config config = {.size_bytes = region.size_bytes,
                                  .backing = backing,
                                  .vcpus = 2,
                                  .device_fd = -1,
                                  .fatal = fatal,
                                  .opaque = bench};
    struct aging_settings settings = {.period_ms = 1000,
                                      .window_ms = 2000,
                                      .reclaim_after_ms = reclaim_after_ms,
                                      .gauges = &bench->gauges};

    bench->words = host_page_bytes() / sizeof(uint64_t);
    assert_ok(bench->store_fd = cold_store_open("/tmp", &error));
    assert_ok(memory_create(&config, &region, 1, &bench->memory, &error));
    assert_ok(page_aging_create(bench->memory, &settings,
                                &(struct cold_store_settings){bench->store_fd, limit_bytes},
                                &bench->method, &error));
    return bench;
}

static struct bench *bench_create(enum pager_backing backing, uint64_t limit_bytes)
{
    return bench_create_for(backing, limit_bytes, 2000);
}

static void bench_destroy(struct bench *bench)
{
    memory_destroy(bench->memory);
    bench->method->destroy(bench->method);
    close_fd(&bench->store_fd);
    free(bench);
}

/* From version to version a page is zeros, incompressible, then compressible. */
static uint64_t word_of(uint64_t page, uint64_t version, size_t index)
{
    uint64_t word = (page << 40 | version << 16 | (version % 3 == 1 ? index : 0)) + 1;

    word *= UINT64_C(0x9e3779b97f4a7c15);
    return version % 3 ? (word ^ word >> 29) * UINT64_C(0xbf58476d1ce4e5b9) : 0;
}

AS_THE_GUEST static bool holds(const struct bench *bench, const volatile uint64_t *data,
                               uint64_t page)
{
    for (size_t i = 0; i < bench->words; i++)
        if (data[i] != word_of(page, bench->versions[page], i))
            return false;
    return true;
}

static uint64_t *address_of(const struct bench *bench, uint64_t page)
{
    return (uint64_t *)bench->memory->layout.base + page * bench->words;
}

AS_THE_GUEST static void advance(struct bench *bench, uint64_t page)
{
    volatile uint64_t *data = address_of(bench, page);
    uint64_t version = ++bench->versions[page];

    for (size_t i = 0; i < bench->words; i++)
        data[i] = word_of(page, version, i);
}

static void advance_all(struct bench *bench)
{
    for (uint64_t page = 0; page < PAGES; page++)
        advance(bench, page);
}

static void assert_intact(struct bench *bench)
{
    for (uint64_t page = 0; page < PAGES; page++)
        assert_true(holds(bench, address_of(bench, page), page));
    assert_int_equal(bench->fatals, 0);
}

static struct pager_stats stats_of(const struct bench *bench)
{
    struct pager_stats stats;

    pager_get_stats(bench->memory->pager, &stats, NULL);
    return stats;
}

static int evict_all(struct bench *bench, struct vmm_error *err)
{
    uint64_t bytes;

    return bench->method->reclaim(bench->method, UINT64_MAX, &bytes, err);
}

struct writer {
    struct bench *bench;
    unsigned index;
    pthread_t thread;
};

/* Odd writers are devices, which hold what they touch and sometimes discard it like a balloon. */
static void *write_pages(void *opaque)
{
    struct writer *writer = opaque;
    struct bench *bench = writer->bench;
    size_t page_bytes = host_page_bytes();
    unsigned seed = writer->index;

    while (!bench->finish) {
        uint64_t page = (uint64_t)rand_r(&seed) % (RACE_PAGES / WRITERS) * WRITERS + writer->index;
        bool device = writer->index % 2;
        struct memory_span span = {0};

        if (device && rand_r(&seed) % 16 == 0) {
            bench->wrong += memory_discard(bench->memory, page * page_bytes, page_bytes) != 0;
            bench->versions[page] = align_up(bench->versions[page], 3);
        }
        if (device &&
            memory_acquire(bench->memory, page * page_bytes, page_bytes, MEMORY_WRITE, &span))
            bench->wrong++;
        bench->wrong += !holds(bench, address_of(bench, page), page);
        advance(bench, page);
        if (device)
            memory_release(bench->memory, &span);
        if (rand_r(&seed) % 64 == 0)
            usleep(1); /* so that on one CPU a wake-up lands inside an eviction */
    }
    return NULL;
}

static void race_eviction(enum pager_backing backing)
{
    struct bench *bench = bench_create(backing, 0);
    struct writer writers[WRITERS];
    struct vmm_error error;
    int ret = 0;

    for (unsigned i = 0; i < WRITERS; i++) {
        writers[i] = (struct writer){.bench = bench, .index = i};
        assert_int_equal(pthread_create(&writers[i].thread, NULL, write_pages, &writers[i]), 0);
    }
    for (unsigned round = 0; !ret && (round < RACE_ROUNDS || stats_of(bench).refaults < 1000);
         round++) {
        ret = bench->method->age(bench->method, &error);
        if (!ret)
            ret = evict_all(bench, &error);
    }
    bench->finish = true;
    for (unsigned i = 0; i < WRITERS; i++)
        pthread_join(writers[i].thread, NULL);
    assert_ok(ret);
    assert_int_equal(bench->wrong, 0);
    assert_intact(bench);
    bench_destroy(bench);
}

static void writes_that_race_eviction_survive(void **state UNUSED)
{
    race_eviction(PAGER_MEMFD);
    race_eviction(aged_anonymous_backing());
}

static void only_idle_pages_are_evicted(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 0);
    struct memory_span ring;
    struct vmm_error error;

    advance_all(bench);
    assert_int_equal(memory_acquire(bench->memory, host_page_bytes(), 8, MEMORY_WRITE, &ring), 0);
    for (unsigned pass = 0; pass < 3; pass++) {
        assert_int_equal(stats_of(bench).evicted_pages, 0);
        for (uint64_t page = 0; page < PAGES; page += 7)
            assert_true(holds(bench, address_of(bench, page), page));
        assert_ok(bench->method->age(bench->method, &error));
        assert_ok(bench->method->trim(bench->method, DEADLINE_NEVER, &error));
    }
    for (uint64_t page = 0; page < PAGES; page++)
        assert_int_equal(bitmap_test(bench->memory->heat.hot, page), page % 7 == 0);
    assert_int_equal(stats_of(bench).evicted_pages, PAGES - PAGES / 7 - 1);
    assert_int_equal(stats_of(bench).refaults, 0);
    memory_release(bench->memory, &ring);
    assert_intact(bench);
    bench_destroy(bench);
}

static void mending_does_not_undo_the_balloon(void **state UNUSED)
{
    struct bench *bench = bench_create_for(aged_anonymous_backing(), 0, 0);
    uint64_t page_bytes = host_page_bytes();
    struct vmm_error error;

    /* A hole keeps the block split until its pages are armed one by one. */
    advance_all(bench);
    assert_ok(memory_discard(bench->memory, 0, 200 * page_bytes));
    for (unsigned pass = 0; pass < 40; pass++) {
        for (uint64_t page = 0; page < 200 && pass == 10; page++)
            advance(bench, page);
        if (pass == 12)
            assert_ok(memory_discard(bench->memory, 0, 400 * page_bytes));
        for (uint64_t page = 400; page < PAGES; page += 50)
            assert_true(holds(bench, address_of(bench, page), page));
        assert_ok(bench->method->age(bench->method, &error));
    }
    assert_int_equal(pager_resident_bytes(bench->memory->pager), (PAGES - 400) * page_bytes);
    bench_destroy(bench);
}

static void zeros_are_dropped_and_the_rest_compressed(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 0);
    uint64_t page_bytes = host_page_bytes();
    const uint64_t stored_bytes[] = {page_bytes, page_bytes / 64, 0};
    struct vmm_error error;

    for (size_t i = 0; i < ARRAY_SIZE(stored_bytes); i++) {
        advance_all(bench);
        assert_ok(bench->method->age(bench->method, &error));
        assert_ok(evict_all(bench, &error));
        assert_int_equal(pager_resident_bytes(bench->memory->pager), 0);
        assert_int_equal(bench->gauges.cold_store_bytes, PAGES * stored_bytes[i]);
        assert_intact(bench);
    }
    bench_destroy(bench);
}

/* A raid is a reclaim that takes the working set, which here is every page. */
static void constant_reclaim_leaves_the_guest_most_of_its_time(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 0);
    uint64_t raid_ns = 0, refaults = 0, bytes;
    unsigned raids = 0, spared = 0;
    struct vmm_error error;

    advance_all(bench);
    assert_ok(bench->method->age(bench->method, &error));
    while (raids < 2 || !spared) {
        uint64_t start_ns = monotonic_ns(), since = stats_of(bench).refaults - refaults;

        assert_ok(page_aging_reclaim_sparingly(bench->method, UINT64_MAX, &bytes, &error));
        if (bytes) {
            assert_int_equal(bytes, PAGES * host_page_bytes());
            assert_true(since * BACKOFF_REFAULT_NS * 8 <= monotonic_ns() - raid_ns);
            raid_ns = start_ns;
            refaults += since;
            raids++;
        } else {
            assert_true(raids && since);
            spared++;
            usleep(10000);
        }
        for (uint64_t step = 0; step < PAGES; step++) {
            uint64_t page = step * 3 % PAGES;

            assert_true(holds(bench, address_of(bench, page), page));
        }
    }
    /* A memory limit cannot wait. */
    assert_ok(evict_all(bench, &error));
    assert_int_equal(pager_resident_bytes(bench->memory->pager), 0);
    bench_destroy(bench);
}

static void a_full_store_loses_nothing(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 200 * host_page_bytes());
    struct vmm_error error;

    advance_all(bench);
    assert_refused(evict_all(bench, &error), "the cold store is full");
    assert_in_range(stats_of(bench).evicted_pages, 100, 200);
    assert_intact(bench);
    advance_all(bench);
    assert_ok(bench->method->age(bench->method, &error));
    assert_ok(evict_all(bench, &error));
    assert_intact(bench);
    bench_destroy(bench);
}

/* A limit on the file's size makes a write fail part of the way through, as a full disk does. */
static void a_full_disk_loses_nothing(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 0);
    struct rlimit before, limit;
    struct vmm_error error;

    advance_all(bench);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
    limit = (struct rlimit){100 * host_page_bytes() + 1000, before.rlim_max};
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
    int ret = evict_all(bench, &error);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
    assert_refused(ret, "make room in its folder");
    assert_in_range(stats_of(bench).evicted_pages, 1, 100);
    assert_intact(bench);
    bench_destroy(bench);
}

static bool disk_fails;

/* Replaces the C library's. */
int fdatasync(int fd)
{
    errno = EIO;
    return disk_fails ? -1 : fsync(fd);
}

static void a_failing_disk_gets_every_page_fetched_back(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 0);
    struct vmm_error error;

    advance_all(bench);
    disk_fails = true;
    int ret = evict_all(bench, &error);
    disk_fails = false;
    assert_refused(ret, "cannot write the cold store to its disk");
    assert_int_equal(stats_of(bench).evicted_pages, 0);
    assert_refused(evict_all(bench, &error), "cannot write the cold store to its disk");
    assert_int_equal(ftruncate(bench->store_fd, 0), 0);
    assert_intact(bench);
    bench_destroy(bench);
}

static void a_damaged_store_is_never_believed(void **state UNUSED)
{
    struct bench *bench = bench_create(PAGER_MEMFD, 0);
    uint64_t *copy = malloc(host_page_bytes());
    struct vmm_error error;

    advance_all(bench);
    assert_ok(evict_all(bench, &error));
    assert_int_equal(pwrite(bench->store_fd, "damage", 6, (off_t)(3 * host_page_bytes())), 6);
    assert_ok(walk_copy(bench->memory->pager, 2, 1, copy, &error));
    assert_true(holds(bench, copy, 2));
    assert_int_equal(stats_of(bench).evicted_pages, PAGES);
    /* A job fails alone, and only the guest's own need of the page ends the guest. */
    assert_refused(walk_copy(bench->memory->pager, 3, 1, copy, &error), "page 3 is damaged");
    assert_int_equal(bench->fatals, 0);
    assert_true(pager_hold(bench->memory->pager, 3, 1) < 0);
    assert_int_equal(bench->fatals, 1);
    free(copy);
    bench_destroy(bench);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(writes_that_race_eviction_survive),
        cmocka_unit_test(only_idle_pages_are_evicted),
        cmocka_unit_test(mending_does_not_undo_the_balloon),
        cmocka_unit_test(zeros_are_dropped_and_the_rest_compressed),
        cmocka_unit_test(constant_reclaim_leaves_the_guest_most_of_its_time),
        cmocka_unit_test(a_full_store_loses_nothing),
        cmocka_unit_test(a_full_disk_loses_nothing),
        cmocka_unit_test(a_failing_disk_gets_every_page_fetched_back),
        cmocka_unit_test(a_damaged_store_is_never_believed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
