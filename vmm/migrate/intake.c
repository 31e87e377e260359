#include "vmm/migrate/intake.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"

#define LINK_DOWN_POLL_MS 10

/* What a fault fetches under a memory limit, where each lane's buffer counts. */
#define LIMITED_FETCH_PAGES 16

struct demand_link {
    pthread_mutex_t lock; /* held for a whole exchange; only very many lanes have to share one */
    struct link *_Atomic link;
};

struct bulk_link {
    struct intake *intake;
    struct link *link;
    struct thread thread;
    struct page_stage stage;
    uint8_t *room; /* for blocks */
};

struct intake {
    struct page_source source;
    struct session *session;
    struct pager *pager;
    struct pager_layout layout;
    struct keeper *keeper;
    struct disk_set disks;
    struct heat *heat; /* NULL unless the source sends it */
    unsigned demand_count, bulk_count;
    struct demand_link demands[WIRE_MAX_DEMAND_LINKS];
    struct bulk_link bulks[WIRE_MAX_BULK_LINKS];
    int event_fd;
    atomic_bool committed, cancelled;
    atomic_uint marks; /* since the commit or the last reconnection */

    pthread_rwlock_t phase; /* shared while pages are stored, and taken to change the next two */
    atomic_bool paging, sealed;
    uint64_t *copied; /* the pages that came before paging began */
    uint64_t *stale;  /* room for a STALE */
};

static int read_data(struct intake *intake, struct link *link, const struct page_range *range,
                     uint64_t start, uint64_t end, uint8_t *buffer, struct vmm_error *err)
{
    size_t page_bytes = intake->layout.page_bytes;
    int ret = 0;

    for (uint64_t index = start, count;
         !ret && (count = wire_next_data(range, &index)) && index < end; index += count) {
        count = min_u64(count, end - index);
        ret = link_read(link, buffer + (index - start) * page_bytes, count * page_bytes, err);
    }
    return ret;
}

static void count_blocks(struct intake *intake, const struct page_range *range)
{
    intake->session->disk_bytes += (bitmap_count(range->carried, 0, range->count) -
                                    bitmap_count(range->zero, 0, range->count)) *
                                   intake->layout.page_bytes;
}

/* ---- Faults ---- */

static int exchange(struct intake *intake, struct link *link, struct page_fetch *fetch,
                    struct vmm_error *err)
{
    struct message message = {.type = MESSAGE_FETCH,
                              .pages = {.first = fetch->first, .count = (uint32_t)fetch->count}};
    const struct page_range *range = &message.pages;
    int ret = wire_send(link, &message, err);

    if (!ret)
        ret = link_await_input(link, link->timeout_ms, err);
    if (!ret)
        ret = wire_receive(link, &message, err);
    if (ret)
        return ret;
    if (message.type != MESSAGE_PAGES)
        return wire_unexpected(&message, err);
    if (range->first != fetch->first || range->count != fetch->count ||
        bitmap_count(range->carried, 0, range->count) != range->count)
        return error_set(err, EPROTO, "the source sent other pages than it was asked for");
    ret = read_data(intake, link, range, 0, range->count, fetch->data, err);
    if (fetch->first >= intake->layout.pages)
        count_blocks(intake, range);
    if (!ret)
        memcpy(fetch->zero, range->zero, bitmap_words(range->count) * sizeof(uint64_t));
    return ret;
}

/* The neighbours of a hot page may be cold, and only those that are pushed say so. */
static void follow_speed(struct intake *intake, bool fast)
{
    bool limited = intake->keeper && intake->keeper->limit_bytes;

    intake->source.block_pages = !fast || intake->heat ? 1
                                 : limited             ? LIMITED_FETCH_PAGES
                                                       : intake->layout.huge_pages;
}

static int fetch_pages(struct page_source *source, struct page_fetch *fetch, struct vmm_error *err)
{
    struct intake *intake = CONTAINER_OF(source, struct intake, source);
    struct demand_link *demand = &intake->demands[fetch->lane % intake->demand_count];
    struct vmm_error error;

    while (!intake->cancelled) {
        int ret = -ENOTCONN;

        pthread_mutex_lock(&demand->lock);
        if (demand->link && !intake->session->broken &&
            (ret = exchange(intake, demand->link, fetch, &error)))
            session_break(intake->session, &error);
        pthread_mutex_unlock(&demand->lock);
        if (!ret)
            return 0;
        /* Before the commit it is the coordinator that waits here, so nobody would mend it. */
        if (!intake->committed)
            return error_set(err, ENOTCONN, "the link broke before the commit point");
        poll(NULL, 0, LINK_DOWN_POLL_MS);
    }
    return error_set(err, ESHUTDOWN, "the migration has been given up");
}

static void cancel_fetches(struct page_source *source)
{
    struct intake *intake = CONTAINER_OF(source, struct intake, source);

    intake->cancelled = true;
    session_interrupt(intake->session);
}

/* ---- Pushed pages ---- */

/* Only a page that came before can be anything but zero. */
static void clear_copies(struct intake *intake, const struct page_range *range)
{
    const struct pager_layout *layout = &intake->layout;

    for (uint64_t index = 0;
         (index = bitmap_find(range->zero, index, range->count, true)) < range->count; index++) {
        uint64_t page = range->first + index;

        if (bitmap_test(intake->copied, page))
            memset(layout->base + page * layout->page_bytes, 0, layout->page_bytes);
    }
}

static int copy_pages(struct bulk_link *bulk, const struct page_range *range, struct vmm_error *err)
{
    struct intake *intake = bulk->intake;
    int ret;

    if (range->count == intake->layout.huge_pages &&
        bitmap_count(range->zero, 0, range->count) == range->count) {
        ret = pager_discard(intake->pager, range->first, range->count);
        if (ret)
            return error_code(err, ret, "cannot clear guest memory");
    } else {
        ret = pager_hold(intake->pager, range->first, range->count);
        if (ret)
            return error_code(err, ret, "cannot write guest memory");
        clear_copies(intake, range);
        ret = read_data(intake, bulk->link, range, 0, range->count,
                        intake->layout.base + range->first * intake->layout.page_bytes, err);
        pager_release(intake->pager, range->first, range->count);
    }
    return ret;
}

static void copy_bits(uint64_t *to, const uint64_t *from, uint64_t start, uint64_t end)
{
    for (uint64_t index = start, count; (count = bitmap_next_run(from, &index, end));
         index += count)
        bitmap_set(to, index - start, count);
}

static int install_run(struct bulk_link *bulk, const struct page_range *range, uint64_t start,
                       uint64_t count, struct vmm_error *err)
{
    struct intake *intake = bulk->intake;
    uint64_t end = start + count;
    int ret = read_data(intake, bulk->link, range, start, end, bulk->stage.data, err);

    if (ret)
        return ret;
    copy_bits(bulk->stage.zero, range->zero, start, end);
    if (intake->heat)
        copy_bits(bulk->stage.cold, range->cold, start, end);
    bulk->stage.source = intake->paging ? &intake->source : NULL;
    return pager_install(intake->pager, &bulk->stage, range->first + start, count, err);
}

/* A page that has just been mapped would look used. */
static int take_heat(struct intake *intake, const struct page_range *range, struct vmm_error *err)
{
    int ret = 0;

    for (uint64_t index = 0, count;
         !ret && (count = bitmap_next_run(range->idle, &index, range->count));) {
        ret = pager_watch_arm(intake->pager, range->first + index, count, err);
        for (; count; count--, index++)
            heat_note_arrival(intake->heat, range->first + index, range->idle_ms[index / 64]);
    }
    return ret;
}

static int install_pages(struct bulk_link *bulk, const struct page_range *range,
                         struct vmm_error *err)
{
    struct intake *intake = bulk->intake;
    uint64_t block_pages = intake->layout.huge_pages;
    int ret = 0;

    for (uint64_t index = 0, count;
         !ret && (count = bitmap_next_run(range->carried, &index, range->count)); index += count) {
        /* The source's blocks may be larger than ours. */
        count = min_u64(count, block_pages - (range->first + index) % block_pages);
        ret = install_run(bulk, range, index, count, err);
    }
    if (!ret && intake->heat)
        ret = take_heat(intake, range, err);
    if (!intake->paging)
        return ret;
    follow_speed(intake, session_measure(intake->session));
    if (!intake_absent_pages(intake, NULL))
        event_signal(intake->event_fd);
    return ret;
}

static int store_blocks(struct bulk_link *bulk, const struct placed_disk *placed,
                        const struct message *message, struct vmm_error *err)
{
    struct intake *intake = bulk->intake;
    const struct page_range *range = &message->pages;
    int ret = bulk->room || (bulk->room = malloc(DISK_MAX_BYTES))
                  ? read_data(intake, bulk->link, range, 0, range->count, bulk->room, err)
                  : error_no_memory(err);

    if (ret)
        return ret;
    count_blocks(intake, range);
    pthread_rwlock_rdlock(&intake->phase);
    ret = !intake->paging && intake->sealed
              ? wire_unexpected(message, err)
              : disks_store(placed, range, bulk->room, intake->paging, err);
    pthread_rwlock_unlock(&intake->phase);
    if (intake->paging && !intake_absent_pages(intake, NULL))
        event_signal(intake->event_fd);
    return ret;
}

static int store_pages(struct bulk_link *bulk, const struct message *message, struct vmm_error *err)
{
    struct intake *intake = bulk->intake;
    const struct page_range *range = &message->pages;
    const struct placed_disk *placed = disks_locate(&intake->disks, range->first, range->count);
    int ret;

    if (placed)
        return store_blocks(bulk, placed, message, err);
    if (!range_within(range->first, range->count, intake->layout.pages) ||
        range->first % intake->layout.pmd_pages + range->count > intake->layout.pmd_pages)
        return error_set(err, EPROTO, "the source sent pages that the guest does not have");
    /* Once the guest is ours, a lack of room is no reason to leave its pages behind. */
    ret = keeper_make_room(intake->keeper,
                           (bitmap_count(range->carried, 0, range->count) -
                            bitmap_count(range->zero, 0, range->count)) *
                               intake->layout.page_bytes,
                           true, err);
    if (ret && !intake->committed)
        return ret;
    pthread_rwlock_rdlock(&intake->phase);
    if (!intake->paging && intake->sealed)
        ret = wire_unexpected(message, err);
    else if (intake->paging || (intake->keeper && intake->keeper->ages))
        ret = install_pages(bulk, range, err);
    else
        ret = copy_pages(bulk, range, err);
    for (uint64_t index = 0, count;
         !intake->paging && (count = bitmap_next_run(range->carried, &index, range->count));
         index += count)
        bitmap_set(intake->copied, range->first + index, count);
    pthread_rwlock_unlock(&intake->phase);
    return ret;
}

static int take_message(struct bulk_link *bulk, struct vmm_error *err)
{
    struct intake *intake = bulk->intake;
    struct message message;
    int ret = wire_receive(bulk->link, &message, err);

    if (ret || message.type == MESSAGE_PING)
        return ret;
    if (message.type == MESSAGE_PAGES)
        return store_pages(bulk, &message, err);
    if (message.type != MESSAGE_MARK)
        return wire_unexpected(&message, err);
    if (intake->committed) {
        intake->marks++;
        event_signal(intake->event_fd);
    }
    return wire_send(bulk->link, &message, err);
}

static void take_pages(void *opaque)
{
    struct bulk_link *bulk = opaque;
    struct session *session = bulk->intake->session;
    struct vmm_error error;

    while (!session->broken)
        if (take_message(bulk, &error))
            session_break(session, &error);
}

/* ---- The coordinator's side ---- */

int intake_create(const struct intake_config *config, struct intake **out, struct vmm_error *err)
{
    const struct pager_layout *layout = &config->memory->layout;
    struct disk_set disks = config->disks
                                ? *config->disks
                                : (struct disk_set){.end = layout->pages, .pages = layout->pages};
    struct intake *intake = malloc(sizeof(*intake));
    int ret = 0;

    if (!intake)
        return error_no_memory(err);
    *intake = (struct intake){
        .source = {.fetch = fetch_pages, .cancel = cancel_fetches},
        .session = config->session,
        .pager = config->memory->pager,
        .keeper = config->keeper,
        .disks = disks,
        .heat = config->with_heat ? &config->memory->heat : NULL,
        .layout = *layout,
        .demand_count = config->may_page ? (unsigned)min_u64(layout->lanes + !!disks.count,
                                                             WIRE_MAX_DEMAND_LINKS)
                                         : 0,
        .bulk_count = config->bulk_links,
        .event_fd = event_create(),
        .phase = PTHREAD_RWLOCK_INITIALIZER,
        .copied = bitmap_new(layout->pages),
        .stale = bitmap_new(disks.end),
    };
    for (unsigned i = 0; i < intake->demand_count; i++)
        pthread_mutex_init(&intake->demands[i].lock, NULL);
    follow_speed(intake, config->session->fast);
    if (intake->event_fd < 0)
        ret = error_code(err, intake->event_fd, "cannot make an eventfd");
    else if (!intake->copied || !intake->stale)
        ret = error_no_memory(err);
    else if (config->shared)
        bitmap_set(intake->copied, 0, layout->pages);
    if (!ret && config->may_page)
        ret = disks_attach(&disks, &intake->source, intake->demand_count - 1, err);
    if (ret)
        intake_destroy(intake);
    else
        *out = intake;
    return ret;
}

void intake_destroy(struct intake *intake)
{
    if (!intake)
        return;
    close_fd(&intake->event_fd);
    for (unsigned i = 0; i < intake->bulk_count; i++)
        free(intake->bulks[i].room);
    free(intake->copied);
    free(intake->stale);
    free(intake);
}

struct acceptance intake_acceptance(const struct intake *intake)
{
    return (struct acceptance){intake->demand_count, intake->layout.unit_pages > 1};
}

bool intake_expects(struct intake *intake, enum link_role role, unsigned index)
{
    if (role == LINK_DEMAND)
        return index < intake->demand_count && !intake->demands[index].link;
    return role == LINK_BULK && index < intake->bulk_count && !intake->bulks[index].link;
}

int intake_add(struct intake *intake, enum link_role role, unsigned index, struct link *link,
               struct vmm_error *err)
{
    if (role == LINK_DEMAND) {
        intake->demands[index].link = link;
        return 0;
    }

    struct bulk_link *bulk = &intake->bulks[index];
    int ret = pager_stage_create(intake->pager, NULL, &bulk->stage, err);

    bulk->intake = intake;
    bulk->link = link;
    return ret ? ret
               : thread_start(&bulk->thread, intake->session->spawner, THREAD_PAGER, "vmm-intake",
                              take_pages, bulk, err);
}

void intake_disconnect(struct intake *intake)
{
    for (unsigned i = 0; i < intake->bulk_count; i++) {
        thread_join(&intake->bulks[i].thread);
        link_close(&intake->bulks[i].link);
        pager_stage_destroy(intake->pager, &intake->bulks[i].stage);
    }
    for (unsigned i = 0; i < intake->demand_count; i++) {
        struct demand_link *demand = &intake->demands[i];

        pthread_mutex_lock(&demand->lock);
        struct link *link = atomic_exchange(&demand->link, NULL);

        pthread_mutex_unlock(&demand->lock);
        link_close(&link);
    }
    intake->marks = 0;
}

/* The source has had its MARKs back, so nothing is being stored unless it breaks the protocol. */
static int lock_phase(struct intake *intake, struct vmm_error *err)
{
    return intake->sealed || pthread_rwlock_trywrlock(&intake->phase)
               ? error_set(err, EPROTO, "the source sent pages out of turn")
               : 0;
}

static int check_all_copied(const struct intake *intake, const uint64_t *stale,
                            struct vmm_error *err)
{
    uint64_t pages = intake->layout.pages;

    for (uint64_t page = 0; (page = bitmap_find(intake->copied, page, pages, false)) < pages;
         page++)
        if (!stale || !bitmap_test(stale, page))
            return error_set(err, EPROTO, "the source left part of the guest's memory out");
    return 0;
}

/* Leaves `stale` clear again. */
static int invalidate_stale(struct intake *intake, struct vmm_error *err)
{
    const struct pager_layout *layout = &intake->layout;
    int ret = 0;

    for (uint64_t page = 0, count;
         !ret && (count = bitmap_next_run(intake->stale, &page, layout->pages)); page += count) {
        uint64_t first = align_down(page, layout->unit_pages);

        bitmap_clear(intake->stale, page, count);
        ret = pager_invalidate(intake->pager, first,
                               align_up(page + count, layout->unit_pages) - first, err);
    }
    return ret;
}

static int mark_stale(struct intake *intake, const struct message *stale, struct vmm_error *err)
{
    int ret = 0;

    if (!intake->paging) {
        /* With a STALE, this attaches the source with nothing absent yet. */
        ret = pager_attach(intake->pager, &intake->source, stale ? intake->stale : NULL, err);
        if (ret)
            return ret;
    }

    bool first = !atomic_exchange(&intake->paging, true);

    if (!stale)
        return 0;
    ret = wire_unpack_bitmap(stale, intake->stale, intake->disks.end, err);
    if (!ret && first)
        ret = check_all_copied(intake, intake->stale, err);
    disks_invalidate(&intake->disks, intake->stale);
    return ret ? ret : invalidate_stale(intake, err);
}

int intake_mark_stale(struct intake *intake, const struct message *stale, struct vmm_error *err)
{
    int ret = intake->demand_count ? lock_phase(intake, err) : wire_unexpected(stale, err);

    if (ret)
        return ret;
    ret = mark_stale(intake, stale, err);
    pthread_rwlock_unlock(&intake->phase);
    return ret;
}

int intake_seal(struct intake *intake, struct vmm_error *err)
{
    int ret = lock_phase(intake, err);

    if (ret)
        return ret;
    intake->sealed = true;
    pthread_rwlock_unlock(&intake->phase);
    return intake->paging ? 0 : check_all_copied(intake, NULL, err);
}

void intake_commit(struct intake *intake)
{
    intake->committed = true;
    session_start_measuring(intake->session);
}

int intake_finish(struct intake *intake, struct vmm_error *err)
{
    return intake->paging ? pager_finish(intake->pager, &intake->source, err) : 0;
}

uint64_t intake_absent_pages(struct intake *intake, uint64_t *bitmap)
{
    if (bitmap)
        pager_absent_bitmap(intake->pager, bitmap);
    return pager_absent_pages(intake->pager) + disks_absent(&intake->disks, bitmap);
}

uint64_t intake_present_pages(struct intake *intake)
{
    uint64_t all = intake->disks.pages, pages = intake->layout.pages;

    if (intake->paging || intake->committed)
        return all - intake_absent_pages(intake, NULL);
    return bitmap_count(intake->copied, 0, pages) +
           min_u64(all - pages, intake->session->disk_bytes / intake->layout.page_bytes);
}

uint64_t intake_total_pages(struct intake *intake)
{
    return intake->disks.pages;
}

int intake_event_fd(const struct intake *intake)
{
    return intake->event_fd;
}

bool intake_pushed(const struct intake *intake)
{
    return intake->marks >= intake->bulk_count;
}
