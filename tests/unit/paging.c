#include "tests/unit/paging.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define AS_THE_GUEST __attribute__((no_sanitize("thread"), noinline))

uint64_t rig_word(const struct rig *rig, uint64_t page)
{
    bool zero =
        page / rig->layout.huge_pages == 2 || (page > rig->layout.huge_pages && page % 11 < 3);

    return zero ? 0 : (page + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

/* Leaves rubbish in pages that it marks as zeros, as a reused buffer would. */
static void produce(const struct rig *rig, uint64_t first, uint64_t count, uint8_t *data,
                    uint64_t *zero)
{
    for (uint64_t i = 0; i < count; i++) {
        uint64_t *words = (uint64_t *)(data + i * rig->layout.page_bytes);
        uint64_t value = rig_word(rig, first + i);

        if (!value && zero) {
            bitmap_set(zero, i, 1);
            value = UINT64_MAX;
        }
        words[0] = value;
        for (size_t done = sizeof(value); value && done < rig->layout.page_bytes; done *= 2)
            memcpy((uint8_t *)words + done, words, done);
    }
}

static int fetch(struct page_source *source, struct page_fetch *request, struct vmm_error *err)
{
    struct rig *rig = CONTAINER_OF(source, struct rig, source);

    rig->stalls += rig->stalled;
    while (rig->stalled && !rig->cancelled)
        usleep(200);
    if (rig->broken || rig->cancelled)
        return error_set(err, EPIPE, "the source has gone");
    for (uint64_t i = 0; request->demand && i < request->count; i++)
        rig->fetches[request->first + i]++;
    if (!source->prefilled)
        produce(rig, request->first, request->count, request->data, request->zero);
    return 0;
}

static void cancel(struct page_source *source)
{
    CONTAINER_OF(source, struct rig, source)->cancelled = true;
}

static void release(struct page_source *source)
{
    CONTAINER_OF(source, struct rig, source)->releases++;
}

static int store_save(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    struct rig *rig = CONTAINER_OF(sink, struct rig, store.sink);

    if (rig->store_full)
        return error_set(err, ENOSPC, "the store is full");
    memcpy(rig->stored + first * rig->layout.page_bytes, data, count * rig->layout.page_bytes);
    return 0;
}

static int store_fetch(struct page_source *source, struct page_fetch *request,
                       struct vmm_error *err UNUSED)
{
    struct rig *rig = CONTAINER_OF(source, struct rig, store.source);

    memcpy(request->data, rig->stored + request->first * rig->layout.page_bytes,
           request->count * rig->layout.page_bytes);
    return 0;
}

static void store_forget(struct page_store *store, uint64_t first, uint64_t count)
{
    struct rig *rig = CONTAINER_OF(store, struct rig, store);

    for (uint64_t page = first; page < first + count; page++)
        rig->stored[page * rig->layout.page_bytes] ^= 1;
}

static int capture(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                   struct vmm_error *err)
{
    struct rig *rig = CONTAINER_OF(sink, struct rig, sink);
    uint8_t *to = rig->captured + first * rig->layout.page_bytes;

    if (rig->sink_full)
        return error_set(err, ENOSPC, "the sink is full");
    if (data)
        memcpy(to, data, count * rig->layout.page_bytes);
    else
        memset(to, 0, count * rig->layout.page_bytes);
    for (uint64_t i = 0; i < count; i++)
        rig->captures[first + i]++;
    return 0;
}

static void fatal(void *opaque, const struct vmm_error *error)
{
    struct rig *rig = opaque;

    if (!rig->broken)
        print_error("the pager failed: %s\n", error->message);
    rig->fatals++;
}

/* Without poison markers this is all there is to exit mode, and the test goes on with handlers. */
static void check_exits_are_refused(void)
{
    struct pager_config config = {.size_bytes = MIB, .exits = true, .device_fd = -1};
    struct page_source source = {0};
    struct vmm_error error;
    struct pager *pager;

    assert_ok(pager_create(&config, &pager, &error));
    assert_refused(pager_attach(pager, &source, NULL, &error), "Linux 6.6");
    pager_destroy(pager);
}

enum pager_backing aged_anonymous_backing(void)
{
    struct pager_features has;

    if (pager_probe(-1, &has, NULL) || !has.move) {
        print_message("this kernel cannot age huge pages\n");
        skip();
    }
    return has.rwp ? PAGER_ANON_WATCHED : PAGER_ANON_ASIDE;
}

struct rig *rig_create(struct pager_config config)
{
    uint64_t page_bytes = host_page_bytes(), pages = RIG_BLOCKS * page_bytes / 8 + RIG_TAIL_PAGES;
    struct pager_features has;
    struct vmm_error error;

    if (pager_probe(-1, &has, &error) || !has.write_protect || !has.minor) {
        print_message("needs userfaultfd with minor faults and write protection\n");
        skip();
    }
    if (config.exits && !has.poison) {
        check_exits_are_refused();
        config.exits = false;
    }
    struct rig *rig = malloc(sizeof(*rig));
    assert_non_null(rig);
    *rig = (struct rig){
        .exits = config.exits,
        .source = {.fetch = fetch, .cancel = cancel, .release = release},
        .store = {{store_save}, {.fetch = store_fetch}, store_forget},
        .sink = {capture},
        .stored = calloc(pages, page_bytes),
        .captured = calloc(pages, page_bytes),
        .fetches = calloc(pages, sizeof(*rig->fetches)),
        .captures = calloc(pages, sizeof(*rig->captures)),
    };
    if (config.backing == PAGER_FILE_WATCHED)
        pages = align_down(pages, 64);
    config.size_bytes = pages * page_bytes;
    config.vcpus = RIG_VCPUS;
    config.device_fd = -1;
    config.fatal = fatal;
    config.opaque = rig;
    assert_ok(pager_create(&config, &rig->pager, &error));
    rig->layout = *pager_layout(rig->pager);
    return rig;
}

void rig_destroy(struct rig *rig)
{
    pager_destroy(rig->pager);
    assert_int_equal(rig->fatals, rig->broken);
    free(rig->stored);
    free(rig->captured);
    free((void *)rig->fetches);
    free((void *)rig->captures);
    free(rig);
}

void rig_attach(struct rig *rig, bool prefilled)
{
    struct vmm_error error;

    rig->source.prefilled = prefilled;
    for (uint64_t page = 0; prefilled && page < rig->layout.pages; page++)
        if (rig_word(rig, page))
            produce(rig, page, 1, pager_alias(rig->pager) + page * rig->layout.page_bytes, NULL);
    assert_ok(pager_attach(rig->pager, &rig->source, NULL, &error));
}

int rig_install(struct rig *rig, struct page_stage *stage, uint64_t first, uint64_t count)
{
    produce(rig, first, count, stage->data, stage->zero);
    /* Now and then straight to the store, as a migration's cold pages go. */
    for (uint64_t i = 0; first % 3 == 1 && i < count; i++)
        if (i % 8 < 5 && !bitmap_test(stage->zero, i))
            bitmap_set(stage->cold, i, 1);
    return pager_install(rig->pager, stage, first, count, NULL);
}

int rig_flush(struct rig *rig, uint64_t first, uint64_t count, struct vmm_error *err)
{
    uint64_t huge = rig->layout.huge_pages;
    struct page_walker *walker;
    int ret = pager_walker_create(rig->pager, true, &walker, err);

    for (uint64_t page = align_down(first, huge); !ret && page < first + count; page += huge) {
        const struct page_run *runs;
        int found =
            pager_walk(walker, page, min_u64(huge, rig->layout.pages - page), NULL, &runs, err);

        ret = found < 0 ? found : 0;
        for (int i = 0; !ret && i < found; i++)
            ret = rig->sink.save(&rig->sink, runs[i].first, runs[i].count, runs[i].data, err);
    }
    pager_walker_destroy(walker);
    return ret;
}

int rig_evict(struct rig *rig, uint64_t first, uint64_t count, uint64_t *evicted_pages)
{
    int ret = pager_use_store(rig->pager, &rig->store, NULL);

    return ret ? ret : pager_evict(rig->pager, first, count, evicted_pages, NULL);
}

int walk_copy(struct pager *pager, uint64_t first, uint64_t count, void *buffer,
              struct vmm_error *err)
{
    size_t page_bytes = host_page_bytes();
    const struct page_run *runs;
    struct page_walker *walker;
    int found = pager_walker_create(pager, false, &walker, err);

    if (found)
        return found;
    found = pager_walk(walker, first, count, NULL, &runs, err);
    memset(buffer, 0xee, count * page_bytes);
    for (int i = 0; i < found; i++) {
        uint8_t *to = (uint8_t *)buffer + (runs[i].first - first) * page_bytes;

        if (runs[i].data)
            memcpy(to, runs[i].data, runs[i].count * page_bytes);
        else
            memset(to, 0, runs[i].count * page_bytes);
    }
    pager_walker_destroy(walker);
    return found < 0 ? found : 0;
}

bool rig_fault(struct rig *rig, unsigned vcpu, uint64_t page, bool write)
{
    for (int tries = 0; tries < 3; tries++) {
        if (!madvise(rig->layout.base + page * rig->layout.page_bytes, rig->layout.page_bytes,
                     write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
            return true;
        if (!rig->exits || pager_resolve(rig->pager, vcpu, page, NULL))
            break;
    }
    return false;
}

AS_THE_GUEST uint64_t rig_peek(const struct rig *rig, uint64_t page, size_t word)
{
    return ((volatile uint64_t *)(rig->layout.base + page * rig->layout.page_bytes))[word];
}

AS_THE_GUEST void rig_poke(const struct rig *rig, uint64_t page, uint64_t value)
{
    *(volatile uint64_t *)(rig->layout.base + page * rig->layout.page_bytes) = value;
}

AS_THE_GUEST bool rig_page_is(const struct rig *rig, const uint8_t *data, uint64_t head,
                              uint64_t rest)
{
    const volatile uint64_t *words = (const volatile uint64_t *)data;

    for (size_t i = 0; i < rig->layout.page_bytes / sizeof(*words); i++)
        if (words[i] != (i ? rest : head))
            return false;
    return true;
}
