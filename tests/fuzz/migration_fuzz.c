/*
 * A peer's stream, into each of its readers. The first byte chooses the reader, and whether the
 * rest is the stream itself or lists of frames, which are then given the right checksums.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <xxhash.h>

#include "vmm/aging/pages.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/codec.h"
#include "vmm/base/util.h"
#include "vmm/migrate/intake.h"
#include "vmm/migrate/push.h"

#define MEMORY_BYTES (3 * MIB)
#define BITMAP_PAGES 1000
#define RUN_INPUTS   100 /* fewer are the replay of a finding */

/* The first byte. */
enum {
    AS_TARGET = 1,
    MOVE_PAGES = 2,
    RAW = 4,
    POSTCOPY = 8, /* all is absent from the start; otherwise a STALE begins the paging */
    PRECOPY = 16, /* the target may not page */
    FAST = 32,
    SHARED = 64,
    AGES = 128, /* a target with shared memory takes heat, and cold pages into its store */
};

struct input {
    uint8_t flags;
    const uint8_t *data;
    size_t size;
    int peer_fd;
    struct keeper keeper;
};

static bool can_page, can_age;
static struct {
    unsigned inputs, dropped, pushed, fetched, stored;
} reached;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* Each frame is a type, a length, a number of pages to follow it, and the body. Zeros end it. */
static void send_frames(struct input *input)
{
    static const uint8_t page[64 * KIB] = {1};
    int fd = input->peer_fd;

    for (uint64_t number = 0; input->size >= 3; number++) {
        const uint8_t *data = input->data;
        uint32_t type = data[0] % (MESSAGE_TYPES + 1),
                 length = (uint32_t)min_u64(data[1], input->size - 3);

        input->data += 3 + length;
        input->size -= 3 + length;
        if (!data[0] && !data[1] && !data[2])
            return;

        uint64_t body_sum = XXH3_64bits(data + 3, length);
        uint8_t header[WIRE_HEADER_BYTES] = "VMMm";
        struct codec codec = codec_writer(header + 4, sizeof(header) - 4);

        codec_u32(&codec, &type);
        codec_u32(&codec, &length);
        codec_u64(&codec, &body_sum);
        codec_u32(&codec, &(uint32_t){(uint32_t)XXH3_64bits_withSeed(header, 20, number)});
        send(fd, header, sizeof(header), 0);
        send(fd, data + 3, length, 0);
        for (int i = 0; i < data[2] % 4; i++)
            send(fd, page, host_page_bytes(), 0);
    }
}

/* A connection with the input's next stream on it, and then its end. */
static struct link *next_link(struct input *input, struct session *session)
{
    struct link *link;
    int ends[2];

    require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
    close_fd(&input->peer_fd);
    input->peer_fd = ends[1];
    if (input->flags & RAW) {
        send(ends[1], input->data, input->size, 0);
        input->size = 0;
    }
    send_frames(input);
    shutdown(ends[1], SHUT_WR);
    require(!link_create(ends[0], NULL, false, &link, NULL));
    if (session)
        session_adopt(session, link);
    return link;
}

static void read_messages(struct link *link, bool as_listener)
{
    uint64_t *set = bitmap_new(BITMAP_PAGES);
    struct hello_reader reader = {0};
    struct vmm_error error;
    struct message message;

    if (as_listener && !wire_receive_hello(link, &reader, &message, &error))
        require(message.type == MESSAGE_HELLO);
    while (!wire_receive(link, &message, &error)) {
        if (message.blob)
            wire_unpack_bitmap(&message, set, BITMAP_PAGES, &error);
        if (message.type == MESSAGE_ABORT)
            require(!strpbrk(message.reason, "\n\033"));
    }
    require(!bitmap_count(set, BITMAP_PAGES, align_up(BITMAP_PAGES, 64)));
    free(set);
    link_close(&link);
}

static void await_break(struct session *session)
{
    require(poll(&(struct pollfd){.fd = session->wake_fd, .events = POLLIN}, 1, -1) == 1);
}

static void hang_up(struct session *session, struct intake *intake)
{
    session_close(session);
    intake_disconnect(intake);
    session_mend(session);
}

static uint64_t installed_pages(struct pager *pager)
{
    struct pager_stats stats;

    pager_get_stats(pager, &stats, NULL);
    return stats.installed_pages;
}

static void take_pushed(struct session *session, struct intake *intake, struct input *input)
{
    require(!intake_add(intake, LINK_BULK, 0, next_link(input, session), NULL));
    await_break(session);
    hang_up(session, intake);
}

/* Returns whether the target would go on to start the guest. */
static bool take_stale(struct session *session, struct intake *intake, struct input *input)
{
    struct link *link = next_link(input, session);
    struct vmm_error error;
    struct message message;
    int ret = 0;

    while (!ret && !wire_receive(link, &message, &error) && message.type == MESSAGE_STALE)
        ret = intake_mark_stale(intake, &message, &error);
    link_close(&link);
    return !ret && !intake_seal(intake, &error);
}

/* Faults on the first absent page for as long as the stream has the right answer. */
static void take_fetched(struct session *session, struct intake *intake, struct pager *pager,
                         struct input *input)
{
    uint64_t pages = pager_layout(pager)->pages, *absent = bitmap_new(pages), page;

    /* The monitor's own faults take the last lane. */
    require(!intake_add(intake, LINK_DEMAND, pager_layout(pager)->lanes - 1,
                        next_link(input, session), NULL));
    for (;;) {
        bitmap_clear(absent, 0, pages);
        pager_absent_bitmap(pager, absent);
        page = bitmap_find(absent, 0, pages, true);
        if (page == pages || pager_hold(pager, page, 1))
            break;
        pager_release(pager, page, 1);
    }
    hang_up(session, intake);
    free(absent);
}

/* The streams are pages, STALEs, more pages, and the answers to faults. */
static struct intake *take_pages(struct session *session, struct guest_memory *memory,
                                 struct input *input)
{
    struct pager *pager = memory->pager;
    bool paging = can_page && !(input->flags & PRECOPY), postcopy = input->flags & POSTCOPY;
    struct intake *intake;
    uint64_t pushed;
    bool sealed;

    require(!intake_create(&(struct intake_config){session, memory, &input->keeper, 1, paging,
                                                   input->keeper.ages, false, NULL},
                           &intake, NULL));
    require(!paging || !postcopy || !intake_mark_stale(intake, NULL, NULL));
    take_pushed(session, intake, input);
    sealed = take_stale(session, intake, input);
    reached.dropped += sealed && !postcopy && pager_absent_pages(pager);
    if (sealed)
        take_pushed(session, intake, input);
    pushed = installed_pages(pager);
    if (sealed && paging)
        take_fetched(session, intake, pager, input);
    reached.pushed += pushed != 0;
    reached.fetched += installed_pages(pager) > pushed;
    require(intake_present_pages(intake) <= pager_layout(pager)->pages);
    return intake;
}

static void answer_demands(struct session *session, struct guest_memory *memory, struct link *link)
{
    struct push_config config = {session, memory, bitmap_new(memory->layout.pages),
                                 .bandwidth_bytes = 0};
    struct push *push;

    require(!push_create(&config, &push, NULL));
    push_allow_demands(push);
    require(!push_add(push, LINK_DEMAND, link, NULL));
    await_break(session);
    push_destroy(push);
    free(config.pending);
}

static void lose_guest(void *opaque, const struct vmm_error *error)
{
    (void)opaque;
    require(error->code < 0);
}

static void move_pages(struct input *input)
{
    struct pager_config config = {.size_bytes = MEMORY_BYTES,
                                  .backing = input->flags & SHARED ? PAGER_MEMFD : PAGER_ANON_THP,
                                  .device_fd = -1,
                                  .fatal = lose_guest};
    struct memory_region region = {.size_bytes = MEMORY_BYTES};
    struct intake *intake = NULL;
    struct guest_memory *memory;
    struct aging_gauges gauges = {0};
    struct aging_settings settings = {.period_ms = 1, .window_ms = 1, .gauges = &gauges};
    struct aging_method *aging = NULL;
    struct pager_stats stats;
    struct session session;

    require(!memory_create(&config, &region, 1, &memory, NULL));
    input->keeper.ages = can_age && !(~input->flags & (AGES | SHARED | AS_TARGET));
    if (input->keeper.ages)
        require(!page_aging_create(memory, &settings, &(struct cold_store_settings){.fd = -1},
                                   &aging, NULL) &&
                !page_aging_open_store(aging, NULL));
    require(!session_init(&session, NULL, NULL));
    session.timeout_ms = 1; /* nobody reads the answers */
    session.fast = input->flags & FAST;
    if (input->flags & AS_TARGET)
        intake = take_pages(&session, memory, input);
    else
        answer_demands(&session, memory, next_link(input, &session));
    pager_get_stats(memory->pager, &stats, NULL);
    reached.stored += stats.evicted_pages != 0;
    memory_destroy(memory);
    if (aging)
        aging->destroy(aging);
    intake_destroy(intake);
    session_destroy(&session);
}

/* A run whose inputs all stop short of the pager has tested much less than it seems to. */
static void check_reach(void)
{
    dprintf(STDERR_FILENO,
            "of %u inputs, the pager dropped pages for %u, installed pushed ones for %u and "
            "fetched ones for %u, and stored cold ones for %u\n",
            reached.inputs, reached.dropped, reached.pushed, reached.fetched, reached.stored);
    require(!can_page || reached.inputs < RUN_INPUTS ||
            (reached.dropped && reached.pushed && reached.fetched && (reached.stored || !can_age)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    if (!reached.inputs++) {
        struct pager_features host;
        struct vmm_error error;

        can_page = !pager_probe(-1, &host, &error);
        can_age = can_page && !backing_check(PAGER_MEMFD, CAN_WATCH | CAN_EVICT, &host, NULL);
        if (!can_page)
            dprintf(STDERR_FILENO, "paging is left out: %s\n", error.message);
        require(!atexit(check_reach));
    }

    struct input input = {.flags = data[0], .data = data + 1, .size = size - 1, .peer_fd = -1};

    if (input.flags & MOVE_PAGES)
        move_pages(&input);
    else
        read_messages(next_link(&input, NULL), input.flags & AS_TARGET);
    close_fd(&input.peer_fd);
    return 0;
}
