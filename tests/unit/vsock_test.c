/* vsock, with the test as both the guest's driver and the host's programs. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "devices/vsock/stream.h"
#include "tests/unit/mock_fixture.h"
#include "vmm/base/file.h"

#define OP(name)   VIRTIO_VSOCK_OP_##name
#define HEADER     sizeof(struct virtio_vsock_hdr)
#define GUEST_PORT 52
#define CHUNK      4096
#define RX_GPA     (MOCK_HEAP_GPA - 2 * CHUNK)

enum {
    RX,
    TX,
    EVENTS
};

static struct virtio_vsock_hdr outgoing; /* the ports and credit of what the guest sends */
static bool buffer_given;

static void start_vsock(void)
{
    start_mock(VMM_DEVICE_VSOCK);
    outgoing = (struct virtio_vsock_hdr){.src_cid = 3,
                                         .dst_cid = 2,
                                         .src_port = GUEST_PORT,
                                         .type = VIRTIO_VSOCK_TYPE_STREAM,
                                         .buf_alloc = CHUNK};
    buffer_given = false;
}

static void offer(uint16_t op, uint32_t flags, const void *data, uint32_t length)
{
    struct mock_buffer buffers[] = {{&outgoing, HEADER, NULL}, {data, length, NULL}};

    outgoing.op = op;
    outgoing.flags = flags;
    outgoing.len = length;
    mock_add(&mock, TX, buffers, data ? 2 : 1);
}

static void guest_sends(uint16_t op, uint32_t flags, const void *data, uint32_t length)
{
    offer(op, flags, data, length);
    assert_int_equal(mock_take(&mock, TX, WAIT_MS), 0);
}

/* The next packet, or NULL. */
static const struct virtio_vsock_hdr *guest_polls(void)
{
    mock.queues[RX].ring.desc[0] =
        (struct vring_desc){RX_GPA, HEADER + CHUNK, VRING_DESC_F_WRITE, 0};
    if (!buffer_given)
        mock_offer(&mock, RX, 0);
    assert_true(mock_settle(&mock));
    buffer_given = mock_take(&mock, RX, 0) < 0;
    return buffer_given ? NULL : (const struct virtio_vsock_hdr *)(mock.ram + RX_GPA);
}

static const struct virtio_vsock_hdr *guest_gets(uint16_t op)
{
    const struct virtio_vsock_hdr *header = guest_polls();

    assert_int_equal(header ? header->op : 0, op);
    return header;
}

static void host_reads(int fd, const char *expected)
{
    char text[64] = "";

    assert_true(recv(fd, text, sizeof(text) - 1, MSG_DONTWAIT) >= 0);
    assert_string_equal(text, expected);
}

static int host_calls(const char *greeting)
{
    int fd = unix_connect(mock.path, 0, &error);

    assert_ok(fd);
    assert_ok(write_all(fd, greeting, strlen(greeting)));
    return fd;
}

static int guest_accepts(int fd)
{
    char reply[32];

    outgoing.dst_port = guest_gets(OP(REQUEST))->src_port;
    guest_sends(OP(RESPONSE), 0, NULL, 0);
    snprintf(reply, sizeof(reply), "OK %u\n", outgoing.dst_port);
    host_reads(fd, reply);
    return fd;
}

static void the_host_sends_within_credit_and_may_half_close(UNUSED void **state)
{
    start_vsock();
    outgoing.buf_alloc = 3;
    int fd = guest_accepts(host_calls("connect 52\r\nhello"));

    shutdown(fd, SHUT_WR);
    assert_memory_equal(guest_gets(OP(RW)) + 1, "hel", 3);
    assert_null(guest_polls());
    outgoing.fwd_cnt = 3;
    guest_sends(OP(CREDIT_UPDATE), 0, NULL, 0);
    assert_int_equal(guest_gets(OP(RW))->len, 2);
    /* The byte that is left does not cover a packet's overhead. */
    guest_gets(OP(CREDIT_REQUEST));
    outgoing.fwd_cnt = 5;
    guest_sends(OP(CREDIT_UPDATE), 0, NULL, 0);
    assert_int_equal(guest_gets(OP(SHUTDOWN))->flags, VIRTIO_VSOCK_SHUTDOWN_SEND);
    guest_sends(OP(RW), 0, "answer", 6);
    host_reads(fd, "answer");
    assert_int_equal(guest_gets(OP(CREDIT_UPDATE))->fwd_cnt, 6);
    close(fd);
    assert_int_equal(guest_gets(OP(SHUTDOWN))->flags, 3);
}

static void tiny_packets_leave_room_for_the_guests_overhead(UNUSED void **state)
{
    const struct virtio_vsock_hdr *header;
    uint32_t packets = 0;

    start_vsock();
    outgoing.buf_alloc = 256 * KIB;

    int fd = guest_accepts(host_calls("CONNECT 52\n"));

    for (;; packets++) {
        assert_ok(write_all(fd, "x", 1));
        header = guest_polls();
        assert_non_null(header);
        if (header->op != OP(RW))
            break;
        assert_in_range(packets, 0, STREAM_MAX_UNREAD - 1);
    }
    assert_int_equal(header->op, OP(CREDIT_REQUEST));
    outgoing.fwd_cnt = packets;
    guest_sends(OP(CREDIT_UPDATE), 0, NULL, 0);
    /* It may have asked again meanwhile. */
    do
        header = guest_polls();
    while (header && header->op == OP(CREDIT_REQUEST));
    assert_int_equal(header ? header->len : 0, 1);
    close(fd);
}

static void a_bad_greeting_or_a_refusal_closes_the_socket(UNUSED void **state)
{
    static const char *const greetings[] = {"\n",           "CONNECT\n",
                                            "CONNECT -1\n", "CONNECT 4294967296\n",
                                            "CONNECT 5x\n", "CONNECT 00000000000000000000000052\n"};
    int fd;
    char byte;

    start_vsock();
    for (size_t i = 0; i < ARRAY_SIZE(greetings); i++) {
        fd = host_calls(greetings[i]);
        assert_null(guest_polls());
        assert_true(recv(fd, &byte, 1, MSG_DONTWAIT) == 0 || errno == ECONNRESET);
        close(fd);
    }
    fd = host_calls("CONNECT 52\n");
    outgoing.dst_port = guest_gets(OP(REQUEST))->src_port;
    guest_sends(OP(RST), 0, NULL, 0);
    host_reads(fd, "");
    assert_null(guest_polls());
    close(fd);
}

static void the_guest_reaches_only_the_sockets_beside_the_path(UNUSED void **state)
{
    char path[sizeof(mock.path) + 4];

    start_vsock();
    snprintf(path, sizeof(path), "%s_7", mock.path);
    int listener = unix_listen(path, &error);

    outgoing.dst_port = 8;
    guest_sends(OP(REQUEST), 0, NULL, 0);
    assert_int_equal(guest_gets(OP(RST))->src_port, 8);
    outgoing.dst_port = 7;
    outgoing.src_cid = 4;
    guest_sends(OP(REQUEST), 0, NULL, 0);
    assert_null(guest_polls());
    outgoing.src_cid = 3;
    guest_sends(OP(REQUEST), 0, NULL, 0);
    guest_gets(OP(RESPONSE));

    int fd = accept(listener, NULL, NULL);

    guest_sends(OP(RW), 0, "hi", 2);
    guest_sends(OP(SHUTDOWN), VIRTIO_VSOCK_SHUTDOWN_SEND, NULL, 0);
    host_reads(fd, "hi");
    host_reads(fd, "");
    close(fd);
    close(listener);
    unlink(path);
    offer(OP(RW), 0, NULL, 1);
    assert_needs_reset("cut short");
}

static void a_call_waits_while_the_backlog_is_full(UNUSED void **state)
{
    char path[sizeof(mock.path) + 4];
    const struct virtio_vsock_hdr *answer;

    start_vsock();
    snprintf(path, sizeof(path), "%s_7", mock.path);
    int listener = unix_listen(path, &error);

    assert_int_equal(listen(listener, 0), 0);
    outgoing.dst_port = 7;
    for (int i = 0; i < 3; i++, outgoing.src_port++)
        guest_sends(OP(REQUEST), 0, NULL, 0);
    assert_int_equal(guest_gets(OP(RESPONSE))->dst_port, GUEST_PORT);
    assert_null(guest_polls());

    /* The second gives up, and the third is heard once there is room. */
    outgoing.src_port = GUEST_PORT + 1;
    guest_sends(OP(RST), 0, NULL, 0);
    assert_null(guest_polls());
    close(accept(listener, NULL, NULL));
    for (int ms = 0; !(answer = guest_polls()) || answer->dst_port == GUEST_PORT; ms++) {
        assert_true(ms < WAIT_MS);
        usleep(1000);
    }
    assert_true(answer->op == OP(RESPONSE) && answer->dst_port == GUEST_PORT + 2);
    close(listener);
    unlink(path);
}

static void a_guest_that_ignores_credit_is_reset_and_no_earlier_byte_is_lost(UNUSED void **state)
{
    const struct virtio_vsock_hdr *reply = NULL;
    uint32_t chunk[CHUNK / 4], sent = 0, word;

    start_vsock();
    int fd = guest_accepts(host_calls("CONNECT 52\n"));

    while (!reply || reply->op != OP(RST)) {
        for (size_t i = 0; i < ARRAY_SIZE(chunk); i++)
            chunk[i] = sent++;
        guest_sends(OP(RW), 0, chunk, CHUNK);
        reply = guest_polls();
        assert_true(sent < 16 * MIB);
    }
    assert_true(4 * sent > STREAM_WINDOW_BYTES);
    for (word = 0; word < sent - ARRAY_SIZE(chunk); word += ARRAY_SIZE(chunk)) {
        assert_true(mock_settle(&mock));
        assert_ok(read_exact(fd, chunk, CHUNK));
        assert_int_equal(chunk[ARRAY_SIZE(chunk) - 1], word + ARRAY_SIZE(chunk) - 1);
    }
    assert_true(mock_settle(&mock));
    host_reads(fd, "");
    close(fd);
}

static void a_guest_that_takes_no_replies_is_made_to_wait(UNUSED void **state)
{
    unsigned offered = 0;

    start_vsock();
    do {
        outgoing.dst_port = ++offered;
        offer(OP(RW), 0, NULL, 0);
        assert_true(offered < 5000);
    } while (mock_take(&mock, TX, 0) == 0);
    assert_ok(mock_migrate(&mock, &error));
    while (offered--)
        guest_gets(OP(RST));
    assert_null(guest_polls());
}

static void new_streams_wait_until_the_guest_has_reset_the_old(UNUSED void **state)
{
    struct mock_buffer event = {.length = sizeof(struct virtio_vsock_event)};

    start_vsock();
    mock_add(&mock, EVENTS, &event, 1);
    int old = guest_accepts(host_calls("CONNECT 52\n"));
    uint32_t old_port = outgoing.dst_port;

    assert_ok(mock_migrate(&mock, &error));
    host_reads(old, "");
    assert_int_equal(mock_take(&mock, EVENTS, 0), event.length);
    assert_true(is_all_zero(event.host, event.length));
    assert_ok(mock_migrate(&mock, &error));

    int fd = host_calls("CONNECT 52\n");

    assert_null(guest_polls());
    mock_add(&mock, EVENTS, &event, 1);
    assert_int_equal(guest_gets(OP(RST))->src_port, old_port);
    guest_accepts(fd);
    assert_int_not_equal(outgoing.dst_port, old_port);
    assert_int_equal(mock_take(&mock, EVENTS, 0), -1);
    close(old);
    close(fd);
}

static void a_save_leaves_streams_alone_and_a_halt_ends_them(UNUSED void **state)
{
    struct state *shape, *saved;

    start_vsock();
    int fd = guest_accepts(host_calls("CONNECT 52\n"));

    mock_save(&mock, &shape, &saved);
    state_free(shape);
    state_free(saved);
    assert_ok(write_all(fd, "x", 1));
    assert_null(guest_polls());
    devices_resume(mock.devices);
    assert_int_equal(guest_gets(OP(RW))->len, 1);
    devices_halt(mock.devices);
    assert_true(mock_settle(&mock));
    host_reads(fd, "");
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(the_host_sends_within_credit_and_may_half_close),
        mock_test(tiny_packets_leave_room_for_the_guests_overhead),
        mock_test(a_bad_greeting_or_a_refusal_closes_the_socket),
        mock_test(the_guest_reaches_only_the_sockets_beside_the_path),
        mock_test(a_call_waits_while_the_backlog_is_full),
        mock_test(a_guest_that_ignores_credit_is_reset_and_no_earlier_byte_is_lost),
        mock_test(a_guest_that_takes_no_replies_is_made_to_wait),
        mock_test(new_streams_wait_until_the_guest_has_reset_the_old),
        mock_test(a_save_leaves_streams_alone_and_a_halt_ends_them),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
