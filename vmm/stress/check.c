#include "vmm/stress/stress.h"

#include <inttypes.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define DEFAULT_BYTES_PER_VCPU GIB
#define MAX_HANDLER_THREADS    1024
#define MAX_DELAY_US           1000000
#define DEFAULT_DURATION_MS    2000
#define MAX_DURATION_MS        3600000

enum vmm_backend stress_backend(const struct vmm_stress *options)
{
    static const enum vmm_backend backends[] = {
        [VMM_STRESS_ANON] = VMM_BACKEND_DEFAULT, /* so that the ager may choose */
        [VMM_STRESS_ANON_THP] = VMM_BACKEND_ANON,
        [VMM_STRESS_SHMEM] = VMM_BACKEND_MEMFD,
        [VMM_STRESS_HUGETLB] = VMM_BACKEND_HUGETLB,
    };

    return backends[options->backing];
}

static bool backing_can(const struct vmm_stress *options, unsigned needs)
{
    enum vmm_backend backend = stress_backend(options);

    return !backing_choose(backend ? backend : VMM_BACKEND_ANON, needs, NULL,
                           &(enum pager_backing){0}, NULL);
}

static int check_size(const struct vmm_stress *options, struct vmm_error *err)
{
    size_t page_bytes = host_page_bytes();

    if (options->bytes_per_vcpu % page_bytes || options->stride_bytes % page_bytes)
        return error_set(err, EINVAL,
                         "the size (-b) and the stride must be multiples of the page size, %zu "
                         "bytes; try -b 128M",
                         page_bytes);
    if (options->bytes_per_vcpu > MACHINE_MAX_MEMORY_BYTES ||
        stress_span_bytes(options) > MACHINE_MAX_MEMORY_BYTES / 2)
        return error_set(err, EINVAL, "the memory of all vCPUs is over %" PRIu64 " GiB; lower -b",
                         MACHINE_MAX_MEMORY_BYTES / 2 / GIB);

    /* All of it is verified in the end, so going on would only wake the OOM killer. */
    uint64_t available = host_memory_bytes("MemAvailable:");
    if (options->backing != VMM_STRESS_HUGETLB && available &&
        stress_span_bytes(options) > available)
        return error_set(err, ENOMEM,
                         "this needs %" PRIu64 " MiB and the host has %" PRIu64
                         " MiB available; lower -b or -v",
                         stress_span_bytes(options) / MIB, available / MIB);
    return 0;
}

static int check_arrangement(const struct vmm_stress *options, struct vmm_error *err)
{
    if (options->faults == VMM_FAULTS_SINGLE && options->queues != 1)
        return error_set(err, EINVAL,
                         "a single userfaultfd (-a) cannot have %u queues; drop one of the two",
                         options->queues);
    if ((uint64_t)options->queues * options->readers > MAX_HANDLER_THREADS)
        return error_set(err, EINVAL, "queues times readers (-r) must be at most %d",
                         MAX_HANDLER_THREADS);
    if (options->mode == VMM_STRESS_MINOR && !backing_can(options, CAN_PREFILL))
        return error_set(err, EINVAL,
                         "MINOR faults need shared memory; use -s shmem or -s shared_hugetlb");
    if (options->delay_us > MAX_DELAY_US)
        return error_set(err, EINVAL, "the delay (-d) must be at most %d microseconds",
                         MAX_DELAY_US);
    return 0;
}

static int check_aging(struct vmm_stress *options, struct vmm_error *err)
{
    if (!options->aging) {
        if (options->duration_ms || options->aging_period_ms || options->kernel_aging)
            return error_set(err, EINVAL, "a duration, a period and a method need --aging");
        return 0;
    }
    if (options->delay_us || options->mode == VMM_STRESS_MINOR ||
        options->faults == VMM_FAULTS_EXIT)
        return error_set(err, EINVAL,
                         "--aging runs over resident memory; leave out -d, -u and --faults");
    if (!backing_can(options, CAN_LIMIT))
        return error_set(err, EINVAL, "those pages cannot be aged; choose another backing (-s)");
    if (options->duration_ms > MAX_DURATION_MS || options->aging_period_ms > MAX_DURATION_MS)
        return error_set(err, EINVAL, "--duration and --period can be an hour at most");
    if (!options->duration_ms)
        options->duration_ms = DEFAULT_DURATION_MS;
    if (!options->aging_period_ms)
        options->aging_period_ms = 1;
    return 0;
}

int stress_check(struct vmm_stress *options, struct vmm_error *err)
{
    if ((unsigned)options->backing > VMM_STRESS_HUGETLB ||
        (unsigned)options->mode > VMM_STRESS_MINOR || (unsigned)options->faults > VMM_FAULTS_SINGLE)
        return error_set(err, EINVAL, "unknown backing, mode or kind of fault handling");
    if (options->vcpus > VMM_MAX_CPUS)
        return error_set(err, EINVAL, "there can be at most %d vCPUs (-v)", VMM_MAX_CPUS);

    if (!options->vcpus)
        options->vcpus = 1;
    if (!options->bytes_per_vcpu)
        options->bytes_per_vcpu = DEFAULT_BYTES_PER_VCPU;
    if (!options->queues)
        options->queues = options->faults == VMM_FAULTS_SINGLE ? 1 : options->vcpus;
    if (!options->readers)
        options->readers = 1;

    int result = check_aging(options, err);
    if (!result)
        result = check_arrangement(options, err);
    return result ? result : check_size(options, err);
}
