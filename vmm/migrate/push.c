#include "vmm/migrate/push.h"

#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/migrate/sender.h"

/* Under a bandwidth limit: the longest that one frame may take, and the most time saved up. */
#define FRAMES_PER_SEC 50
#define BURST_NS       (2 * NS_PER_MS)

/* A link is taken to be at least this fast, as it must be for the measuring to begin. */
#define ASSUMED_BYTES_PER_SEC (10 * MIB)

struct worker {
    struct push *push;
    struct link *link;
    struct thread thread;
    struct sender sender;
    uint64_t sent_ns;
};

struct push {
    struct push_config config;
    uint64_t pages; /* with the disks */
    uint64_t blocks, block_pages, frame_pages;
    struct worker *workers[WIRE_MAX_DEMAND_LINKS + WIRE_MAX_BULK_LINKS];
    unsigned worker_count, bulk_count;
    int idle_fd;
    atomic_bool demands_allowed, cut_short;
    _Atomic uint64_t next_step; /* of the pass */
    _Atomic uint64_t due_ns;    /* when the bandwidth allows the next frame */

    pthread_mutex_t lock;
    pthread_cond_t begun;
    uint64_t pass;
    enum push_order order;
    unsigned busy;
};

int push_create(const struct push_config *config, struct push **out, struct vmm_error *err)
{
    const struct pager_layout *layout = &config->memory->layout;
    uint64_t block_pages = config->whole_blocks ? layout->pmd_pages : layout->huge_pages;
    uint64_t pages = config->disks ? config->disks->end : layout->pages;
    struct push *push = malloc(sizeof(*push));

    if (!push)
        return error_no_memory(err);
    *push = (struct push){
        .config = *config,
        .pages = pages,
        .blocks = div_round_up(pages, block_pages),
        .block_pages = block_pages,
        .frame_pages = block_pages,
        .idle_fd = event_create(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .begun = PTHREAD_COND_INITIALIZER,
    };
    while (config->bandwidth_bytes && !config->whole_blocks && push->frame_pages > 1 &&
           push->frame_pages * layout->page_bytes * FRAMES_PER_SEC > config->bandwidth_bytes)
        push->frame_pages /= 2;
    if (push->idle_fd < 0) {
        int ret = error_code(err, push->idle_fd, "cannot make an eventfd");

        free(push);
        return ret;
    }
    *out = push;
    return 0;
}

void push_destroy(struct push *push)
{
    if (!push)
        return;
    pthread_mutex_lock(&push->lock);
    pthread_cond_broadcast(&push->begun);
    pthread_mutex_unlock(&push->lock);
    for (unsigned i = 0; i < push->worker_count; i++) {
        struct worker *worker = push->workers[i];

        thread_join(&worker->thread);
        link_close(&worker->link);
        sender_destroy(&worker->sender);
        free(worker);
    }
    close_fd(&push->idle_fd);
    free(push);
}

static void charge(struct push *push, uint64_t bytes)
{
    if (!push->config.bandwidth_bytes)
        return;

    uint64_t cost_ns = bytes * NS_PER_SEC / push->config.bandwidth_bytes;
    uint64_t earliest_ns = monotonic_ns() - BURST_NS, due_ns = push->due_ns;

    while (!atomic_compare_exchange_weak(&push->due_ns, &due_ns,
                                         max_u64(due_ns, earliest_ns) + cost_ns))
        continue;
}

static int send_range(struct worker *worker, struct vmm_error *err)
{
    struct push *push = worker->push;
    uint64_t bytes;
    int ret = sender_send(&worker->sender, worker->link, &bytes, err);

    charge(push, bytes);
    if (worker->sender.message.pages.first >= push->config.memory->layout.pages)
        push->config.session->disk_bytes += bytes;
    return ret;
}

/* ---- Demands: they use up bandwidth, but never wait for it. ---- */

static int answer_demand(struct worker *worker, struct vmm_error *err)
{
    struct push *push = worker->push;
    const struct pager_layout *layout = &push->config.memory->layout;
    struct message request;
    int ret = link_await_input(worker->link, -1, err);

    if (!ret)
        ret = wire_receive(worker->link, &request, err);
    if (ret)
        return ret;
    if (request.type != MESSAGE_FETCH || !push->demands_allowed)
        return wire_unexpected(&request, err);

    uint64_t first = request.pages.first, count = request.pages.count;

    if (!disks_locate(push->config.disks, first, count) &&
        (!range_within(first, count, layout->pages) ||
         first % layout->pmd_pages + count > layout->pmd_pages))
        return error_set(err, EPROTO, "the target asked for pages that the guest does not have");
    bitmap_clear(push->config.pending, first, count);
    bitmap_set(sender_begin(&worker->sender, first, count)->carried, 0, count);
    return send_range(worker, err);
}

static void serve_demands(void *opaque)
{
    struct worker *worker = opaque;
    struct session *session = worker->push->config.session;
    struct vmm_error error;

    while (!session->broken)
        if (answer_demand(worker, &error))
            session_break(session, &error);
}

/* ---- The push ---- */

static uint64_t pulse_deadline(const struct worker *worker)
{
    return worker->sent_ns + (uint64_t)session_pulse_ms(worker->push->config.session) * NS_PER_MS;
}

static int pulse_if_due(struct worker *worker, struct vmm_error *err)
{
    if (monotonic_ns() < pulse_deadline(worker))
        return 0;
    worker->sent_ns = monotonic_ns();
    return wire_send(worker->link, &(struct message){.type = MESSAGE_PING}, err);
}

static bool pass_goes_on(const struct push *push)
{
    return !push->cut_short && !push->config.session->broken;
}

static int await_bandwidth(struct worker *worker, struct vmm_error *err)
{
    struct push *push = worker->push;
    struct pollfd wake = {.fd = push->config.session->wake_fd, .events = POLLIN};
    int ret = 0;

    while (!ret && pass_goes_on(push) && push->due_ns > monotonic_ns()) {
        poll(&wake, 1, deadline_poll_ms(min_u64(push->due_ns, pulse_deadline(worker))));
        ret = pulse_if_due(worker, err);
    }
    return ret;
}

/* Which of the pending pages a step sends: those whose bit in `map` equals `value`. */
struct filter {
    const uint64_t *map; /* NULL for all */
    bool value;
};

/* A range is a power of two long and aligned, or ends memory, so it shifts by less than a word. */
static bool claim(struct push *push, struct filter filter, struct page_range *range)
{
    unsigned shift = range->first % 64;
    uint64_t any = 0;

    for (uint64_t i = 0; i < bitmap_words(range->count); i++) {
        uint64_t word = range->first / 64 + i, rest = range->count - i * 64;
        uint64_t mask = (rest >= 64 ? UINT64_MAX : (UINT64_C(1) << rest) - 1) << shift;

        if (filter.map)
            mask &= __atomic_load_n(&filter.map[word], __ATOMIC_RELAXED) ^
                    (filter.value ? 0 : UINT64_MAX);
        mask &= __atomic_fetch_and(&push->config.pending[word], ~mask, __ATOMIC_SEQ_CST);
        range->carried[i] = mask >> shift;
        any |= mask;
    }
    if (any && push->config.whole_blocks && range->first < push->config.memory->layout.pages)
        bitmap_set(range->carried, 0, range->count);
    return any != 0;
}

/* While faults share a slow link, each worker's part of it; otherwise 0. */
static uint64_t fair_rate(const struct push *push)
{
    const struct session *session = push->config.session;

    if (!push->demands_allowed || session->fast)
        return 0;
    return max_u64(session->bytes_per_sec, ASSUMED_BYTES_PER_SEC) / push->bulk_count;
}

static int push_range(struct worker *worker, uint64_t first, uint64_t count, struct filter filter,
                      struct vmm_error *err)
{
    struct push *push = worker->push;
    struct page_range *range = sender_begin(&worker->sender, first, count);
    int ret = await_bandwidth(worker, err);

    if (ret || !pass_goes_on(push) || !claim(push, filter, range))
        return ret;
    link_limit_flight(worker->link, fair_rate(push));
    ret = send_range(worker, err);
    worker->sent_ns = monotonic_ns();
    session_measure(push->config.session);
    return ret;
}

static int push_block(struct worker *worker, uint64_t first, uint64_t end, struct filter filter,
                      struct vmm_error *err)
{
    struct push *push = worker->push;
    uint64_t frame_pages = first < push->config.memory->layout.pages
                               ? push->frame_pages
                               : min_u64(push->frame_pages, DISK_MAX_BLOCKS);
    int ret = 0;

    while (!ret && pass_goes_on(push) &&
           (first = bitmap_find(push->config.pending, first, end, true)) < end) {
        first = align_down(first, frame_pages);

        uint64_t count = min_u64(frame_pages, end - first);

        ret = push_range(worker, first, count, filter, err);
        first += count;
    }
    return ret;
}

/* A step is a block. With PUSH_HOT_FIRST the steps go through memory twice. */
static int take_step(struct worker *worker, enum push_order order, uint64_t step,
                     struct vmm_error *err)
{
    struct push *push = worker->push;
    const struct pager_layout *layout = &push->config.memory->layout;
    const uint64_t *hot = heat_working_set(&push->config.memory->heat);
    uint64_t first = step % push->blocks * push->block_pages;
    uint64_t end = min_u64(first + push->block_pages, layout->pages);
    struct filter filter = {order == PUSH_COLD ? hot : NULL, false};

    if (first >= layout->pages) {
        uint64_t count = push->block_pages;

        return (order == PUSH_HOT_FIRST && step < push->blocks) ||
                       !disk_set_find(push->config.disks, first, &count)
                   ? 0
                   : push_block(worker, first, first + count, (struct filter){0}, err);
    }
    if (order == PUSH_HOT_FIRST && step < push->blocks) {
        if (!hot || bitmap_find(hot, first, end, true) == end)
            return 0;
        /* Picking the hot pages out splits the huge page, which a target that ages has not got.
         * Otherwise it pays only on a slow link. */
        if (!push->config.session->fast || push->config.with_heat)
            filter = (struct filter){hot, true};
    }
    return push_block(worker, first, end, filter, err);
}

/* It waits without a timeout, as the target has one and hears nothing from us meanwhile. */
static int exchange_marks(struct worker *worker, struct vmm_error *err)
{
    struct message message = {.type = MESSAGE_MARK};
    int ret = wire_send(worker->link, &message, err);

    worker->sent_ns = monotonic_ns();
    if (!ret)
        ret = link_await_input(worker->link, -1, err);
    if (!ret)
        ret = wire_receive(worker->link, &message, err);
    return ret || message.type == MESSAGE_MARK ? ret : wire_unexpected(&message, err);
}

static int run_pass(struct worker *worker, enum push_order order, struct vmm_error *err)
{
    struct push *push = worker->push;
    uint64_t steps = push->blocks * (order == PUSH_HOT_FIRST ? 2 : 1), step;
    int ret = 0;

    while (!ret && pass_goes_on(push) && (step = push->next_step++) < steps)
        ret = take_step(worker, order, step, err);
    if (!ret && !push->config.session->broken)
        ret = exchange_marks(worker, err);
    if (ret || push->config.session->broken)
        return ret;
    pthread_mutex_lock(&push->lock);
    if (!--push->busy)
        event_signal(push->idle_fd);
    pthread_mutex_unlock(&push->lock);
    return 0;
}

/*
 * After the last pass the link falls silent on purpose. If the target still lacks a page, it then
 * times out, and the next session starts from its own list of what it lacks.
 */
static int work_once(struct worker *worker, uint64_t *pass, struct vmm_error *err)
{
    struct push *push = worker->push;

    pthread_mutex_lock(&push->lock);
    bool finished = push->order == PUSH_HOT_FIRST && !push->busy;

    if (push->pass == *pass && !push->config.session->broken)
        cond_wait_until(&push->begun, &push->lock,
                        finished ? DEADLINE_NEVER : pulse_deadline(worker));

    bool begun = push->pass != *pass;
    enum push_order order = push->order;

    *pass = push->pass;
    pthread_mutex_unlock(&push->lock);
    if (begun)
        return run_pass(worker, order, err);
    return finished ? 0 : pulse_if_due(worker, err);
}

static void push_pages(void *opaque)
{
    struct worker *worker = opaque;
    struct session *session = worker->push->config.session;
    struct vmm_error error;
    uint64_t pass = 0;

    while (!session->broken)
        if (work_once(worker, &pass, &error))
            session_break(session, &error);
}

int push_add(struct push *push, enum link_role role, struct link *link, struct vmm_error *err)
{
    struct worker *worker = malloc(sizeof(*worker));
    bool bulk = role == LINK_BULK;
    int ret;

    if (!worker) {
        link_close(&link);
        return error_no_memory(err);
    }
    *worker = (struct worker){.push = push, .link = link, .sent_ns = monotonic_ns()};
    push->workers[push->worker_count++] = worker;
    push->bulk_count += bulk;
    link_prepare_for_pages(link);
    ret = sender_init(&worker->sender, push->config.memory, push->config.disks,
                      bulk && push->config.with_heat, err);
    return ret ? ret
               : thread_start(&worker->thread, push->config.session->spawner, THREAD_PAGER,
                              bulk ? "vmm-push" : "vmm-demand", bulk ? push_pages : serve_demands,
                              worker, err);
}

void push_allow_demands(struct push *push)
{
    push->demands_allowed = true;
}

void push_begin(struct push *push, enum push_order order)
{
    session_start_measuring(push->config.session);
    pthread_mutex_lock(&push->lock);
    push->next_step = 0;
    push->cut_short = false;
    push->order = order;
    push->busy = push->bulk_count;
    push->pass++;
    pthread_cond_broadcast(&push->begun);
    pthread_mutex_unlock(&push->lock);
}

void push_cut_short(struct push *push)
{
    push->cut_short = true;
}

uint64_t push_position(struct push *push)
{
    uint64_t begun = push->next_step, in_hand = min_u64(begun, push->bulk_count);

    return min_u64((begun - in_hand) * push->block_pages, push->pages);
}

bool push_idle(struct push *push)
{
    pthread_mutex_lock(&push->lock);
    bool idle = !push->busy;

    event_drain(push->idle_fd);
    pthread_mutex_unlock(&push->lock);
    return idle;
}

int push_idle_fd(const struct push *push)
{
    return push->idle_fd;
}
