#include "vmm/base/parallel.h"

#include <sched.h>
#include <stdatomic.h>

#include "vmm/base/util.h"

struct shared {
    const struct parallel_work *work;
    _Atomic uint64_t next;
    atomic_uint started;
    atomic_bool failed;
    struct vmm_error error; /* written by whoever sets `failed` */
};

unsigned parallel_threads(void)
{
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof(cpus), &cpus) < 0)
        return MAX_THREADS;
    return (unsigned)min_u64((uint64_t)CPU_COUNT(&cpus), MAX_THREADS);
}

static void fail(struct shared *shared, const struct vmm_error *error)
{
    if (!atomic_exchange(&shared->failed, true))
        shared->error = *error;
}

static void worker_main(void *opaque)
{
    struct shared *shared = opaque;
    const struct parallel_work *work = shared->work;
    unsigned thread = shared->started++;
    struct vmm_error error;
    int ret = 0;

    while (!ret && !shared->failed) {
        uint64_t first = atomic_fetch_add(&shared->next, work->chunk_pages);

        if (first >= work->pages)
            break;
        ret = work->run(work->opaque, first, min_u64(work->chunk_pages, work->pages - first),
                        thread, &error);
    }
    if (ret)
        fail(shared, &error);
}

int parallel_run(const struct parallel_work *work, struct vmm_error *err)
{
    struct thread threads[MAX_THREADS] = {0};
    struct shared shared = {.work = work};
    struct vmm_error error;

    for (unsigned i = 0; i < work->threads && i < MAX_THREADS && !shared.failed; i++)
        if (thread_start(&threads[i], work->spawner, THREAD_PAGER, "vmm-snapshot", worker_main,
                         &shared, &error))
            fail(&shared, &error);
    for (unsigned i = 0; i < MAX_THREADS; i++)
        thread_join(&threads[i]);
    return shared.failed ? error_copy(err, &shared.error) : 0;
}
