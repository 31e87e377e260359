#include "vmm/migrate/listener.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/util.h"

#define HELLO_TIMEOUT_MS 30000

/* After accept() has failed, for want of descriptors say, the socket stays readable. */
#define ACCEPT_REST_MS 100

struct caller {
    struct link *link; /* NULL in a free place */
    uint64_t deadline_ns;
    bool secured;
    struct hello_reader reader;
};

struct listener {
    int fd;
    struct address address;
    struct stat file;
    struct tls_key *key;
    const struct log *log;
    struct log_limit complaints;
    uint64_t rest_until_ns;
    struct caller callers[LISTENER_MAX_WAITING];
};

int listener_create(struct address *address, struct tls_key *key, const struct log *log,
                    struct listener **out, struct vmm_error *err)
{
    struct listener *listener = calloc(1, sizeof(*listener));
    int fd = listener ? address_listen(address, err) : error_no_memory(err);

    if (fd < 0) {
        free(listener);
        return fd;
    }
    listener->fd = fd;
    listener->address = *address;
    listener->key = key;
    listener->log = log;
    if (!address->tcp)
        lstat(address->name, &listener->file);
    *out = listener;
    return 0;
}

void listener_destroy(struct listener *listener)
{
    struct stat file;

    if (!listener)
        return;
    /* The path may have been given to another socket since. */
    if (!listener->address.tcp && !lstat(listener->address.name, &file) &&
        file.st_dev == listener->file.st_dev && file.st_ino == listener->file.st_ino)
        unlink(listener->address.name);
    close(listener->fd);
    for (size_t i = 0; i < LISTENER_MAX_WAITING; i++)
        link_close(&listener->callers[i].link);
    free(listener);
}

size_t listener_watch(struct listener *listener, struct pollfd fds[LISTENER_MAX_FDS])
{
    uint64_t now_ns = monotonic_ns();
    size_t count = 1;

    fds[0] = (struct pollfd){.fd = now_ns < listener->rest_until_ns ? -1 : listener->fd,
                             .events = POLLIN};
    for (size_t i = 0; i < LISTENER_MAX_WAITING; i++) {
        struct caller *caller = &listener->callers[i];

        if (now_ns >= caller->deadline_ns)
            link_close(&caller->link);
        fds[i + 1] = (struct pollfd){.fd = caller->link ? caller->link->fd : -1, .events = POLLIN};
        if (caller->link)
            count = i + 2;
    }
    return count;
}

static struct caller *make_room(struct listener *listener)
{
    struct caller *oldest = listener->callers;

    for (size_t i = 0; i < LISTENER_MAX_WAITING; i++) {
        struct caller *caller = &listener->callers[i];

        if (!caller->link)
            return caller;
        if (caller->deadline_ns < oldest->deadline_ns)
            oldest = caller;
    }
    link_close(&oldest->link);
    return oldest;
}

static struct caller *accept_caller(struct listener *listener)
{
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    struct link *link = NULL;
    struct vmm_error error;

    if (fd < 0 && errno != EAGAIN && errno != ECONNABORTED) {
        error_write_errno(&error, error_negative(errno), "cannot take a source's connection");
        log_limited(listener->log, &listener->complaints, "%s", error.message);
        listener->rest_until_ns = deadline_after_ms(ACCEPT_REST_MS);
    }
    if (fd < 0 || link_create(fd, listener->key, true, &link, NULL))
        return NULL;

    struct caller *caller = make_room(listener);

    *caller = (struct caller){.link = link, .deadline_ns = deadline_after_ms(HELLO_TIMEOUT_MS)};
    return caller;
}

static struct link *hear(struct listener *listener, struct caller *caller, struct message *hello)
{
    struct link *link = caller->link;
    struct vmm_error error;
    int ret = caller->secured ? 0 : link_handshake(link, &error);

    caller->secured = !ret;
    if (!ret)
        ret = wire_receive_hello(link, &caller->reader, hello, &error);
    if (ret == -EAGAIN)
        return NULL;
    caller->link = NULL;
    if (!ret)
        return link;
    if (ret != -ECONNRESET)
        log_limited(listener->log, &listener->complaints, "turned a connection away: %s%s",
                    error.message,
                    caller->secured ? "" : "; the source must use the same key as this target");
    link_close(&link);
    return NULL;
}

struct link *listener_take(struct listener *listener, struct pollfd *fds, struct message *hello)
{
    struct link *link = NULL;

    /* Those that are here go first, so that a flood of new ones cannot push them out unheard. */
    for (size_t i = 0; !link && i < LISTENER_MAX_WAITING; i++) {
        struct caller *caller = &listener->callers[i];

        if (caller->link && fds[i + 1].fd == caller->link->fd && fds[i + 1].revents) {
            fds[i + 1].revents = 0;
            link = hear(listener, caller, hello);
        }
    }
    if (!link && fds[0].revents) {
        struct caller *caller = accept_caller(listener);

        fds[0].revents = 0;
        link = caller ? hear(listener, caller, hello) : NULL;
    }
    return link;
}
