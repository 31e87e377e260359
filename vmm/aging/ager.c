/* The ager's thread, and the choice of a method. */
#include <stdlib.h>

#include "vmm/aging/aging.h"
#include "vmm/aging/kernel.h"
#include "vmm/aging/pages.h"
#include "vmm/aging/store.h"
#include "vmm/base/util.h"

#define DEFAULT_PERIOD_MS UINT64_C(5000)
#define MAX_DURATION_MS   (UINT64_C(30) * 24 * 3600 * 1000)
/* Unless a period is given, the passes in reclaim_after_ms. */
#define PAGE_PASSES   4
#define KERNEL_PASSES 2
/* Otherwise, the passes for which a page stays in the working set. */
#define WINDOW_PASSES 2
/* How soon to look again when the guest is not running, or a job has its memory. */
#define MIN_RETRY_MS UINT64_C(20)
#define MAX_RETRY_MS UINT64_C(500)
/* The kernel slows the guest this far below a memory limit, and eviction starts twice as far. */
#define MARGIN_SHARE     16
#define MIN_MARGIN_BYTES (6 * MIB) /* one fault can bring in 2 MiB before anything slows it */
#define HEADROOM_POLL_MS 50
#define MAX_HEAT_CELLS   (1u << 24)

struct request {
    uint64_t bytes, reclaimed_bytes;
    struct vmm_error error;
    int result;
    bool done;
};

struct ager {
    struct machine *machine;
    struct aging_settings settings;
    struct aging_gauges gauges;
    bool by_page;
    struct cgroup cgroup;
    struct cold_store_settings store;
    struct thread thread;
    _Atomic uint64_t passes, pass_ns;

    /* The thread's, once it runs. Aging by page is set up when the machine has its memory. */
    struct aging_method *method;

    /* Never held across a method's work. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool held;
    struct request *request;
    struct vmm_error failure; /* what ended aging; written by the thread alone */
};

static int ensure_method(struct ager *ager, struct vmm_error *err)
{
    if (ager->failure.code)
        return error_copy(err, &ager->failure);
    if (ager->method)
        return 0;
    return page_aging_create(ager->machine->memory, &ager->settings, &ager->store, &ager->method,
                             err);
}

static bool keeps_headroom(const struct ager *ager)
{
    return ager->machine->config.memory_limit_bytes && ager->by_page &&
           ager->settings.reclaim_after_ms;
}

static uint64_t margin_bytes(uint64_t limit_bytes)
{
    return max_u64(limit_bytes / MARGIN_SHARE, min_u64(MIN_MARGIN_BYTES, limit_bytes / 4));
}

/*
 * At its limit a cgroup without swap is killed, so the coldest pages go early, idle or not. A guest
 * that fills memory faster than this can empty it is held up by the kernel meanwhile.
 */
static void keep_headroom(struct ager *ager)
{
    uint64_t limit_bytes = ager->machine->config.memory_limit_bytes;
    uint64_t goal_bytes = limit_bytes - 2 * margin_bytes(limit_bytes);
    uint64_t usage_bytes = cgroup_usage_bytes(&ager->cgroup), reclaimed_bytes;
    struct vmm_error error;

    if (usage_bytes <= goal_bytes || machine_require_live(ager->machine, NULL) ||
        ensure_method(ager, &error))
        return;
    /* The kernel can drop the page cache by itself. */
    goal_bytes +=
        cgroup_stat(&ager->cgroup, "active_file") + cgroup_stat(&ager->cgroup, "inactive_file");
    if (usage_bytes > goal_bytes)
        ager->method->reclaim(ager->method, usage_bytes - goal_bytes, &reclaimed_bytes, &error);
}

/* Returns when the next pass is due. A paused guest does not age, so it keeps its heat map. */
static uint64_t run_pass(struct ager *ager)
{
    uint64_t period_ms = ager->settings.period_ms;
    uint64_t retry_ms = min_u64(max_u64(period_ms, MIN_RETRY_MS), MAX_RETRY_MS);
    uint64_t start_ns = monotonic_ns(), due_ns = start_ns + period_ms * NS_PER_MS;
    struct vmm_error error;
    int ret = -EBUSY;

    if (machine_state(ager->machine) == VMM_STATE_RUNNING)
        ret = ensure_method(ager, &error);
    if (!ret)
        ret = ager->method->age(ager->method, &error);
    if (!ret) {
        ager->pass_ns += monotonic_ns() - start_ns;
        ager->passes++;
        ret = ager->method->trim(ager->method, due_ns, &error);
    }
    if (!ret)
        return due_ns;
    if (ret == -EBUSY || machine_state(ager->machine) == VMM_STATE_EXITED)
        return start_ns + retry_ms * NS_PER_MS;

    error_prefix(&error, "aging has stopped");
    log_warning(ager->settings.log, "%s", error.message);
    ager->gauges.known = false;
    pthread_mutex_lock(&ager->lock);
    ager->failure = error;
    pthread_mutex_unlock(&ager->lock);
    return DEADLINE_NEVER;
}

static int serve(struct ager *ager, struct request *request)
{
    struct vmm_error *err = &request->error;
    int ret = ensure_method(ager, err);

    if (!ret && ager->by_page && machine_state(ager->machine) == VMM_STATE_RUNNING)
        ret = page_aging_reclaim_sparingly(ager->method, request->bytes, &request->reclaimed_bytes,
                                           err);
    else if (!ret)
        ret = ager->method->reclaim(ager->method, request->bytes, &request->reclaimed_bytes, err);
    if (ret == -EBUSY)
        return error_set(err, EBUSY,
                         "a migration or a snapshot is in progress; wait for it to end");
    return ret;
}

static void ager_main(void *opaque)
{
    struct ager *ager = opaque;
    uint64_t due_ns = ager->settings.period_ms ? 0 : DEADLINE_NEVER;
    uint64_t poll_ns = keeps_headroom(ager) ? 0 : DEADLINE_NEVER;

    pthread_mutex_lock(&ager->lock);
    while (!ager->gauges.stopping) {
        struct request *request = ager->request;

        if (request) {
            pthread_mutex_unlock(&ager->lock);
            request->result = serve(ager, request);
            pthread_mutex_lock(&ager->lock);
            request->done = true;
            ager->request = NULL;
            pthread_cond_broadcast(&ager->changed);
        } else if (monotonic_ns() >= poll_ns) {
            pthread_mutex_unlock(&ager->lock);
            keep_headroom(ager);
            poll_ns = deadline_after_ms(HEADROOM_POLL_MS);
            pthread_mutex_lock(&ager->lock);
        } else if (ager->held || monotonic_ns() < due_ns) {
            cond_wait_until(&ager->changed, &ager->lock,
                            ager->held ? poll_ns : min_u64(due_ns, poll_ns));
        } else {
            pthread_mutex_unlock(&ager->lock);
            due_ns = run_pass(ager);
            pthread_mutex_lock(&ager->lock);
        }
    }
    pthread_mutex_unlock(&ager->lock);
}

static int choose_backing(struct machine *machine, struct vmm_error *err)
{
    enum vmm_backend backend = machine->config.backend;
    struct pager_features has;
    int ret = pager_probe(machine->paging.device_fd, &has, err);

    if (ret)
        return ret;
    if (!has.write_protect)
        return error_set(err, ENOTSUP,
                         "aging needs userfaultfd write protection; use " PAGER_WRITE_PROTECT_KERNEL
                         ", or leave aging to the kernel");
    if (backend == VMM_BACKEND_HUGETLB || (backend == VMM_BACKEND_ANON && !has.rwp))
        return error_set(err, ENOTSUP, "%s; leave the memory backend unset, or choose memfd",
                         backend == VMM_BACKEND_HUGETLB
                             ? "hugetlb memory cannot be aged"
                             : "this kernel cannot age anonymous memory page by page");
    /* No huge pages: one access would make all of one look used, and it is freed only whole. */
    machine->paging.backing = has.rwp && backend != VMM_BACKEND_MEMFD ? PAGER_ANON : PAGER_MEMFD;
    machine->paging.watch = true;
    return 0;
}

static int prepare_pages(struct ager *ager, struct vmm_error *err)
{
    const struct vmm_config *config = &ager->machine->config;
    const char *folder = config->cold_store ? config->cold_store : COLD_STORE_DEFAULT_FOLDER;
    int ret = choose_backing(ager->machine, err);

    ager->store.limit_bytes = config->cold_store_limit_bytes;
    if (ret || (!config->reclaim_after_ms && !config->cold_store))
        return ret;
    ager->store.fd = cold_store_open(folder, err);
    if (ager->store.fd < 0)
        return ager->store.fd;
    if (cold_store_in_memory(ager->store.fd))
        log_info(ager->settings.log, "%s is in memory, so eviction only compresses pages", folder);
    return 0;
}

static void plan(struct ager *ager, const struct vmm_config *config)
{
    struct aging_settings *settings = &ager->settings;
    uint64_t reclaim_ms = config->reclaim_after_ms, period_ms = config->aging_period_ms;

    if (!period_ms && !reclaim_ms && (config->kernel_aging || config->cold_store))
        period_ms = DEFAULT_PERIOD_MS;
    settings->window_ms = period_ms ? WINDOW_PASSES * period_ms : reclaim_ms;
    /* The kernel's oldest generation has been idle for two passes, and it keeps no older one. */
    if (config->kernel_aging)
        period_ms = max_u64(period_ms, div_round_up(reclaim_ms, KERNEL_PASSES));
    settings->period_ms = period_ms ? period_ms : div_round_up(reclaim_ms, PAGE_PASSES);
    settings->reclaim_after_ms = reclaim_ms;
    settings->log = &ager->machine->log;
    settings->gauges = &ager->gauges;
    ager->by_page = settings->period_ms && !config->kernel_aging;
}

static int prepare(struct ager *ager, const struct vmm_config *config, struct vmm_error *err)
{
    int ret = 0;

    if (config->aging_period_ms > MAX_DURATION_MS || config->reclaim_after_ms > MAX_DURATION_MS)
        return error_set(err, EINVAL, "an aging period or an idle time can be 30 days at most");
    if (config->kernel_aging && (config->cold_store || config->backend == VMM_BACKEND_HUGETLB))
        return error_set(err, EINVAL, "the kernel's aging %s; choose one or the other",
                         config->cold_store ? "reclaims to swap, not to a cold store"
                                            : "does not cover hugetlb memory");
    plan(ager, config);
    if (ager->by_page)
        ret = prepare_pages(ager, err);
    /* The kernel keeps one age for a whole huge page. */
    if (config->kernel_aging && config->backend == VMM_BACKEND_DEFAULT)
        ager->machine->paging.backing = PAGER_ANON;
    if (!ret && (config->memory_limit_bytes || config->kernel_aging))
        ret = cgroup_enter(&ager->cgroup, config->memory_limit_bytes, err);
    if (!ret && keeps_headroom(ager))
        ret = cgroup_throttle(&ager->cgroup,
                              config->memory_limit_bytes - margin_bytes(config->memory_limit_bytes),
                              err);
    if (!ret && !ager->by_page)
        ret = kernel_aging_create(&ager->cgroup, &ager->settings, &ager->method, err);
    return ret;
}

static int start(void *opaque, struct vmm_error *err)
{
    struct ager *ager = opaque;

    return thread_start(&ager->thread, &ager->machine->spawner, THREAD_CONTROL, "vmm-ager",
                        ager_main, ager, err);
}

int ager_create(struct machine *machine, struct ager **out, struct vmm_error *err)
{
    const struct vmm_config *config = &machine->config;
    struct ager *ager;
    int ret;

    *out = NULL;
    if (!config->aging_period_ms && !config->reclaim_after_ms && !config->kernel_aging &&
        !config->cold_store && !config->memory_limit_bytes)
        return 0;
    ager = calloc(1, sizeof(*ager));
    if (!ager)
        return error_no_memory(err);
    ager->machine = machine;
    ager->store.fd = -1;
    pthread_mutex_init(&ager->lock, NULL);
    pthread_cond_init(&ager->changed, NULL);
    ret = prepare(ager, config, err);
    if (ret) {
        ager_destroy(ager);
        return ret;
    }
    machine->on_reserve = start;
    machine->on_reserve_opaque = *out = ager;
    return 0;
}

void ager_stop(struct ager *ager)
{
    if (!ager)
        return;
    pthread_mutex_lock(&ager->lock);
    ager->gauges.stopping = true;
    pthread_cond_broadcast(&ager->changed);
    pthread_mutex_unlock(&ager->lock);
    thread_join(&ager->thread);
}

void ager_destroy(struct ager *ager)
{
    if (!ager)
        return;
    if (ager->method)
        ager->method->destroy(ager->method);
    close_fd(&ager->store.fd);
    cgroup_leave(&ager->cgroup);
    free(ager);
}

void ager_hold(struct ager *ager, bool held)
{
    if (!ager)
        return;
    pthread_mutex_lock(&ager->lock);
    ager->held = held;
    pthread_cond_broadcast(&ager->changed);
    pthread_mutex_unlock(&ager->lock);
}

void ager_get_stats(struct ager *ager, struct ager_stats *stats)
{
    *stats = (struct ager_stats){0};
    if (!ager)
        return;
    stats->known = ager->gauges.known;
    stats->working_set_bytes = stats->known ? ager->gauges.working_set_bytes : 0;
    stats->cold_store_bytes = ager->gauges.cold_store_bytes;
    stats->passes = ager->passes;
    stats->pass_ns = ager->pass_ns;
}

int ager_get_heat(struct ager *ager, struct vmm_heat_cell *cells, size_t count,
                  struct vmm_error *err)
{
    int ret;

    if (!ager || !ager->by_page)
        return error_set(err, ENOTSUP,
                         "this VM's memory is not aged page by page; start it with an aging "
                         "period (--aging) or an idle time (--reclaim-after)");
    if (!cells || count < 1 || count > MAX_HEAT_CELLS)
        return error_set(err, EINVAL, "a heat map has 1 to %u cells", MAX_HEAT_CELLS);
    pthread_mutex_lock(&ager->lock);
    ret = ager->failure.code ? error_copy(err, &ager->failure) : 0;
    pthread_mutex_unlock(&ager->lock);
    if (!ret)
        ret = machine_require_live(ager->machine, err);
    if (!ret)
        page_aging_heat(ager->machine->memory, cells, count);
    return ret;
}

int ager_reclaim(struct ager *ager, uint64_t bytes, uint64_t *reclaimed_bytes,
                 struct vmm_error *err)
{
    struct request request = {.bytes = bytes};

    if (!ager)
        request.result = error_set(&request.error, ENOTSUP,
                                   "this VM's memory is not aged; start it with an aging period "
                                   "(--aging) or an idle time (--reclaim-after)");
    else
        request.result = machine_require_live(ager->machine, &request.error);
    if (!request.result) {
        pthread_mutex_lock(&ager->lock);
        while (ager->request)
            pthread_cond_wait(&ager->changed, &ager->lock);
        ager->request = &request;
        pthread_cond_broadcast(&ager->changed);
        while (!request.done)
            pthread_cond_wait(&ager->changed, &ager->lock);
        pthread_mutex_unlock(&ager->lock);
    }
    if (reclaimed_bytes)
        *reclaimed_bytes = request.reclaimed_bytes;
    return request.result ? error_copy(err, &request.error) : 0;
}
