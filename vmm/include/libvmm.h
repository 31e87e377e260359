/*
 * libvmm: microVMs on /dev/kvm that can be migrated, snapshotted and aged.
 *
 * Errors. A call that can fail returns 0 or a negative errno, and fills its optional last argument
 * with a sentence that a person can act on. The library never exits, prints or reads the
 * environment, and a VM's failure never ends the program.
 *
 * Structs. One that begins with `size` only ever grows: set `size` to its sizeof and leave the
 * rest zero for the defaults. In an array of such structs `size` is also the stride. Strings and
 * arrays are copied and file descriptors duplicated, so none need outlive the call.
 *
 * Threads. A process may hold several VMs. Any thread may make any call, except that vmm_destroy()
 * and vmm_reboot() must be the only call in progress on their VM. Callbacks run on the library's
 * threads, possibly several at once, and must not call back into the library.
 *
 * Signals. The library installs no handler. Its threads block all but crashes, and its vCPU threads
 * accept SIGRTMIN and SIGBUS only while they run the guest. A SIGBUS that is not about guest memory
 * is passed on to the program.
 */
#ifndef LIBVMM_H
#define LIBVMM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
/* Six functions have the names of their options' structs; the end of this file has other names. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
#endif

#define VMM_API __attribute__((visibility("default")))

#define VMM_MAX_CPUS 255
/* Virtio devices of all kinds share the interrupts: 17 on x86-64, and 24 on arm64. */
#define VMM_MAX_DISKS       24
#define VMM_MAX_NETS        24
#define VMM_MAX_CHILDREN    128 /* of one fork */
#define VMM_MAX_CHECKPOINTS 16
#define VMM_MAX_NOTE        65535 /* bytes */
#define VMM_MAX_NAME        64    /* bytes */

struct vmm;
struct vmm_job;

/* ---- Basics ---- */

struct vmm_error {
    int code;          /* what the call returned */
    char message[508]; /* one line, without control characters */
};

enum vmm_log_level {
    VMM_LOG_ERROR,
    VMM_LOG_WARNING,
    VMM_LOG_INFO,
    VMM_LOG_DEBUG
};

/* Receives one line, without a newline or other control characters. */
typedef void (*vmm_log_fn)(void *opaque, enum vmm_log_level level, const char *message);

/* The library's version, as "MAJOR.MINOR.PATCH". */
VMM_API const char *vmm_version(void);

/* Parses "512M", "512MiB", "1.5g"... A bare number counts `bare_unit` bytes; 0 refuses it. */
VMM_API int vmm_parse_size(const char *text, uint64_t bare_unit, uint64_t *bytes,
                           struct vmm_error *err);

/* Parses "500ms", "30s", "5m" or "1h". */
VMM_API int vmm_parse_duration(const char *text, uint64_t *ms, struct vmm_error *err);

enum vmm_check_result {
    VMM_CHECK_OK,
    VMM_CHECK_LIMITED,
    VMM_CHECK_FAILED
};

struct vmm_check {
    size_t size;
    const char *name; /* stable, such as "kvm", "linux_guests" or "userfaultfd" */
    enum vmm_check_result result;
    const char *detail;
    const char *remedy; /* NULL if there is nothing to mend */
};

typedef void (*vmm_check_fn)(void *opaque, const struct vmm_check *check);

/* Tries each host feature and reports it, on the calling thread. Returns how many FAILED. */
VMM_API int vmm_doctor(vmm_check_fn report, void *opaque);

/* What this host's CPU can offer a guest, as a file for `cpu_baselines`. free() the text. */
VMM_API int vmm_describe_cpu(char **text, struct vmm_error *err);

/* ---- What the host gives a VM ---- */

/* Refills `capacity` tokens every `refill_ms`; `burst` more can be spent once. Zeros: no limit. */
struct vmm_bucket {
    uint64_t capacity, burst, refill_ms;
};

struct vmm_rate_limit {
    struct vmm_bucket bytes, operations;
};

enum vmm_disk_format {
    VMM_DISK_RAW,
    VMM_DISK_QCOW2
};

/*
 * Where a disk comes with a snapshot or a migration, it needs none of these. One that is given for
 * it names a base, or a file that does not exist yet.
 */
struct vmm_disk {
    size_t size;
    const char *path; /* an image or a block device */
    const char *id;   /* default "disk0", "disk1"... */
    bool read_only;
    bool no_io_uring;  /* use plain system calls */
    bool ignore_flush; /* faster, but a host crash loses data */
    struct vmm_rate_limit limit;
    /* With either of these two, `path` is a base, which is only read. */
    const char *overlay;         /* a qcow2 file for the guest's writes, made if it is missing */
    bool cow;                    /* the writes end with the VM */
    enum vmm_disk_format format; /* of `path`; it is never guessed */
};

/* A service that gives the guest the document of vmm_set_metadata(), as Firecracker's MMDS does. */
struct vmm_metadata {
    size_t size;
    const char *address; /* in 169.254.1.0 to 169.254.254.255; default 169.254.169.254 */
    bool needs_token;    /* version 2 */
    bool only_text;      /* never JSON, as on EC2 */
};

struct vmm_net {
    size_t size;
    const char *tap;
    const char *id;  /* default "net0", "net1"... */
    const char *mac; /* "02:00:00:00:00:01"; default random */
    struct vmm_rate_limit rx_limit, tx_limit;
    const struct vmm_metadata *metadata; /* NULL: none, or that which a saved VM has */
    /* In place of a tap, a socket to a network stack such as passt; 0 for none. See
     * docs/devices.md. */
    int stream_fd;
};

/* The guest's first serial port. Either may be -1. */
struct vmm_console {
    int input_fd, output_fd;
};

enum vmm_backend {
    VMM_BACKEND_DEFAULT, /* anon, or what aging needs on this host */
    VMM_BACKEND_ANON,    /* private memory in transparent huge pages */
    VMM_BACKEND_MEMFD,
    VMM_BACKEND_HUGETLB,
};

enum vmm_faults {
    VMM_FAULTS_PER_VCPU, /* one userfaultfd and one handler for each vCPU */
    VMM_FAULTS_EXIT,     /* each vCPU thread serves its own faults */
    VMM_FAULTS_SINGLE,   /* one userfaultfd */
};

enum vmm_cpu_mode {
    VMM_CPU_SHARED,    /* paravirtual spinlocks, TLB flush, yield and steal time */
    VMM_CPU_DEDICATED, /* no PAUSE or HLT exits, and the realtime hint */
};

/* The same for a boot, a restore and an incoming migration. */
struct vmm_config {
    size_t size;
    vmm_log_fn log;
    void *log_opaque;
    const struct vmm_console *console; /* NULL discards the output */

    /* A saved or incoming VM's devices are matched to these by id, or else in order. */
    const struct vmm_disk *disks;
    size_t disk_count;
    const struct vmm_net *nets;
    size_t net_count;
    const char *vsock_path; /* a Unix socket that speaks Firecracker's protocol */
    bool same_paths;        /* where none is given above, open what the saved VM had open */

    bool sandbox; /* confine the library's threads with seccomp */
    enum vmm_backend backend;
    enum vmm_faults faults;

    enum vmm_cpu_mode cpu_mode;
    const unsigned *pin_cpus; /* vCPU i runs on host CPU pin_cpus[i % pin_count] */
    size_t pin_count;
    int64_t halt_poll_ns; /* 0 keeps the host's setting, -1 turns polling off */

    uint64_t memory_limit_bytes; /* moves the whole process into a memory cgroup of its own */
    uint64_t aging_period_ms;    /* turns aging on; reclaim_after_ms implies a period */
    uint64_t reclaim_after_ms;   /* evict pages that stay idle this long */
    const char *cold_store;      /* the folder for evicted pages */
    uint64_t cold_store_limit_bytes;
    bool kernel_aging; /* age and reclaim through the kernel's MGLRU, not page by page */
    uint64_t flags;    /* VMM_CONFIG_ bits */
    /* For disks that come with the VM, copy-on-write layers and checkpoints. See docs/disks.md. */
    const char *disk_folder;
};

#define VMM_CONFIG_CREATE_TAPS  1u /* one that does not exist, for as long as the VM has it */
#define VMM_CONFIG_CLAIM_LATE   2u /* a paused VM locks its disks and taps only as it resumes */
#define VMM_CONFIG_RECLAIM_AUTO 4u /* evict as memory runs short, and when the guest is idle */

/*
 * Makes an empty VM, for one of vmm_boot(), vmm_restore() and vmm_receive(). If that call fails,
 * destroy the VM. The program may drop its privileges once this returns, but devices are opened
 * later. `config` may be NULL.
 */
VMM_API int vmm_create(const struct vmm_config *config, struct vmm **vm, struct vmm_error *err);

/* Stops the guest and any job, and frees everything. NULL is allowed. */
VMM_API void vmm_destroy(struct vmm *vm);

/*
 * Confines the calling thread, and those it starts later, to the system calls that controlling a
 * VM needs: no exec, ptrace, mount and the like. It cannot be undone. A violation on any confined
 * thread raises SIGSYS there; vmm_syscall_name() names the call.
 */
VMM_API int vmm_confine_thread(struct vmm_error *err);

/* The name of a SIGSYS's si_syscall, or NULL. Safe in a signal handler. */
VMM_API const char *vmm_syscall_name(int number);

/* ---- Booting ---- */

struct vmm_balloon {
    size_t size;
    uint64_t target_bytes;
    uint64_t stats_interval_ms; /* 0: no statistics */
    bool deflate_on_oom;
    bool free_page_reporting;
};

struct vmm_boot {
    size_t size;
    const char *kernel; /* bzImage, ELF (PVH or not) or arm64 Image, gzipped or not */
    const char *initrd;
    const char *cmdline;   /* default: vmm_default_cmdline() */
    const char *builtin;   /* instead of a kernel: "WORKLOAD[,key=value]..." */
    unsigned cpus;         /* default 1 */
    bool smt;              /* show the vCPUs as pairs of threads */
    uint64_t memory_bytes; /* a multiple of 1 MiB; default 256 MiB */
    const struct vmm_balloon *balloon;
    bool rng;
    bool vsock;         /* add the device even without a vsock_path, for vmm_exec() */
    uint32_t vsock_cid; /* default 3 */
    bool paused;        /* wait for vmm_resume() */
    /*
     * The guest's CPU has only what all of these have in common, so that it can move between their
     * hosts. Each is "x86-64-v2", "x86-64-v3", "x86-64-c3", "x86-64-t2" or the path of a file from
     * vmm_describe_cpu().
     */
    const char *const *cpu_baselines;
    size_t cpu_baseline_count;
    struct vmm_rate_limit rng_limit;
    const char *note; /* stays with the VM through snapshots and migrations; see vmm_get_note() */
    bool boot_timer;  /* logs when the guest writes 123 to Firecracker's address for that */
};

/* Puts the console on the first serial port and makes a panic end the VM. */
VMM_API const char *vmm_default_cmdline(void);

/* Builds the machine, loads the guest and starts it. */
VMM_API int vmm_boot(struct vmm *vm, const struct vmm_boot *boot, struct vmm_error *err);

/*
 * Boots a VM that has exited again, with zeroed memory and the CPUs and devices that it had. Of
 * `boot` only the kernel, initrd, cmdline, builtin and paused count. It needs no more privileges
 * than the first start did.
 */
VMM_API int vmm_reboot(struct vmm *vm, const struct vmm_boot *boot, struct vmm_error *err);

/* The note of the VM's boot, or "". It lasts as long as the VM. Trust it as you do its source. */
VMM_API const char *vmm_get_note(struct vmm *vm);

/* ---- Life cycle ---- */

enum vmm_state {
    VMM_STATE_EMPTY,
    VMM_STATE_INCOMING, /* waiting for a migration to commit */
    VMM_STATE_RUNNING,
    VMM_STATE_PAUSED,
    VMM_STATE_HANDED_OVER, /* runs elsewhere, and still needs pages from here */
    VMM_STATE_EXITED,
};

enum vmm_exit {
    VMM_EXIT_NONE,
    VMM_EXIT_POWER_OFF,
    VMM_EXIT_RESET,
    VMM_EXIT_STOPPED,
    VMM_EXIT_MIGRATED,
    VMM_EXIT_FAILED,
    VMM_EXIT_PANIC, /* of the guest's kernel, and a failure too */
    VMM_EXIT_PARKED,
};

/* "empty", "incoming", "running", "paused", "handed_over" or "exited". */
VMM_API const char *vmm_state_name(enum vmm_state state);

/* "none", "poweroff", "reboot", "stopped", "migrated", "error", "panic" or "parked". */
VMM_API const char *vmm_exit_name(enum vmm_exit reason);

/* The state now. */
VMM_API enum vmm_state vmm_get_state(struct vmm *vm);

/* Stops the vCPUs and drains the devices. If they are stuck it fails, and the guest runs on. */
VMM_API int vmm_pause(struct vmm *vm, struct vmm_error *err);

/* Undoes vmm_pause(). Like it, it does nothing when repeated. */
VMM_API int vmm_resume(struct vmm *vm, struct vmm_error *err);

/*
 * No vCPU enters the guest after this time of CLOCK_BOOTTIME, even if the process was stopped
 * across it, until a later call moves it on. The first call must come before the VM starts.
 */
VMM_API void vmm_run_until(struct vmm *vm, uint64_t boottime_ns);

/* Ends the guest at once, like pulling the plug. Does not block. */
VMM_API void vmm_stop(struct vmm *vm);

/* Asks the guest to shut down, by Ctrl-Alt-Del. */
VMM_API int vmm_ctrl_alt_del(struct vmm *vm, struct vmm_error *err);

/*
 * Waits up to `timeout_ms` (-1: for ever) for the VM to exit. Returns -ETIMEDOUT, or 0, or what
 * made it fail. `reason` may be NULL.
 */
VMM_API int vmm_wait(struct vmm *vm, int timeout_ms, enum vmm_exit *reason, struct vmm_error *err);

#define VMM_EVENT_STATE 1u /* the state has changed */
#define VMM_EVENT_JOB   2u /* a job has ended */

/* Readable while there are events to take. The VM owns it. */
VMM_API int vmm_event_fd(struct vmm *vm);

/* Returns and clears the VMM_EVENT_ bits raised since the last call. Does not block. */
VMM_API unsigned vmm_take_events(struct vmm *vm);

/* ---- Statistics ---- */

struct vmm_stats {
    size_t size;
    enum vmm_state state;
    unsigned cpus;
    enum vmm_backend backend;
    bool aging; /* whether working_set_bytes is known */
    bool smt;
    uint64_t memory_bytes;
    uint64_t resident_bytes;
    uint64_t absent_bytes; /* still with a migration source, a snapshot or a page source */
    uint64_t evicted_bytes;
    uint64_t working_set_bytes;
    uint64_t cold_store_bytes;
    uint64_t faults;
    uint64_t refaults; /* faults on evicted pages */
    uint64_t aging_passes;
    uint64_t working_set_age_ms; /* since its oldest part was measured */
    int64_t huge_bytes;          /* of resident_bytes; -1 before Linux 6.7 */
};

struct vmm_vcpu_stats {
    size_t size;
    int thread_id;
    uint64_t exits; /* to the monitor; the sum of the next five */
    uint64_t io_exits, mmio_exits, memory_fault_exits, signal_exits, other_exits;
    uint64_t run_ns;   /* on a host CPU */
    uint64_t steal_ns; /* waiting for one */
};

/* Never pauses the guest or touches its memory. */
VMM_API int vmm_get_stats(struct vmm *vm, struct vmm_stats *stats, struct vmm_error *err);

/* The same for one vCPU. */
VMM_API int vmm_get_vcpu_stats(struct vmm *vm, unsigned vcpu, struct vmm_vcpu_stats *stats,
                               struct vmm_error *err);

typedef void (*vmm_counter_fn)(void *opaque, const char *name, uint64_t value);

/* Reports KVM's own counters for one vCPU, on the calling thread. */
VMM_API int vmm_get_kvm_stats(struct vmm *vm, unsigned vcpu, vmm_counter_fn report, void *opaque,
                              struct vmm_error *err);

/* ---- Devices ---- */

enum vmm_device_kind {
    VMM_DEVICE_DISK,
    VMM_DEVICE_NET,
    VMM_DEVICE_VSOCK,
    VMM_DEVICE_RNG,
    VMM_DEVICE_BALLOON,
};

struct vmm_device_info {
    size_t size;
    enum vmm_device_kind kind;
    const char *id;
    const char *path; /* the image, tap or socket; may be NULL */
    const char *mac;
    bool read_only;
    uint32_t vsock_cid;
    uint64_t capacity_bytes;
    uint64_t read_bytes, written_bytes, operations, errors; /* as the guest sees them */
    struct vmm_rate_limit limit, tx_limit; /* of a network interface, `limit` is for receiving */
    const struct vmm_metadata *metadata;   /* or NULL */
    bool ignore_flush, no_io_uring;
    bool cow;
    bool included; /* in a snapshot: it holds the disk's contents */
    enum vmm_disk_format format;
    const char *overlay; /* or NULL */
};

typedef void (*vmm_device_fn)(void *opaque, const struct vmm_device_info *device);

/* Reports each virtio device, on the calling thread. */
VMM_API int vmm_list_devices(struct vmm *vm, vmm_device_fn report, void *opaque,
                             struct vmm_error *err);

/* Gives disk `id` another image, or tells the guest that the same one has been resized. */
VMM_API int vmm_set_disk_path(struct vmm *vm, const char *id, const char *path,
                              struct vmm_error *err);

/* Replaces a disk's rate limit. */
VMM_API int vmm_set_disk_limit(struct vmm *vm, const char *id, const struct vmm_rate_limit *limit,
                               struct vmm_error *err);

/* Replaces a network interface's rate limits. NULL leaves one as it is. */
VMM_API int vmm_set_net_limits(struct vmm *vm, const char *id, const struct vmm_rate_limit *rx,
                               const struct vmm_rate_limit *tx, struct vmm_error *err);

/* Replaces the JSON document that metadata services give out. No snapshot or migration has it. */
VMM_API int vmm_set_metadata(struct vmm *vm, const char *json, struct vmm_error *err);

struct vmm_balloon_stats {
    size_t size;
    uint64_t target_bytes, actual_bytes, stats_interval_ms;
    bool deflate_on_oom, free_page_reporting;
    uint32_t valid;     /* bit i: the guest has reported guest[i] */
    uint64_t guest[16]; /* by virtio's tag: swap in, swap out, major faults... */
};

/* Asks the guest to hold this much in its balloon. */
VMM_API int vmm_set_balloon(struct vmm *vm, uint64_t target_bytes, struct vmm_error *err);

/* Changes how often the guest is asked for statistics. */
VMM_API int vmm_set_balloon_interval(struct vmm *vm, uint64_t interval_ms, struct vmm_error *err);

/* The balloon's settings, its size and the guest's latest statistics. */
VMM_API int vmm_get_balloon(struct vmm *vm, struct vmm_balloon_stats *stats, struct vmm_error *err);

/* Connects to a vsock port in the guest. The caller closes `*fd`, a stream socket. */
VMM_API int vmm_vsock_connect(struct vmm *vm, uint32_t port, int timeout_ms, int *fd,
                              struct vmm_error *err);

/* ---- Commands in the default guest ---- */

#define VMM_AGENT_PORT 1023
/* /bin/sh. Over a container image it is the guest's own busybox, and ignores the image's settings.
 */
#define VMM_GUEST_SHELL "/../bin/sh"

struct vmm_command {
    size_t size;
    const char *const *argv;            /* ends with NULL */
    int stdin_fd, stdout_fd, stderr_fd; /* -1 for none */
    int connect_timeout_ms;             /* for the agent to come up; default 60 s */
    uint64_t timeout_ms; /* then it is killed, with its process group: -ETIME. 0: never */
    /* The agent of the first release refuses these five. */
    bool terminal; /* for all three streams; its size follows that of stdout_fd or stdin_fd */
    const char *const *env; /* more variables, as "NAME=VALUE"; ends with NULL */
    const char *folder;
    const char *user; /* "USER[:GROUP]", by name or number */
    /* Once this caller has gone, its output goes to the console, and its end is the guest's. */
    bool main;
};

/*
 * Runs a command through the agent. `*status` is its exit status, or 128 plus its signal. -ENOTSUP
 * means that the agent is silent and this host's KVM cannot run Linux.
 */
VMM_API int vmm_exec(struct vmm *vm, const struct vmm_command *command, int *status,
                     struct vmm_error *err);

/* The same over a stream that is already connected to VMM_AGENT_PORT. */
VMM_API int vmm_exec_stream(int fd, const struct vmm_command *command, int *status,
                            struct vmm_error *err);

/* ---- Jobs: migrations, snapshots, forks, checkpoints and rollbacks. A VM runs one at a time. ----
 */

/* All disks go along. Without it only those do whose contents are in no file of the user's. */
#define VMM_WITH_DISKS 1u
/* Of a snapshot to a store: all disks go along, and the VM then exits with VMM_EXIT_PARKED. */
#define VMM_PARK 2u

enum vmm_job_state {
    VMM_JOB_RUNNING,
    VMM_JOB_COMPLETED,
    VMM_JOB_FAILED,
    VMM_JOB_CANCELLED
};

struct vmm_job_status {
    size_t size;
    enum vmm_job_state state;
    const char *phase; /* a constant word, such as "precopy", "postcopy" or "reconnecting" */
    uint64_t done_bytes, total_bytes; /* of memory and disks, for a progress bar */
    uint64_t bytes;                   /* sent, received or written */
    uint64_t total_us;
    uint64_t downtime_us;
    uint64_t faults, fault_p50_us, fault_p99_us;
    uint64_t reconnects;
    uint64_t rounds;     /* of precopy */
    bool live;           /* the guest ran while a snapshot's memory was written */
    uint64_t disk_bytes; /* of a migration: those of `bytes` that were disks' contents */
};

/* Progress so far, or the result. */
VMM_API int vmm_job_get_status(struct vmm_job *job, struct vmm_job_status *status,
                               struct vmm_error *err);

/* Waits up to `timeout_ms` (-1: for ever). Returns -EINPROGRESS, or the job's own result. */
VMM_API int vmm_job_wait(struct vmm_job *job, int timeout_ms, struct vmm_error *err);

/* Asks the job to end. A migration refuses once it has passed its commit point. */
VMM_API int vmm_job_cancel(struct vmm_job *job, struct vmm_error *err);

/* Gives up the handle, before or after vmm_destroy(). The job carries on. NULL is allowed. */
VMM_API void vmm_job_free(struct vmm_job *job);

/* ---- Migration ---- */

enum vmm_migrate_mode {
    VMM_MIGRATE_AUTO,
    VMM_MIGRATE_POSTCOPY,
    VMM_MIGRATE_PRECOPY
};

struct vmm_migrate {
    size_t size;
    const char *address;  /* "unix:PATH" or "tcp:HOST:PORT" */
    const char *key_file; /* from vmm_keygen(); TCP needs it or `insecure` */
    bool insecure;
    enum vmm_migrate_mode mode;
    uint64_t bandwidth_bytes; /* per second; 0 is unlimited */
    uint64_t link_timeout_ms; /* silence after which the link counts as broken */
    const char *name;         /* for the target's vmm_arrival_fn */
    uint64_t flags;           /* VMM_WITH_DISKS */
};

/*
 * The VM has all its memory, and the source has yet to hear so. `name` is untrusted, and empty if
 * the source gave none.
 */
typedef void (*vmm_arrival_fn)(void *opaque, const char *name);

struct vmm_receive {
    size_t size;
    const char *address; /* TCP port 0 picks a free one */
    const char *key_file;
    bool insecure;
    uint64_t link_timeout_ms;
    vmm_arrival_fn arrived;
    void *arrived_opaque;
    /*
     * Take the memory itself, not a copy, from a source of the same user on a Unix socket without a
     * key. Both must have the same backend, memfd or hugetlb, and neither aging nor a memory limit.
     */
    bool take_memory;
};

/* Starts sending the VM. It exits with VMM_EXIT_MIGRATED once the target has all its memory. */
VMM_API int vmm_migrate(struct vmm *vm, const struct vmm_migrate *options, struct vmm_job **job,
                        struct vmm_error *err);

/* Makes an empty VM the target of a migration. It is listening when this returns. */
VMM_API int vmm_receive(struct vmm *vm, const struct vmm_receive *options, struct vmm_job **job,
                        struct vmm_error *err);

/* Copies the address that a vmm_receive() job listens on. */
VMM_API int vmm_job_get_address(struct vmm_job *job, char *address, size_t capacity,
                                struct vmm_error *err);

/* Points a vmm_migrate() job whose link is broken at the target's new address. */
VMM_API int vmm_job_recover(struct vmm_job *job, const char *address, struct vmm_error *err);

/* Writes a new random key, with mode 0600. Never overwrites a file. */
VMM_API int vmm_keygen(const char *path, struct vmm_error *err);

/* ---- Snapshots ---- */

struct vmm_snapshot {
    size_t size;
    const char *path;
    const char *base;        /* store only what differs from this snapshot */
    const char *memory_path; /* keep memory in this file of its own, as a flat image */
    bool pause;              /* pause for the whole write, even where it could be live */
    /* Write to memory_path only what has changed since the last snapshot or restore. */
    bool memory_diff;
    uint64_t flags;        /* VMM_WITH_DISKS, VMM_PARK */
    int store_fd;          /* in place of the paths, a socket to `vmm-store save`; 0 for none */
    uint64_t store_holder; /* the lease under which it is saved, or 0; see docs/store.md */
};

enum vmm_load {
    VMM_LOAD_LAZY,
    VMM_LOAD_MAP,
    VMM_LOAD_EAGER
};

/*
 * Serves guest memory from the embedder's storage. Fills `buffer` from `offset` of the flat image
 * and returns 0, or a negative errno, which ends the VM. Several threads call it at once.
 */
typedef int (*vmm_page_source_fn)(void *opaque, uint64_t offset, void *buffer, size_t length);

struct vmm_restore {
    size_t size;
    const char *path;
    enum vmm_load load;
    bool paused;      /* wait for vmm_resume() */
    bool no_prefetch; /* load only what the guest touches, and keep no working-set record */
    /* At most one of these three says where memory comes from instead. */
    const char *memory_path;
    const char *uffd_socket; /* an outside handler that expects Firecracker's handshake */
    vmm_page_source_fn page_source;
    void *page_source_opaque; /* must outlive the VM */
    /* With VMM_LOAD_MAP and no diff: checks each page before its first use. Needs userfaultfd. */
    bool check_mapped;
    int store_fd; /* in place of the paths, a socket to `vmm-store restore`; 0 for none */
};

struct vmm_snapshot_info {
    size_t size;
    uint32_t format_version;
    char id[33], base_id[33]; /* in hexadecimal; base_id is empty unless this is a diff */
    char base_path[4096];
    char arch[16];
    uint64_t created_unix_ms;
    unsigned cpus;
    uint64_t page_bytes, memory_bytes;
    uint64_t stored_bytes;   /* memory held by this snapshot itself */
    uint64_t prefetch_bytes; /* named by its working-set record */
    bool separate_memory;
};

/* Starts a snapshot. The VM stays running or paused, as it was. */
VMM_API int vmm_snapshot(struct vmm *vm, const struct vmm_snapshot *options, struct vmm_job **job,
                         struct vmm_error *err);

/* Fills an empty VM from a snapshot and starts it. */
VMM_API int vmm_restore(struct vmm *vm, const struct vmm_restore *options, struct vmm_error *err);

/* Describes a snapshot without reading its memory. `info` and `report` may be NULL. */
VMM_API int vmm_inspect(const char *path, struct vmm_snapshot_info *info, vmm_device_fn report,
                        void *opaque, struct vmm_error *err);

/*
 * Checks every byte of a snapshot and its bases, and of `memory_path` if that is not NULL. Returns
 * -ENOMEDIUM if they are sound, but their memory is in a file of its own that was not given.
 */
VMM_API int vmm_verify(const char *path, const char *memory_path, struct vmm_error *err);

/* ---- Forks and checkpoints ---- */

struct vmm_fork {
    size_t size;
    /* For each child, one end of a Unix stream socket. The caller may close them afterwards. */
    const int *sockets;
    size_t count;
};

/*
 * Gives the VM as it is now, with its disks, to children on this host. They start at once, and need
 * this VM until the job has completed; vmm_destroy() waits for that. Cancelling ends them.
 */
VMM_API int vmm_fork(struct vmm *vm, const struct vmm_fork *options, struct vmm_job **job,
                     struct vmm_error *err);

/*
 * Fills an empty VM from the other end of such a socket, in any process, and starts it. Its disks'
 * changes end with it. An interface has a new MAC address, and no tap unless it is given one.
 */
VMM_API int vmm_start_child(struct vmm *vm, int socket, struct vmm_error *err);

/*
 * Has the agent give a clone this host name, a new machine ID, fresh entropy and the MAC addresses
 * of its devices. -ENODEV means that it has no agent.
 */
VMM_API int vmm_renew_identity(struct vmm *vm, const char *host_name, struct vmm_error *err);

/*
 * Remembers the VM as it is now, with its disks, for as long as it stays in this process. It
 * replaces the checkpoint with that tag, by default "default". The guest's writes are slower while
 * there is one.
 */
VMM_API int vmm_checkpoint(struct vmm *vm, const char *tag, struct vmm_job **job,
                           struct vmm_error *err);

/* Returns the VM to a checkpoint, by default the latest. All checkpoints stay. */
VMM_API int vmm_rollback(struct vmm *vm, const char *tag, struct vmm_job **job,
                         struct vmm_error *err);

/* By default, the latest. */
VMM_API int vmm_delete_checkpoint(struct vmm *vm, const char *tag, struct vmm_job **job,
                                  struct vmm_error *err);

/* ---- Aging ---- */

/* One of the equal slices into which vmm_get_heat() divides guest memory. */
struct vmm_heat_cell {
    uint64_t hot_bytes, cold_bytes, evicted_bytes, unused_bytes;
};

/* Needs page-by-page aging. */
VMM_API int vmm_get_heat(struct vmm *vm, struct vmm_heat_cell *cells, size_t count,
                         struct vmm_error *err);

/* Evicts up to `bytes` of the coldest memory now; 0 means all that is idle. */
VMM_API int vmm_reclaim(struct vmm *vm, uint64_t bytes, uint64_t *reclaimed_bytes,
                        struct vmm_error *err);

/* ---- Measuring the pager ---- */

enum vmm_stress_backing {
    VMM_STRESS_ANON,
    VMM_STRESS_ANON_THP,
    VMM_STRESS_SHMEM,
    VMM_STRESS_HUGETLB,
};

enum vmm_stress_mode {
    VMM_STRESS_MISSING,
    VMM_STRESS_MINOR
};

struct vmm_stress {
    size_t size;
    unsigned vcpus;
    uint64_t bytes_per_vcpu;
    enum vmm_stress_backing backing;
    enum vmm_stress_mode mode;
    enum vmm_faults faults;
    unsigned queues;  /* userfaultfds; default by `faults` */
    unsigned readers; /* threads for each; default 1 */
    uint64_t delay_us;
    bool overlap, random, no_prefetch, aging;
    const unsigned *pin_cpus;
    size_t pin_count;
    uint64_t stride_bytes;    /* touch one page in every this many bytes; default all */
    uint64_t duration_ms;     /* of each half of an aging run; default 2 s */
    uint64_t aging_period_ms; /* default: one pass follows another */
    bool kernel_aging;        /* as in struct vmm_config */
};

struct vmm_stress_result {
    size_t size;
    unsigned vcpus, queues, readers;
    uint64_t pages; /* distinct pages touched */
    uint64_t installed_pages, faults, bad_pages;
    uint64_t elapsed_ns, fault_p50_ns, fault_p99_ns;
    uint64_t context_switches, system_calls;
    uint64_t handovers;                   /* faults served by another thread than the vCPU's */
    uint64_t aging_passes, aging_pass_ns; /* the time is the mean */
    uint64_t stall_p50_ns, stall_p99_ns;  /* of one touch, as the guest sees it */
    uint64_t page_bytes;
    uint64_t baseline_pages_per_sec; /* of an aging run, before aging began */
    /* Of an aging run, from the kernel's tracing, or -1 where that cannot be had. */
    int64_t mmu_lock_takes;                   /* by one pass */
    int64_t mmu_lock_waits, mmu_lock_wait_ns; /* of all vCPUs, in one second */
};

/* Runs real vCPUs against the pager, in a VM of its own, and blocks until they finish. */
VMM_API int vmm_stress(const struct vmm_stress *options, struct vmm_stress_result *result,
                       struct vmm_error *err);

#ifdef __cplusplus
typedef struct vmm_boot vmm_boot_options;
typedef struct vmm_fork vmm_fork_options;
typedef struct vmm_migrate vmm_migrate_options;
typedef struct vmm_receive vmm_receive_options;
typedef struct vmm_snapshot vmm_snapshot_options;
typedef struct vmm_restore vmm_restore_options;
typedef struct vmm_stress vmm_stress_options;
#pragma GCC diagnostic pop
}
#endif

#endif
