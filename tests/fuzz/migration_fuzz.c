/*
 * A peer's stream, into each of its readers. The first byte chooses the reader, and whether the
 * rest is the stream itself or a list of frames, which are then given the right checksums.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <xxhash.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/codec.h"
#include "vmm/base/util.h"
#include "vmm/migrate/intake.h"
#include "vmm/migrate/push.h"

#define MEMORY_BYTES (3 * MIB)
#define BITMAP_PAGES 1000

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* Each frame is a type, a length, a number of pages to follow it, and the body. */
static void send_frames(int fd, const uint8_t *data, size_t size)
{
    static const uint8_t page[64 * KIB] = {1};

    for (uint64_t number = 0; size >= 3; number++) {
        uint32_t type = data[0] % (MESSAGE_TYPES + 1),
                 length = (uint32_t)min_u64(data[1], size - 3);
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
        data += 3 + length;
        size -= 3 + length;
    }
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

static void take_pages(struct session *session, struct guest_memory *memory, struct link *link)
{
    struct intake *intake;

    require(!intake_create(session, memory->pager, 1, false, &intake, NULL));
    require(!intake_add(intake, LINK_BULK, 0, link, NULL));
    await_break(session);
    intake_disconnect(intake);
    require(intake_present_pages(intake) <= memory->layout.pages);
    intake_destroy(intake);
}

static void answer_demands(struct session *session, struct guest_memory *memory, struct link *link)
{
    struct push_config config = {session, memory, bitmap_new(memory->layout.pages), 0, false};
    struct push *push;

    require(!push_create(&config, &push, NULL));
    push_allow_demands(push);
    require(!push_add(push, LINK_DEMAND, link, NULL));
    await_break(session);
    push_destroy(push);
    free(config.pending);
}

static void move_pages(struct link *link, bool as_target)
{
    struct pager_config config = {
        .size_bytes = MEMORY_BYTES, .backing = PAGER_ANON, .device_fd = -1};
    struct memory_region region = {.size_bytes = MEMORY_BYTES};
    struct guest_memory *memory;
    struct session session;

    require(!memory_create(&config, &region, 1, &memory, NULL));
    require(!session_init(&session, NULL, NULL));
    session.timeout_ms = 1; /* nobody reads the answers */
    session_adopt(&session, link);
    (as_target ? take_pages : answer_demands)(&session, memory, link);
    session_destroy(&session);
    memory_destroy(memory);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct link *link;
    int ends[2];

    if (!size)
        return 0;
    require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
    if (data[0] & 4)
        send(ends[1], data + 1, size - 1, 0);
    else
        send_frames(ends[1], data + 1, size - 1);
    shutdown(ends[1], SHUT_WR);
    require(!link_create(ends[0], NULL, false, &link, NULL));
    if (data[0] & 2)
        move_pages(link, data[0] & 1);
    else
        read_messages(link, data[0] & 1);
    close(ends[1]);
    return 0;
}
