/* Sources in a stack, their lanes, and how the pager finishes them. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/paging.h"
#include "tests/unit/unit.h"
#include "uffd/internal.h"

#define HANG_S 120
#define LAYERS 3

/* Fills every page with its own value. */
struct layer {
    struct page_source source;
    uint64_t value;
    atomic_bool bulk_stalls, bulk_fails, released;
    atomic_uint bulk_fetches, bulk_lane;
};

static int fetch(struct page_source *source, struct page_fetch *request, struct vmm_error *err)
{
    struct layer *layer = CONTAINER_OF(source, struct layer, source);

    if (!request->demand) {
        layer->bulk_lane = request->lane;
        layer->bulk_fetches++;
        while (layer->bulk_stalls)
            usleep(200);
        if (layer->bulk_fails)
            return error_set(err, EIO, "the layer is damaged");
    }
    for (uint64_t i = 0; i < request->count * host_page_bytes() / sizeof(uint64_t); i++)
        ((uint64_t *)request->data)[i] = layer->value;
    return 0;
}

static void release(struct page_source *source)
{
    CONTAINER_OF(source, struct layer, source)->released = true;
}

static void await(const atomic_bool *flag)
{
    while (!*flag)
        usleep(200);
}

static void attach(struct rig *rig, struct layer *layer, uint64_t value, const uint64_t *pages)
{
    struct vmm_error error;

    *layer = (struct layer){{.fetch = fetch, .release = release}, .value = value};
    assert_ok(pager_attach(rig->pager, &layer->source, pages, &error));
}

/* Layer 0 has all pages, and layer n runs of n + 2 out of every 7n. */
static uint64_t owner(uint64_t page)
{
    uint64_t index = LAYERS - 1;

    while (index && page % (7 * index) >= index + 2)
        index--;
    return index;
}

static void a_page_comes_from_the_last_source_that_has_it(void **state UNUSED)
{
    static const struct pager_config arrangements[] = {{.backing = PAGER_ANON_THP},
                                                       {.backing = PAGER_MEMFD, .exits = true}};

    for (size_t i = 0; i < ARRAY_SIZE(arrangements); i++) {
        struct rig *rig = rig_create(arrangements[i]);
        struct layer layers[LAYERS];
        struct vmm_error error;

        attach(rig, &layers[0], 100, NULL);
        /* It is at work while the others are put on top of it. */
        layers[0].source.pull = true;
        assert_ok(pager_finish(rig->pager, &layers[0].source, &error));
        for (uint64_t index = 1; index < LAYERS; index++) {
            uint64_t *pages = bitmap_new(rig->layout.pages);

            for (uint64_t page = 0; page < rig->layout.pages; page += 7 * index)
                bitmap_set(pages, page, min_u64(index + 2, rig->layout.pages - page));
            attach(rig, &layers[index], 100 + index, pages);
            free(pages);
        }
        assert_refused(pager_detach(rig->pager, &layers[1].source, &error), "not arrived");
        assert_ok(walk_copy(rig->pager, 0, 100, rig->stored, &error));
        for (uint64_t page = 0; page < 100; page++) {
            assert_true(rig_page_is(rig, rig->stored + page * rig->layout.page_bytes,
                                    100 + owner(page), 100 + owner(page)));
            assert_true(rig_fault(rig, 0, page, false));
        }
        for (size_t index = 1; index < LAYERS; index++) {
            layers[index].source.pull = true;
            assert_ok(pager_finish(rig->pager, &layers[index].source, &error));
            await(&layers[index].released);
        }
        await(&layers[0].released);
        assert_int_equal(pager_absent_pages(rig->pager), 0);
        for (uint64_t page = 0; page < rig->layout.pages; page++)
            assert_int_equal(rig_peek(rig, page, 1), 100 + owner(page));
        rig_destroy(rig);
    }
}

static void walk_main(void *opaque)
{
    struct rig *rig = opaque;

    walk_copy(rig->pager, rig->layout.huge_pages, 1, rig->stored, NULL);
}

static void a_fault_never_waits_for_bulk_work(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = PAGER_ANON});
    struct thread walker = {0};
    struct vmm_error error;
    struct layer layer;
    unsigned first_lane;

    attach(rig, &layer, 7, NULL);
    layer.bulk_stalls = layer.source.pull = true;
    assert_ok(pager_finish(rig->pager, &layer.source, &error));
    while (layer.bulk_fetches < 1)
        usleep(200);
    first_lane = layer.bulk_lane;
    assert_ok(thread_start(&walker, NULL, THREAD_PAGER, "walker", walk_main, rig, &error));
    while (layer.bulk_fetches < 2)
        usleep(200);
    assert_true(first_lane >= rig->layout.lanes && layer.bulk_lane > first_lane);

    /* The first two are among the pages that the finisher is fetching. */
    assert_int_equal(rig_peek(rig, 3, 0), 7);
    assert_ok(pager_hold(rig->pager, 200, 1));
    assert_ok(walk_copy(rig->pager, 200, 1, rig->captured, &error));
    pager_release(rig->pager, 200, 1);
    layer.bulk_stalls = false;
    thread_join(&walker);
    await(&layer.released);
    rig_destroy(rig);
}

static void a_failure_in_the_background_leaves_the_guest_alone(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = PAGER_ANON});
    struct vmm_error error;
    struct layer layer;

    attach(rig, &layer, 7, NULL);
    layer.bulk_fails = layer.source.pull = true;
    assert_ok(pager_finish(rig->pager, &layer.source, &error));
    thread_join(&rig->pager->top->finisher);
    assert_int_equal(layer.bulk_fetches, 1);
    assert_refused(walk_copy(rig->pager, 0, 1, rig->stored, &error), "damaged");
    assert_int_equal(rig_peek(rig, 0, 0), 7);
    assert_false(layer.released);
    rig_destroy(rig);
}

static void a_page_that_has_been_used_is_not_absent(void **state UNUSED)
{
    struct rig *rig = rig_create((struct pager_config){.backing = PAGER_ANON, .no_prefetch = true});
    uint64_t *absent = bitmap_new(rig->layout.pages);
    struct layer layer;

    attach(rig, &layer, 7, NULL);
    for (uint64_t page = 0; page < rig->layout.pages; page++) {
        rig_poke(rig, page, 8);
        bitmap_clear(absent, 0, rig->layout.pages);
        pager_absent_bitmap(rig->pager, absent);
        assert_int_equal(bitmap_find(absent, 0, rig->layout.pages, true), page + 1);
    }
    free(absent);
    rig_destroy(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_page_comes_from_the_last_source_that_has_it),
        cmocka_unit_test(a_page_that_has_been_used_is_not_absent),
        cmocka_unit_test(a_fault_never_waits_for_bulk_work),
        cmocka_unit_test(a_failure_in_the_background_leaves_the_guest_alone),
    };

    alarm(HANG_S);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
