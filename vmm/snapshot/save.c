/* The snapshot job: chooses the pages to look at, and gives the writer them as of one instant. */
#include <stdlib.h>
#include <sys/stat.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/host.h"
#include "vmm/machine/job.h"
#include "vmm/snapshot/history.h"
#include "vmm/snapshot/parallel.h"
#include "vmm/snapshot/spool.h"

#define SPOOL_SHARE 8 /* of guest memory */

struct save {
    struct snapshot_history *history;
    struct machine *machine;
    char *path, *base_path, *memory_path;
    bool pause, memory_diff;

    struct image *base;
    struct writer writer;
    struct page_sink sink; /* for pages that are about to change */
    struct spool spool;
    struct page_walker *walkers[MAX_THREADS];
    struct state *shape, *state;
    uint64_t *wanted; /* the pages that may differ from the base; NULL means all */
    uint64_t *taken;  /* moved out of history->changed, and owed to it after a failure */
    bool was_logging; /* history->changed reaches back to history->latest */
    bool guest_waits; /* it would be running but for this job */

    atomic_int stop; /* why the job must end, or 0 */
    atomic_bool live;
    _Atomic uint64_t done_pages, downtime_ns;
};

static int check_stop(const struct save *save, struct vmm_error *err)
{
    int reason = save->stop;

    if (reason == ECANCELED)
        return error_set(err, reason, "the snapshot was cancelled");
    return reason ? error_set(err, reason, "the VM exited before its snapshot was complete") : 0;
}

static int save_early(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    struct save *save = CONTAINER_OF(sink, struct save, sink);
    int ret = keeper_make_room(machine_keeper(save->machine), data ? count * host_page_bytes() : 0,
                               false, err);

    if (ret || (data && spool_put(&save->spool, first, count, data)))
        return ret;
    return writer_save(&save->writer, first, count, data, err);
}

static int save_chunk(void *opaque, uint64_t first, uint64_t count, unsigned thread,
                      struct vmm_error *err)
{
    struct save *save = opaque;
    struct keeper *keeper = machine_keeper(save->machine);
    const struct page_run *runs = NULL;
    int run_count = 0, ret = check_stop(save, err);

    if (!ret)
        ret = spool_drain(&save->spool, &save->writer, err);
    /* For a copy of the pages, and for another in the file. */
    if (!ret)
        ret = keeper_make_room(keeper, 2 * count * host_page_bytes(), true, err);
    if (!ret &&
        (run_count = pager_walk(save->walkers[thread], first, count,
                                save->wanted ? save->wanted + first / 64 : NULL, &runs, err)) < 0)
        ret = run_count;
    for (int i = 0; !ret && i < run_count; i++)
        ret = writer_save(&save->writer, runs[i].first, runs[i].count, runs[i].data, err);
    pager_walk_end(save->walkers[thread]);
    if (!ret && keeper && keeper->limit_bytes)
        ret = writer_write_through(&save->writer, first, count, err);
    else if (!save->guest_waits)
        writer_write_behind(&save->writer, first, count);
    save->done_pages += count;
    return ret;
}

static int save_memory(struct save *save, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(save->machine);
    /* A running guest keeps half of the CPUs, and one under a limit as much memory as it can. */
    unsigned threads = machine_config(save->machine)->memory_limit_bytes ? 1
                       : save->live ? (parallel_threads() + 1) / 2
                                    : parallel_threads();
    struct parallel_work work = {machine_spawner(save->machine), threads,    memory->layout.pages,
                                 memory->layout.huge_pages,      save_chunk, save};
    int ret = 0;

    for (unsigned i = 0; !ret && i < threads; i++)
        ret = pager_walker_create(memory->pager, save->live, &save->walkers[i], err);
    return ret ? ret : parallel_run(&work, err);
}

static bool base_is(const struct save *save, const struct snapshot_id *id)
{
    return save->base && id_equal(&save->base->layers[0]->metadata.id, id);
}

/*
 * While frozen. The writer compares checksums, so any base will do and `wanted` only saves work:
 * it leaves out what the dirty log, or else the pager, knows to be as it was in the base.
 */
static int choose_pages(struct save *save, struct vmm_error *err)
{
    struct snapshot_history *history = save->history;
    struct guest_memory *memory = machine_memory(save->machine);
    uint64_t pages = memory->layout.pages;
    bool follows = base_is(save, &history->latest);

    if (history->changed.pages) {
        int ret = dirty_sync(&memory->dirty, err);

        if (ret)
            return ret;
        save->taken = bitmap_new(pages);
        if (!save->taken)
            return error_no_memory(err);
        bitmap_or(save->taken, history->changed.pages, pages);
        bitmap_clear(history->changed.pages, 0, pages);
    }
    if (!follows && !base_is(save, &history->origin))
        return 0;
    save->wanted = bitmap_new(pages);
    if (!save->wanted)
        return error_no_memory(err);
    if (follows && save->was_logging) {
        bitmap_or(save->wanted, save->taken, pages);
        return 0;
    }
    pager_absent_bitmap(memory->pager, save->wanted);
    for (uint64_t i = 0; i < bitmap_words(pages); i++)
        save->wanted[i] = ~save->wanted[i];
    bitmap_clear(save->wanted, pages, bitmap_words(pages) * 64 - pages);
    return 0;
}

/* Whether the guest can run while its memory is written. */
static bool prepare_live(struct save *save)
{
    struct machine *machine = save->machine;
    struct vmm_error why;

    if (save->pause || machine_state(machine) != VMM_STATE_RUNNING)
        return false;
    if (!pager_capture_prepare(machine_memory(machine)->pager, &why))
        return true;
    log_warning(machine_log(machine), "the VM pauses for the whole snapshot: %s", why.message);
    return false;
}

/* Stops the guest for its state, and for its memory too unless the pager can capture that. */
static int save_instant(struct vmm_job *job, struct save *save, struct vmm_error *err)
{
    struct machine *machine = save->machine;
    uint64_t start_ns = monotonic_ns();
    int thawed, ret = machine_freeze(machine, err);

    if (ret)
        return ret;
    ret = machine_save(machine, save->state, err);
    if (!ret)
        ret = choose_pages(save, err);
    if (!ret && save->live) {
        ret = pager_capture_begin(machine_memory(machine)->pager, save->wanted, &save->sink, err);
    } else if (!ret) {
        job_set_phase(job, "writing");
        save->guest_waits = machine_state(machine) == VMM_STATE_RUNNING;
        ret = save_memory(save, err);
    }
    thawed = machine_thaw(machine, ret ? NULL : err);
    save->downtime_ns = monotonic_ns() - start_ns;
    return ret ? ret : thawed;
}

static int capture(struct vmm_job *job, struct save *save, struct vmm_error *err)
{
    const struct guest_memory *memory = machine_memory(save->machine);
    const struct pager_layout *layout = &memory->layout;
    int ended, ret;

    save->live = prepare_live(save);
    if (save->live && host_has_memory_to_spare())
        spool_open(&save->spool, memory->size_bytes / SPOOL_SHARE, layout->page_bytes,
                   layout->pmd_pages * layout->page_bytes);
    job_set_phase(job, "pausing");
    ret = save_instant(job, save, err);
    if (!save->live)
        return ret;
    job_set_phase(job, "writing");
    if (!ret)
        ret = save_memory(save, err);
    ended = pager_capture_end(memory->pager, ret ? NULL : err);
    if (!ret && !ended)
        ret = spool_drain(&save->spool, &save->writer, err);
    spool_close(&save->spool);
    return ret ? ret : ended;
}

struct disk_search {
    struct stat target;
    bool found;
};

static void compare_disk(void *opaque, const struct vmm_device_info *device)
{
    struct disk_search *search = opaque;
    struct stat disk;

    if (device->kind == VMM_DEVICE_DISK && device->path && stat(device->path, &disk) == 0)
        search->found |=
            disk.st_dev == search->target.st_dev && disk.st_ino == search->target.st_ino;
}

/* The guest would go on writing to a file with no name, and lose all of it when it ends. */
static int check_not_a_disk(struct save *save, const char *path, struct vmm_error *err)
{
    struct disk_search search = {0};
    int ret = 0;

    if (path && stat(path, &search.target) == 0)
        ret = machine_list_devices(save->machine, compare_disk, &search, err);
    if (!ret && search.found)
        return error_set(err, EINVAL, "%s is one of the VM's disks; choose another path", path);
    return ret;
}

static int prepare(struct save *save, struct vmm_error *err)
{
    struct snapshot_history *history = save->history;
    struct guest_memory *memory = machine_memory(save->machine);
    struct writer_config config = {
        .path = save->path,
        .memory_path = save->memory_path,
        .page_bytes = (uint32_t)memory->layout.page_bytes,
        .pages = memory->layout.pages,
    };
    int ret = save->base_path ? image_open(save->base_path, &save->base, err) : 0;

    if (save->memory_diff && history->flat)
        save->base = image_get(history->flat);
    config.base = save->base;
    save->was_logging = history->changed.pages != NULL;
    if (!ret)
        ret = check_not_a_disk(save, save->path, err);
    if (!ret)
        ret = check_not_a_disk(save, save->memory_path, err);
    if (!ret)
        ret = writer_open(&save->writer, &config, err);
    if (!ret)
        ret = machine_save_shape(save->machine, save->shape, err);
    /* One link of a chain suggests another. */
    if (!ret && !save->was_logging && base_is(save, &history->latest))
        ret = dirty_open(&memory->dirty, &history->changed, err);
    return ret;
}

/* Only a snapshot that is in its place becomes what the next one is relative to. */
static void update_history(struct save *save, bool saved, struct image *flat)
{
    struct snapshot_history *history = save->history;
    struct guest_memory *memory = machine_memory(save->machine);

    if (saved ? !base_is(save, &history->latest) : !save->was_logging)
        dirty_close(&memory->dirty, &history->changed);
    else if (!saved && save->taken)
        bitmap_or(history->changed.pages, save->taken, memory->layout.pages);
    if (saved) {
        history->latest = save->writer.metadata.id;
        image_put(history->flat);
        history->flat = flat ? image_get(flat) : NULL;
    }
}

static int run(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct save *save = context;
    struct image *flat = NULL;
    int ret = prepare(save, err);

    if (!ret && (ret = capture(job, save, err)) && save->stop)
        ret = check_stop(save, err);
    if (!ret) {
        job_set_phase(job, "syncing");
        ret = writer_finish(&save->writer, save->shape, save->state,
                            heat_working_set(&machine_memory(save->machine)->heat), err);
    }
    /* With all of memory written, the guest's exit is no reason to throw the snapshot away. */
    if (!ret && save->stop == ECANCELED)
        ret = check_stop(save, err);
    if (!ret)
        ret = writer_publish(&save->writer, err);
    if (!ret && save->memory_path)
        ret = image_open(save->writer.file.path, &flat, err);
    update_history(save, !ret, flat);
    image_put(flat);
    return ret;
}

static int cancel(void *context, struct vmm_error *err)
{
    (void)err;
    ((struct save *)context)->stop = ECANCELED;
    return 0;
}

static void abort_save(void *context)
{
    int running = 0;

    atomic_compare_exchange_strong(&((struct save *)context)->stop, &running, ESHUTDOWN);
}

static void get_status(void *context, struct vmm_job_status *status)
{
    struct save *save = context;
    const struct guest_memory *memory = machine_memory(save->machine);

    status->total_bytes = memory->size_bytes;
    status->done_bytes = save->done_pages * memory->layout.page_bytes;
    status->bytes = save->writer.stored_pages * memory->layout.page_bytes;
    status->downtime_us = save->downtime_ns / NS_PER_US;
    status->live = save->live;
}

static void destroy(void *context)
{
    struct save *save = context;

    for (int i = 0; i < MAX_THREADS; i++)
        pager_walker_destroy(save->walkers[i]);
    writer_close(&save->writer);
    image_put(save->base);
    state_free(save->shape);
    state_free(save->state);
    free(save->wanted);
    free(save->taken);
    free(save->path);
    free(save->base_path);
    free(save->memory_path);
    free(save);
}

static const struct job_ops save_ops = {"snapshot", run, cancel, abort_save, get_status, destroy};

static int check_options(const struct vmm_snapshot *options, struct vmm_error *err)
{
    if (!options->path || !options->path[0])
        return error_set(err, EINVAL, "give the snapshot a path");
    if (options->base && options->memory_path)
        return error_set(err, EINVAL,
                         "a diff against a base cannot keep its memory in a separate file; ask for "
                         "a memory diff instead");
    if (options->memory_diff && !options->memory_path)
        return error_set(err, EINVAL, "a memory diff needs a memory file");
    return 0;
}

static bool copy_text(char **copy, const char *text)
{
    *copy = text ? strdup(text) : NULL;
    return *copy || !text;
}

int snapshot_start(struct snapshot_history *history, const struct vmm_snapshot *options,
                   struct vmm_job **job, struct vmm_error *err)
{
    struct save *save;
    int ret = check_options(options, err);

    if (!ret)
        ret = machine_require_live(history->machine, err);
    if (ret)
        return ret;
    save = calloc(1, sizeof(*save));
    if (!save)
        return error_no_memory(err);
    save->history = history;
    save->machine = history->machine;
    save->sink.save = save_early;
    save->pause = options->pause;
    save->memory_diff = options->memory_diff;
    save->shape = state_new();
    save->state = state_new();
    if (save->shape && save->state && copy_text(&save->path, options->path) &&
        copy_text(&save->base_path, options->base) &&
        copy_text(&save->memory_path, options->memory_path))
        ret = job_start(save->machine, &save_ops, save, job, err);
    else
        ret = error_no_memory(err);
    if (ret)
        destroy(save);
    return ret;
}
