#include "vmm/api/monitor.h"

#include "vmm/api/settings.h"
#include "vmm/api/sockets.h"
#include "vmm/api/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

int monitor_init(struct monitor *monitor, const char *id, struct vmm_error *err)
{
    *monitor = (struct monitor){
        .id = id,
        .logger = {.id = id, .format = LOG_BARE, .fd = -1, .level = VMM_LOG_WARNING},
        .host = {.size = sizeof(monitor->host),
                 .log = logger_write,
                 .log_opaque = &monitor->logger},
        .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .max_body_bytes = DEFAULT_MAX_BODY_BYTES,
        .vm_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
        .start_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .metrics_fd = -1,
        .serial_fd = -1,
        .early_vsock = -1,
        .ended = PTHREAD_COND_INITIALIZER,
    };
    return monitor->wake_fd < 0 ? fail_errno(err, "cannot make an eventfd") : 0;
}

void monitor_destroy(struct monitor *monitor)
{
    vmm_destroy(monitor->vm);
    for (int i = 0; i < JOB_CLASSES; i++)
        kept_job_release(monitor->jobs[i]);
    settings_hold_vsock(monitor, NULL, NULL);
    json_decref(monitor->mmds);
    json_decref(monitor->settings);
    json_decref(monitor->flushed);
    json_decref(monitor->ending);
    close(monitor->wake_fd);
    if (monitor->serial_fd >= 0)
        close(monitor->serial_fd);
    if (monitor->logger.fd >= 0)
        close(monitor->logger.fd);
    if (monitor->metrics_fd >= 0)
        close(monitor->metrics_fd);
}

void monitor_adopt(struct monitor *monitor, struct vmm *vm)
{
    monitor->vm = vm;
    eventfd_write(monitor->wake_fd, 1);
}

bool monitor_is_restarting(struct monitor *monitor)
{
    enum vmm_exit reason;

    return monitor->restarts && monitor->vm && !vmm_wait(monitor->vm, 0, &reason, NULL) &&
           reason == VMM_EXIT_RESET;
}

void monitor_stop(struct monitor *monitor)
{
    monitor->stopping = true;
    eventfd_write(monitor->wake_fd, 1);
}

void monitor_end(struct monitor *monitor, enum vmm_exit reason, int status, const char *message)
{
    json_t *ending = json_pack("{ss si}", "reason", vmm_exit_name(reason), "status", status);
    char line[64];

    if (message)
        put_json(ending, "error", printable_json(message));
    snprintf(line, sizeof(line), "ended: %s, status %d", vmm_exit_name(reason), status);
    logger_write(&monitor->logger, VMM_LOG_INFO, line);
    pthread_mutex_lock(&monitor->lock);
    monitor->ending = ending;
    pthread_cond_broadcast(&monitor->ended);
    pthread_mutex_unlock(&monitor->lock);
}

json_t *monitor_await_ending(struct monitor *monitor, int seconds)
{
    struct timespec deadline;

    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += seconds;
    pthread_mutex_lock(&monitor->lock);
    while (!monitor->ending &&
           !pthread_cond_clockwait(&monitor->ended, &monitor->lock, CLOCK_MONOTONIC, &deadline))
        continue;

    json_t *ending = json_deep_copy(monitor->ending);

    pthread_mutex_unlock(&monitor->lock);
    return ending;
}

struct kept_job *monitor_keep_job(struct monitor *monitor, enum job_class class,
                                  struct vmm_job *job, const char *kind)
{
    struct kept_job *kept = malloc(sizeof(*kept));

    if (!kept) {
        vmm_job_free(job);
        return NULL;
    }
    *kept = (struct kept_job){.job = job, .kind = kind, .references = 2};

    pthread_mutex_lock(&monitor->lock);
    struct kept_job *previous = monitor->jobs[class];
    monitor->jobs[class] = kept;
    pthread_mutex_unlock(&monitor->lock);

    kept_job_release(previous);
    return kept;
}

int monitor_receive(struct monitor *monitor, struct vmm *vm, const struct vmm_receive *options,
                    char address[PATH_MAX], struct vmm_error *err)
{
    struct vmm_job *job;

    if (vmm_receive(vm, options, &job, err))
        return err->code;
    if (vmm_job_get_address(job, address, PATH_MAX, err)) {
        vmm_job_free(job);
        return err->code;
    }
    kept_job_release(monitor_keep_job(monitor, JOB_MIGRATION, job, "incoming"));
    if (!strncmp(address, "unix:", strlen("unix:")))
        sockets_own(address + strlen("unix:"));
    return 0;
}

struct kept_job *monitor_get_job(struct monitor *monitor, enum job_class class)
{
    pthread_mutex_lock(&monitor->lock);
    struct kept_job *kept = monitor->jobs[class];
    if (kept)
        kept->references++;
    pthread_mutex_unlock(&monitor->lock);
    return kept;
}

void kept_job_release(struct kept_job *kept)
{
    if (kept && atomic_fetch_sub(&kept->references, 1) == 1) {
        vmm_job_free(kept->job);
        free(kept);
    }
}
