#include "vmm/base/thread.h"

#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "vmm/base/util.h"

/* Below the size of a huge page, so that a stack never costs one. */
#define STACK_BYTES (1 * MIB)

struct launch {
    struct thread *thread;
    const struct spawner *spawner;
    enum thread_role role;
    const char *name;
    void (*run)(void *);
    void *argument;
    struct vmm_error *err;
    int result;
    sem_t confined;
};

static void *thread_main(void *opaque)
{
    struct launch *launch = opaque;
    void (*run)(void *) = launch->run;
    void *argument = launch->argument;
    int ret = 0;

    launch->thread->id = gettid();
    prctl(PR_SET_NAME, launch->name);
    if (launch->spawner && launch->spawner->confine)
        ret = launch->spawner->confine(launch->role, launch->err);
    launch->result = ret;
    sem_post(&launch->confined);
    if (!ret)
        run(argument);
    return NULL;
}

int thread_start(struct thread *thread, const struct spawner *spawner, enum thread_role role,
                 const char *name, void (*run)(void *), void *argument, struct vmm_error *err)
{
    struct launch launch = {.thread = thread,
                            .spawner = spawner,
                            .role = role,
                            .name = name,
                            .run = run,
                            .argument = argument,
                            .err = err};
    pthread_attr_t attributes;
    sigset_t blocked, previous;
    int ret;

    /* The kernel kills a process that blocks one of these and then causes it, with no report. */
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSYS);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGTRAP);

    sem_init(&launch.confined, 0, 0);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    ret = pthread_create(&thread->handle, &attributes, thread_main, &launch);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (ret)
        return error_code(err, ret, "cannot start the %s thread", name);

    while (sem_wait(&launch.confined) < 0)
        continue;
    sem_destroy(&launch.confined);
    thread->started = true;
    if (launch.result)
        thread_join(thread);
    return launch.result;
}

void thread_join(struct thread *thread)
{
    if (!thread->started)
        return;
    pthread_join(thread->handle, NULL);
    thread->started = false;
}

uint64_t thread_cpu_ns(const struct thread *thread)
{
    struct timespec time;
    clockid_t clock;

    if (!thread->started || pthread_getcpuclockid(thread->handle, &clock) ||
        clock_gettime(clock, &time))
        return 0;
    return (uint64_t)time.tv_sec * NS_PER_SEC + (uint64_t)time.tv_nsec;
}

int thread_pin(const struct thread *thread, unsigned host_cpu, struct vmm_error *err)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    CPU_SET(host_cpu, &set);
    if (sched_setaffinity(thread->id, sizeof(set), &set) < 0)
        return error_set(err, errno, "cannot pin a thread to CPU %u; choose from those in lscpu",
                         host_cpu);
    return 0;
}
