/* The pager's promises, one at a time, with plain threads. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/paging.h"
#include "tests/unit/unit.h"
#include "uffd/kernel.h"
#include "vmm/aging/wake.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define HANG_S 300

static const struct pager_config arrangements[] = {
    {.backing = PAGER_ANON_THP},
    {.backing = PAGER_MEMFD, .queues = 1, .readers = 2},
    {.backing = PAGER_ANON, .exits = true},
};

struct toucher {
    struct rig *rig;
    unsigned vcpu;
    uint64_t page, word;
    bool served;
    struct thread thread;
};

static void touch_main(void *opaque)
{
    struct toucher *toucher = opaque;

    toucher->served = rig_fault(toucher->rig, toucher->vcpu, toucher->page, false);
    if (toucher->served)
        toucher->word = rig_peek(toucher->rig, toucher->page, 1);
}

static void start_touch(struct toucher *toucher, struct rig *rig, unsigned vcpu, uint64_t page)
{
    struct vmm_error error;

    *toucher = (struct toucher){.rig = rig, .vcpu = vcpu, .page = page};
    assert_ok(
        thread_start(&toucher->thread, NULL, THREAD_VCPU, "vcpu", touch_main, toucher, &error));
}

static void touch(struct rig *rig, uint64_t page)
{
    assert_true(rig_fault(rig, 0, page, true));
    assert_int_equal(rig_peek(rig, page, 1), rig_word(rig, page));
}

static struct pager_stats stats_of(struct rig *rig)
{
    struct pager_stats stats;

    pager_get_stats(rig->pager, &stats, NULL);
    return stats;
}

static struct rig *attached(struct pager_config config)
{
    struct rig *rig = rig_create(config);

    rig_attach(rig, false);
    return rig;
}

static void a_lost_source_fails_every_waiter_and_gives_no_zeros(void **state UNUSED)
{
    for (size_t i = 0; i < 2 * ARRAY_SIZE(arrangements); i++) {
        struct rig *rig = attached(arrangements[i / 2]);
        struct toucher touchers[RIG_VCPUS];
        struct page_stage stage;
        bool shut_down = i % 2;

        touch(rig, 1);
        rig->stalled = true;
        for (unsigned vcpu = 0; vcpu < RIG_VCPUS; vcpu++)
            start_touch(&touchers[vcpu], rig, vcpu, 100 + vcpu / 2 * 50);
        while (!rig->stalls)
            usleep(200);
        if (shut_down) {
            pager_shutdown(rig->pager);
        } else {
            rig->broken = true;
            rig->stalled = false;
        }
        for (unsigned vcpu = 0; vcpu < RIG_VCPUS; vcpu++) {
            thread_join(&touchers[vcpu].thread);
            assert_false(touchers[vcpu].served);
        }
        assert_true(pager_hold(rig->pager, 300, 1) < 0);
        assert_int_equal(pager_stage_create(rig->pager, &rig->source, &stage, NULL), 0);
        assert_true(rig_install(rig, &stage, 300, 1) < 0);
        pager_stage_destroy(rig->pager, &stage);
        touch(rig, 1);
        rig_destroy(rig);
    }
}

static void one_discard_races_one_fault_and_then_all_is_silent(void **state UNUSED)
{
    for (size_t i = 0; i < ARRAY_SIZE(arrangements); i++) {
        struct rig *rig = attached(arrangements[i]);

        for (uint64_t page = 0; page < 100; page += 2) {
            struct toucher toucher;

            start_touch(&toucher, rig, 0, page);
            usleep(page % 8 * 10);
            assert_int_equal(pager_discard(rig->pager, page, 1), 0);
            thread_join(&toucher.thread);
            assert_true(toucher.served);
            assert_true(!toucher.word || toucher.word == rig_word(rig, page));
            assert_int_equal(rig_peek(rig, page, 1), 0);
        }
        rig_destroy(rig);
    }
}

static void a_refused_userfaultfd_names_the_remedy(void **state UNUSED)
{
    struct pager_features features;
    struct vmm_error error;
    int not_the_device = open("/dev/null", O_RDWR | O_CLOEXEC);

    assert_refused(pager_probe(not_the_device, &features, &error), "/dev/userfaultfd");
    assert_non_null(strstr(error.message, "vm.unprivileged_userfaultfd"));
    close(not_the_device);
}

static void prefetch_follows_the_evidence(void **state UNUSED)
{
    for (int pattern = 0; pattern < 4; pattern++) {
        struct rig *rig = attached((struct pager_config){.backing = PAGER_ANON});
        uint64_t pages = rig->layout.huge_pages, sparse = 4;

        for (uint64_t i = 0; i < (pattern == 3 ? sparse : pages); i++) {
            uint64_t order[] = {i, pages - 1 - i, i * 205 % pages, i * pages + 5};

            touch(rig, order[pattern]);
        }
        if (pattern == 3)
            assert_int_equal(stats_of(rig).installed_pages, sparse);
        else
            assert_in_range(stats_of(rig).faults, 1, pages / 16);
        rig_destroy(rig);
    }
}

static void an_install_never_replaces_what_the_guest_wrote(void **state UNUSED)
{
    for (size_t i = 0; i < ARRAY_SIZE(arrangements); i++) {
        struct rig *rig = attached(arrangements[i]);
        uint64_t huge = rig->layout.huge_pages, *absent = bitmap_new(rig->layout.pages);
        struct page_stage stage;
        struct vmm_error error;

        assert_ok(pager_stage_create(rig->pager, &rig->source, &stage, &error));
        touch(rig, 7);
        rig_poke(rig, 7, 42);
        assert_refused(pager_install(rig->pager, &stage, 1, huge, &error), "one huge page");
        assert_refused(pager_detach(rig->pager, &rig->source, &error), "not arrived");
        for (uint64_t page = 0; page < rig->layout.pages; page += huge)
            assert_int_equal(
                rig_install(rig, &stage, page, min_u64(huge, rig->layout.pages - page)), 0);
        assert_int_equal(rig_peek(rig, 7, 0), 42);
        assert_true(pager_resident_bytes(rig->pager) <=
                    (rig->layout.pages - huge) * rig->layout.page_bytes);

        assert_ok(pager_invalidate(rig->pager, 7, 1, &error));
        pager_absent_bitmap(rig->pager, absent);
        assert_int_equal(bitmap_count(absent, 0, rig->layout.pages), 1);
        assert_true(bitmap_test(absent, 7));
        touch(rig, 7);
        assert_ok(pager_detach(rig->pager, &rig->source, &error));
        for (uint64_t page = 0; page < rig->layout.pages; page++)
            assert_int_equal(rig_peek(rig, page, 0), rig_word(rig, page));
        pager_stage_destroy(rig->pager, &stage);
        free(absent);
        rig_destroy(rig);
    }
}

/* The kernel refuses to move a page that was never written, and stops there. */
static void a_partial_move_is_finished_by_copying(void **state UNUSED)
{
    struct rig *rig = attached(arrangements[0]);
    uint64_t huge = rig->layout.huge_pages;
    struct page_stage stage;
    struct vmm_error error;

    assert_ok(pager_stage_create(rig->pager, &rig->source, &stage, &error));
    for (uint64_t page = 0; page < huge; page++)
        memset(stage.data + page * rig->layout.page_bytes, (int)(page | 1), rig->layout.page_bytes);
    madvise(stage.data + 9 * rig->layout.page_bytes, rig->layout.page_bytes, MADV_DONTNEED);
    assert_ok(pager_install(rig->pager, &stage, 0, huge, &error));
    for (uint64_t page = 0; page < huge; page++)
        assert_int_equal(rig_peek(rig, page, 3) & 0xff, page == 9 ? 0 : (page | 1) & 0xff);
    assert_int_equal(stats_of(rig).faults, 0);
    pager_stage_destroy(rig->pager, &stage);
    rig_destroy(rig);
}

static void a_failing_sink_spares_the_guest_and_the_next_capture(void **state UNUSED)
{
    struct rig *rig = rig_create(arrangements[0]);
    struct vmm_error error;

    rig_poke(rig, 3, 1);
    rig->sink_full = true;
    assert_ok(pager_capture_begin(rig->pager, NULL, &rig->sink, &error));
    rig_poke(rig, 3, 2);
    assert_refused(rig_flush(rig, 0, rig->layout.pages, &error), "sink is full");
    assert_refused(pager_capture_end(rig->pager, &error), "sink is full");

    rig->sink_full = false;
    assert_ok(pager_capture_begin(rig->pager, NULL, &rig->sink, &error));
    rig_poke(rig, 3, 3);
    assert_ok(rig_flush(rig, 0, rig->layout.pages, &error));
    assert_ok(pager_capture_end(rig->pager, &error));
    assert_true(rig_page_is(rig, rig->captured + 3 * rig->layout.page_bytes, 2, 0));
    rig_destroy(rig);
}

static void check_watching(enum pager_backing backing)
{
    struct rig *rig = rig_create((struct pager_config){.backing = backing});
    uint64_t pages = rig->layout.pages, *accessed = bitmap_new(pages), evicted;
    struct vmm_error error;

    assert_ok(pager_watch_start(rig->pager, &error));
    for (uint64_t page = 0; page < pages; page++)
        rig_poke(rig, page, page);
    for (uint64_t page = 0; page < pages; page += 64)
        assert_ok(pager_watch_arm(rig->pager, page, min_u64(64, pages - page), &error));
    for (uint64_t page = 0; page < pages; page += 7)
        assert_int_equal(rig_peek(rig, page, 0), page);
    /* Neither kind of walk counts as an access. */
    assert_ok(walk_copy(rig->pager, 0, rig->layout.huge_pages, rig->stored, &error));
    assert_ok(pager_watch_scan(rig->pager, 0, pages, accessed, &error));
    assert_ok(pager_capture_begin(rig->pager, NULL, &rig->sink, &error));
    assert_ok(rig_flush(rig, 0, pages, &error));
    assert_ok(pager_capture_end(rig->pager, &error));
    assert_ok(pager_watch_scan(rig->pager, 0, pages, accessed, &error));
    for (uint64_t page = 0; page < pages; page++)
        assert_int_equal(bitmap_test(accessed, page), page % 7 == 0);

    /* Page 0 is zeros, which are dropped, and page 5 is held. */
    assert_ok(pager_hold(rig->pager, 5, 1));
    assert_ok(rig_evict(rig, 0, pages, &evicted));
    assert_int_equal(evicted, pages - 1);
    assert_int_equal(stats_of(rig).evicted_pages, pages - 2);
    assert_int_equal(pager_resident_bytes(rig->pager), rig->layout.page_bytes);
    pager_release(rig->pager, 5, 1);
    assert_int_equal(rig_peek(rig, 99, 0), 99);
    assert_int_equal(stats_of(rig).refaults, 1);
    assert_ok(pager_watch_scan(rig->pager, 99, 1, accessed, &error));
    assert_true(bitmap_test(accessed, 99));
    free(accessed);
    rig_destroy(rig);
}

static void watching_sees_exactly_the_touched_pages(void **state UNUSED)
{
    struct pager_features has = {0};

    check_watching(PAGER_MEMFD);
    pager_probe(-1, &has, NULL);
    if (has.move)
        check_watching(PAGER_ANON_ASIDE);
    if (has.rwp)
        check_watching(PAGER_ANON_WATCHED);
}

static uint64_t count_accessed(const struct rig *rig, uint64_t first, uint64_t count)
{
    uint64_t *accessed = bitmap_new(rig->layout.pages), found;
    struct vmm_error error;

    assert_ok(pager_watch_scan(rig->pager, first, count, accessed, &error));
    found = bitmap_count(accessed, first, first + count);
    free(accessed);
    return found;
}

static void a_huge_page_is_watched_as_one_and_mended(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = aged_anonymous_backing()});
    uint64_t pages = rig->layout.huge_pages, bytes = pages * rig->layout.page_bytes, evicted;
    struct vmm_error error;

    assert_ok(pager_watch_start(rig->pager, &error));
    for (uint64_t page = 0; page < pages; page++)
        rig_poke(rig, page, page);
    assert_true(pager_mend(rig->pager, 0));
    for (int round = 0; round < 2; round++) {
        assert_ok(pager_watch_arm(rig->pager, 0, pages, &error));
        assert_ok(walk_copy(rig->pager, 9, 3, rig->stored, &error));
        assert_ok(pager_capture_begin(rig->pager, NULL, &rig->sink, &error));
        assert_ok(rig_flush(rig, 0, rig->layout.pages, &error));
        assert_ok(pager_capture_end(rig->pager, &error));
        assert_int_equal(count_accessed(rig, 0, pages), 0);
        assert_int_equal(pager_huge_bytes(rig->pager), bytes);
        assert_int_equal(rig_peek(rig, 77, 0), 77);
        assert_int_equal(count_accessed(rig, 0, pages), pages);
        assert_true(pager_is_huge(rig->pager, 0));

        /* Page 0 is zeros, and leaves a hole. */
        assert_ok(pager_watch_arm(rig->pager, 0, pages, &error));
        assert_ok(rig_evict(rig, 0, 100, &evicted));
        assert_int_equal(pager_resident_bytes(rig->pager), bytes - 100 * rig->layout.page_bytes);
        assert_int_equal(pager_huge_bytes(rig->pager), 0);
        assert_true(pager_mend(rig->pager, 0));
        assert_int_equal(stats_of(rig).evicted_pages + stats_of(rig).refaults, 0);
    }
    /* What leaves in one piece comes back after a few faults. */
    assert_ok(rig_evict(rig, 0, pages, &evicted));
    for (uint64_t step = 0; step < pages; step++)
        assert_int_equal(rig_peek(rig, step * 37 % pages, 0), step * 37 % pages);
    assert_in_range(stats_of(rig).refaults, 2, 12);
    rig_destroy(rig);
}

static void count_rousing(void *opaque)
{
    ++*(unsigned *)opaque;
}

static void a_waking_brings_back_what_the_last_one_needed(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = PAGER_MEMFD});
    uint64_t pages = rig->layout.pages, needed = 0, evicted;
    unsigned rousings = 0;
    struct vmm_error error = {0};
    struct wake *wake = wake_create(&rig->layout, count_rousing, &rousings);

    assert_non_null(wake);
    for (uint64_t page = 0; page < pages; page++)
        rig_poke(rig, page, page + 1);
    assert_ok(rig_evict(rig, 0, pages, &evicted));
    wake_note_refault(wake, 1, 1); /* of a busy guest */
    wake_note_sleep(wake);
    for (uint64_t page = 0; page < pages; page += 50, needed++)
        wake_note_refault(wake, page, 1);
    assert_int_equal(rousings, 1);

    wake_note_sleep(wake);
    wake_note_refault(wake, 50, 1);
    assert_int_equal(rousings, 2);
    assert_true(wake_recall(wake, rig->pager));
    assert_int_equal(stats_of(rig).evicted_pages, pages - needed);
    for (uint64_t page = 0; page < pages; page += 50)
        assert_int_equal(rig_peek(rig, page, 0), page + 1);
    assert_int_equal(stats_of(rig).refaults, 0);

    assert_ok(rig_evict(rig, 0, pages, &evicted));
    assert_false(wake_recall(wake, rig->pager));
    assert_int_equal(stats_of(rig).evicted_pages, pages);
    free(wake);
    rig_destroy(rig);
}

static void a_mapped_file_discards_to_zeros_and_cannot_be_captured(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = PAGER_FILE});
    int file = memfd_create("memory", MFD_CLOEXEC);
    struct vmm_error error;

    assert_refused(pager_map_file(rig->pager, file, 0, NULL, &error), "shorter");
    assert_int_equal(ftruncate(file, (off_t)(rig->layout.pages * rig->layout.page_bytes)), 0);
    assert_int_equal(pwrite(file, "\1", 1, 0), 1);
    assert_ok(pager_map_file(rig->pager, file, 0, NULL, &error));
    assert_int_equal(rig_peek(rig, 0, 0), 1);
    assert_ok(pager_discard(rig->pager, 0, 1));
    assert_int_equal(rig_peek(rig, 0, 0), 0);
    assert_refused(pager_capture_prepare(rig->pager, &error), "mapped file");
    rig_poke(rig, 1, 2);
    assert_ok(walk_copy(rig->pager, 0, 3, rig->stored, &error));
    assert_true(rig_page_is(rig, rig->stored, 0, 0) &&
                rig_page_is(rig, rig->stored + rig->layout.page_bytes, 2, 0));
    assert_int_equal(ftruncate(file, 0), 0);
    assert_refused(walk_copy(rig->pager, 0, 3, rig->stored, &error), "truncated");
    close(file);
    rig_destroy(rig);
}

static void hold_main(void *opaque)
{
    struct toucher *toucher = opaque;

    toucher->served = !pager_hold(toucher->rig->pager, toucher->page + 1, 1);
}

static void an_outside_handler_gets_the_faults(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = PAGER_OUTSIDE});
    struct pollfd ready = {.events = POLLIN};
    uint8_t *page = rig->layout.base + 3 * rig->layout.page_bytes;
    struct uffd_msg message;
    struct toucher toucher;
    struct vmm_error error;

    assert_ok(pager_delegate(rig->pager, &ready.fd, &error));
    start_touch(&toucher, rig, 0, 3);
    assert_int_equal(poll(&ready, 1, -1), 1);
    assert_int_equal(read(ready.fd, &message, sizeof(message)), sizeof(message));
    assert_int_equal(message.arg.pagefault.address, (uintptr_t)page);
    rig->stored[8] = 77;
    assert_true(uffd_fill(ready.fd, FILL_COPY, page, rig->stored, rig->layout.page_bytes) > 0);
    thread_join(&toucher.thread);
    assert_int_equal(toucher.word, 77);
    assert_refused(pager_capture_prepare(rig->pager, &error), "outside");

    /* The handler takes a device's fault and dies. */
    assert_ok(
        thread_start(&toucher.thread, NULL, THREAD_DEVICE, "device", hold_main, &toucher, &error));
    assert_int_equal(poll(&ready, 1, -1), 1);
    assert_int_equal(read(ready.fd, &message, sizeof(message)), sizeof(message));
    pager_shutdown(rig->pager);
    thread_join(&toucher.thread);
    assert_false(toucher.served);
    rig_destroy(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lost_source_fails_every_waiter_and_gives_no_zeros),
        cmocka_unit_test(one_discard_races_one_fault_and_then_all_is_silent),
        cmocka_unit_test(a_refused_userfaultfd_names_the_remedy),
        cmocka_unit_test(prefetch_follows_the_evidence),
        cmocka_unit_test(an_install_never_replaces_what_the_guest_wrote),
        cmocka_unit_test(a_partial_move_is_finished_by_copying),
        cmocka_unit_test(a_failing_sink_spares_the_guest_and_the_next_capture),
        cmocka_unit_test(watching_sees_exactly_the_touched_pages),
        cmocka_unit_test(a_huge_page_is_watched_as_one_and_mended),
        cmocka_unit_test(a_waking_brings_back_what_the_last_one_needed),
        cmocka_unit_test(a_mapped_file_discards_to_zeros_and_cannot_be_captured),
        cmocka_unit_test(an_outside_handler_gets_the_faults),
    };

    alarm(HANG_S);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
