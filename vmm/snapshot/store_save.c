/*
 * Saves a VM to a store. That can be slow, so most of it is sent in rounds while the guest runs and
 * is never held up. What has changed since then is taken as one instant or, to park, in a pause.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "vmm/base/bitmap.h"
#include "vmm/snapshot/instant.h"
#include "vmm/snapshot/store.h"

#define MAX_ROUNDS  8
#define SMALL_BYTES (4 * MIB) /* takes no longer than the requests that end a save */

struct store_save {
    struct instant instant;
    struct snapshot_history *history;
    struct machine *machine;
    bool park, all_disks;
    uint64_t holder;

    int link;
    pthread_mutex_t send_lock;
    atomic_bool committing;
    _Atomic uint64_t sent_bytes;
    struct dirty_consumer changed; /* of memory and disks: what is still to be sent */
    struct disk_watch watches[VMM_MAX_DISKS];
    uint64_t *round; /* what is being sent */
    struct page_walker *walker;
    uint8_t *room;
};

/* After a send has failed too, since vmm-store says why before it ends. */
static int await_answer(struct store_save *save, struct store_message *answer,
                        struct vmm_error *err)
{
    struct vmm_error text;
    int ret = store_receive(save->link, answer, NULL, &text);

    if (ret && instant_check(&save->instant, err))
        return error_negative(save->instant.stop);
    if (!ret && answer->kind != STORE_DONE)
        return error_set(err, EPROTO, "vmm-store is of another release than the monitor");
    return ret ? error_set(err, ret, "%s", text.message) : 0;
}

static int send_message(struct store_save *save, struct store_message message, const void *data,
                        struct vmm_error *err)
{
    pthread_mutex_lock(&save->send_lock);

    int ret = store_send(save->link, message, data);

    if (ret && !await_answer(save, &message, err))
        error_write(err, ret, "vmm-store has ended");
    pthread_mutex_unlock(&save->send_lock);
    return ret && err ? err->code : ret;
}

static int send_pages(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    return send_message(CONTAINER_OF(sink, struct store_save, instant.sink),
                        (struct store_message){data ? STORE_PAGES : STORE_ZEROS, first, count,
                                               data ? count * host_page_bytes() : 0},
                        data, err);
}

static int send_and_wait(struct store_save *save, enum store_kind kind, struct vmm_error *err)
{
    struct store_message answer;
    int ret = send_message(save, (struct store_message){.kind = kind}, NULL, err);

    if (!ret && !(ret = await_answer(save, &answer, err)))
        save->sent_bytes = answer.first;
    return ret;
}

static int send_memory(struct store_save *save, const uint64_t *set, struct vmm_error *err)
{
    const struct pager_layout *layout = &machine_memory(save->machine)->layout;
    int ret = 0;

    for (uint64_t first = 0;
         !ret && (first = bitmap_find(set, first, layout->pages, true)) < layout->pages;
         first += layout->huge_pages) {
        const struct page_run *runs = NULL;

        first = align_down(first, layout->huge_pages);

        uint64_t count = min_u64(layout->huge_pages, layout->pages - first);
        int run_count = pager_walk(save->walker, first, count, set + first / 64, &runs, err);

        ret = run_count < 0 ? run_count : 0;
        for (int i = 0; !ret && i < run_count; i++)
            ret = send_pages(&save->instant.sink, runs[i].first, runs[i].count, runs[i].data, err);
        pager_walk_end(save->walker);
        save->instant.done_pages += bitmap_count(set, first, first + count);
    }
    return ret;
}

static int send_blocks(struct store_save *save, const struct placed_disk *placed,
                       struct vmm_error *err)
{
    int ret = 0;

    for (uint64_t at = placed->first, count;
         !ret && (count = bitmap_next_run(save->round, &at, placed->first + placed->blocks));
         at += count) {
        count = min_u64(count, DISK_MAX_BLOCKS);
        ret = disk_read(placed->disk, at - placed->first, count, save->room, err);
        if (!ret)
            ret = send_pages(&save->instant.sink, at, count, save->room, err);
        save->instant.done_pages += count;
    }
    return ret;
}

static int send_round(struct store_save *save, struct vmm_error *err)
{
    const struct disk_set *disks = &save->instant.disks;
    int ret = send_memory(save, save->round, err);

    for (unsigned i = 0; !ret && i < disks->count; i++)
        ret = send_blocks(save, &disks->list[i], err);
    return ret;
}

/* Moves what has changed into `round`. */
static int take_changes(struct store_save *save, struct vmm_error *err)
{
    uint64_t end = save->instant.disks.end;
    int ret = dirty_sync(&machine_memory(save->machine)->dirty, err);

    for (uint64_t i = 0; i < bitmap_words(end); i++)
        save->round[i] = __atomic_load_n(&save->changed.pages[i], __ATOMIC_RELAXED)
                             ? __atomic_exchange_n(&save->changed.pages[i], 0, __ATOMIC_ACQ_REL)
                             : 0;
    save->instant.total_pages = save->instant.done_pages + bitmap_count(save->round, 0, end);
    return ret;
}

/* Leaves in `round` all that has data, but for what vmm-store has from the VM's origin. */
static int choose_first_round(struct store_save *save, bool inherits, struct vmm_error *err)
{
    const struct disk_set *disks = &save->instant.disks;
    uint64_t *unchanged = bitmap_new(disks->end + 1), words = bitmap_words(disks->end);
    int ret = unchanged ? 0 : error_no_memory(err);

    if (!ret && inherits)
        ret = store_source_find_unchanged(save->history->store, disks, unchanged, err);
    bitmap_set(save->round, 0, machine_memory(save->machine)->layout.pages);
    for (const struct placed_disk *each = disks->list; !ret && each < disks->list + disks->count;
         each++) {
        uint64_t end = each->first + each->blocks;

        ret = disk_find_data(each->disk, save->round + each->first / 64, err);
        for (uint64_t at = each->first, next;
             !ret && inherits && (at = bitmap_find(save->round, at, end, false)) < end; at = next) {
            next = bitmap_find(save->round, at, end, true);
            ret = send_pages(&save->instant.sink, at, next - at, NULL, err);
        }
    }
    for (uint64_t i = 0; !ret && i < words; i++)
        save->round[i] &= ~unchanged[i];
    save->instant.total_pages = bitmap_count(save->round, 0, disks->end);
    free(unchanged);
    return ret;
}

/* The working set goes first, so that it lies together. */
static int send_hot(struct store_save *save, struct vmm_error *err)
{
    const struct guest_memory *memory = machine_memory(save->machine);
    uint64_t words = bitmap_words(memory->layout.pages), *hot = bitmap_new(memory->layout.pages);

    if (!hot)
        return error_no_memory(err);
    bitmap_or(hot, memory->heat.hot, memory->layout.pages);

    int ret = send_message(
        save, (struct store_message){STORE_BLOB, BLOB_HOT, 0, words * sizeof(*hot)}, hot, err);

    for (uint64_t i = 0; i < words; i++) {
        hot[i] &= save->round[i];
        save->round[i] &= ~hot[i];
    }
    if (!ret)
        ret = send_memory(save, hot, err);
    free(hot);
    return ret;
}

static int begin(struct store_save *save, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(save->machine);
    struct disk_set *disks = &save->instant.disks;
    struct store_message answer;
    int ret =
        machine_list_disks(save->machine, save->all_disks ? DISKS_ALL : DISKS_PRIVATE, disks, err);
    struct store_outline outline = {STORE_WIRE_VERSION,   (uint32_t)memory->layout.page_bytes,
                                    memory->layout.pages, disks->end,
                                    save->holder,         {0}};

    if (save->history->store)
        memcpy(outline.origin, store_source_origin(save->history->store), sizeof(outline.origin));
    if (ret ||
        (ret = send_message(save, (struct store_message){STORE_BEGIN, .length = sizeof(outline)},
                            &outline, err)) ||
        (ret = await_answer(save, &answer, err)))
        return ret;
    save->round = bitmap_new(disks->end + 1);
    save->room = malloc(DISK_MAX_BYTES);
    if (!save->round || !save->room)
        return error_no_memory(err);
    if ((ret = pager_walker_create(memory->pager, false, &save->walker, err)) ||
        (ret = dirty_open_wide(&memory->dirty, &save->changed, disks->end + 1, err)))
        return ret;
    for (unsigned i = 0; i < disks->count; i++) {
        save->watches[i].changed = save->changed.pages + disks->list[i].first / 64;
        disk_watch(disks->list[i].disk, &save->watches[i]);
    }
    ret = choose_first_round(save, answer.count && save->history->store, err);
    return ret ? ret : send_hot(save, err);
}

/* Goes on while each round leaves much less than the one before. */
static int precopy(struct store_save *save, struct vmm_error *err)
{
    uint64_t before = UINT64_MAX, end = save->instant.disks.end;
    int ret;

    for (unsigned rounds = 1;
         !(ret = send_round(save, err)) && !(ret = send_and_wait(save, STORE_SYNC, err)) &&
         !(ret = dirty_sync(&machine_memory(save->machine)->dirty, err));
         rounds++) {
        uint64_t left = bitmap_count(save->changed.pages, 0, end) * host_page_bytes();

        if (left <= SMALL_BYTES || left > before / 2 || rounds == MAX_ROUNDS ||
            left > save->instant.done_pages * host_page_bytes() / 2 ||
            (ret = take_changes(save, err)))
            break;
        before = left;
    }
    return ret;
}

static int choose_rest(struct instant *instant, struct vmm_error *err)
{
    struct store_save *save = CONTAINER_OF(instant, struct store_save, instant);
    uint64_t pages = machine_memory(save->machine)->layout.pages;
    int ret = take_changes(save, err);

    if (!(instant->wanted = bitmap_new(pages)))
        return error_no_memory(err);
    bitmap_or(instant->wanted, save->round, pages);
    for (uint64_t i = 0; instant->owed && i < bitmap_words(instant->disks.end); i++)
        instant->owed[i] &= save->round[i];
    instant->total_pages = instant->done_pages + instant->disks.pages;
    return ret;
}

static int send_state(struct store_save *save, enum store_blob blob, struct state *state,
                      struct vmm_error *err)
{
    const void *data;
    size_t length;
    int ret = state_encode(state, &data, &length, err);

    return ret ? ret
               : send_message(save, (struct store_message){STORE_BLOB, blob, 0, length}, data, err);
}

static int commit(struct store_save *save, struct vmm_job *job, struct vmm_error *err)
{
    int ret = send_state(save, BLOB_SHAPE, save->instant.shape, err);

    job_set_phase(job, "committing");
    if (ret || (ret = send_state(save, BLOB_STATE, save->instant.state, err)))
        return ret;
    save->committing = true;
    ret = instant_check(&save->instant, err);
    return ret ? ret : send_and_wait(save, STORE_COMMIT, err);
}

static int take_snapshot(struct store_save *save, struct vmm_job *job, struct vmm_error *err)
{
    int ret = instant_prepare(&save->instant, err);

    if (!ret && !(ret = instant_take(&save->instant, job, err)))
        ret = instant_copy(&save->instant, err);
    ret = instant_end(&save->instant, ret, err);
    return ret ? ret : commit(save, job, err);
}

static int park(struct store_save *save, struct vmm_job *job, struct vmm_error *err)
{
    struct instant *instant = &save->instant;
    uint64_t start_ns = monotonic_ns();
    int ret;

    if (!(instant->shape = state_new()) || !(instant->state = state_new()))
        return error_no_memory(err);
    job_set_phase(job, "pausing");
    if ((ret = machine_save_shape(save->machine, &instant->disks, instant->shape, err)) ||
        (ret = machine_freeze(save->machine, err)))
        return ret;
    if ((ret = machine_save(save->machine, instant->state, err)) ||
        (ret = take_changes(save, err)) || (ret = send_round(save, err)) ||
        (ret = commit(save, job, err)))
        machine_thaw(save->machine, NULL);
    instant->downtime_ns = monotonic_ns() - start_ns;
    for (unsigned i = 0; !ret && i < instant->disks.count; i++)
        disk_abandon(instant->disks.list[i].disk);
    if (!ret)
        machine_exit(save->machine, VMM_EXIT_PARKED, NULL);
    return ret;
}

static int run(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct store_save *save = context;

    job_set_phase(job, "precopy");

    int ret = begin(save, err);

    if (ret || (ret = precopy(save, err)))
        return ret;
    return save->park ? park(save, job, err) : take_snapshot(save, job, err);
}

/* Either this sees `committing`, or commit() sees `stop`. */
static int cancel(void *context, struct vmm_error *err)
{
    struct store_save *save = context;

    save->instant.stop = ECANCELED;
    if (save->committing)
        return error_set(err, EBUSY, "the store may have the snapshot already");
    shutdown(save->link, SHUT_RDWR);
    return 0;
}

static void abort_save(void *context)
{
    instant_abort(context);
    shutdown(((struct store_save *)context)->link, SHUT_RDWR);
}

static void get_status(void *context, struct vmm_job_status *status)
{
    struct store_save *save = context;

    instant_status(context, status);
    status->live |= save->park;
    status->bytes = save->sent_bytes;
}

static void destroy(void *context)
{
    struct store_save *save = context;

    for (unsigned i = 0; i < save->instant.disks.count; i++)
        disk_unwatch(save->instant.disks.list[i].disk, &save->watches[i], NULL);
    dirty_close(&machine_memory(save->machine)->dirty, &save->changed);
    pager_walker_destroy(save->walker);
    instant_free(&save->instant);
    close_fd(&save->link);
    free(save->round);
    free(save->room);
    free(save);
}

static const struct job_ops save_ops = {"snapshot", run, cancel, abort_save, get_status, destroy};

int store_save_start(struct snapshot_history *history, const struct vmm_snapshot *options,
                     struct vmm_job **job, struct vmm_error *err)
{
    struct machine *machine = history->machine;
    int ret = machine_require_live(machine, err);

    if (ret)
        return ret;
    if (options->path || options->base || options->memory_path || options->memory_diff ||
        options->flags & ~(uint64_t)(VMM_WITH_DISKS | VMM_PARK))
        return error_set(
            err, EINVAL,
            "a snapshot in a store has no base and no memory file; the store keeps each page once");

    struct store_save *save = malloc(sizeof(*save));

    if (!save)
        return error_no_memory(err);
    *save =
        (struct store_save){{machine,
                             "snapshot",
                             {send_pages},
                             .pause = options->pause || machine_state(machine) != VMM_STATE_RUNNING,
                             .slow_sink = true,
                             .choose = choose_rest},
                            history,
                            machine,
                            options->flags & VMM_PARK,
                            options->flags != 0,
                            options->store_holder,
                            fcntl(options->store_fd, F_DUPFD_CLOEXEC, 0),
                            .send_lock = PTHREAD_MUTEX_INITIALIZER};
    ret = save->link < 0 ? error_errno(err, "cannot use the socket to vmm-store")
                         : job_start(machine, &save_ops, save, job, err);
    if (ret)
        destroy(save);
    return ret;
}
