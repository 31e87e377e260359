#include "vmm/api/monitor.h"

#include "vmm/api/schema.h"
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
        .ended = PTHREAD_COND_INITIALIZER,
    };
    return monitor->wake_fd < 0 ? fail_errno(err, "cannot make an eventfd") : 0;
}

void monitor_destroy(struct monitor *monitor)
{
    vmm_destroy(monitor->vm);
    migration_release(monitor->migration);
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

struct migration *monitor_set_migration(struct monitor *monitor, struct vmm_job *job, bool incoming)
{
    struct migration *migration = malloc(sizeof(*migration));

    if (!migration) {
        vmm_job_free(job);
        return NULL;
    }
    *migration = (struct migration){.job = job, .incoming = incoming, .references = 2};

    pthread_mutex_lock(&monitor->lock);
    struct migration *previous = monitor->migration;
    monitor->migration = migration;
    pthread_mutex_unlock(&monitor->lock);

    migration_release(previous);
    return migration;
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
    migration_release(monitor_set_migration(monitor, job, true));
    if (!strncmp(address, "unix:", strlen("unix:")))
        sockets_own(address + strlen("unix:"));
    return 0;
}

struct migration *monitor_get_migration(struct monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    struct migration *migration = monitor->migration;
    if (migration)
        migration->references++;
    pthread_mutex_unlock(&monitor->lock);
    return migration;
}

void migration_release(struct migration *migration)
{
    if (migration && atomic_fetch_sub(&migration->references, 1) == 1) {
        vmm_job_free(migration->job);
        free(migration);
    }
}
