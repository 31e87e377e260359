/*
 * The guest boots with all its memory present and halts. Only then is the measured range made
 * absent, so the window holds neither boot nor set-up, and the guest's code and page tables stay
 * resident, which is what makes exit mode safe on any host.
 */
#include "vmm/stress/stress.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#include "guest/workload/pattern.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/core/arch.h"
#include "vmm/stress/console.h"

/* Enough for the guest's own code, tables and stacks with any number of vCPUs. */
#define GUEST_OWN_BYTES (16 * MIB)

struct run {
    const struct vmm_stress *options;
    struct guest_console console;
    struct machine *machine;
    struct page_source source;
    _Atomic uint64_t delay_us;
    uint64_t start_offset; /* of the measured range in the pager's */
    struct histogram latency_ns;
};

struct counters {
    struct pager_stats pager;
    uint64_t context_switches;
    uint64_t fault_exits;
};

static uint64_t gpa_of(const struct memory_region *regions, uint64_t offset)
{
    while (offset - regions->offset >= regions->size_bytes)
        regions++;
    return regions->gpa + (offset - regions->offset);
}

static void write_pages(const struct guest_memory *memory, uint8_t *data, uint64_t first,
                        uint64_t count)
{
    size_t page_bytes = memory->layout.page_bytes;

    for (uint64_t i = 0; i < count; i++) {
        uint64_t gpa = gpa_of(memory->regions, (first + i) * page_bytes);
        pattern_fill((uint64_t *)(data + i * page_bytes), 0, page_bytes / sizeof(uint64_t),
                     pattern_key(0, gpa, 0));
    }
}

static int fetch_pattern(struct page_source *source, struct page_fetch *fetch,
                         struct vmm_error *err)
{
    struct run *run = CONTAINER_OF(source, struct run, source);
    uint64_t delay_ns = atomic_load_explicit(&run->delay_us, memory_order_relaxed) * NS_PER_US;

    (void)err;
    if (delay_ns) {
        struct timespec delay = {(time_t)(delay_ns / NS_PER_SEC), (long)(delay_ns % NS_PER_SEC)};
        clock_nanosleep(CLOCK_MONOTONIC, 0, &delay, NULL);
    }
    if (!source->prefilled)
        write_pages(run->machine->memory, fetch->data, fetch->first, fetch->count);
    return 0;
}

static int create_machine(struct run *run, struct vmm_error *err)
{
    static const enum pager_backing backings[] = {
        [VMM_STRESS_ANON] = PAGER_ANON,
        [VMM_STRESS_ANON_THP] = PAGER_ANON_THP,
        [VMM_STRESS_SHMEM] = PAGER_MEMFD,
        [VMM_STRESS_HUGETLB] = PAGER_HUGETLB,
    };
    const struct vmm_stress *options = run->options;
    struct vmm_config config = {
        .size = sizeof(config),
        .console = &run->console.device,
        .faults = options->faults,
        .pin_cpus = options->pin_cpus,
        .pin_count = options->pin_count,
    };
    int result = machine_create(&config, &run->machine, err);

    if (result)
        return result;
    struct pager_config *paging = &run->machine->paging;
    paging->backing = backings[options->backing];
    paging->queues = options->queues;
    paging->readers = options->readers;
    paging->no_prefetch = options->no_prefetch;
    paging->pin_cpus = run->machine->config.pin_cpus;
    paging->pin_count = run->machine->config.pin_count;
    return 0;
}

static int boot_guest(struct run *run, struct vmm_error *err)
{
    const struct vmm_stress *options = run->options;
    uint64_t page_bytes = host_page_bytes();
    uint64_t huge_bytes = page_bytes * (page_bytes / sizeof(uint64_t));
    uint64_t span_bytes = stress_span_bytes(options);
    struct memory_region regions[MEMORY_MAX_REGIONS];
    char workload[256];

    /* Above 8 GiB, the guest's page tables may take another 4 KiB for each. */
    run->start_offset = align_up(GUEST_OWN_BYTES + span_bytes / (8 * GIB) * 32 * KIB, huge_bytes);
    struct vmm_boot boot = {
        .size = sizeof(boot),
        .builtin = workload,
        .cpus = options->vcpus,
        .memory_bytes = run->start_offset + align_up(span_bytes, huge_bytes),
    };
    arch_memory_layout(boot.memory_bytes, regions);
    (void)snprintf(workload, sizeof(workload),
                   "memory,fill=0,wait=1,touch=line,base=%" PRIu64 ",size=%" PRIu64 ",page=%" PRIu64
                   ",stride=%" PRIu64 ",overlap=%d,pattern=%s",
                   gpa_of(regions, run->start_offset), span_bytes, page_bytes,
                   options->stride_bytes, options->overlap,
                   options->random ? "random" : "sequential");

    int result = machine_reserve(run->machine, false, err);
    if (!result)
        result = machine_boot(run->machine, &boot, err);
    if (!result)
        result = machine_start(run->machine, false, err);
    return result ? result : guest_console_ask(&run->console, run->machine, 0, "ready", err);
}

static int make_range_absent(struct run *run, struct vmm_error *err)
{
    struct guest_memory *memory = run->machine->memory;
    uint64_t first = run->start_offset / memory->layout.page_bytes;
    uint64_t count = align_up(stress_span_bytes(run->options) / memory->layout.page_bytes,
                              memory->layout.unit_pages);

    if (run->options->mode == VMM_STRESS_MINOR) {
        uint8_t *alias = pager_alias(memory->pager);
        if (!alias)
            return error_set(err, ENOTSUP, "MINOR faults need shared memory; use -s shmem");
        write_pages(memory, alias + run->start_offset, first, count);
        run->source.prefilled = true;
    }

    uint64_t *absent = bitmap_new(memory->layout.pages);
    if (!absent)
        return error_no_memory(err);
    bitmap_set(absent, first, count);
    int result = pager_attach(memory->pager, &run->source, absent, err);
    free(absent);
    return result;
}

static void read_counters(struct run *run, struct counters *counters, struct histogram *latency_ns)
{
    const struct vm *vm = run->machine->vm;
    struct rusage usage = {0};

    getrusage(RUSAGE_SELF, &usage);
    *counters = (struct counters){.context_switches = (uint64_t)(usage.ru_nvcsw + usage.ru_nivcsw)};
    pager_get_stats(run->machine->memory->pager, &counters->pager, latency_ns);
    for (unsigned i = 0; i < vm->vcpu_count; i++)
        counters->fault_exits += vm->vcpus[i].exits[EXIT_MEMORY_FAULT];
}

static int measure(struct run *run, struct vmm_stress_result *out, struct vmm_error *err)
{
    const struct vmm_stress *options = run->options;
    struct guest_console *console = &run->console;
    struct counters before;
    struct counters after;

    read_counters(run, &before, NULL);
    int result = guest_console_ask(console, run->machine, 'p', "pass", err);
    if (result)
        return result;
    read_counters(run, &after, &run->latency_ns);

    *out = (struct vmm_stress_result){
        .size = sizeof(*out),
        .vcpus = options->vcpus,
        .queues = options->queues,
        .readers = options->readers,
        .page_bytes = host_page_bytes(),
        .pages = guest_console_value(console, "pages") / (options->overlap ? options->vcpus : 1),
        .elapsed_ns = guest_console_value(console, "us") * NS_PER_US,
        .installed_pages = after.pager.installed_pages - before.pager.installed_pages,
        .faults = after.pager.faults - before.pager.faults,
        .handovers = after.pager.handovers - before.pager.handovers,
        .context_switches = after.context_switches - before.context_switches,
        /* Each exit also costs a KVM_RUN and the call that collects its signal. */
        .system_calls = after.pager.system_calls - before.pager.system_calls +
                        2 * (after.fault_exits - before.fault_exits),
        .fault_p50_ns = histogram_percentile(&run->latency_ns, 50),
        .fault_p99_ns = histogram_percentile(&run->latency_ns, 99),
    };

    result = guest_console_ask(console, run->machine, 's', "stats", err);
    if (result)
        return result;
    out->stall_p50_ns = guest_console_value(console, "p50_ns");
    out->stall_p99_ns = guest_console_value(console, "p99_ns");

    /* The pass checked one line of each page it touched. Now check every byte. */
    atomic_store(&run->delay_us, 0);
    atomic_store(&run->source.block_pages, run->machine->memory->layout.huge_pages);
    result = guest_console_ask(console, run->machine, 'v', "verify", err);
    out->bad_pages = guest_console_value(console, "bad");
    return result;
}

int stress_paging(const struct vmm_stress *options, struct vmm_stress_result *result,
                  struct vmm_error *err)
{
    struct run *run = calloc(1, sizeof(*run));

    if (!run)
        return error_no_memory(err);
    run->options = options;
    run->source.fetch = fetch_pattern;
    run->delay_us = options->delay_us;

    int status = guest_console_open(&run->console, err);
    if (!status)
        status = create_machine(run, err);
    if (!status)
        status = boot_guest(run, err);
    if (!status)
        status = make_range_absent(run, err);
    if (!status)
        status = measure(run, result, err);

    if (run->machine)
        machine_destroy(run->machine);
    guest_console_close(&run->console);
    free(run);
    return status;
}
