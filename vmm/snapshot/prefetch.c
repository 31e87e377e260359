#include "vmm/snapshot/prefetch.h"

#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/host.h"
#include "vmm/snapshot/bulk.h"
#include "vmm/snapshot/record.h"

#define LIMIT_FLOOR_BYTES (16 * MIB)
#define LIMIT_BYTES       GIB

/* The record is stored as it grows, since clones are often simply killed. */
#define STORE_INTERVAL_MS 250
#define RECORDING_MS      10000

/* A record that misses less than one page in this many is left alone. */
#define TOLERANCE 32

struct prefetcher {
    struct machine *machine;
    struct lazy_source *lazy;
    const struct layer *layer;
    char path[PATH_MAX];
    struct thread thread;
    pthread_mutex_t lock;
    pthread_cond_t stopping;
    atomic_bool stop;
};

uint64_t prefetch_limit_pages(const struct pager_layout *layout)
{
    uint64_t quarter_bytes = layout->pages * layout->page_bytes / 4;

    return min_u64(max_u64(quarter_bytes, LIMIT_FLOOR_BYTES), LIMIT_BYTES) / layout->page_bytes;
}

/* What this guest waited for comes first, so that a record that has gone stale is replaced. */
static int update_record(struct prefetcher *prefetcher, struct vmm_error *err)
{
    const struct pager_layout *layout = &machine_memory(prefetcher->machine)->layout;
    uint64_t limit = prefetch_limit_pages(layout), count, missed = 0;
    const uint64_t *known = prefetcher->lazy->known;
    uint64_t *set = bitmap_new(layout->pages);
    int ret = 0;

    if (!set)
        return error_no_memory(err);
    bitmap_or(set, prefetcher->lazy->heat->hot, layout->pages);
    count = bitmap_count(set, 0, layout->pages);
    for (uint64_t i = 0; i < bitmap_words(layout->pages); i++) {
        missed += (uint64_t)__builtin_popcountll(set[i] & ~known[i]);
        if (count < limit) {
            count += (uint64_t)__builtin_popcountll(known[i] & ~set[i]);
            set[i] |= known[i];
        }
    }
    if (missed * TOLERANCE > count)
        ret = record_store(prefetcher->layer, prefetcher->path, set, err);
    free(set);
    return ret;
}

/* False once the thread should end. */
static bool rest(struct prefetcher *prefetcher)
{
    uint64_t deadline_ns = deadline_after_ms(STORE_INTERVAL_MS);

    pthread_mutex_lock(&prefetcher->lock);
    while (!prefetcher->stop &&
           cond_wait_until(&prefetcher->stopping, &prefetcher->lock, deadline_ns))
        continue;
    pthread_mutex_unlock(&prefetcher->lock);
    return !prefetcher->stop;
}

static void keep_record(struct prefetcher *prefetcher)
{
    struct lazy_source *lazy = prefetcher->lazy;
    bool going = true, storing = lazy->known && record_can_store(prefetcher->path);
    uint64_t recorded_faults = 0;
    struct vmm_error error;

    lazy->allowance = storing ? lazy->allowance : 0;
    for (unsigned run_ms = 0; going && run_ms < RECORDING_MS;) {
        going = rest(prefetcher) && !lazy->released;
        if (machine_state(prefetcher->machine) != VMM_STATE_PAUSED)
            run_ms += STORE_INTERVAL_MS;
        if (!storing || lazy->faults == recorded_faults)
            continue;
        recorded_faults = lazy->faults;
        storing = !update_record(prefetcher, &error);
        if (!storing)
            log_debug(machine_log(prefetcher->machine), "the working set is not recorded: %s",
                      error.message);
    }
    lazy->allowance = 0;
}

static void prefetcher_main(void *opaque)
{
    struct prefetcher *prefetcher = opaque;
    struct machine *machine = prefetcher->machine;
    struct lazy_source *lazy = prefetcher->lazy;
    uint64_t *found = record_load(prefetcher->layer, prefetcher->path);
    struct vmm_error error;

    lazy->known = found ? found : bitmap_new(machine_memory(machine)->layout.pages);
    if (((found && bulk_install(machine_memory(machine)->pager, &lazy->source, lazy->image, found,
                                &prefetcher->stop, &error)) ||
         pager_finish(machine_memory(machine)->pager, &lazy->source, &error)) &&
        machine_state(machine) != VMM_STATE_EXITED)
        log_warning(machine_log(machine), "prefetch has stopped: %s", error.message);
    keep_record(prefetcher);
    /* A VM that is aged or limited is meant to stay small, and a snapshot is as good as a cold
     * store. */
    while (!machine_keeper(machine) && !lazy->released && rest(prefetcher))
        lazy->source.pull = host_has_memory_to_spare();
    lazy_put(lazy);
}

struct prefetcher *prefetcher_start(struct machine *machine, struct lazy_source *lazy)
{
    struct prefetcher *prefetcher = calloc(1, sizeof(*prefetcher));

    if (!prefetcher)
        return NULL;
    prefetcher->machine = machine;
    prefetcher->lazy = lazy;
    prefetcher->layer = lazy->image->layers[0];
    pthread_mutex_init(&prefetcher->lock, NULL);
    pthread_cond_init(&prefetcher->stopping, NULL);
    lazy->users++;
    if (realpath(prefetcher->layer->path, prefetcher->path) &&
        !thread_start(&prefetcher->thread, machine_spawner(machine), THREAD_CONTROL, "vmm-prefetch",
                      prefetcher_main, prefetcher, NULL))
        return prefetcher;
    lazy->allowance = 0;
    lazy_put(lazy);
    free(prefetcher);
    return NULL;
}

void prefetcher_stop(struct prefetcher *prefetcher)
{
    if (!prefetcher)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->stop = true;
    pthread_cond_signal(&prefetcher->stopping);
    pthread_mutex_unlock(&prefetcher->lock);
    thread_join(&prefetcher->thread);
    free(prefetcher);
}
