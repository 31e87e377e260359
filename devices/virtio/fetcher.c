#include "devices/virtio/fetcher.h"

#include <stdlib.h>

#include "vmm/base/util.h"

struct fetcher {
    struct guest_memory *memory;
    struct thread thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct wait *first;
    bool stopping;
};

static void fetch(void *opaque)
{
    struct fetcher *fetcher = opaque;

    pthread_mutex_lock(&fetcher->lock);
    while (!fetcher->stopping) {
        struct wait *wait = fetcher->first;

        if (!wait) {
            pthread_cond_wait(&fetcher->changed, &fetcher->lock);
            continue;
        }
        fetcher->first = wait->next;
        pthread_mutex_unlock(&fetcher->lock);
        for (; wait->held < wait->count; wait->held++)
            wait->failed |= memory_acquire(fetcher->memory, wait->ranges[wait->held].gpa,
                                           wait->ranges[wait->held].length, MEMORY_READ,
                                           &wait->ranges[wait->held].span) != 0;
        pthread_mutex_lock(&fetcher->lock);
        wait->pending = false;
        event_signal(wait->event_fd);
        pthread_cond_broadcast(&fetcher->changed);
    }
    pthread_mutex_unlock(&fetcher->lock);
}

int fetcher_create(struct device_env *env, struct fetcher **out, struct vmm_error *err)
{
    struct fetcher *fetcher = *out = malloc(sizeof(*fetcher));

    if (!fetcher)
        return error_no_memory(err);
    *fetcher = (struct fetcher){env->memory, .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER};
    return thread_start(&fetcher->thread, env->spawner, THREAD_PAGER, "vmm-fetcher", fetch, fetcher,
                        err);
}

void fetcher_destroy(struct fetcher *fetcher)
{
    if (!fetcher)
        return;
    pthread_mutex_lock(&fetcher->lock);
    fetcher->stopping = true;
    pthread_cond_broadcast(&fetcher->changed);
    pthread_mutex_unlock(&fetcher->lock);
    thread_join(&fetcher->thread);
    free(fetcher);
}

static void let_go(struct wait *wait)
{
    while (wait->held)
        memory_release(wait->fetcher->memory, &wait->ranges[--wait->held].span);
    wait->count = 0;
}

void wait_add(struct wait *wait, uint64_t gpa, uint64_t length)
{
    /* Only a driver that changes a chain while it waits can fill it. */
    if (wait->count == WAIT_MAX_RANGES)
        let_go(wait);
    wait->ranges[wait->count].gpa = gpa;
    wait->ranges[wait->count++].length = length;
}

void wait_settle(struct wait *wait)
{
    struct fetcher *fetcher = wait->fetcher;
    struct wait **last = &fetcher->first;

    if (wait->count == wait->held) {
        let_go(wait);
        return;
    }
    pthread_mutex_lock(&fetcher->lock);
    while (*last)
        last = &(*last)->next;
    *last = wait;
    wait->next = NULL;
    wait->pending = true;
    pthread_cond_broadcast(&fetcher->changed);
    pthread_mutex_unlock(&fetcher->lock);
}

void wait_cancel(struct wait *wait)
{
    pthread_mutex_lock(&wait->fetcher->lock);
    while (wait->pending)
        pthread_cond_wait(&wait->fetcher->changed, &wait->fetcher->lock);
    pthread_mutex_unlock(&wait->fetcher->lock);
    let_go(wait);
}
