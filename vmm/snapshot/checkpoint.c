/*
 * Checkpoints, and rolling back to one. Each has a slot of the pool for every page of memory, which
 * it shares with the one before unless the page has changed. A disk's block gets a slot only when
 * it is about to change. Each knows what has changed since it, and a rollback puts just that back.
 */
#include <stdio.h>
#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/snapshot/history.h"
#include "vmm/snapshot/instant.h"

#define DEFAULT_TAG "default"
#define FEW_PAGES   256

struct checkpoint {
    struct checkpoint *older;
    char tag[VMM_MAX_NAME + 1];
    struct snapshot_history *history;
    struct state *state;
    struct page_sink sink;
    uint32_t *slots; /* by page, of memory and then of the disks */
    struct dirty_consumer changed;
    struct disk_set disks;
    uint64_t *owed; /* the blocks that the disks themselves still hold */
    struct disk_watch watches[VMM_MAX_DISKS];
};

struct task {
    struct instant instant; /* a rollback uses only its counters */
    struct snapshot_history *history;
    char tag[VMM_MAX_NAME + 1];
    struct checkpoint *point;
    uint8_t *rooms; /* of a rollback: DISK_MAX_BYTES for each thread */
    _Atomic uint64_t bytes;
};

static struct guest_memory *memory_of(const struct checkpoint *point)
{
    return machine_memory(point->history->machine);
}

static void discard(struct checkpoint *point)
{
    struct snapshot_history *history = point->history;
    uint64_t pages = memory_of(point)->layout.pages;

    for (unsigned i = 0; i < point->disks.count; i++)
        disk_unwatch(point->disks.list[i].disk, &point->watches[i], NULL);
    dirty_close(&memory_of(point)->dirty, &point->changed);
    if (point->slots)
        pool_count(&history->pool, point->slots, pages, -1);
    for (uint64_t at = pages, end; point->slots && point->owed && at < point->disks.end; at = end) {
        at = bitmap_find(point->owed, at, point->disks.end, false);
        end = bitmap_find(point->owed, at, point->disks.end, true);
        pool_count(&history->pool, point->slots + at, end - at, -1);
    }
    if (history->current == point)
        history->current = NULL;
    if (!history->checkpoints)
        pool_close(&history->pool);
    disk_set_release(&point->disks);
    state_free(point->state);
    free(point->slots);
    free(point->owed);
    free(point);
}

/* With an empty tag, the latest. */
static struct checkpoint **find(struct snapshot_history *history, const char *tag)
{
    struct checkpoint **link = &history->checkpoints;

    while (*link && *tag && strcmp((*link)->tag, tag) != 0)
        link = &(*link)->older;
    return link;
}

static void drop(struct checkpoint **link)
{
    struct checkpoint *point = *link;

    *link = point->older;
    discard(point);
}

void checkpoints_free(struct snapshot_history *history)
{
    while (history->checkpoints)
        drop(&history->checkpoints);
}

static int refuse_tag(const char *tag, struct vmm_error *err)
{
    return *tag
               ? error_set(err, ENOENT, "the VM has no checkpoint '%s'", tag)
               : error_set(err, ENOENT, "the VM has no checkpoint; take one with 'vmm checkpoint'");
}

/* ---- Taking one ---- */

static int save_blocks(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                       struct vmm_error *err)
{
    struct checkpoint *point = CONTAINER_OF(sink, struct checkpoint, sink);

    return pool_put(&point->history->pool, point->slots + first, count, data, err);
}

static int save_pages(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    struct task *task = CONTAINER_OF(sink, struct task, instant.sink);

    task->bytes += data ? count * host_page_bytes() : 0;
    return save_blocks(&task->point->sink, first, count, data, err);
}

static int choose(struct instant *instant, struct vmm_error *err)
{
    struct checkpoint *point = CONTAINER_OF(instant, struct task, instant)->point;
    const struct checkpoint *before = point->history->current;
    struct guest_memory *memory = memory_of(point);
    int ret = dirty_sync(&memory->dirty, err);

    if (before)
        bitmap_or(instant->wanted, before->changed.pages, memory->layout.pages);
    bitmap_clear(point->changed.pages, 0, memory->layout.pages);
    for (unsigned i = 0; i < point->disks.count; i++)
        disk_watch(point->disks.list[i].disk, &point->watches[i]);
    return ret;
}

static int prepare(struct task *task, struct checkpoint *point, struct vmm_error *err)
{
    struct snapshot_history *history = task->history;
    const struct checkpoint *before = history->current;
    uint64_t pages = memory_of(point)->layout.pages;
    int ret = pool_open(&history->pool, machine_config(history->machine)->disk_folder, err);

    if (ret || (ret = machine_list_disks(history->machine, DISKS_ALL, &point->disks, err)))
        return ret;
    point->slots = calloc(point->disks.end, sizeof(*point->slots));
    point->owed = bitmap_new(point->disks.end + 1);
    task->instant.wanted = before ? bitmap_new(pages) : NULL;
    if (!point->slots || !point->owed || (before && !task->instant.wanted))
        return error_no_memory(err);
    if (before)
        pool_count(&history->pool, memcpy(point->slots, before->slots, pages * sizeof(uint32_t)),
                   pages, 1);
    bitmap_set(point->owed, pages, point->disks.end - pages);
    ret = dirty_open_wide(&memory_of(point)->dirty, &point->changed, point->disks.end + 1, err);
    for (unsigned i = 0; !ret && i < point->disks.count; i++) {
        uint64_t first = point->disks.list[i].first;

        point->watches[i] =
            (struct disk_watch){point->changed.pages + first / 64, point->owed + first / 64,
                                &point->sink, .first = first};
    }
    return ret;
}

static int take(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct task *task = context;
    struct snapshot_history *history = task->history;
    const char *tag = *task->tag ? task->tag : DEFAULT_TAG;
    struct checkpoint *point;
    unsigned others = 0;
    int ret;

    for (point = history->checkpoints; point; point = point->older)
        others += strcmp(point->tag, tag) != 0;
    if (others == VMM_MAX_CHECKPOINTS)
        return error_set(err, ENOSPC,
                         "a VM keeps at most %d checkpoints; delete one, or reuse its tag",
                         VMM_MAX_CHECKPOINTS);
    point = task->point = calloc(1, sizeof(*point));
    if (!point)
        return error_no_memory(err);
    *point = (struct checkpoint){.history = history, .sink.save = save_blocks};
    snprintf(point->tag, sizeof(point->tag), "%s", tag);
    if (!(ret = prepare(task, point, err)) && !(ret = instant_prepare(&task->instant, err)) &&
        !(ret = instant_take(&task->instant, job, err)))
        ret = instant_copy(&task->instant, err);
    ret = instant_end(&task->instant, ret, err);
    if (ret) {
        discard(point);
        return ret;
    }
    point->state = task->instant.state;
    task->instant.state = NULL;
    point->older = history->checkpoints;
    history->current = history->checkpoints = point;
    for (struct checkpoint **link = &point->older; *link; link = &(*link)->older) {
        if (!strcmp((*link)->tag, tag)) {
            drop(link);
            break;
        }
    }
    return 0;
}

static int remove_one(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct task *task = context;
    struct checkpoint **link = find(task->history, task->tag);

    (void)job;
    if (!*link)
        return refuse_tag(task->tag, err);
    drop(link);
    return 0;
}

/* ---- Rolling back ---- */

static int put_memory_back(struct checkpoint *point, uint64_t first, uint64_t count,
                           struct vmm_error *err)
{
    struct guest_memory *memory = memory_of(point);
    char *start = (char *)memory->layout.base + first * memory->layout.page_bytes;
    int ret;

    dirty_mark(&memory->dirty, first, count);
    if (count == memory->layout.huge_pages &&
        is_all_zero(point->slots + first, count * sizeof(*point->slots))) {
        ret = pager_discard(memory->pager, first, count);
        return ret ? error_code(err, ret, "cannot clear guest memory") : 0;
    }
    ret = pager_hold(memory->pager, first, count);
    if (ret)
        return error_code(err, ret, "cannot write guest memory");
    ret = pool_get(&point->history->pool, point->slots + first, count, (uint8_t *)start, err);
    __builtin___clear_cache(start, start + count * memory->layout.page_bytes);
    pager_release(memory->pager, first, count);
    return ret;
}

static int put_back(void *opaque, uint64_t first, uint64_t length, unsigned thread,
                    struct vmm_error *err)
{
    struct task *task = opaque;
    struct checkpoint *point = task->point;
    uint8_t *room = task->rooms + thread * DISK_MAX_BYTES;
    int ret = 0;

    for (uint64_t end = first + length, count;
         !ret && (count = bitmap_next_run(point->changed.pages, &first, end)); first += count) {
        const struct placed_disk *placed = disk_set_find(&point->disks, first, &count);
        uint64_t most = placed ? DISK_MAX_BLOCKS : memory_of(point)->layout.huge_pages;

        count = min_u64(count, most - first % most);
        if (!placed)
            ret = put_memory_back(point, first, count, err);
        else if (!(ret = pool_get(&point->history->pool, point->slots + first, count, room, err)))
            ret = disk_write(placed->disk, first - placed->first, count, room, err);
        task->instant.done_pages += count;
        task->bytes += count * host_page_bytes();
    }
    return ret;
}

/* The guest waits, so all CPUs may help. */
static int put_all_back(struct task *task, struct vmm_error *err)
{
    const struct checkpoint *point = task->point;
    uint64_t pages = bitmap_count(point->changed.pages, 0, point->disks.end);

    task->instant.total_pages = pages;
    return parallel_run(&(struct parallel_work){machine_spawner(task->history->machine),
                                                pages < FEW_PAGES ? 1 : parallel_threads(),
                                                point->disks.end, DISK_SET_ALIGNMENT, put_back,
                                                task},
                        err);
}

static int go_back(struct task *task, struct checkpoint *point, struct vmm_error *err)
{
    struct machine *machine = task->history->machine;
    struct dirty_log *log = &memory_of(point)->dirty;
    struct state *state = NULL;
    const void *data;
    size_t length;
    int ret = state_encode(point->state, &data, &length, err);

    for (unsigned i = 0; !ret && i < point->disks.count; i++)
        if (point->watches[i].error.code)
            ret = error_set(err, EIO, "checkpoint '%s' was given up as the guest wrote: %s",
                            point->tag, point->watches[i].error.message);
    if (ret || (ret = state_parse(data, length, &state, err)))
        return ret;
    machine_forget(machine);
    if (!(ret = dirty_sync(log, err)) && !(ret = put_all_back(task, err)) &&
        !(ret = dirty_sync(log, err))) {
        bitmap_clear(point->changed.pages, 0, point->disks.end);
        task->history->current = point;
        ret = machine_load(machine, state, WAKE_ROLLED_BACK, err);
    }
    if (ret)
        error_prefix(err, "the VM is paused until a rollback succeeds");
    state_free(state);
    return ret;
}

static int roll_back(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct task *task = context;
    struct machine *machine = task->history->machine;
    struct checkpoint *point = task->point = *find(task->history, task->tag);
    uint8_t *room = task->rooms = malloc(MAX_THREADS * DISK_MAX_BYTES);
    uint64_t start_ns = monotonic_ns();
    int thawed, ret = !point ? refuse_tag(task->tag, err)
                      : room ? machine_freeze(machine, err)
                             : error_no_memory(err);

    if (!ret) {
        job_set_phase(job, "writing");
        ret = go_back(task, point, err);
        thawed = machine_thaw(machine, ret ? NULL : err);
        task->instant.downtime_ns = monotonic_ns() - start_ns;
        ret = ret ? ret : thawed;
    }
    free(room);
    return ret;
}

/* ---- The jobs ---- */

static int refuse_cancel(void *context, struct vmm_error *err)
{
    (void)context;
    return error_set(err, EBUSY, "a rollback cannot be cancelled");
}

static void get_status(void *context, struct vmm_job_status *status)
{
    instant_status(context, status);
    status->bytes = ((struct task *)context)->bytes;
}

static void destroy(void *context)
{
    instant_free(context);
    free(context);
}

int checkpoint_start(struct snapshot_history *history, enum checkpoint_action action,
                     const char *tag, struct vmm_job **job, struct vmm_error *err)
{
    static const struct job_ops ops[] = {
        [CHECKPOINT_TAKE] = {"checkpoint", take, instant_cancel, instant_abort, get_status,
                             destroy},
        [CHECKPOINT_DELETE] = {"deletion of a checkpoint", remove_one, instant_cancel,
                               instant_abort, get_status, destroy},
        [CHECKPOINT_ROLL_BACK] = {"rollback", roll_back, refuse_cancel, instant_abort, get_status,
                                  destroy},
    };
    struct task *task;
    int ret = machine_require_live(history->machine, err);

    if (ret)
        return ret;
    if (tag && (!*tag || strlen(tag) > VMM_MAX_NAME))
        return error_set(err, EINVAL, "a tag has 1 to %d bytes", VMM_MAX_NAME);
    task = calloc(1, sizeof(*task));
    if (!task)
        return error_no_memory(err);
    task->instant = (struct instant){
        history->machine, "checkpoint", {save_pages}, .slow_sink = true, .choose = choose};
    task->history = history;
    snprintf(task->tag, sizeof(task->tag), "%s", tag ? tag : "");
    ret = job_start(history->machine, &ops[action], task, job, err);
    if (ret)
        destroy(task);
    return ret;
}
