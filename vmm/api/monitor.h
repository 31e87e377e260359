/* What a monitor process's main thread and its control requests share. */
#pragma once

#include "vmm/api/logger.h"

#include <jansson.h>
#include <limits.h>
#include <pthread.h>

#define DEFAULT_MAX_BODY_BYTES 51200
#define PAUSED_MESSAGE         "the VM is paused; use 'vmm resume'"
#define FAULT_MODES            "per-vcpu|exit|single" /* in the order of enum vmm_faults */

/* A migration, kept for as long as the monitor or a request refers to it. */
struct migration {
    struct vmm_job *job;
    bool incoming;
    atomic_uint references;
};

struct monitor {
    const char *_Atomic id;
    atomic_bool named; /* the id is a name that follows the VM */
    struct logger logger;
    struct vmm_config host; /* the console, log and sandbox for a VM that a request starts */
    int wake_fd;            /* an eventfd that makes the main thread look again */

    /* NULL until there is a guest or a listener for one; then it never changes. */
    _Atomic(struct vmm *) vm;
    atomic_bool stopping; /* asked to end, with or without a VM */
    atomic_bool closing;  /* the VM is over, and requests must finish */
    atomic_uint waiters;  /* for the ending */
    size_t max_body_bytes;
    uint64_t startup_us, startup_cpu_us; /* since the times that a launcher passed */
    atomic_int metrics_fd, serial_fd;    /* -1 until they are configured */

    bool restarts;            /* a guest that reboots */
    pthread_rwlock_t vm_lock; /* shared by requests, and taken to reboot */

    pthread_mutex_t start_lock; /* held by a request that configures or starts the VM */

    pthread_mutex_t lock; /* guards the rest; never held across a call that can block */
    struct migration *migration;
    json_t *settings; /* Firecracker's configuration, in the form of its config file */
    json_t *flushed;  /* the counters as the metrics file last had them */
    uint64_t lost_flushes;
    json_t *ending; /* NULL until it is known */
    pthread_cond_t ended;
};

int monitor_init(struct monitor *monitor, const char *id, struct vmm_error *err);

/* Destroys the VM too. No request may be in progress. */
void monitor_destroy(struct monitor *monitor);

/* Publishes the VM, which the monitor then owns. */
void monitor_adopt(struct monitor *monitor, struct vmm *vm);

/* Whether the guest has ended only to be booted again. */
bool monitor_is_restarting(struct monitor *monitor);

void monitor_stop(struct monitor *monitor);

/* Tells the log, and those who wait, how the process is about to end. `message` may be NULL. */
void monitor_end(struct monitor *monitor, enum vmm_exit reason, int status, const char *message);

/* A copy of that ending, or NULL if it has not come in time. */
json_t *monitor_await_ending(struct monitor *monitor, int seconds);

/* Makes `job` the latest migration, and returns a reference to it. NULL if memory ran out. */
struct migration *monitor_set_migration(struct monitor *monitor, struct vmm_job *job,
                                        bool incoming);

/* Makes an empty VM listen for a migration, and gives the address that it listens on. */
int monitor_receive(struct monitor *monitor, struct vmm *vm, const struct vmm_receive *options,
                    char address[PATH_MAX], struct vmm_error *err);

/* A reference to the latest migration, or NULL. */
struct migration *monitor_get_migration(struct monitor *monitor);

void migration_release(struct migration *migration);
