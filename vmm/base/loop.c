#include "vmm/base/loop.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "vmm/base/util.h"

#define BATCH_EVENTS 32

struct call {
    void (*run)(void *);
    void *argument;
    bool taken, done;
};

struct loop {
    int epoll_fd;
    struct loop_watch wake;
    struct thread thread;
    atomic_bool stopping;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool threaded;
    struct call *call;

    /* The batch being dispatched, so that removing a watch can strike it out. */
    struct epoll_event batch[BATCH_EVENTS];
    int batch_count;
};

static _Thread_local struct loop *dispatching;

static void run_call(void *opaque, uint32_t events)
{
    struct loop *loop = opaque;
    struct call *call;

    (void)events;
    event_drain(loop->wake.fd);
    pthread_mutex_lock(&loop->lock);
    call = loop->call;
    if (call) {
        call->taken = true;
        pthread_mutex_unlock(&loop->lock);
        call->run(call->argument);
        pthread_mutex_lock(&loop->lock);
        call->done = true;
        loop->call = NULL;
        pthread_cond_broadcast(&loop->changed);
    }
    pthread_mutex_unlock(&loop->lock);
}

int loop_create(struct loop **out, struct vmm_error *err)
{
    struct loop *loop = calloc(1, sizeof(*loop));
    int ret;

    if (!loop)
        return error_no_memory(err);
    pthread_mutex_init(&loop->lock, NULL);
    pthread_cond_init(&loop->changed, NULL);
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->wake = (struct loop_watch){.fd = event_create(), .ready = run_call, .opaque = loop};
    if (loop->epoll_fd < 0 || loop->wake.fd < 0 || loop_watch(loop, &loop->wake, EPOLLIN)) {
        ret = error_errno(err, "cannot make an event loop");
        loop_destroy(loop);
        return ret;
    }
    *out = loop;
    return 0;
}

void loop_destroy(struct loop *loop)
{
    if (!loop)
        return;
    loop_stop(loop);
    close_fd(&loop->wake.fd);
    close_fd(&loop->epoll_fd);
    free(loop);
}

int loop_run_once(struct loop *loop, int timeout_ms)
{
    int count = epoll_wait(loop->epoll_fd, loop->batch, BATCH_EVENTS, timeout_ms);

    dispatching = loop;
    loop->batch_count = count;
    for (int i = 0; i < count; i++) {
        struct loop_watch *watch = loop->batch[i].data.ptr;

        if (watch)
            watch->ready(watch->opaque, loop->batch[i].events);
    }
    dispatching = NULL;
    return count < 0 ? 0 : count;
}

static void loop_main(void *opaque)
{
    struct loop *loop = opaque;

    while (!loop->stopping)
        loop_run_once(loop, -1);
}

static void set_threaded(struct loop *loop, bool threaded)
{
    pthread_mutex_lock(&loop->lock);
    loop->threaded = threaded;
    pthread_cond_broadcast(&loop->changed);
    pthread_mutex_unlock(&loop->lock);
}

int loop_start(struct loop *loop, const struct spawner *spawner, struct vmm_error *err)
{
    int ret;

    loop->stopping = false;
    ret = thread_start(&loop->thread, spawner, THREAD_DEVICE, "vmm-devices", loop_main, loop, err);
    set_threaded(loop, ret == 0);
    return ret;
}

void loop_stop(struct loop *loop)
{
    if (!loop->thread.started)
        return;
    loop->stopping = true;
    event_signal(loop->wake.fd);
    thread_join(&loop->thread);
    set_threaded(loop, false);
}

int loop_watch(struct loop *loop, struct loop_watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    int operation = watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    uint32_t previous = watch->events;

    if (events == previous)
        return 0;
    if (!events) {
        operation = EPOLL_CTL_DEL;
        for (int i = 0; dispatching == loop && i < loop->batch_count; i++)
            if (loop->batch[i].data.ptr == watch)
                loop->batch[i].data.ptr = NULL;
    }
    /* Set first: once added, the callback may run and look at it. */
    watch->events = events;
    if (epoll_ctl(loop->epoll_fd, operation, watch->fd, &event) < 0 && events) {
        watch->events = previous;
        return -errno;
    }
    return 0;
}

int loop_call(struct loop *loop, void (*run)(void *), void *argument, uint64_t deadline_ns)
{
    struct call call = {.run = run, .argument = argument};
    bool in_time = true;

    if (dispatching == loop) {
        run(argument);
        return 0;
    }
    pthread_mutex_lock(&loop->lock);
    while (loop->threaded && !call.done && (in_time || call.taken)) {
        if (!loop->call) {
            loop->call = &call;
            event_signal(loop->wake.fd);
        }
        in_time =
            cond_wait_until(&loop->changed, &loop->lock, call.taken ? DEADLINE_NEVER : deadline_ns);
    }
    if (loop->call == &call) {
        loop->call = NULL;
        pthread_cond_broadcast(&loop->changed);
    }
    pthread_mutex_unlock(&loop->lock);
    if (call.done)
        return 0;
    if (!in_time)
        return -ETIMEDOUT;
    run(argument);
    return 0;
}
