/*
 * The MMU lock is a spinning reader-writer lock, and the only one that an aging pass or a vCPU in
 * KVM_RUN has much to do with. So a probe counts the pass's calls of _raw_write_lock(), and the
 * lock:contention_begin and lock:contention_end events time the vCPUs' waits for locks of that
 * kind.
 */
#include "vmm/stress/locks.h"

#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"
#include "vmm/core/vcpu.h"

#define RING_PAGES 256
/* LCB_F_SPIN with LCB_F_READ or LCB_F_WRITE. */
#define RWLOCK_FILTER "flags == 3 || flags == 5"

/* Both events begin alike. */
struct sample {
    struct perf_event_header header;
    uint64_t time_ns;
    uint32_t raw_bytes;
    uint16_t event;
    uint8_t common[6];
    uint64_t lock;
} __attribute__((packed));

struct waiter {
    int begin_fd, end_fd;
    struct perf_event_mmap_page *ring;
    uint64_t lock, since_ns; /* of the wait that it is in */
};

struct lock_trace {
    int takes_fd;
    uint64_t begin_event;
    struct lock_counts counts;
    unsigned vcpus;
    struct waiter waiters[];
};

static uint64_t number_in(const char *path)
{
    char text[32];

    return read_text_file(path, text, sizeof(text)) ? 0 : strtoull(text, NULL, 10);
}

static uint64_t find_event(const char *name)
{
    static const char *const mounts[] = {"/sys/kernel/tracing", "/sys/kernel/debug/tracing"};
    uint64_t id = 0;
    char path[128];

    for (size_t i = 0; !id && i < ARRAY_SIZE(mounts); i++) {
        snprintf(path, sizeof(path), "%s/events/lock/%s/id", mounts[i], name);
        id = number_in(path);
    }
    return id;
}

static int open_event(struct perf_event_attr attr, int thread_id)
{
    attr.size = sizeof(attr);
    return (int)syscall(SYS_perf_event_open, &attr, thread_id, -1, -1, PERF_FLAG_FD_CLOEXEC);
}

static size_t ring_bytes(void)
{
    return (1 + RING_PAGES) * host_page_bytes();
}

static bool follow(struct waiter *waiter, uint64_t begin_event, int thread_id)
{
    struct perf_event_attr attr = {.type = PERF_TYPE_TRACEPOINT,
                                   .config = begin_event,
                                   .sample_period = 1,
                                   .sample_type = PERF_SAMPLE_TIME | PERF_SAMPLE_RAW};
    void *ring;

    waiter->begin_fd = open_event(attr, thread_id);
    attr.config = find_event("contention_end");
    waiter->end_fd = open_event(attr, thread_id);
    if (ioctl(waiter->begin_fd, PERF_EVENT_IOC_SET_FILTER, RWLOCK_FILTER))
        return false;
    ring = mmap(NULL, ring_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, waiter->begin_fd, 0);
    waiter->ring = ring == MAP_FAILED ? NULL : ring;
    return waiter->ring && !ioctl(waiter->end_fd, PERF_EVENT_IOC_SET_OUTPUT, waiter->begin_fd);
}

struct lock_trace *lock_trace_start(struct machine *machine, int taker_thread_id)
{
    unsigned vcpus = machine_shape(machine)->cpus;
    struct lock_trace *trace = calloc(1, sizeof(*trace) + vcpus * sizeof(struct waiter));
    uint32_t kprobes = (uint32_t)number_in("/sys/bus/event_source/devices/kprobe/type");
    bool following;

    if (!trace)
        return NULL;
    trace->begin_event = find_event("contention_begin");
    for (following = trace->begin_event; following && trace->vcpus < vcpus; trace->vcpus++)
        following = follow(&trace->waiters[trace->vcpus], trace->begin_event,
                           machine_vcpu(machine, trace->vcpus)->thread.id);
    if (!following)
        trace->counts.waits = -1;
    trace->takes_fd =
        kprobes ? open_event((struct perf_event_attr){kprobes,
                                                      .kprobe_func = (uintptr_t) "_raw_write_lock"},
                             taker_thread_id)
                : -1;
    if (following || trace->takes_fd >= 0)
        return trace;
    lock_trace_end(trace);
    return NULL;
}

static void drain(struct lock_trace *trace, struct waiter *waiter)
{
    struct perf_event_mmap_page *ring = waiter->ring;
    const uint8_t *data = (const uint8_t *)ring + ring->data_offset;
    uint64_t head = __atomic_load_n(&ring->data_head, __ATOMIC_ACQUIRE), tail = ring->data_tail;

    for (struct sample sample; trace->counts.waits >= 0 && tail < head;
         tail += sample.header.size) {
        for (size_t i = 0; i < sizeof(sample); i++)
            ((uint8_t *)&sample)[i] = data[(tail + i) % ring->data_size];
        if (sample.header.type != PERF_RECORD_SAMPLE) {
            /* Some were lost, so a sum would be too low. */
            trace->counts.waits = -1;
        } else if (sample.event == trace->begin_event) {
            waiter->lock = sample.lock;
            waiter->since_ns = sample.time_ns;
        } else if (sample.lock == waiter->lock) {
            trace->counts.waits++;
            trace->counts.wait_ns += (int64_t)(sample.time_ns - waiter->since_ns);
            waiter->lock = 0;
        }
    }
    __atomic_store_n(&ring->data_tail, head, __ATOMIC_RELEASE);
}

void lock_trace_poll(struct lock_trace *trace)
{
    for (unsigned i = 0; trace && trace->counts.waits >= 0 && i < trace->vcpus; i++)
        drain(trace, &trace->waiters[i]);
}

struct lock_counts lock_trace_end(struct lock_trace *trace)
{
    struct lock_counts counts;

    lock_trace_poll(trace);
    counts = trace->counts;
    if (counts.waits < 0)
        counts.wait_ns = -1;
    if (read(trace->takes_fd, &counts.takes, sizeof(counts.takes)) != sizeof(counts.takes))
        counts.takes = -1;
    close_fd(&trace->takes_fd);
    for (struct waiter *waiter = trace->waiters; waiter < trace->waiters + trace->vcpus; waiter++) {
        if (waiter->ring)
            munmap(waiter->ring, ring_bytes());
        close_fd(&waiter->begin_fd);
        close_fd(&waiter->end_fd);
    }
    free(trace);
    return counts;
}
