#include "vmm/migrate/lookup.h"

#include <poll.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/machine/sandbox/sandbox.h"

/* The asker may give up first, so whichever of the two finishes last frees it. */
struct lookup {
    atomic_uint users;
    atomic_bool done;
    int done_fd;
    int status; /* getaddrinfo()'s */
    struct addrinfo *list;
    uint16_t port;
    char host[NI_MAXHOST];
};

/* The library's only writable global: vmm_confine_thread() comes before any VM. */
static struct {
    pthread_mutex_t lock; /* held to start the thread, and for a whole handover */
    pid_t process;        /* that has the thread; a forked child does not */
    struct thread thread;
    sem_t offered, taken;
    struct lookup *lookup;
    int result;
} kept = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int ask_libc(const char *host, uint16_t port, int flags, struct addrinfo **list)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    char service[8];

    snprintf(service, sizeof(service), "%u", port);
    return getaddrinfo(host, service, &hints, list);
}

static void release(struct lookup *lookup)
{
    if (atomic_fetch_sub(&lookup->users, 1) > 1)
        return;
    if (lookup->list)
        freeaddrinfo(lookup->list);
    close_fd(&lookup->done_fd);
    free(lookup);
}

static void look_up(void *opaque)
{
    struct lookup *lookup = opaque;

    lookup->status = ask_libc(lookup->host, lookup->port, 0, &lookup->list);
    lookup->done = true;
    event_signal(lookup->done_fd);
    release(lookup);
}

/* The new thread has the caller's filter, if it has any. */
static int start_here(struct lookup *lookup)
{
    struct thread thread = {0};
    int ret = thread_start(&thread, NULL, THREAD_LOOKUP, "vmm-lookup", look_up, lookup, NULL);

    if (!ret)
        pthread_detach(thread.handle);
    return ret;
}

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore))
        continue;
}

static void keep(void *unused)
{
    (void)unused;
    for (;;) {
        await(&kept.offered);
        kept.result = start_here(kept.lookup);
        sem_post(&kept.taken);
    }
}

int lookup_prepare(struct vmm_error *err)
{
    static const struct spawner spawner = {sandbox_confine};
    int ret = 0;

    pthread_mutex_lock(&kept.lock);
    if (kept.process != getpid()) {
        sem_init(&kept.offered, 0, 0);
        sem_init(&kept.taken, 0, 0);
        ret = thread_start(&kept.thread, &spawner, THREAD_LOOKUP, "vmm-names", keep, NULL, err);
        kept.process = ret ? 0 : getpid();
    }
    pthread_mutex_unlock(&kept.lock);
    return ret;
}

static int start(struct lookup *lookup)
{
    int ret;

    pthread_mutex_lock(&kept.lock);
    if (kept.process == getpid()) {
        kept.lookup = lookup;
        sem_post(&kept.offered);
        await(&kept.taken);
        ret = kept.result;
    } else {
        ret = start_here(lookup);
    }
    pthread_mutex_unlock(&kept.lock);
    return ret;
}

bool lookup_is_needed(const char *host)
{
    struct addrinfo *list;

    if (ask_libc(host, 0, AI_NUMERICHOST, &list))
        return true;
    freeaddrinfo(list);
    return false;
}

static int collect(struct lookup *lookup, int wake_fd, struct addrinfo **list,
                   struct vmm_error *err)
{
    struct pollfd fds[] = {{.fd = lookup->done_fd, .events = POLLIN},
                           {.fd = wake_fd, .events = POLLIN}};

    while (!lookup->done && !fds[1].revents)
        poll(fds, ARRAY_SIZE(fds), -1);
    if (!lookup->done)
        return error_code(err, EINTR, "cannot look up the host %s", lookup->host);
    if (lookup->status)
        return error_set(err, EHOSTUNREACH, "cannot look up the host %s: %s", lookup->host,
                         gai_strerror(lookup->status));
    *list = lookup->list;
    lookup->list = NULL;
    return 0;
}

int lookup_host(const char *host, uint16_t port, int wake_fd, struct addrinfo **list,
                struct vmm_error *err)
{
    struct lookup *lookup;
    int ret;

    if (!ask_libc(host, port, AI_NUMERICHOST, list))
        return 0;
    lookup = malloc(sizeof(*lookup));
    if (!lookup)
        return error_no_memory(err);
    *lookup = (struct lookup){.users = 2, .done_fd = event_create(), .port = port};
    snprintf(lookup->host, sizeof(lookup->host), "%s", host);
    ret = lookup->done_fd < 0 ? lookup->done_fd : start(lookup);
    if (ret) {
        lookup->users = 1;
        ret = error_code(err, ret, "cannot look up the host %s", host);
    } else {
        ret = collect(lookup, wake_fd, list, err);
    }
    release(lookup);
    return ret;
}
