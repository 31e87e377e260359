/* A snapshot in a store, as a source of pages and as the volume under each disk. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/host.h"
#include "vmm/base/parallel.h"
#include "vmm/snapshot/prefetch.h"
#include "vmm/snapshot/store.h"

/* Sockets for one request at a time. Bulk work has its own, so no fault waits behind it. */
#define DEMAND_LINES 6
#define LINES        (DEMAND_LINES + MAX_THREADS)

/* Until then only what the guest asks for is fetched, which is how its working set is learnt. */
#define PULL_AFTER_MS 2000
#define LOOK_MS       250
#define PARTING_MS    1000
#define COMPLAIN_MS   10000

struct store_source {
    struct page_source source;
    struct machine *machine;
    struct store_outline outline;
    uint64_t *hot, *present;
    struct state *shape, *state;
    atomic_uint users;
    _Atomic int64_t allowance; /* how many more pages are noted in the heat record */
    _Atomic uint64_t complain_ns;
    atomic_bool stop, released;
    struct thread thread;
    struct page_stage stages[MAX_THREADS];
    struct {
        uint64_t first;
        const struct volume *volume; /* only to be compared */
    } disks[VMM_MAX_DISKS];

    int link, lines[LINES];
    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned busy; /* a bit for each line */
};

static void source_put(struct store_source *store)
{
    if (--store->users)
        return;
    for (unsigned i = 0; i < LINES; i++)
        close_fd(&store->lines[i]);
    /* So that a collection which follows finds the snapshot let go of. */
    if (!shutdown(store->link, SHUT_WR))
        poll(&(struct pollfd){store->link, POLLRDHUP, 0}, 1, PARTING_MS);
    close_fd(&store->link);
    free(store->hot);
    free(store->present);
    free(store);
}

static unsigned take_line(struct store_source *store, bool demand)
{
    unsigned mask = demand ? (1u << DEMAND_LINES) - 1 : (1u << LINES) - (1u << DEMAND_LINES);

    pthread_mutex_lock(&store->lock);
    while (!(mask & ~store->busy))
        pthread_cond_wait(&store->changed, &store->lock);

    unsigned line = (unsigned)__builtin_ctz(mask & ~store->busy);

    store->busy |= 1u << line;
    pthread_mutex_unlock(&store->lock);
    return line;
}

static int ask(struct store_source *store, uint64_t first, uint64_t count, bool demand,
               uint8_t *data, struct vmm_error *err)
{
    struct store_message answer = {STORE_NOTE, 0, 0, 0};
    unsigned line = take_line(store, demand);
    size_t length = count * store->outline.page_bytes;
    struct vmm_error text;
    int fd = store->lines[line], ret;

    store_send(fd, (struct store_message){demand ? STORE_DEMAND : STORE_READ, first, count, 0},
               NULL);
    while (!(ret = store_receive(fd, &answer, NULL, &text)) && answer.kind == STORE_NOTE) {
        if (monotonic_ns() < store->complain_ns)
            continue;
        store->complain_ns = deadline_after_ms(COMPLAIN_MS);
        log_warning(machine_log(store->machine), "%s waiting for the store: %s",
                    demand ? "the guest is" : "the monitor is", text.message);
    }
    if (!ret &&
        (answer.kind != STORE_PAGES || answer.length != length || store_take(fd, data, length))) {
        shutdown(fd, SHUT_RDWR);
        ret = error_set(&text, EPIPE, "vmm-store has ended");
    }
    pthread_mutex_lock(&store->lock);
    store->busy &= ~(1u << line);
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
    return ret ? error_set(err, ret, "%s", text.message) : 0;
}

/* Pages of zeros are left unwritten, and their bits set in `zero`. */
static int read_pages(struct store_source *store, struct page_fetch *fetch, struct vmm_error *err)
{
    uint64_t end = fetch->first + fetch->count, at = fetch->first, count;
    int ret = 0;

    bitmap_set(fetch->zero, 0, fetch->count);
    for (; !ret && (count = bitmap_next_run(store->present, &at, end)); at += count) {
        bitmap_clear(fetch->zero, at - fetch->first, count);
        ret = ask(store, at, count, fetch->demand,
                  fetch->data + (at - fetch->first) * store->outline.page_bytes, err);
    }
    return ret;
}

/* ---- Memory ---- */

static struct store_source *store_of(struct page_source *source)
{
    return CONTAINER_OF(source, struct store_source, source);
}

static int fetch_pages(struct page_source *source, struct page_fetch *fetch, struct vmm_error *err)
{
    struct store_source *store = store_of(source);

    if (fetch->demand && store->allowance > 0) {
        store->allowance -= (int64_t)fetch->count;
        bitmap_set(machine_memory(store->machine)->heat.hot, fetch->first, fetch->count);
    }
    return read_pages(store, fetch, err);
}

static enum page_hint give_hint(struct page_source *source, uint64_t first, uint64_t count)
{
    struct store_source *store = store_of(source);

    if (bitmap_find(store->hot, first, first + count, false) == first + count)
        return HINT_WHOLE;
    return store->allowance > 0 ? HINT_SPARSE : HINT_NONE;
}

static bool is_hole(struct page_source *source, uint64_t first, uint64_t count)
{
    return bitmap_find(store_of(source)->present, first, first + count, true) == first + count;
}

static void cancel(struct page_source *source)
{
    for (unsigned i = 0; i < LINES; i++)
        shutdown(store_of(source)->lines[i], SHUT_RDWR);
}

static void release(struct page_source *source)
{
    store_of(source)->released = true;
    source_put(store_of(source));
}

static int install(struct store_source *store, struct page_stage *stage, uint64_t first,
                   uint64_t count, struct vmm_error *err)
{
    int ret =
        store->stop || machine_state(store->machine) == VMM_STATE_EXITED
            ? error_set(err, ECANCELED, "the VM has been stopped")
            : read_pages(store,
                         &(struct page_fetch){0, first, count, false, stage->data, stage->zero},
                         err);

    return ret ? ret
               : pager_install(machine_memory(store->machine)->pager, stage, first, count, err);
}

static int install_chunk(void *opaque, uint64_t first, uint64_t count, unsigned thread,
                         struct vmm_error *err)
{
    struct store_source *store = opaque;
    int ret = keeper_make_room(machine_keeper(store->machine), count * store->outline.page_bytes,
                               true, err);

    return ret ? ret : install(store, &store->stages[thread], first, count, err);
}

static int install_all(struct store_source *store, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(store->machine);
    struct parallel_work work = {
        machine_spawner(store->machine), parallel_threads(), memory->layout.pages,
        memory->layout.huge_pages,       install_chunk,      store};
    int ret = 0;

    for (unsigned i = 0; !ret && i < work.threads; i++)
        ret = pager_stage_create(memory->pager, &store->source, &store->stages[i], err);
    if (!ret)
        ret = parallel_run(&work, err);
    for (unsigned i = 0; i < work.threads; i++)
        pager_stage_destroy(memory->pager, &store->stages[i]);
    return ret;
}

static int install_hot(struct store_source *store, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(store->machine);
    const struct pager_layout *layout = &memory->layout;
    int ret = pager_stage_create(memory->pager, &store->source, store->stages, err);

    for (uint64_t first = 0, end;
         !ret && (first = bitmap_find(store->hot, first, layout->pages, true)) < layout->pages;
         first = end) {
        uint64_t limit = min_u64(align_up(first + 1, layout->huge_pages), layout->pages);

        end = align_up(bitmap_find(store->hot, first, limit, false), layout->unit_pages);
        first = align_down(first, layout->unit_pages);
        ret = install(store, store->stages, first, end - first, err);
    }
    pager_stage_destroy(memory->pager, store->stages);
    return ret;
}

/* As after a restore from a file, a VM that is aged or limited stays small. */
static void load_ahead(void *opaque)
{
    struct store_source *store = opaque;
    struct machine *machine = store->machine;
    struct vmm_error error;

    if ((install_hot(store, &error) ||
         pager_finish(machine_memory(machine)->pager, &store->source, &error)) &&
        machine_state(machine) != VMM_STATE_EXITED)
        log_warning(machine_log(machine), "prefetch has stopped: %s", error.message);
    for (unsigned ms = 0;
         !store->stop && !store->released && (!machine_keeper(machine) || ms <= PULL_AFTER_MS);
         ms += LOOK_MS) {
        uint64_t deadline_ns = deadline_after_ms(LOOK_MS);

        store->source.pull =
            !machine_keeper(machine) && ms >= PULL_AFTER_MS && host_has_memory_to_spare();
        pthread_mutex_lock(&store->lock);
        while (!store->stop && cond_wait_until(&store->changed, &store->lock, deadline_ns))
            continue;
        pthread_mutex_unlock(&store->lock);
    }
    store->allowance = 0;
}

void store_source_stop(struct store_source *store)
{
    if (!store)
        return;
    pthread_mutex_lock(&store->lock);
    store->stop = true;
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
    thread_join(&store->thread);
    source_put(store);
}

/* ---- Disks ---- */

struct store_disk {
    struct volume volume;
    struct store_source *store;
    uint64_t first;
};

static int find_blocks(struct volume *volume, uint64_t offset, enum effort effort,
                       struct piece *piece, struct vmm_error *err)
{
    const struct store_disk *disk = CONTAINER_OF(volume, struct store_disk, volume);
    uint64_t size = host_page_bytes(), first = disk->first + offset / size;
    bool present = bitmap_test(disk->store->present, first);
    uint64_t end = bitmap_find(disk->store->present, first,
                               disk->first + div_round_up(offset + piece->length, size), !present);

    (void)effort, (void)err;
    piece->kind = present ? PIECE_OTHER : PIECE_ZEROS;
    piece->length = min_u64(piece->length, (end - disk->first) * size - offset);
    return 0;
}

/* A request of the guest's is smaller than those that fill a disk. */
static int read_blocks(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                       struct vmm_error *err)
{
    const struct store_disk *disk = CONTAINER_OF(volume, struct store_disk, volume);
    uint64_t size = host_page_bytes(), first = offset / size;
    uint64_t count = div_round_up(offset + length, size) - first;
    uint8_t *blocks = count * size == length ? data : malloc(count * size);
    int ret = blocks ? 0 : error_no_memory(err);

    for (uint64_t done = 0; !ret && done < count; done += DISK_MAX_BLOCKS)
        ret = ask(disk->store, disk->first + first + done, min_u64(count - done, DISK_MAX_BLOCKS),
                  length < DISK_MAX_BYTES, blocks + done * size, err);
    if (!ret && blocks != data)
        memcpy(data, blocks + offset % size, length);
    if (blocks != data)
        free(blocks);
    return ret;
}

static void close_disk(struct volume *volume)
{
    source_put(CONTAINER_OF(volume, struct store_disk, volume)->store);
}

static int attach_disks(struct store_source *store, struct disk_set *disks, struct vmm_error *err)
{
    static const struct volume_ops ops = {
        .find = find_blocks, .read = read_blocks, .close = close_disk};
    const struct pager_layout *layout = &machine_memory(store->machine)->layout;
    int ret = machine_list_disks(store->machine, DISKS_ARRIVING, disks, err);

    if (!ret && (disks->end != store->outline.all_pages || layout->pages != store->outline.pages ||
                 layout->page_bytes != store->outline.page_bytes))
        ret = error_set(err, EBADMSG, "the snapshot is damaged: its parts disagree about its size");
    for (unsigned i = 0; !ret && i < disks->count; i++) {
        const struct placed_disk *placed = &disks->list[i];
        struct store_disk *disk =
            volume_new(sizeof(*disk), &ops, -1, placed->blocks * host_page_bytes());

        if (!disk)
            return error_no_memory(err);
        store->users++;
        disk->store = store;
        disk->first = store->disks[i].first = placed->first;
        store->disks[i].volume = &disk->volume;
        ret = disk_fill_from(placed->disk, &disk->volume, err);
    }
    return ret;
}

const uint8_t *store_source_origin(const struct store_source *store)
{
    return store->outline.origin;
}

int store_source_find_unchanged(struct store_source *store, const struct disk_set *disks,
                                uint64_t *pages, struct vmm_error *err)
{
    int ret = 0;

    pager_absent_bitmap(machine_memory(store->machine)->pager, pages);
    for (unsigned i = 0; !ret && i < disks->count; i++)
        if (store->disks[i].volume && store->disks[i].first == disks->list[i].first)
            ret = disk_find_unchanged(disks->list[i].disk, store->disks[i].volume,
                                      pages + disks->list[i].first / 64, err);
    return ret;
}

/* ---- Starting ---- */

/* Returns what follows a message of that kind, with room for at least one word. */
static void *take_part(struct store_source *store, enum store_kind kind, uint64_t least,
                       uint64_t most, size_t *length, struct vmm_error *err)
{
    struct store_message message;

    while (!poll(&(struct pollfd){store->link, POLLIN, 0}, 1, LOOK_MS))
        if (machine_state(store->machine) == VMM_STATE_EXITED &&
            error_set(err, ECANCELED, "the VM has been stopped"))
            return NULL;
    if (store_receive(store->link, &message, NULL, err))
        return NULL;

    void *data = message.kind == kind && message.length >= least && message.length <= most
                     ? malloc(message.length + 1)
                     : NULL;

    *length = message.length;
    if (data && !store_take(store->link, data, message.length))
        return data;
    free(data);
    error_write(err, -EPROTO, "vmm-store has ended, or is of another release than the monitor");
    return NULL;
}

static int take_state(struct store_source *store, struct state **state, struct vmm_error *err)
{
    size_t length;
    void *data = take_part(store, STORE_BLOB, 0, STATE_MAX_BYTES, &length, err);
    int ret = data ? state_parse(data, length, state, err) : error_negative(err->code);

    free(data);
    return ret;
}

static uint64_t *take_bitmap(struct store_source *store, uint64_t bits, struct vmm_error *err)
{
    size_t length = bitmap_words(bits) * sizeof(uint64_t);

    return take_part(store, STORE_BLOB, length, length, &length, err);
}

static int take_description(struct store_source *store, struct vmm_error *err)
{
    size_t length = sizeof(store->outline);
    struct store_outline *outline = take_part(store, STORE_BEGIN, length, length, &length, err);

    if (!outline)
        return error_negative(err->code);
    store->outline = *outline;
    free(outline);
    if (store->outline.version != STORE_WIRE_VERSION)
        return error_set(err, EPROTO, "vmm-store is of another release than the monitor");
    if (take_state(store, &store->shape, err) || take_state(store, &store->state, err) ||
        !(store->hot = take_bitmap(store, store->outline.pages, err)) ||
        !(store->present = take_bitmap(store, store->outline.all_pages, err)))
        return error_negative(err->code);
    for (unsigned i = 0; i < LINES; i++)
        if ((store->lines[i] = store_pass_socket(store->link, STORE_LINE)) < 0)
            return error_code(err, store->lines[i], "cannot make a socket for vmm-store");
    return 0;
}

static int load(struct store_source *store, const struct vmm_restore *options,
                struct disk_set *disks, struct vmm_error *err)
{
    struct machine *machine = store->machine;
    bool eager = options->load == VMM_LOAD_EAGER;
    int ret;

    if ((ret = take_description(store, err)) ||
        (ret = machine_assemble(machine, store->shape, err)) ||
        (ret = state_check_all_read(store->shape, err)) || (ret = attach_disks(store, disks, err)))
        return ret;

    struct guest_memory *memory = machine_memory(machine);

    bitmap_or(memory->heat.hot, store->hot, store->outline.pages);
    if (!options->no_prefetch && !eager)
        store->allowance = (int64_t)prefetch_limit_pages(&memory->layout) -
                           (int64_t)bitmap_count(store->hot, 0, store->outline.pages);
    store->users++;
    if ((ret = pager_attach(memory->pager, &store->source, NULL, err)))
        store->users--;
    if (ret || (eager && (ret = install_all(store, err))) ||
        (ret = machine_load(machine, store->state, WAKE_RESTORED, err)) ||
        (ret = machine_start(machine, options->paused, err)))
        return ret;
    for (unsigned i = 0; !ret && i < disks->count; i++)
        ret = disk_start_filling(disks->list[i].disk, err);
    if (ret || options->no_prefetch || eager)
        return ret ? ret : pager_finish(memory->pager, &store->source, err);
    return thread_start(&store->thread, machine_spawner(machine), THREAD_CONTROL, "vmm-prefetch",
                        load_ahead, store, err);
}

int store_restore(struct snapshot_history *history, const struct vmm_restore *options,
                  struct vmm_error *err)
{
    struct machine *machine = history->machine;
    struct disk_set disks = {0};
    struct vmm_error error;

    if (options->path || options->memory_path || options->uffd_socket || options->page_source ||
        (options->load != VMM_LOAD_LAZY && options->load != VMM_LOAD_EAGER))
        return error_set(err, EINVAL,
                         "a snapshot in a store has all its memory there, and cannot be mapped");

    int ret = machine_require(machine, CAN_FETCH, err);

    if (ret || (ret = machine_reserve(machine, false, err)))
        return ret;

    struct store_source *store = history->store = malloc(sizeof(*store));

    if (store) {
        *store = (struct store_source){{.fetch = fetch_pages,
                                        .cancel = cancel,
                                        .release = release,
                                        .hint = give_hint,
                                        .is_hole = is_hole},
                                       machine,
                                       .users = 1,
                                       .link = fcntl(options->store_fd, F_DUPFD_CLOEXEC, 0),
                                       .lock = PTHREAD_MUTEX_INITIALIZER,
                                       .changed = PTHREAD_COND_INITIALIZER};
        memset(store->lines, -1, sizeof(store->lines));
    }
    log_info(machine_log(machine), "restoring from a store");
    if (!store || store->link < 0 ? error_errno(&error, "cannot use the socket to vmm-store")
                                  : load(store, options, &disks, &error)) {
        machine_fail(machine, &error);
        machine_wait(machine, 0, NULL, &error);
        ret = error_copy(err, &error);
    }
    disk_set_release(&disks);
    if (store) {
        state_free(store->shape);
        state_free(store->state);
    }
    return ret;
}
