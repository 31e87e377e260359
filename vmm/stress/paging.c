/*
 * The guest boots with all its memory present and halts. Only then is the measured range made
 * absent, so the window holds neither boot nor set-up, and the guest's code and page tables stay
 * resident, which is what makes exit mode safe on any host.
 */
#include "vmm/stress/stress.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#include "guest/workload/pattern.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/core/vcpu.h"
#include "vmm/stress/guest.h"

struct run {
    struct stress_guest guest;
    struct page_source source;
    _Atomic uint64_t delay_us;
    struct histogram latency_ns;
};

struct counters {
    struct pager_stats pager;
    uint64_t context_switches;
    uint64_t fault_exits;
};

static void write_pages(const struct guest_memory *memory, uint8_t *data, uint64_t first,
                        uint64_t count)
{
    size_t page_bytes = memory->layout.page_bytes;

    for (uint64_t i = 0; i < count; i++) {
        uint64_t gpa = stress_gpa_of(memory->regions, (first + i) * page_bytes);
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
        write_pages(machine_memory(run->guest.machine), fetch->data, fetch->first, fetch->count);
    return 0;
}

static int make_range_absent(struct run *run, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(run->guest.machine);
    uint64_t first = run->guest.start_offset / memory->layout.page_bytes;
    uint64_t count = align_up(stress_span_bytes(run->guest.options) / memory->layout.page_bytes,
                              memory->layout.unit_pages);

    if (run->guest.options->mode == VMM_STRESS_MINOR) {
        write_pages(memory, pager_alias(memory->pager) + run->guest.start_offset, first, count);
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
    struct rusage usage = {0};

    getrusage(RUSAGE_SELF, &usage);
    *counters = (struct counters){.context_switches = (uint64_t)(usage.ru_nvcsw + usage.ru_nivcsw)};
    pager_get_stats(machine_memory(run->guest.machine)->pager, &counters->pager, latency_ns);
    for (unsigned i = 0; i < run->guest.options->vcpus; i++)
        counters->fault_exits += machine_vcpu(run->guest.machine, i)->exits[EXIT_MEMORY_FAULT];
}

static int measure(struct run *run, struct vmm_stress_result *out, struct vmm_error *err)
{
    const struct vmm_stress *options = run->guest.options;
    struct stress_guest *guest = &run->guest;
    struct counters before;
    struct counters after;

    read_counters(run, &before, NULL);
    int result = stress_guest_ask(guest, 'p', "pass", err);
    if (result)
        return result;
    read_counters(run, &after, &run->latency_ns);

    *out = (struct vmm_stress_result){
        .pages = stress_guest_value(guest, "pages") / (options->overlap ? options->vcpus : 1),
        .elapsed_ns = stress_guest_value(guest, "us") * NS_PER_US,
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

    result = stress_guest_ask(guest, 's', "stats", err);
    if (result)
        return result;
    out->stall_p50_ns = stress_guest_value(guest, "p50_ns");
    out->stall_p99_ns = stress_guest_value(guest, "p99_ns");

    /* The pass checked one line of each page it touched. Now check every byte. */
    atomic_store(&run->delay_us, 0);
    atomic_store(&run->source.block_pages, machine_memory(run->guest.machine)->layout.huge_pages);
    return stress_guest_finish(guest, out, err);
}

int stress_paging(const struct vmm_stress *options, struct vmm_stress_result *result,
                  struct vmm_error *err)
{
    struct run *run = calloc(1, sizeof(*run));

    if (!run)
        return error_no_memory(err);
    run->source.fetch = fetch_pattern;
    run->delay_us = options->delay_us;

    int status = stress_guest_create(&run->guest, options, err);
    if (!status)
        status = stress_guest_boot(&run->guest, false, err);
    if (!status)
        status = make_range_absent(run, err);
    if (!status)
        status = measure(run, result, err);

    stress_guest_destroy(&run->guest);
    free(run);
    return status;
}
