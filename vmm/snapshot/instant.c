#include "vmm/snapshot/instant.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/host.h"

#define SPOOL_SHARE 8 /* of guest memory */

int instant_check(const struct instant *instant, struct vmm_error *err)
{
    int reason = instant->stop;

    if (reason == ECANCELED)
        return error_set(err, reason, "the %s was cancelled", instant->noun);
    return reason
               ? error_set(err, reason, "the VM exited before its %s was complete", instant->noun)
               : 0;
}

static int save_early(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    struct instant *instant = CONTAINER_OF(sink, struct instant, early);
    int ret = keeper_make_room(machine_keeper(instant->machine),
                               data ? count * host_page_bytes() : 0, false, err);

    if (ret || (data && spool_put(&instant->spool, first, count, data)))
        return ret;
    return instant->sink.save(&instant->sink, first, count, data, err);
}

static int copy_memory(struct instant *instant, uint64_t first, uint64_t count,
                       struct page_walker *walker, struct vmm_error *err)
{
    const struct page_run *runs = NULL;
    int run_count = pager_walk(walker, first, count,
                               instant->wanted ? instant->wanted + first / 64 : NULL, &runs, err);
    int ret = run_count < 0 ? run_count : 0;

    for (int i = 0; !ret && i < run_count; i++)
        ret = instant->sink.save(&instant->sink, runs[i].first, runs[i].count, runs[i].data, err);
    pager_walk_end(walker);
    return ret;
}

int instant_copy_chunk(struct instant *instant, uint64_t first, unsigned lane,
                       struct vmm_error *err)
{
    uint64_t pages = machine_memory(instant->machine)->layout.pages, count = instant->chunk_pages;
    const struct placed_disk *placed = disk_set_find(&instant->disks, first, &count);
    int ret = instant_check(instant, err);

    if (ret || (!placed && (first >= pages || instant->copied_memory)))
        return ret;
    count = placed ? count : min_u64(count, pages - first);
    ret = spool_drain(&instant->spool, &instant->sink, err);
    /* For a copy of the pages, and for another where they go. */
    if (!ret)
        ret = keeper_make_room(machine_keeper(instant->machine), 2 * count * host_page_bytes(),
                               true, err);
    if (!ret)
        ret = placed ? disk_pay(placed->disk, &instant->watches[placed - instant->disks.list],
                                first - placed->first, count, instant->lanes[lane].room, err)
                     : copy_memory(instant, first, count, instant->lanes[lane].walker, err);
    instant->done_pages += count;
    return ret;
}

static int run_chunk(void *opaque, uint64_t first, uint64_t count, unsigned thread,
                     struct vmm_error *err)
{
    struct instant *instant = opaque;

    (void)count;
    return (instant->copy ? instant->copy : instant_copy_chunk)(instant, first, thread, err);
}

/* A running guest keeps half of the CPUs, and one under a limit as much memory as it can. */
static unsigned count_threads(const struct instant *instant)
{
    if (machine_config(instant->machine)->memory_limit_bytes)
        return 1;
    return instant->live ? (parallel_threads() + 1) / 2 : parallel_threads();
}

static int copy_until(struct instant *instant, uint64_t end, struct vmm_error *err)
{
    return parallel_run(&(struct parallel_work){machine_spawner(instant->machine),
                                                count_threads(instant), end, instant->chunk_pages,
                                                run_chunk, instant},
                        err);
}

int instant_copy(struct instant *instant, struct vmm_error *err)
{
    if (instant->disks.count)
        return copy_until(instant, instant->disks.end, err);
    return instant->live ? copy_until(instant, machine_memory(instant->machine)->layout.pages, err)
                         : 0;
}

static bool can_be_live(struct instant *instant)
{
    struct vmm_error why;

    if (instant->pause)
        return false;
    if (!pager_capture_prepare(machine_memory(instant->machine)->pager, &why))
        return true;
    log_warning(machine_log(instant->machine), "the VM pauses for the whole %s: %s", instant->noun,
                why.message);
    return false;
}

static int prepare_disks(struct instant *instant, struct vmm_error *err)
{
    if (instant->disks.count && !(instant->owed = bitmap_new(instant->disks.end + 1)))
        return error_no_memory(err);
    for (unsigned i = 0; i < instant->disks.count; i++) {
        const struct placed_disk *placed = &instant->disks.list[i];

        bitmap_set(instant->owed, placed->first, placed->blocks);
        instant->watches[i] = (struct disk_watch){.owed = instant->owed + placed->first / 64,
                                                  .sink = &instant->sink,
                                                  .first = placed->first,
                                                  .over_base = instant->over_base};
        instant->total_pages += placed->blocks;
    }
    return 0;
}

int instant_prepare(struct instant *instant, struct vmm_error *err)
{
    const struct guest_memory *memory = machine_memory(instant->machine);
    const struct pager_layout *layout = &memory->layout;
    int ret;

    instant->early.save = save_early;
    instant->chunk_pages = layout->huge_pages;
    instant->total_pages = layout->pages;
    instant->shape = state_new();
    instant->state = state_new();
    ret = instant->shape && instant->state ? prepare_disks(instant, err) : error_no_memory(err);
    if (ret || (ret = machine_save_shape(instant->machine, &instant->disks, instant->shape, err)))
        return ret;
    instant->live = can_be_live(instant);
    if (instant->live && instant->slow_sink && host_has_memory_to_spare())
        spool_open(&instant->spool, memory->size_bytes / SPOOL_SHARE, layout->page_bytes,
                   layout->pmd_pages * layout->page_bytes);
    for (unsigned i = 0; !ret && i <= SPARE_LANE; i++) {
        struct lane_room *lane = &instant->lanes[i];

        if (i >= count_threads(instant) && i != SPARE_LANE)
            continue;
        ret = pager_walker_create(memory->pager, instant->live, &lane->walker, err);
        if (!ret && instant->disks.count && !(lane->room = reserve_memory(DISK_MAX_BYTES)))
            ret = error_no_memory(err);
    }
    return ret;
}

static int begin(struct instant *instant, struct vmm_job *job, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(instant->machine);
    int ret = machine_save(instant->machine, instant->state, err);

    if (ret || (instant->choose && (ret = instant->choose(instant, err))))
        return ret;
    for (unsigned i = 0; i < instant->disks.count; i++)
        disk_watch(instant->disks.list[i].disk, &instant->watches[i]);
    instant->watching = true;
    if (instant->live)
        return pager_capture_begin(memory->pager, instant->wanted, &instant->early, err);
    job_set_phase(job, "writing");
    instant->guest_waits = machine_state(instant->machine) == VMM_STATE_RUNNING;
    ret = copy_until(instant, memory->layout.pages, err);
    instant->guest_waits = false;
    instant->copied_memory = true;
    return ret;
}

int instant_take(struct instant *instant, struct vmm_job *job, struct vmm_error *err)
{
    uint64_t start_ns = monotonic_ns();
    int thawed, ret;

    job_set_phase(job, "pausing");
    ret = machine_freeze(instant->machine, err);
    if (ret)
        return ret;
    ret = begin(instant, job, err);
    thawed = machine_thaw(instant->machine, ret ? NULL : err);
    instant->downtime_ns = monotonic_ns() - start_ns;
    job_set_phase(job, "writing");
    return ret ? ret : thawed;
}

int instant_end(struct instant *instant, int ret, struct vmm_error *err)
{
    int ended = instant->live
                    ? pager_capture_end(machine_memory(instant->machine)->pager, ret ? NULL : err)
                    : 0;

    ret = ret ? ret : ended;
    for (unsigned i = 0; instant->watching && i < instant->disks.count; i++) {
        ended = disk_unwatch(instant->disks.list[i].disk, &instant->watches[i], ret ? NULL : err);
        ret = ret ? ret : ended;
    }
    if (!ret)
        ret = spool_drain(&instant->spool, &instant->sink, err);
    spool_close(&instant->spool);
    return ret && instant->stop ? instant_check(instant, err) : ret;
}

void instant_free(struct instant *instant)
{
    for (unsigned i = 0; i <= SPARE_LANE; i++) {
        pager_walker_destroy(instant->lanes[i].walker);
        if (instant->lanes[i].room)
            munmap(instant->lanes[i].room, DISK_MAX_BYTES);
    }
    disk_set_release(&instant->disks);
    state_free(instant->shape);
    state_free(instant->state);
    free(instant->wanted);
    free(instant->owed);
}

int instant_cancel(void *context, struct vmm_error *err)
{
    (void)err;
    ((struct instant *)context)->stop = ECANCELED;
    return 0;
}

void instant_abort(void *context)
{
    int running = 0;

    atomic_compare_exchange_strong(&((struct instant *)context)->stop, &running, ESHUTDOWN);
}

void instant_status(void *context, struct vmm_job_status *status)
{
    struct instant *instant = context;

    status->total_bytes = instant->total_pages * host_page_bytes();
    status->done_bytes = instant->done_pages * host_page_bytes();
    status->downtime_us = instant->downtime_ns / NS_PER_US;
    status->live = instant->live;
}
