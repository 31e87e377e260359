/* The network interface, with a socket pair for its tap. */
#include <sys/socket.h>

#include <linux/if_tun.h>
#include <linux/virtio_net.h>

#include "tests/unit/mock_fixture.h"

#define HEADER sizeof(struct virtio_net_hdr_v1)
#define RX     0
#define TX     1

static uint8_t packet[5000];

static uint8_t *give_buffer(uint32_t length)
{
    struct mock_buffer buffer = {.length = length};

    mock_add(&mock, RX, &buffer, 1);
    return buffer.host;
}

static void a_large_packet_waits_for_enough_buffers(UNUSED void **state)
{
    uint8_t *buffers[3];

    start_mock(VMM_DEVICE_NET);
    send(mock_wire, packet, sizeof(packet), 0);
    for (int i = 0; i < 3; i++) {
        assert_true(mock_settle(&mock));
        assert_int_equal(mock_take(&mock, RX, 0), -1);
        buffers[i] = give_buffer(2000);
    }
    assert_int_equal(mock_take(&mock, RX, WAIT_MS), 2000);
    assert_int_equal(mock_take(&mock, RX, 0), 2000);
    assert_int_equal(mock_take(&mock, RX, 0), 1000);
    assert_int_equal(((struct virtio_net_hdr_v1 *)buffers[0])->num_buffers, 3);
    assert_memory_equal(buffers[0] + HEADER, packet + HEADER, 2000 - HEADER);
    assert_memory_equal(buffers[2], packet + 4000, 1000);
    assert_int_equal(mock_offloads, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | TUN_F_TSO_ECN);
}

static void a_packet_that_cannot_fit_is_dropped(UNUSED void **state)
{
    start_mock(VMM_DEVICE_NET);
    mock_drive(&mock, FEATURE(VIRTIO_NET_F_MRG_RXBUF) | FEATURE(VIRTIO_NET_F_GUEST_CSUM));
    send(mock_wire, packet, sizeof(packet), 0);
    send(mock_wire, packet, 100, 0);
    give_buffer(2000);
    assert_int_equal(mock_take(&mock, RX, WAIT_MS), 100);
    assert_int_equal(mock_offloads, 0);

    send(mock_wire, packet, 100, 0);
    give_buffer(HEADER - 1);
    assert_needs_reset("smaller than a header");
}

static void packets_are_sent_whole_and_only_while_running(UNUSED void **state)
{
    struct mock_buffer parts[] = {{packet, 5, NULL}, {packet + 5, 995, NULL}};
    uint8_t got[sizeof(packet)];

    start_mock(VMM_DEVICE_NET);
    assert_ok(devices_pause(mock.devices, DEADLINE_NEVER, &error));
    mock_add(&mock, TX, parts, 2);
    send(mock_wire, packet, 100, 0);
    assert_true(mock_settle(&mock));
    assert_int_equal(recv(mock_wire, got, sizeof(got), 0), -1);
    devices_resume(mock.devices);
    assert_int_equal(mock_take(&mock, TX, WAIT_MS), 0);
    assert_int_equal(recv(mock_wire, got, sizeof(got), 0), 1000);
    assert_memory_equal(got, packet, 1000);

    mock_add(&mock, TX, parts, 1);
    assert_needs_reset("no header");
}

static void a_loaded_interface_announces_its_address(UNUSED void **state)
{
    uint8_t got[100];

    start_mock(VMM_DEVICE_NET);
    mock.net.mac = "02:00:00:00:00:01";
    assert_refused(mock_migrate(&mock, &error), "has MAC address 02:00:00:00:00:2a");
    mock.net.mac = NULL;
    mock_offloads = 0;
    assert_ok(mock_migrate(&mock, &error));
    assert_int_equal(recv(mock_wire, got, sizeof(got), 0), HEADER + 60);
    assert_memory_equal(got + HEADER, "\xff\xff\xff\xff\xff\xff\x02\0\0\0\0\x2a\x80\x35", 14);
    assert_true(mock_offloads & TUN_F_TSO4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(a_large_packet_waits_for_enough_buffers),
        mock_test(a_packet_that_cannot_fit_is_dropped),
        mock_test(packets_are_sent_whole_and_only_while_running),
        mock_test(a_loaded_interface_announces_its_address),
    };

    for (size_t i = 0; i < sizeof(packet); i++)
        packet[i] = i % 251;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
