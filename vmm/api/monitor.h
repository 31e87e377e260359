/* What a monitor process's main thread and its control requests share. */
#pragma once

#include "vmm/api/logger.h"

#include <jansson.h>
#include <limits.h>
#include <pthread.h>

#define DEFAULT_MAX_BODY_BYTES 51200
/* Clients choose their requests by this, so it names the release whose API this one follows. */
#define FIRECRACKER_API_VERSION "1.16.0"
#define PAUSED_MESSAGE          "the VM is paused; use 'vmm resume'"
#define FAULT_MODES             "per-vcpu|exit|single" /* in the order of enum vmm_faults */

/* A job, kept for as long as the monitor or a request refers to it. */
struct kept_job {
    struct vmm_job *job;
    const char *kind; /* constant; of a migration, "incoming" or "outgoing" */
    atomic_uint references;
};

/* The monitor keeps the latest of each. */
enum job_class {
    JOB_MIGRATION,
    JOB_OTHER,
    JOB_CLASSES
};

struct monitor {
    const char *_Atomic id;
    atomic_bool named; /* the id is a name that follows the VM */
    struct logger logger;
    struct vmm_config host; /* the console, log and sandbox for a VM that a request starts */
    /* Optional: is shown each request to a VM first, since it may name files. */
    void (*admit)(int client_fd, const json_t *body);
    int wake_fd; /* an eventfd that makes the main thread look again */

    /* NULL until there is a guest or a listener for one; then it never changes. */
    _Atomic(struct vmm *) vm;
    atomic_bool stopping;                  /* asked to end, with or without a VM */
    atomic_bool closing;                   /* the VM is over, and requests must finish */
    atomic_uint waiters;                   /* for the ending */
    size_t max_body_bytes, max_mmds_bytes; /* the second is 0 to follow the first */
    bool is_firecracker;                   /* it was started under that name */
    bool boot_timer;
    uint64_t startup_us, startup_cpu_us; /* since the times that a launcher passed */
    atomic_int metrics_fd, serial_fd;    /* -1 until they are configured */

    _Atomic uint64_t holder; /* of its home's lease, or 0 if it has no home */

    bool restarts;            /* a guest that reboots */
    pthread_rwlock_t vm_lock; /* shared by requests, and taken to reboot */

    pthread_mutex_t start_lock; /* held by a request that configures or starts the VM */
    json_t *mmds;               /* under that; NULL until it is put */
    int early_vsock; /* the same: a listener that holds the place of the device's, or -1 */

    pthread_mutex_t lock; /* guards the rest; never held across a call that can block */
    struct kept_job *jobs[JOB_CLASSES];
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

/* Makes `job` the latest, and returns a reference to it. NULL if memory ran out. */
struct kept_job *monitor_keep_job(struct monitor *monitor, enum job_class class,
                                  struct vmm_job *job, const char *kind);

/* Makes an empty VM listen for a migration, and gives the address that it listens on. */
int monitor_receive(struct monitor *monitor, struct vmm *vm, const struct vmm_receive *options,
                    char address[PATH_MAX], struct vmm_error *err);

/* A reference to the latest, or NULL. */
struct kept_job *monitor_get_job(struct monitor *monitor, enum job_class class);

void kept_job_release(struct kept_job *kept);
