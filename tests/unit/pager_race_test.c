/*
 * Everything that can happen to guest memory at once, against a model. Each page has one vCPU that
 * may change it, and all may read it. PAGER_SEEDS=N tries N seeds for each arrangement,
 * and PAGER_CASES=PATTERN chooses among the backings.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/paging.h"
#include "tests/unit/unit.h"
#include "uffd/internal.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define STEPS       400
#define OWNED_PAGES 8 /* in a row */
#define HANG_S      120

#define LEAST_REFAULTS 5 /* in a round with aging */

struct contents {
    uint64_t head, rest;
};

struct race {
    struct rig *rig;
    struct contents *model, *instant;
    _Atomic unsigned busy_vcpus, running_others, wrong;
    _Atomic uint64_t steps; /* of all vCPUs */
};

struct actor {
    struct race *race;
    unsigned index;
    unsigned short seed[3];
    struct thread thread;
};

static uint64_t below(struct actor *actor, uint64_t limit)
{
    return (uint64_t)nrand48(actor->seed) % limit;
}

static void expect(struct race *race, bool holds, const char *what, uint64_t page)
{
    if (!holds && race->wrong++ < 5)
        print_error("%s, page %" PRIu64 "\n", what, page);
}

/* The vCPUs outlast the other actors, and take a step between any two of theirs. */
static void let_vcpus_run(struct race *race, useconds_t least_us)
{
    uint64_t before = race->steps;

    do
        usleep(least_us);
    while (race->steps == before);
}

static bool matches(const struct race *race, const uint8_t *data, uint64_t page)
{
    return rig_page_is(race->rig, data, race->model[page].head, race->model[page].rest);
}

static void use_own_page(struct actor *actor, uint64_t page, uint8_t *buffer)
{
    struct race *race = actor->race;
    struct rig *rig = race->rig;
    uint8_t *data = rig->layout.base + page * rig->layout.page_bytes;
    uint64_t count = min_u64(OWNED_PAGES - page % OWNED_PAGES, rig->layout.pages - page);
    enum page_kind kind;

    switch (below(actor, 8)) {
    case 0:
        expect(race, !pager_discard(rig->pager, page, count), "cannot discard", page);
        memset(&race->model[page], 0, count * sizeof(*race->model));
        break;
    case 1:
        expect(race, !walk_copy(rig->pager, page, count, buffer, NULL), "cannot read", page);
        for (uint64_t i = 0; i < count; i++)
            expect(race, matches(race, buffer + i * rig->layout.page_bytes, page + i), "misread",
                   page + i);
        break;
    case 2:
        pager_classify(rig->pager, page, 1, &kind);
        expect(race, kind != PAGE_ZERO || !(race->model[page].head | race->model[page].rest),
               "taken for zeros", page);
        break;
    case 3:
        expect(race, !pager_hold(rig->pager, page, count), "cannot hold", page);
        expect(race, matches(race, data, page), "wrong when held", page);
        rig_poke(rig, page, ++race->model[page].head);
        pager_release(rig->pager, page, count);
        break;
    default:
        expect(race, rig_fault(rig, actor->index, page, below(actor, 2)), "cannot fault", page);
        expect(race, matches(race, data, page), "wrong when touched", page);
        /* Long enough for an eviction to fall between two writes. */
        for (int i = 0; i < 200; i++) {
            rig_poke(rig, page, rig_peek(rig, page, 0) + 1);
            race->model[page].head++;
        }
    }
}

static void run_vcpu(void *opaque)
{
    struct actor *actor = opaque;
    struct race *race = actor->race;
    struct rig *rig = race->rig;
    uint8_t *buffer = malloc(OWNED_PAGES * rig->layout.page_bytes);
    uint64_t page = 0;

    for (int step = 0; step <= 2 * STEPS || race->running_others; step++, race->steps++) {
        if (step == 2 * STEPS)
            race->busy_vcpus--;
        if (step >= 2 * STEPS)
            usleep(200);
        page = (below(actor, 3) ? below(actor, rig->layout.pages) : page + 1) % rig->layout.pages;
        if (page / OWNED_PAGES % RIG_VCPUS == actor->index) {
            use_own_page(actor, page, buffer);
        } else if (!below(actor, 4)) {
            expect(race, rig_fault(rig, actor->index, page, false), "cannot fault", page);
            uint64_t word = rig_peek(rig, page, 1);
            expect(race, !word || word == rig_word(rig, page), "another page's contents", page);
        }
    }
    free(buffer);
}

/* A random range within one huge page, and often all of it. */
static uint64_t pick_range(struct actor *actor, uint64_t *first)
{
    const struct pager_layout *layout = &actor->race->rig->layout;

    *first = below(actor, layout->pages);
    uint64_t start = align_down(*first, layout->huge_pages);
    uint64_t end = min_u64(start + layout->huge_pages, layout->pages);
    if (below(actor, 8))
        return 1 + below(actor, min_u64(end - *first, 40));
    *first = start;
    return end - start;
}

static void run_pusher(void *opaque)
{
    struct actor *actor = opaque;
    struct race *race = actor->race;
    struct page_stage stage;

    expect(race, !pager_stage_create(race->rig->pager, &race->rig->source, &stage, NULL),
           "no stage", 0);
    for (int i = 0; i < 10; i++) {
        uint64_t first, count = pick_range(actor, &first);

        expect(race, !rig_install(race->rig, &stage, first, count), "cannot install", first);
        let_vcpus_run(race, 200);
    }
    pager_stage_destroy(race->rig->pager, &stage);
    race->running_others--;
}

static uint64_t count_refaults(const struct rig *rig)
{
    struct pager_stats stats;

    pager_get_stats(rig->pager, &stats, NULL);
    return stats.refaults;
}

/* Goes on at least until the vCPUs have come upon pages that it evicted. */
static void run_ager(void *opaque)
{
    struct actor *actor = opaque;
    struct race *race = actor->race;
    struct rig *rig = race->rig;
    bool watching = !pager_watch_start(rig->pager, NULL);
    uint64_t wanted_refaults = count_refaults(rig) + LEAST_REFAULTS;

    for (int i = 0; (i < STEPS && race->busy_vcpus) || count_refaults(rig) < wanted_refaults; i++) {
        uint64_t evicted, first, count = pick_range(actor, &first);

        /* Whole blocks go, return and are mended as one. */
        if (watching && rig->layout.huge && !below(actor, 4)) {
            count = rig->layout.huge_pages;
            first = below(actor, RIG_BLOCKS) * count;
            if (below(actor, 2))
                pager_mend(rig->pager, first);
        }
        rig->store_full = !below(actor, 10);
        int ret = watching && below(actor, 2) ? pager_watch_arm(rig->pager, first, count, NULL)
                                              : rig_evict(rig, first, count, &evicted);
        expect(race, !ret || (ret == -ENOSPC && rig->store_full), "cannot age", first);
        let_vcpus_run(race, 100);
    }
    race->running_others--;
}

static void run_saver(void *opaque)
{
    struct actor *actor = opaque;
    struct rig *rig = actor->race->rig;

    for (uint64_t first = 0, count; first < rig->layout.pages; first += count) {
        count = min_u64(1 + below(actor, 200), rig->layout.pages - first);
        let_vcpus_run(actor->race, 300);
        expect(actor->race, !rig_flush(rig, first, count, NULL), "cannot flush", first);
    }
    expect(actor->race, !pager_capture_end(rig->pager, NULL), "cannot end the capture", 0);
    actor->race->running_others--;
}

static void run_round(struct race *race, unsigned seed, bool aging, bool saving)
{
    void (*const others[])(void *) = {run_pusher, aging ? run_ager : NULL,
                                      saving ? run_saver : NULL};
    struct actor actors[RIG_VCPUS + ARRAY_SIZE(others)];
    struct vmm_error error;

    race->busy_vcpus = RIG_VCPUS;
    race->running_others = 1 + aging + saving;
    for (unsigned i = 0; i < ARRAY_SIZE(actors); i++) {
        void (*run)(void *) = i < RIG_VCPUS ? run_vcpu : others[i - RIG_VCPUS];

        actors[i] = (struct actor){race, i, .seed = {seed, i * 7919, aging + 2 * saving}};
        if (run)
            assert_ok(thread_start(&actors[i].thread, NULL, THREAD_CONTROL, "actor", run,
                                   &actors[i], &error));
    }
    for (unsigned i = 0; i < ARRAY_SIZE(actors); i++)
        thread_join(&actors[i].thread);
}

static void run_captured_round(struct race *race, unsigned seed, bool aging)
{
    struct rig *rig = race->rig;
    uint64_t pages = rig->layout.pages, *wanted = seed % 2 ? bitmap_new(pages) : NULL;
    struct vmm_error error;

    for (uint64_t page = 0; wanted && page < pages; page++)
        if ((page + seed) % 700 < 100 && page % 3)
            bitmap_set(wanted, page, 1);
    memcpy(race->instant, race->model, pages * sizeof(*race->model));
    assert_ok(pager_capture_begin(rig->pager, wanted, &rig->sink, &error));
    run_round(race, seed, aging, true);
    for (uint64_t page = 0; page < pages; page++) {
        unsigned captures = atomic_exchange(&rig->captures[page], 0);

        expect(race, captures == (!wanted || bitmap_test(wanted, page)), "not captured once", page);
        expect(race,
               !captures || rig_page_is(rig, rig->captured + page * rig->layout.page_bytes,
                                        race->instant[page].head, race->instant[page].rest),
               "captured at another time", page);
    }
    free(wanted);
}

static void run_race(struct pager_config config, bool prefilled, unsigned seed)
{
    struct rig *rig = rig_create(config);
    uint64_t pages = rig->layout.pages;
    struct race race = {.rig = rig,
                        .model = calloc(pages, sizeof(*race.model)),
                        .instant = calloc(pages, sizeof(*race.model))};
    struct pager_stats stats;
    struct vmm_error error;

    alarm(HANG_S);
    for (uint64_t page = 0; page < pages; page++)
        race.model[page].head = race.model[page].rest = rig_word(rig, page);
    rig_attach(rig, prefilled);
    rig->source.block_pages = seed % 5 == 4 ? rig->layout.huge_pages : 0;
    if (seed % 3)
        run_round(&race, seed, seed % 3 == 1, false);
    run_captured_round(&race, seed, seed % 3 == 1);

    assert_ok(pager_hold(rig->pager, 0, pages));
    pager_release(rig->pager, 0, pages);
    assert_ok(pager_detach(rig->pager, &rig->source, &error));
    run_round(&race, seed + 1, true, false);
    run_captured_round(&race, seed + 1, true);

    for (uint64_t page = 0; page < pages; page++) {
        expect(&race, matches(&race, rig->layout.base + page * rig->layout.page_bytes, page),
               "wrong in the end", page);
        expect(&race, rig->fetches[page] <= 1, "fetched twice", page);
    }
    if (race.wrong)
        fail_msg("seed %u", seed);
    /* A fault wakes the guest before it counts the page. */
    gates_close(rig->pager);
    gates_open(rig->pager);
    pager_get_stats(rig->pager, &stats, NULL);
    assert_int_equal(stats.evicted_pages + stats.absent_pages, 0);
    assert_int_equal(rig->releases, 1);
    rig_destroy(rig);
    free(race.model);
    free(race.instant);
    alarm(0);
}

static void run_seeds(enum pager_backing backing, bool prefilled)
{
    static const struct pager_config arrangements[] = {
        {.queues = 2}, {.queues = 1, .readers = 3, .no_prefetch = true}, {.exits = true}};
    const char *asked = getenv("PAGER_SEEDS");
    unsigned seeds = asked ? (unsigned)strtoul(asked, NULL, 10) : 1;

    for (unsigned i = 0; i < seeds * ARRAY_SIZE(arrangements); i++) {
        struct pager_config config = arrangements[i % ARRAY_SIZE(arrangements)];

        config.backing = backing;
        run_race(config, prefilled, i + i / ARRAY_SIZE(arrangements) + 4 * backing + prefilled);
    }
}

/* ---- The narrowest races, made to happen: a thread is stopped inside its claim. ---- */

#define CONTESTED_PAGE 5

static struct {
    struct rig *rig;
    void (*rival)(void *);
    uint32_t sign; /* the flag that shows the rival to be waiting for the claim */
    struct thread thread;
    int (*save)(struct page_sink *, uint64_t, uint64_t, const uint8_t *, struct vmm_error *);
    int (*fetch)(struct page_source *, struct page_fetch *, struct vmm_error *);
    atomic_bool met, started;
    uint64_t evicted_pages;
} duel;

static void await_rival(void)
{
    if (atomic_exchange(&duel.met, true) ||
        thread_start(&duel.thread, NULL, THREAD_CONTROL, "rival", duel.rival, NULL, NULL))
        return;
    duel.started = true;
    while (!(table_load(&duel.rig->pager->table, CONTESTED_PAGE) & duel.sign))
        usleep(100);
}

static int save_late(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                     struct vmm_error *err)
{
    await_rival();
    return duel.save(sink, first, count, data, err);
}

static int fetch_late(struct page_source *source, struct page_fetch *fetch, struct vmm_error *err)
{
    await_rival();
    return duel.fetch(source, fetch, err);
}

static void write_contested(void *opaque UNUSED)
{
    rig_poke(duel.rig, CONTESTED_PAGE, rig_peek(duel.rig, CONTESTED_PAGE, 0) + 1);
}

static void evict_contested(void *opaque UNUSED)
{
    rig_evict(duel.rig, CONTESTED_PAGE, 1, &duel.evicted_pages);
}

static void begin_duel(void (*rival)(void *), uint32_t sign)
{
    duel.rival = rival;
    duel.sign = sign;
    duel.met = duel.started = false;
}

static void end_duel(void)
{
    assert_true(duel.started);
    thread_join(&duel.thread);
}

static void run_duels(enum pager_backing backing)
{
    struct rig *rig = duel.rig = rig_create((struct pager_config){.backing = backing});
    size_t offset = CONTESTED_PAGE * rig->layout.page_bytes;
    struct vmm_error error;

    alarm(HANG_S);
    rig_poke(rig, CONTESTED_PAGE, 1);
    duel.save = rig->sink.save;
    rig->sink.save = save_late;
    begin_duel(write_contested, UNIT_FAULTED);
    assert_ok(pager_capture_begin(rig->pager, NULL, &rig->sink, &error));
    walk_settle(rig->pager, (struct span){0, CONTESTED_PAGE + 1});
    assert_ok(pager_capture_end(rig->pager, &error));
    end_duel();
    assert_true(rig_page_is(rig, rig->captured + offset, 1, 0));

    duel.save = rig->store.sink.save;
    duel.fetch = rig->store.source.fetch;
    rig->store.sink.save = save_late;
    rig->store.source.fetch = fetch_late;
    begin_duel(write_contested, UNIT_FAULTED);
    evict_contested(NULL);
    end_duel();
    assert_int_equal(duel.evicted_pages, 1);
    assert_true(rig_page_is(rig, rig->layout.base + offset, 3, 0));

    /* An eviction that finds the page on its way back does not pass it over. */
    evict_contested(NULL);
    assert_int_equal(duel.evicted_pages, 1);
    begin_duel(evict_contested, UNIT_SLEEPERS);
    assert_int_equal(rig_peek(rig, CONTESTED_PAGE, 0), 3);
    end_duel();
    assert_int_equal(duel.evicted_pages, 1);
    assert_true(rig_page_is(rig, rig->layout.base + offset, 3, 0));
    rig_destroy(rig);
    alarm(0);
}

static void a_write_meets_a_capture_and_an_eviction_and_that_meets_a_fault(void **state UNUSED)
{
    run_duels(PAGER_ANON_THP);
    run_duels(PAGER_ANON);
    run_duels(PAGER_MEMFD);
}

static void huge_anonymous_memory(void **state UNUSED)
{
    run_seeds(PAGER_ANON_THP, false);
}

static void small_anonymous_memory(void **state UNUSED)
{
    run_seeds(PAGER_ANON, false);
}

static void aged_anonymous_memory(void **state UNUSED)
{
    run_seeds(aged_anonymous_backing(), false);
}

static void shared_memory(void **state UNUSED)
{
    run_seeds(PAGER_MEMFD, false);
}

static void shared_memory_with_minor_faults(void **state UNUSED)
{
    run_seeds(PAGER_MEMFD, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_write_meets_a_capture_and_an_eviction_and_that_meets_a_fault),
        cmocka_unit_test(huge_anonymous_memory),
        cmocka_unit_test(small_anonymous_memory),
        cmocka_unit_test(aged_anonymous_memory),
        cmocka_unit_test(shared_memory),
        cmocka_unit_test(shared_memory_with_minor_faults),
    };

    cmocka_set_test_filter(getenv("PAGER_CASES"));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
