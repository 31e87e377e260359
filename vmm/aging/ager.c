/* The ager's thread, and the choice of a method. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/aging/aging.h"
#include "vmm/aging/kernel.h"
#include "vmm/aging/limit.h"
#include "vmm/aging/need.h"
#include "vmm/aging/pages.h"
#include "vmm/aging/plan.h"
#include "vmm/aging/store.h"
#include "vmm/base/util.h"
#include "vmm/core/vcpu.h"

#define EVICTION_LOG_MS 10000
/* How soon to look again when the guest is not running. */
#define MIN_RETRY_MS     UINT64_C(20)
#define MAX_RETRY_MS     UINT64_C(500)
#define HEADROOM_POLL_MS 50
#define SPARE_BYTES      MIB /* under a limit, for what nobody asks for */
#define MAX_HEAT_CELLS   (1u << 24)

/* Work for the ager's thread. */
struct request {
    int (*serve)(struct ager *ager, struct request *request);
    uint64_t bytes, reclaimed_bytes;
    struct vmm_error error;
    int result;
    bool done;
};

struct ager {
    struct keeper keeper;
    struct machine *machine;
    struct aging_settings settings;
    struct aging_gauges gauges;
    struct cgroup cgroup;
    struct cold_store_settings store;
    struct thread thread;
    _Atomic uint64_t passes, pass_ns, passed_ns;
    atomic_int thread_id;

    /* The thread's, once it runs. Aging by page is set up when the machine has its memory. */
    struct aging_method *method;

    /* Never held across a method's work. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool held, roused;
    struct request *request;
    struct vmm_error failure; /* what ended aging; written by the thread alone */
};

static int ensure_method(struct ager *ager, struct vmm_error *err)
{
    if (ager->failure.code)
        return error_copy(err, &ager->failure);
    if (ager->method)
        return 0;

    struct guest_memory *memory = machine_memory(ager->machine);

    plan_for_size(&ager->settings, memory->size_bytes);
    return page_aging_create(memory, &ager->settings, &ager->store, &ager->method, err);
}

static bool keeps_headroom(const struct ager *ager)
{
    return ager->keeper.limit_bytes && ager->keeper.ages &&
           plan_evicts(machine_config(ager->machine));
}

/* Makes room for request->bytes more. Fails if it could not evict enough. */
static int keep_headroom(struct ager *ager, struct request *request)
{
    uint64_t excess_bytes =
        limit_excess_bytes(&ager->cgroup, ager->keeper.limit_bytes, request->bytes);
    int ret = excess_bytes ? ensure_method(ager, &request->error) : 0;

    if (excess_bytes && !ret)
        ret = ager->method->reclaim(ager->method, align_up(excess_bytes, host_page_bytes()),
                                    &request->reclaimed_bytes, &request->error);
    return ret || request->reclaimed_bytes >= excess_bytes ? ret : -ENOMEM;
}

/* Returns when the next pass is due. A paused guest does not age, so it keeps its heat map. */
static uint64_t run_pass(struct ager *ager)
{
    uint64_t period_ms = ager->settings.period_ms;
    uint64_t retry_ms = min_u64(max_u64(period_ms, MIN_RETRY_MS), MAX_RETRY_MS);
    uint64_t start_ns = monotonic_ns(), due_ns = start_ns + period_ms * NS_PER_MS;
    struct vmm_error error;
    int ret = -EBUSY;

    if (machine_is_running(ager->machine))
        ret = ensure_method(ager, &error);
    if (!ret) {
        ager->passed_ns = start_ns;
        ret = ager->method->age(ager->method, &error);
    }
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

static int reclaim(struct ager *ager, struct request *request)
{
    struct vmm_error *err = &request->error;
    int ret = ensure_method(ager, err);

    if (!ret && ager->keeper.ages && machine_is_running(ager->machine))
        ret = page_aging_reclaim_sparingly(ager->method, request->bytes, &request->reclaimed_bytes,
                                           err);
    else if (!ret)
        ret = ager->method->reclaim(ager->method, request->bytes, &request->reclaimed_bytes, err);
    return ret;
}

static void log_evictions(struct ager *ager, uint64_t *told_bytes, uint64_t *quiet_until_ns)
{
    struct guest_memory *memory = machine_memory(ager->machine);
    struct pager_stats stats;
    uint64_t bytes;

    if (!memory || monotonic_ns() < *quiet_until_ns)
        return;
    pager_get_stats(memory->pager, &stats, NULL);
    bytes = stats.evicted_pages * memory->layout.page_bytes;
    if (bytes >= *told_bytes + MIB) {
        log_info(ager->settings.log, "evicted: %" PRIu64 " MiB are out of memory", bytes / MIB);
        *quiet_until_ns = deadline_after_ms(EVICTION_LOG_MS);
    }
    if (bytes >= *told_bytes + MIB || bytes < *told_bytes)
        *told_bytes = bytes;
}

static uint64_t guest_cpu_ns(struct machine *machine)
{
    uint64_t total_ns = 0;

    for (unsigned i = 0; machine_vcpu(machine, i); i++)
        total_ns += thread_cpu_ns(&machine_vcpu(machine, i)->thread);
    return total_ns;
}

/* Returns when it is next due. A guest that is arriving has room made by whatever brings it. */
static uint64_t poll_memory(struct ager *ager)
{
    uint64_t due_ns = deadline_after_ms(HEADROOM_POLL_MS);
    bool live = !machine_require_live(ager->machine, NULL);

    if (keeps_headroom(ager) && (live || machine_state(ager->machine) == VMM_STATE_HANDED_OVER))
        keep_headroom(ager, &(struct request){0});
    if (!ager->settings.need || !live || ensure_method(ager, NULL))
        return due_ns;
    return min_u64(ager->method->tend(ager->method, guest_cpu_ns(ager->machine)),
                   keeps_headroom(ager) ? due_ns : DEADLINE_NEVER);
}

static void rouse(void *opaque)
{
    struct ager *ager = opaque;

    pthread_mutex_lock(&ager->lock);
    ager->roused = true;
    pthread_cond_broadcast(&ager->changed);
    pthread_mutex_unlock(&ager->lock);
}

static void ager_main(void *opaque)
{
    struct ager *ager = opaque;
    uint64_t due_ns = ager->settings.period_ms ? 0 : DEADLINE_NEVER;
    uint64_t poll_ns = keeps_headroom(ager) || ager->settings.need ? 0 : DEADLINE_NEVER;
    uint64_t told_bytes = 0, quiet_until_ns = 0;

    ager->thread_id = gettid();
    pthread_mutex_lock(&ager->lock);
    while (!ager->gauges.stopping || ager->request) {
        struct request *request = ager->request;

        if (request) {
            pthread_mutex_unlock(&ager->lock);
            request->result = request->serve(ager, request);
            pthread_mutex_lock(&ager->lock);
            request->done = true;
            ager->request = NULL;
            pthread_cond_broadcast(&ager->changed);
        } else if (ager->roused ||
                   (monotonic_ns() >= poll_ns && (ager->held || poll_ns <= due_ns))) {
            ager->roused = false;
            pthread_mutex_unlock(&ager->lock);
            poll_ns = poll_memory(ager);
            pthread_mutex_lock(&ager->lock);
        } else if (ager->held || monotonic_ns() < due_ns) {
            cond_wait_until(&ager->changed, &ager->lock,
                            ager->held ? poll_ns : min_u64(due_ns, poll_ns));
        } else {
            pthread_mutex_unlock(&ager->lock);
            due_ns = run_pass(ager);
            log_evictions(ager, &told_bytes, &quiet_until_ns);
            pthread_mutex_lock(&ager->lock);
        }
    }
    pthread_mutex_unlock(&ager->lock);
}

static int ask(struct ager *ager, struct request *request, struct vmm_error *err)
{
    pthread_mutex_lock(&ager->lock);
    while (ager->request)
        pthread_cond_wait(&ager->changed, &ager->lock);
    if (ager->gauges.stopping) {
        request->result = error_set(&request->error, ESHUTDOWN, "the VM has exited");
    } else {
        ager->request = request;
        pthread_cond_broadcast(&ager->changed);
        while (!request->done)
            pthread_cond_wait(&ager->changed, &ager->lock);
    }
    pthread_mutex_unlock(&ager->lock);
    request->error.code = request->result;
    return request->result ? error_copy(err, &request->error) : 0;
}

/* ---- For jobs ---- */

static struct ager *ager_of(struct keeper *keeper)
{
    return CONTAINER_OF(keeper, struct ager, keeper);
}

static int start(struct keeper *keeper, struct vmm_error *err)
{
    struct ager *ager = ager_of(keeper);

    return thread_start(&ager->thread, machine_spawner(ager->machine), THREAD_CONTROL, "vmm-ager",
                        ager_main, ager, err);
}

/* A store that cannot be had is no reason to turn a guest away. */
static int open_store(struct ager *ager, struct request *request)
{
    int ret = ensure_method(ager, &request->error);

    if (!ret && page_aging_open_store(ager->method, &request->error))
        log_warning(ager->settings.log, "cold pages will arrive in memory: %s",
                    request->error.message);
    return ret;
}

static int prepare_for_heat(struct keeper *keeper, struct vmm_error *err)
{
    return ask(ager_of(keeper), &(struct request){.serve = open_store}, err);
}

static bool can_shed(struct keeper *keeper)
{
    return keeps_headroom(ager_of(keeper)) || limit_has_swap();
}

/*
 * A busy guest takes back at once what it has lost, so that counts against a job only at the limit.
 */
static int make_room(struct keeper *keeper, uint64_t bytes, bool evict, struct vmm_error *err)
{
    struct ager *ager = ager_of(keeper);
    uint64_t limit_bytes = keeper->limit_bytes,
             ceiling_bytes = limit_bytes - min_u64(limit_bytes, SPARE_BYTES);

    if (evict && keeps_headroom(ager) && limit_excess_bytes(&ager->cgroup, limit_bytes, bytes)) {
        if (!ask(ager, &(struct request){keep_headroom, .bytes = bytes}, NULL))
            return 0;
        ceiling_bytes = limit_throttle_bytes(limit_bytes);
    }
    return limit_check(&ager->cgroup, limit_bytes, ceiling_bytes, bytes, err);
}

/* ---- Setting up ---- */

static int prepare_pages(struct ager *ager, struct vmm_error *err)
{
    const struct vmm_config *config = machine_config(ager->machine);
    const char *folder = config->cold_store ? config->cold_store : COLD_STORE_DEFAULT_FOLDER;
    int ret = machine_require(ager->machine, CAN_WATCH | CAN_EVICT, err);

    ager->store.limit_bytes = config->cold_store_limit_bytes;
    if (ret || (!plan_evicts(config) && !config->cold_store))
        return ret;
    ager->store.fd = cold_store_open(folder, err);
    if (ager->store.fd < 0)
        return ager->store.fd;
    if (cold_store_in_memory(ager->store.fd))
        log_info(ager->settings.log, "%s is in memory, so eviction only compresses pages", folder);
    return 0;
}

static int prepare(struct ager *ager, const struct vmm_config *config, struct vmm_error *err)
{
    int ret = plan_aging(config, &ager->settings, err);

    if (ret)
        return ret;
    ager->settings.log = machine_log(ager->machine);
    ager->settings.gauges = &ager->gauges;
    ager->settings.rouse = rouse;
    ager->settings.opaque = ager;
    ager->keeper.ages = ager->settings.period_ms && !config->kernel_aging;
    if (ager->keeper.ages)
        ret = prepare_pages(ager, err);
    if (!ret && (config->memory_limit_bytes || config->kernel_aging))
        ret = cgroup_enter(&ager->cgroup, config->memory_limit_bytes, err);
    if (!ret && keeps_headroom(ager))
        ret = cgroup_throttle(&ager->cgroup, limit_throttle_bytes(config->memory_limit_bytes), err);
    if (!ret && plan_by_need(config))
        ret = need_create(&ager->settings.need, err);
    if (!ret && !ager->keeper.ages)
        ret = kernel_aging_create(&ager->cgroup, &ager->settings, &ager->method, err);
    return ret;
}

int ager_create(struct machine *machine, struct ager **out, struct vmm_error *err)
{
    const struct vmm_config *config = machine_config(machine);
    struct ager *ager;
    int ret;

    *out = NULL;
    if (!config->aging_period_ms && !plan_evicts(config) && !config->kernel_aging &&
        !config->cold_store && !config->memory_limit_bytes)
        return 0;
    ager = calloc(1, sizeof(*ager));
    if (!ager)
        return error_no_memory(err);
    ager->keeper = (struct keeper){config->memory_limit_bytes, false,    start,
                                   prepare_for_heat,           can_shed, make_room};
    ager->machine = machine;
    ager->store.fd = -1;
    pthread_mutex_init(&ager->lock, NULL);
    pthread_cond_init(&ager->changed, NULL);
    ret = prepare(ager, config, err);
    if (ret) {
        ager_destroy(ager);
        return ret;
    }
    machine_set_keeper(machine, &ager->keeper);
    *out = ager;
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

void ager_reset(struct ager *ager)
{
    if (!ager)
        return;
    if (ager->keeper.ages && ager->method) {
        ager->method->destroy(ager->method);
        ager->method = NULL;
    }
    if (ager->store.fd >= 0 && ftruncate(ager->store.fd, 0))
        log_warning(ager->settings.log, "cannot empty the cold store: %s", strerror(errno));
    ager->gauges = (struct aging_gauges){0};
    ager->failure = (struct vmm_error){0};
}

void ager_destroy(struct ager *ager)
{
    if (!ager)
        return;
    if (ager->method)
        ager->method->destroy(ager->method);
    close_fd(&ager->store.fd);
    cgroup_leave(&ager->cgroup);
    free(ager->settings.need);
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
    uint64_t measured_ns = min_u64(ager->passed_ns, ager->gauges.looked_ns);

    stats->working_set_age_ms = stats->known ? (monotonic_ns() - measured_ns) / NS_PER_MS : 0;
    stats->cold_store_bytes = ager->gauges.cold_store_bytes;
    stats->passes = ager->passes;
    stats->pass_ns = ager->pass_ns;
    stats->thread_id = ager->thread_id;
}

int ager_get_heat(struct ager *ager, struct vmm_heat_cell *cells, size_t count,
                  struct vmm_error *err)
{
    int ret;

    if (!ager || !ager->keeper.ages)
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
        page_aging_heat(machine_memory(ager->machine), cells, count);
    return ret;
}

int ager_reclaim(struct ager *ager, uint64_t bytes, uint64_t *reclaimed_bytes,
                 struct vmm_error *err)
{
    struct request request = {reclaim, .bytes = bytes};
    int ret = ager ? machine_require_live(ager->machine, err)
                   : error_set(err, ENOTSUP,
                               "this VM's memory is not aged; start it with an aging period "
                               "(--aging) or an idle time (--reclaim-after)");

    if (!ret)
        ret = ask(ager, &request, err);
    if (!ret)
        log_info(ager->settings.log, "reclaimed %" PRIu64 " KiB on request",
                 request.reclaimed_bytes / KIB);
    if (reclaimed_bytes)
        *reclaimed_bytes = request.reclaimed_bytes;
    return ret;
}
