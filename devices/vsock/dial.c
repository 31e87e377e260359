/* The library's own connections to the guest. They greet the device as any host program does. */
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>

#include "devices/vsock/vsock.h"
#include "vmm/base/util.h"

struct offer {
    struct virtio *device;
    int fd, result;
};

static void offer_on_loop(void *opaque)
{
    struct offer *offer = opaque;

    offer->result = vsock_adopt(offer->device, offer->fd);
    offer->fd = -1;
}

static int await_confirmation(int fd, uint64_t deadline_ns)
{
    for (char byte = 0; byte != '\n';) {
        ssize_t got = recv(fd, &byte, 1, MSG_DONTWAIT);

        if (got == 0 || (got < 0 && errno != EAGAIN))
            return -ECONNREFUSED;
        if (got < 0 && !poll(&(struct pollfd){fd, POLLIN, 0}, 1, deadline_poll_ms(deadline_ns)))
            return -ETIMEDOUT;
    }
    return 0;
}

static int explain(int code, uint32_t port, struct vmm_error *err)
{
    if (code == -ECONNREFUSED)
        return error_set(err, code, "nothing listens on the guest's vsock port %u", port);
    if (code == -ETIMEDOUT)
        return error_set(err, code, "the guest did not answer on vsock port %u", port);
    if (code == -EAGAIN)
        return error_set(err, code, "the guest has too many vsock connections");
    return error_code(err, code, "cannot connect to the guest's vsock port %u", port);
}

int vsock_dial(struct virtio *device, uint32_t port, int timeout_ms, int *fd, struct vmm_error *err)
{
    uint64_t deadline_ns = deadline_after_ms(timeout_ms);
    char line[sizeof("CONNECT 4294967295\n")];
    int length = snprintf(line, sizeof(line), "CONNECT %u\n", port);
    int ends[2], ret;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return explain(errno, port, err);

    struct offer offer = {device, ends[1], -ETIMEDOUT};

    if (send(ends[0], line, (size_t)length, MSG_NOSIGNAL) < 0)
        offer.result = error_negative(errno);
    else
        loop_call(device->env->loop, offer_on_loop, &offer, deadline_ns);
    close_fd(&offer.fd);
    ret = offer.result ? offer.result : await_confirmation(ends[0], deadline_ns);
    if (ret) {
        close_fd(&ends[0]);
        return explain(ret, port, err);
    }
    *fd = ends[0];
    return 0;
}
