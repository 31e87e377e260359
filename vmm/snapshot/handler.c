#include "vmm/snapshot/handler.h"

#include <jansson.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"
#include "vmm/common/unix_socket.h"

struct handler_link {
    struct machine *machine;
    int socket_fd, process_fd, stop_fd;
    struct thread watcher;
};

static char *describe_regions(const struct guest_memory *memory)
{
    json_int_t page_bytes =
        (json_int_t)memory->layout.page_bytes * (json_int_t)memory->layout.unit_pages;
    json_t *list = json_array();
    char *text = NULL;
    int failed = 0;

    for (unsigned i = 0; i < memory->region_count; i++) {
        const struct memory_region *region = &memory->regions[i];

        /* Older handlers read page_size_kib, which has always held bytes. */
        failed |= json_array_append_new(
            list, json_pack("{sIsIsIsIsI}", "base_host_virt_addr",
                            (json_int_t)(uintptr_t)(memory->layout.base + region->offset), "size",
                            (json_int_t)region->size_bytes, "offset", (json_int_t)region->offset,
                            "page_size", page_bytes, "page_size_kib", page_bytes));
    }
    if (!failed)
        text = json_dumps(list, JSON_COMPACT);
    json_decref(list);
    return text;
}

static int send_handshake(const struct handler_link *link, int uffd, struct vmm_error *err)
{
    char *text = describe_regions(machine_memory(link->machine));
    int ret = 0;

    if (!text)
        return error_no_memory(err);
    if (socket_send_fd(link->socket_fd, text, strlen(text), uffd) != (ssize_t)strlen(text))
        ret = error_errno(err, "cannot send the handshake to the page-fault handler");
    free(text);
    return ret;
}

/* False if the link is being closed instead. */
static bool wait_for(const struct handler_link *link, int fd, short events)
{
    struct pollfd fds[] = {{link->stop_fd, POLLIN, 0}, {fd, events, 0}};

    while (poll(fds, ARRAY_SIZE(fds), -1) < 0 && errno == EINTR)
        continue;
    return fds[1].revents && !fds[0].revents;
}

/* Some handlers close the socket after the handshake, and some fork. Only both signs mean death. */
static void watch(void *opaque)
{
    struct handler_link *link = opaque;
    struct guest_memory *memory = machine_memory(link->machine);
    struct vmm_error error;

    if (!wait_for(link, link->process_fd, POLLIN) || !wait_for(link, link->socket_fd, 0) ||
        pager_resident_bytes(memory->pager) >= memory->size_bytes)
        return;
    error_write(&error, -EPIPE, "the page-fault handler has exited, and the guest still needs it");
    machine_fail(link->machine, &error);
}

/* -1 if the handler is in a PID namespace that cannot be seen from here. */
static int open_peer_process(int socket_fd)
{
    struct ucred peer;
    socklen_t length = sizeof(peer);

    if (getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) < 0)
        return -1;
    return (int)syscall(SYS_pidfd_open, peer.pid, 0);
}

int handler_connect(struct machine *machine, const char *socket_path, struct handler_link **out,
                    struct vmm_error *err)
{
    struct handler_link *link = malloc(sizeof(*link));
    int uffd, ret;

    *out = link;
    if (!link)
        return error_no_memory(err);
    *link = (struct handler_link){.machine = machine, .socket_fd = -1, .process_fd = -1};
    link->stop_fd = event_create();
    if (link->stop_fd < 0)
        return error_code(err, link->stop_fd, "cannot make an eventfd");
    ret = pager_delegate(machine_memory(machine)->pager, &uffd, err);
    if (ret)
        return ret;
    link->socket_fd = unix_connect(socket_path, SOCK_NONBLOCK, err);
    if (link->socket_fd < 0)
        return link->socket_fd;
    link->process_fd = open_peer_process(link->socket_fd);
    ret = send_handshake(link, uffd, err);
    if (ret || link->process_fd < 0)
        return ret;
    return thread_start(&link->watcher, machine_spawner(machine), THREAD_CONTROL, "vmm-handler",
                        watch, link, err);
}

void handler_disconnect(struct handler_link *link)
{
    if (!link)
        return;
    if (link->watcher.started)
        event_signal(link->stop_fd);
    thread_join(&link->watcher);
    close_fd(&link->socket_fd);
    close_fd(&link->process_fd);
    close_fd(&link->stop_fd);
    free(link);
}
