#include "devices/balloon.h"

#include <inttypes.h>
#include <linux/virtio_balloon.h>
#include <linux/virtio_ids.h>
#include <stdlib.h>

#include "vmm/base/util.h"

#define PFN_BYTES       (UINT64_C(1) << VIRTIO_BALLOON_PFN_SHIFT)
#define MAX_PFNS        4096 /* in a request; Linux sends 256 */
#define MAX_STATS       64
#define MAX_INTERVAL_MS UINT32_MAX

/* Queues of features that the driver did not take are left out of the numbering. */
enum {
    INFLATE,
    DEFLATE,
    FIRST_OPTIONAL,
    QUEUES = 4
};

struct balloon {
    struct virtio virtio;
    struct virtio_balloon_config config;
    /* The device keeps the statistics buffer, and gives it back to ask for more. */
    bool has_buffer;
    uint16_t buffer_head;
    uint64_t reported_ns;

    pthread_mutex_t lock; /* held to change `shown`, or to read it off the loop */
    struct vmm_balloon_stats shown;
};

static struct balloon *balloon_of(struct virtio *device)
{
    return CONTAINER_OF(device, struct balloon, virtio);
}

static void discard(struct virtio *device, struct queue *queue, uint64_t gpa, uint64_t length)
{
    int ret = memory_discard(device->env->memory, gpa, length);

    if (ret == -EFAULT)
        queue_fail(queue, "a page is outside guest memory");
    else if (ret)
        virtio_host_error(device, "free guest memory", ret);
    else
        device->bytes[DIRECTION_OUT] += length;
}

static int compare_pfns(const void *a, const void *b)
{
    uint32_t first = *(const uint32_t *)a, second = *(const uint32_t *)b;

    return (first > second) - (first < second);
}

/* Sorted into runs, which saves system calls and lets larger host pages be freed. */
static void inflate(struct virtio *device, struct queue *queue, const struct chain *chain)
{
    uint32_t pfns[MAX_PFNS];
    size_t count = chain_read(chain, 0, pfns, sizeof(pfns)) / sizeof(*pfns);

    if (chain->bytes[MEMORY_READ] > sizeof(pfns))
        queue_fail(queue, "a request has too many pages");
    qsort(pfns, count, sizeof(*pfns), compare_pfns);
    for (size_t first = 0, end; first < count && !queue->fault; first = end) {
        for (end = first + 1; end < count && pfns[end] == pfns[end - 1] + 1;)
            end++;
        discard(device, queue, pfns[first] * PFN_BYTES, (end - first) * PFN_BYTES);
    }
}

static void take_stats(struct balloon *balloon, const struct chain *chain)
{
    struct virtio_balloon_stat stats[MAX_STATS];
    size_t count = chain_read(chain, 0, stats, sizeof(stats)) / sizeof(*stats);

    pthread_mutex_lock(&balloon->lock);
    for (size_t i = 0; i < count; i++) {
        if (stats[i].tag < ARRAY_SIZE(balloon->shown.guest)) {
            balloon->shown.guest[stats[i].tag] = stats[i].val;
            balloon->shown.valid |= 1u << stats[i].tag;
        }
    }
    pthread_mutex_unlock(&balloon->lock);
}

static void serve_stats(struct balloon *balloon, struct queue *queue)
{
    uint64_t due_ns;
    struct chain chain;

    if (!balloon->has_buffer && queue_pop(queue, &chain)) {
        take_stats(balloon, &chain);
        chain_release(queue, &chain);
        balloon->has_buffer = true;
        balloon->buffer_head = chain.head;
        balloon->reported_ns = monotonic_ns();
    }
    if (!balloon->has_buffer || !balloon->shown.stats_interval_ms)
        return;
    due_ns = balloon->reported_ns + balloon->shown.stats_interval_ms * NS_PER_MS;
    if (balloon->reported_ns && monotonic_ns() < due_ns) {
        virtio_serve_at(&balloon->virtio, due_ns);
        return;
    }
    balloon->has_buffer = !queue_push(queue, balloon->buffer_head, 0);
    queue->look_again = !balloon->has_buffer;
}

/* The buffers are the free pages themselves. Holding them would fetch any that are absent. */
static void serve_reports(struct virtio *device, struct queue *queue)
{
    struct chain chain;

    while (queue_pending(queue) && queue_pop_addresses(queue, &chain)) {
        for (unsigned i = 0; i < chain.count; i++)
            discard(device, queue, chain.parts[i].gpa, chain.parts[i].span.length);
        queue_push(queue, chain.head, 0);
        device->operations++;
    }
}

static void serve(struct virtio *device)
{
    struct queue *queue = device->queues;
    struct chain chain;

    for (; queue < device->queues + FIRST_OPTIONAL; queue++) {
        while (queue_pending(queue) && queue_pop(queue, &chain)) {
            if (queue == &device->queues[INFLATE])
                inflate(device, queue, &chain);
            queue_finish(queue, &chain, 0);
            device->operations++;
        }
    }
    if (virtio_has(device, VIRTIO_BALLOON_F_STATS_VQ))
        serve_stats(balloon_of(device), queue++);
    if (virtio_has(device, VIRTIO_BALLOON_F_REPORTING))
        serve_reports(device, queue);
}

static void show_sizes(struct balloon *balloon)
{
    pthread_mutex_lock(&balloon->lock);
    balloon->shown.target_bytes = balloon->config.num_pages * PFN_BYTES;
    balloon->shown.actual_bytes = balloon->config.actual * PFN_BYTES;
    pthread_mutex_unlock(&balloon->lock);
}

static void write_config(struct virtio *device, uint64_t offset, unsigned size, uint64_t value)
{
    struct balloon *balloon = balloon_of(device);

    if (offset == offsetof(struct virtio_balloon_config, actual) && size == sizeof(uint32_t)) {
        balloon->config.actual = (uint32_t)value;
        show_sizes(balloon);
    }
}

static void reset(struct virtio *device)
{
    struct balloon *balloon = balloon_of(device);

    balloon->has_buffer = false;
    balloon->config.actual = 0;
    show_sizes(balloon);
}

int balloon_check_target(const struct virtio *device, uint64_t target_bytes, struct vmm_error *err)
{
    if (target_bytes > device->env->memory->size_bytes)
        return error_set(err, EINVAL,
                         "the balloon cannot be larger than the guest's %" PRIu64 " MiB of memory",
                         device->env->memory->size_bytes / MIB);
    return 0;
}

void balloon_set_target(struct virtio *device, uint64_t target_bytes)
{
    balloon_of(device)->config.num_pages = (uint32_t)(target_bytes / PFN_BYTES);
    show_sizes(balloon_of(device));
    virtio_config_changed(device);
}

void balloon_set_interval(struct virtio *device, uint64_t interval_ms)
{
    struct balloon *balloon = balloon_of(device);

    pthread_mutex_lock(&balloon->lock);
    balloon->shown.stats_interval_ms = min_u64(interval_ms, MAX_INTERVAL_MS);
    pthread_mutex_unlock(&balloon->lock);
    event_signal(device->doorbell.fd);
}

void balloon_get(struct virtio *device, struct vmm_balloon_stats *stats)
{
    struct balloon *balloon = balloon_of(device);

    pthread_mutex_lock(&balloon->lock);
    *stats = balloon->shown;
    pthread_mutex_unlock(&balloon->lock);
}

static void code(struct virtio *device, struct codec *codec)
{
    struct balloon *balloon = balloon_of(device);
    struct vmm_balloon_stats *shown = &balloon->shown;

    codec_u32(codec, &balloon->config.num_pages);
    codec_u32(codec, &balloon->config.actual);
    codec_bool(codec, &balloon->has_buffer);
    codec_u16(codec, &balloon->buffer_head);
    pthread_mutex_lock(&balloon->lock);
    codec_u64(codec, &shown->stats_interval_ms);
    codec_require(codec, shown->stats_interval_ms <= MAX_INTERVAL_MS, "the interval is too long");
    codec_count(codec, &shown->valid, (1u << ARRAY_SIZE(shown->guest)) - 1);
    for (size_t i = 0; i < ARRAY_SIZE(shown->guest); i++)
        codec_u64(codec, &shown->guest[i]);
    pthread_mutex_unlock(&balloon->lock);
    show_sizes(balloon);
}

static int balloon_open(struct virtio *device, struct vmm_error *err)
{
    struct balloon *balloon = balloon_of(device);
    const struct vmm_balloon *options = &device->spec->balloon;

    pthread_mutex_init(&balloon->lock, NULL);
    balloon->shown.deflate_on_oom = options->deflate_on_oom;
    balloon->shown.free_page_reporting = options->free_page_reporting;
    device->config = &balloon->config;
    device->config_bytes = sizeof(balloon->config);
    /* The statistics queue is always there, so that the interval can be set later. */
    device->offered_features |=
        FEATURE(VIRTIO_BALLOON_F_STATS_VQ) |
        (options->deflate_on_oom ? FEATURE(VIRTIO_BALLOON_F_DEFLATE_ON_OOM) : 0) |
        (options->free_page_reporting ? FEATURE(VIRTIO_BALLOON_F_REPORTING) : 0);
    balloon_set_target(device, options->target_bytes);
    balloon_set_interval(device, options->stats_interval_ms);
    return balloon_check_target(device, options->target_bytes, err);
}

const struct virtio_type balloon_type = {
    .id = VIRTIO_ID_BALLOON,
    .queue_count = QUEUES,
    .size = sizeof(struct balloon),
    .open = balloon_open,
    .code = code,
    .serve = serve,
    .reset = reset,
    .write_config = write_config,
};
