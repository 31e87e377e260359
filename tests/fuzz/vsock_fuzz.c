/* A guest and a few host programs that say anything to each other, in any order. */
#include <linux/virtio_vsock.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/fuzz/mock_play.h"
#include "vmm/base/file.h"

#define FIRST_HOST_PORT (1u << 30)

static uint8_t bytes[256 * KIB];
static int hosts[4] = {-1, -1, -1, -1}, listener = -1;
static char listener_path[128];

static void guest_sends(struct mock *mock, struct script *script)
{
    uint8_t choice = script_take(script, 1);
    struct virtio_vsock_hdr header = {
        .src_cid = 3,
        .dst_cid = 2,
        .src_port = choice & 1,
        .dst_port = choice & 2 ? 0 : FIRST_HOST_PORT + (choice >> 2 & 3),
        .type = VIRTIO_VSOCK_TYPE_STREAM,
        .op = script_take(script, 1) % 9,
        .flags = choice >> 6,
    };

    header.len = header.op == VIRTIO_VSOCK_OP_RW ? script_take(script, 1) * 601 : 0;
    header.buf_alloc = choice & 0x10 ? script_take(script, 4) : 64 * KIB;
    header.fwd_cnt = choice & 0x20 ? script_take(script, 4) : 0;
    mock_add(mock, 1,
             (struct mock_buffer[]){{&header, sizeof(header), NULL}, {bytes, header.len, NULL}}, 2);
}

static void host_acts(struct mock *mock, struct script *script)
{
    uint8_t choice = script_take(script, 1);
    int *fd = &hosts[choice % ARRAY_SIZE(hosts)];

    if (*fd < 0 && choice & 4) {
        *fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    } else if (*fd < 0) {
        *fd = unix_connect(mock->path, SOCK_NONBLOCK, NULL);
        send(*fd, "CONNECT 0\n", 10 - (choice >> 6), MSG_NOSIGNAL);
    } else if (choice < 0x40) {
        send(*fd, script->data, min_u64(choice, script->size), MSG_NOSIGNAL);
    } else if (choice < 0x80) {
        send(*fd, bytes, (choice - 0x3f) * KIB, MSG_NOSIGNAL);
    } else if (choice < 0xc0) {
        recv(*fd, bytes, (choice - 0x7f) * (4 * KIB), 0);
    } else if (choice < 0xe0) {
        shutdown(*fd, choice % 3);
    } else {
        close_fd(fd);
    }
}

static void act(struct mock *mock, struct script *script)
{
    uint8_t choice = script_take(script, 1);

    if (listener < 0) {
        snprintf(listener_path, sizeof(listener_path), "%s_0", mock->path);
        listener = unix_listen(listener_path, NULL);
    }
    if (choice % 3 == 0)
        guest_sends(mock, script);
    else if (choice % 3 == 1)
        host_acts(mock, script);
    else
        mock_add(mock, choice < 0xe0 ? 0 : 2, &(struct mock_buffer){.length = choice * 21}, 1);
}

static void close_hosts(struct mock *mock)
{
    (void)mock;
    for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
        close_fd(&hosts[i]);
    if (listener >= 0)
        unlink(listener_path);
    close_fd(&listener);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mock_play(VMM_DEVICE_VSOCK, act, close_hosts, data, size);
    return 0;
}
