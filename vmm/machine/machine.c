/* A machine's life: from empty, through running and paused, to exited. */
#include <jansson.h>
#include <stdlib.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/machine/config.h"
#include "vmm/machine/internal.h"
#include "vmm/machine/sandbox/sandbox.h"

#define PAUSE_TIMEOUT_MS       10000
#define LEAST_HUGE_LIMIT_BYTES (512 * MIB)
#define HOLD_TIMEOUT_MS        100

/* A flush is repeated while it takes this long, since the guest writes on meanwhile. */
#define SLOW_FLUSH_NS (5 * NS_PER_MS)
#define MAX_FLUSHES   4

static void pager_failed(void *opaque, const struct vmm_error *error)
{
    machine_fail(opaque, error);
}

static int hold_vcpus(void *opaque, bool hold, struct vmm_error *err)
{
    struct machine *machine = opaque;

    if (hold) {
        pthread_mutex_lock(&machine->transition);
        vcpus_order(machine->vm, VCPUS_PARK);
        if (vcpus_wait_parked(machine->vm, deadline_after_ms(HOLD_TIMEOUT_MS)))
            return 0;
    }
    if (!machine->stopped)
        vcpus_order(machine->vm, VCPUS_RUN);
    pthread_mutex_unlock(&machine->transition);
    return hold ? error_set(err, EBUSY, "a vCPU is waiting for a page; try again") : 0;
}

int machine_require(struct machine *machine, unsigned needs, struct vmm_error *err)
{
    struct pager_features host;
    enum pager_backing backing;
    int ret = 0;

    if (machine->reserved)
        return error_set(err, EBUSY, "the VM has been started already");
    needs |= machine->needs;
    /* Only how memory is aged depends on the kernel. A plain boot must not need userfaultfd. */
    if (needs & CAN_WATCH)
        ret = pager_probe(machine->paging.device_fd, &host, err);
    if (!ret)
        ret = backing_choose(machine->config.backend, needs, needs & CAN_WATCH ? &host : NULL,
                             &backing, err);
    if (ret)
        return ret;

    /* Huge pages come and go in steps that the margins of a small limit have no room for. */
    bool small = needs & CAN_WATCH && machine->config.memory_limit_bytes &&
                 machine->config.memory_limit_bytes < LEAST_HUGE_LIMIT_BYTES;

    /* Small pages are watched more cheaply there. */
    if (small && backing == PAGER_ANON_ASIDE && !machine->config.backend)
        backing = PAGER_MEMFD;
    pthread_mutex_lock(&machine->lock);
    machine->paging.small_pages = small;
    machine->needs = needs;
    machine->paging.backing = backing;
    pthread_mutex_unlock(&machine->lock);
    return 0;
}

int machine_check_paging(struct machine *machine, struct vmm_error *err)
{
    struct pager_features host;
    int ret = pager_probe(machine->paging.device_fd, &host, err);

    return ret ? ret : backing_check(machine->paging.backing, machine->needs, &host, err);
}

static int plan_paging(struct machine *machine, struct vmm_error *err)
{
    const struct vmm_config *config = &machine->config;

    machine->paging = (struct pager_config){
        .queues = config->faults == VMM_FAULTS_SINGLE ? 1 : 0,
        .exits = config->faults == VMM_FAULTS_EXIT,
        .kernel_aged = config->kernel_aging,
        /* Opened now, while privileges may last. If it fails, the pager says so when it matters. */
        .device_fd = host_open(HOST_USERFAULTFD),
        .pagemap_fd = host_open(HOST_PAGEMAP),
        .pin_cpus = config->pin_cpus,
        .pin_count = config->pin_count,
        .spawner = &machine->spawner,
        .log = &machine->log,
        .fatal = pager_failed,
        .hold_vcpus = hold_vcpus,
        .opaque = machine,
    };
    return machine_require(machine,
                           (machine->paging.exits ? CAN_EXIT : 0) |
                               (config->memory_limit_bytes || config->kernel_aging ? CAN_LIMIT : 0),
                           err);
}

static int prepare(struct machine *machine, const struct vmm_config *config, struct vmm_error *err)
{
    int ret = config_copy(&machine->config, config, err);

    if (ret)
        return ret;
    machine->log = (struct log){config->log, config->log_opaque};
    machine->spawner.confine = config->sandbox ? sandbox_confine : NULL;
    ret = plan_paging(machine, err);
    if (ret)
        return ret;
    machine->event_fd = event_create();
    if (machine->event_fd < 0)
        return error_code(err, machine->event_fd, "cannot make an eventfd");
    machine->kvm_fd = guest_ops.open(err);
    return machine->kvm_fd < 0 ? machine->kvm_fd : 0;
}

int machine_create(const struct vmm_config *config, struct machine **out, struct vmm_error *err)
{
    struct machine *machine = calloc(1, sizeof(*machine));
    int ret;

    if (!machine)
        return error_no_memory(err);
    machine->kvm_fd = machine->event_fd = machine->paging.device_fd = -1;
    machine->paging.pagemap_fd = machine->halt_timer.fd = -1;
    machine->stopped = true;
    pthread_mutex_init(&machine->transition, NULL);
    pthread_mutex_init(&machine->lock, NULL);
    pthread_cond_init(&machine->changed, NULL);
    ret = prepare(machine, config, err);
    if (ret)
        machine_destroy(machine);
    else
        *out = machine;
    return ret;
}

void machine_destroy(struct machine *machine)
{
    if (!machine)
        return;
    machine_exit(machine, VMM_EXIT_STOPPED, NULL);
    machine_take_apart(machine);
    for (size_t i = 0; i < ARRAY_SIZE(machine->device_env.kept_disks); i++)
        disk_close(machine->device_env.kept_disks[i]);
    state_free(machine->former_shape);
    json_decref(machine->device_env.metadata);
    free(machine->note);
    close_fd(&machine->paging.device_fd);
    close_fd(&machine->paging.pagemap_fd);
    close_fd(&machine->kvm_fd);
    close_fd(&machine->event_fd);
    config_free(&machine->config);
    free(machine);
}

int machine_reset(struct machine *machine, struct vmm_error *err)
{
    struct state *shape = state_new();
    const void *blob;
    size_t bytes;
    int ret = shape ? machine_save_shape(machine, NULL, shape, err) : error_no_memory(err);

    if (!ret)
        ret = state_encode(shape, &blob, &bytes, err);
    if (!ret)
        ret = state_parse(blob, bytes, &machine->former_shape, err);
    state_free(shape);
    if (ret)
        return ret;
    devices_keep_disks(machine->devices);
    machine_take_apart(machine);
    machine->state = VMM_STATE_EMPTY;
    machine->exit_reason = machine->late_reason = VMM_EXIT_NONE;
    machine->lingers = false;
    machine->reserved = machine->frozen = machine->torn = false;
    machine->stopped = true;
    machine->needs &= ~(CAN_FETCH | CAN_PREFILL | CAN_MAP | CAN_DELEGATE);
    return machine_require(machine, 0, err);
}

bool machine_can_share(const struct machine *machine)
{
    return !machine->keeper && backing_is_shareable(machine->paging.backing);
}

void machine_adopt_memory(struct machine *machine, int fd)
{
    if (machine->paging.memory_fd)
        close_fd(&machine->paging.memory_fd);
    machine->paging.memory_fd = fd < 0 ? 0 : fd;
}

const char *machine_state_name(enum vmm_state state)
{
    static const char *const names[] = {
        [VMM_STATE_EMPTY] = "empty",
        [VMM_STATE_INCOMING] = "incoming",
        [VMM_STATE_RUNNING] = "running",
        [VMM_STATE_PAUSED] = "paused",
        [VMM_STATE_HANDED_OVER] = "handed_over",
        [VMM_STATE_EXITED] = "exited",
    };

    return (size_t)state < ARRAY_SIZE(names) ? names[state] : "unknown";
}

void machine_notify(struct machine *machine, unsigned events)
{
    if (!machine->events)
        event_signal(machine->event_fd);
    machine->events |= events;
    pthread_cond_broadcast(&machine->changed);
}

static void set_state_locked(struct machine *machine, enum vmm_state state)
{
    if (machine->state != state) {
        machine->state = state;
        machine_notify(machine, VMM_EVENT_STATE);
    }
}

static int refuse_state(enum vmm_state state, struct vmm_error *err)
{
    switch (state) {
    case VMM_STATE_EMPTY:
        return error_set(err, EINVAL, "the VM has not been started");
    case VMM_STATE_INCOMING:
        return error_set(err, EBUSY, "the VM is still waiting for a migration");
    case VMM_STATE_HANDED_OVER:
        return error_set(err, EBUSY, "the VM has been handed over to a migration's target");
    case VMM_STATE_EXITED:
        return error_set(err, ESHUTDOWN, "the VM has exited");
    default:
        return 0;
    }
}

/* Exiting is final, and can happen at any moment. */
static int set_state(struct machine *machine, enum vmm_state state, struct vmm_error *err)
{
    enum vmm_state before;

    pthread_mutex_lock(&machine->lock);
    before = machine->state;
    if (before != VMM_STATE_EXITED)
        set_state_locked(machine, state);
    pthread_mutex_unlock(&machine->lock);
    if (before == VMM_STATE_EXITED)
        return refuse_state(before, err);
    if (state != before)
        log_info(&machine->log, "state: %s", machine_state_name(state));
    return 0;
}

enum vmm_state machine_state(struct machine *machine)
{
    enum vmm_state state;

    pthread_mutex_lock(&machine->lock);
    state = machine->state;
    pthread_mutex_unlock(&machine->lock);
    return state;
}

bool machine_is_running(struct machine *machine)
{
    return machine_state(machine) == VMM_STATE_RUNNING && !machine->frozen;
}

int machine_require_live(struct machine *machine, struct vmm_error *err)
{
    return refuse_state(machine_state(machine), err);
}

int machine_reserve(struct machine *machine, bool incoming, struct vmm_error *err)
{
    if (atomic_exchange(&machine->reserved, true))
        return error_set(err, EBUSY, "the VM has been started already");

    int ret = machine->keeper ? machine->keeper->start(machine->keeper, err) : 0;

    return ret ? ret : set_state(machine, incoming ? VMM_STATE_INCOMING : VMM_STATE_EMPTY, err);
}

static void let_run(struct machine *machine)
{
    devices_resume(machine->devices);
    vcpus_order(machine->vm, VCPUS_RUN);
    machine->stopped = false;
}

/* With `transition` held. */
static int stop_guest(struct machine *machine, struct vmm_error *err)
{
    uint64_t deadline_ns = deadline_after_ms(PAUSE_TIMEOUT_MS);
    int ret = machine_require_live(machine, err);

    if (ret || machine->stopped)
        return ret;
    vcpus_order(machine->vm, VCPUS_PARK);
    if (!vcpus_wait_parked(machine->vm, deadline_ns)) {
        vcpus_order(machine->vm, VCPUS_RUN);
        return error_set(err, ETIMEDOUT,
                         "a vCPU did not stop within %d s; it may be waiting for a "
                         "page over a broken link",
                         PAUSE_TIMEOUT_MS / 1000);
    }
    ret = devices_pause(machine->devices, deadline_ns, err);
    if (ret) {
        let_run(machine);
        return ret;
    }
    machine->stopped = true;
    /* The guest may have ended meanwhile, and then its state is not worth saving. */
    return machine_require_live(machine, err);
}

/* With `transition` held. Enters RUNNING or PAUSED, and runs the guest if nothing else holds it. */
static int settle(struct machine *machine, enum vmm_state state, struct vmm_error *err)
{
    bool held_by_job = machine->frozen;
    bool later = state == VMM_STATE_PAUSED && machine->config.flags & VMM_CONFIG_CLAIM_LATE;
    int ret = held_by_job ? 0 : machine_check_whole(machine, err);

    if (!ret && machine->stopped && !held_by_job && !later)
        ret = devices_claim(machine->devices, err);
    if (ret) {
        set_state(machine, VMM_STATE_PAUSED, NULL);
        return ret;
    }
    ret = set_state(machine, state, err);
    if (!ret && state == VMM_STATE_RUNNING && machine->stopped && !held_by_job)
        let_run(machine);
    return ret;
}

int machine_start(struct machine *machine, bool paused, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&machine->transition);
    ret = settle(machine, paused ? VMM_STATE_PAUSED : VMM_STATE_RUNNING, err);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

void machine_await_resume(struct machine *machine)
{
    pthread_mutex_lock(&machine->lock);
    if (machine->state == VMM_STATE_INCOMING)
        set_state_locked(machine, VMM_STATE_PAUSED);
    pthread_mutex_unlock(&machine->lock);
}

void machine_run_until(struct machine *machine, uint64_t boottime_ns)
{
    machine->run_until_ns = boottime_ns;
    if (machine->assembled)
        vcpus_look_again(machine->vm);
}

int machine_pause(struct machine *machine, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&machine->transition);
    ret = stop_guest(machine, err);
    if (!ret)
        ret = set_state(machine, VMM_STATE_PAUSED, err);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

int machine_resume(struct machine *machine, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&machine->transition);
    ret = machine_require_live(machine, err);
    if (!ret)
        ret = settle(machine, VMM_STATE_RUNNING, err);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

int machine_freeze(struct machine *machine, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&machine->transition);
    ret = stop_guest(machine, err);
    machine->frozen = !ret;
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

int machine_thaw(struct machine *machine, struct vmm_error *err)
{
    enum vmm_state state;
    int ret;

    pthread_mutex_lock(&machine->transition);
    machine->frozen = false;
    state = machine_state(machine);
    ret = refuse_state(state, err);
    if (!ret)
        ret = settle(machine, state, err);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

int machine_flush(struct machine *machine, struct vmm_error *err)
{
    for (int i = 1;; i++) {
        uint64_t start_ns = monotonic_ns();
        int ret = devices_share(machine->devices, err);

        if (ret || i == MAX_FLUSHES || monotonic_ns() - start_ns < SLOW_FLUSH_NS)
            return ret;
    }
}

int machine_release(struct machine *machine, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&machine->transition);
    ret = devices_release(machine->devices, err);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

int machine_hand_over(struct machine *machine, bool *paused, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&machine->transition);
    *paused = machine_state(machine) == VMM_STATE_PAUSED;
    ret = set_state(machine, VMM_STATE_HANDED_OVER, err);
    devices_halt(machine->devices);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}

void machine_exit(struct machine *machine, enum vmm_exit reason, const struct vmm_error *error)
{
    bool first;

    pthread_mutex_lock(&machine->lock);
    first = machine->state != VMM_STATE_EXITED;
    if (first) {
        machine->exit_reason = reason;
        if (error)
            machine->exit_error = *error;
        /* First, so that no one who learns of the exit sees the guest run on. */
        if (machine->assembled)
            vcpus_order(machine->vm, VCPUS_QUIT);
        set_state_locked(machine, VMM_STATE_EXITED);
    }
    pthread_mutex_unlock(&machine->lock);
    if (!first)
        return;
    job_abort(machine);
    if (machine->assembled) {
        pager_shutdown(machine->memory->pager);
        devices_halt(machine->devices);
    }
}

int machine_fail(struct machine *machine, const struct vmm_error *error)
{
    machine_exit(machine, VMM_EXIT_FAILED, error);
    return error->code;
}

int machine_wait(struct machine *machine, uint64_t deadline_ns, enum vmm_exit *reason,
                 struct vmm_error *err)
{
    int ret = 0;

    pthread_mutex_lock(&machine->lock);
    while (machine->state != VMM_STATE_EXITED &&
           cond_wait_until(&machine->changed, &machine->lock, deadline_ns))
        continue;
    if (reason)
        *reason = machine->exit_reason;
    if (machine->state != VMM_STATE_EXITED)
        ret = error_set(err, ETIMEDOUT, "the VM has not exited yet");
    else if (machine->exit_reason == VMM_EXIT_FAILED || machine->exit_reason == VMM_EXIT_PANIC)
        ret = error_copy(err, &machine->exit_error);
    pthread_mutex_unlock(&machine->lock);
    return ret;
}
