#include "vmm/cli/stress_report.h"

#include <inttypes.h>

#include "vmm/cli/plot.h"

static const char *const names[ARRANGEMENTS] = {"single", "readers", "per-vcpu", "exit", "queues"};
static const char *const methods[METHODS] = {"pages", "kernel"};

static double ratio(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

static double microseconds(uint64_t ns)
{
    return ratio(ns, 1000);
}

static double seconds(const struct vmm_stress_result *result)
{
    return ratio(result->elapsed_ns, 1000000000);
}

static double rate(const struct vmm_stress_result *result)
{
    return ratio(result->pages, result->elapsed_ns) * 1e9;
}

static double percent_of_baseline(const struct vmm_stress_result *result)
{
    return rate(result) * ratio(100, result->baseline_pages_per_sec);
}

static double pass_ms(const struct vmm_stress_result *result)
{
    return ratio(result->aging_pass_ns, 1000000);
}

struct figure {
    char text[24];
};

static struct figure traced(int64_t value, int64_t unit)
{
    struct figure figure = {"-"};

    if (value >= 0)
        snprintf(figure.text, sizeof(figure.text), "%" PRId64, value / unit);
    return figure;
}

static json_t *traced_json(int64_t value)
{
    return value < 0 ? json_null() : json_integer(value);
}

void stress_print_summary(const struct stress_run *run)
{
    const struct vmm_stress_result *r = &run->result;

    printf("Arrangement  %s (vCPUs %u, queues %u, readers %u), prefetch %s\n",
           names[run->arrangement], r->vcpus, r->queues, r->readers,
           run->prefetch ? "auto" : "off");
    printf("Pages        %" PRIu64 " touched, %" PRIu64 " installed, %" PRIu64 " bad, in %.3f s\n",
           r->pages, r->installed_pages, r->bad_pages, seconds(r));
    printf("Rate         %.0f pages/s, %.0f for each vCPU\n", rate(r), rate(r) / r->vcpus);
    printf("Faults       %" PRIu64 ", of which %" PRIu64 " went to another thread\n", r->faults,
           r->handovers);
    printf("Each fault   p50 %.1f us, p99 %.1f us, %.2f context switches, %.2f system calls\n",
           microseconds(r->fault_p50_ns), microseconds(r->fault_p99_ns),
           ratio(r->context_switches, r->faults), ratio(r->system_calls, r->faults));
    printf("Each touch   p50 %.1f us, p99 %.1f us, as the guest sees it\n",
           microseconds(r->stall_p50_ns), microseconds(r->stall_p99_ns));
}

void stress_print_heading(const struct stress_run *first)
{
    if (first->aging) {
        printf("%-6s %5s %29s %16s %17s %23s\n", "", "", "touches/s", "aging passes", "touch, us",
               "KVM's MMU lock");
        printf("%-6s %5s %11s %11s %5s %6s %9s %8s %8s %11s %11s\n", "method", "vCPUs", "alone",
               "aged", "%", "count", "ms each", "p50", "p99", "takes/pass", "waits, us/s");
        return;
    }
    printf("%-11s %5s %6s %20s %15s %17s %17s\n", "", "", "", "pages/s", "fault, us", "touch, us",
           "per fault");
    printf("%-11s %5s %6s %10s %9s %7s %7s %8s %8s %8s %8s\n", "arrangement", "vCPUs", "queues",
           "per vCPU", "total", "p50", "p99", "p50", "p99", "switches", "syscalls");
}

void stress_print_row(const struct stress_run *run)
{
    const struct vmm_stress_result *r = &run->result;

    if (run->aging)
        printf("%-6s %5u %11" PRIu64 " %11.0f %5.1f %6" PRIu64 " %9.3f %8.2f %8.2f %11s %11s\n",
               methods[run->method], r->vcpus, r->baseline_pages_per_sec, rate(r),
               percent_of_baseline(r), r->aging_passes, pass_ms(r), microseconds(r->stall_p50_ns),
               microseconds(r->stall_p99_ns), traced(r->mmu_lock_takes, 1).text,
               traced(r->mmu_lock_wait_ns, 1000).text);
    else
        printf("%-11s %5u %6u %10.0f %9.0f %7.1f %7.1f %8.1f %8.1f %8.2f %8.2f\n",
               names[run->arrangement], r->vcpus, r->queues, rate(r) / r->vcpus, rate(r),
               microseconds(r->fault_p50_ns), microseconds(r->fault_p99_ns),
               microseconds(r->stall_p50_ns), microseconds(r->stall_p99_ns),
               ratio(r->context_switches, r->faults), ratio(r->system_calls, r->faults));
    fflush(stdout);
}

static json_t *aging_to_json(const struct stress_run *run)
{
    const struct vmm_stress_result *r = &run->result;

    return json_pack("{ss sI sf sI sf so so so}", "method", methods[run->method],
                     "baseline_pages_per_sec", (json_int_t)r->baseline_pages_per_sec,
                     "percent_of_baseline", percent_of_baseline(r), "aging_passes",
                     (json_int_t)r->aging_passes, "aging_pass_ms", pass_ms(r),
                     "mmu_lock_takes_per_pass", traced_json(r->mmu_lock_takes),
                     "mmu_lock_waits_per_sec", traced_json(r->mmu_lock_waits),
                     "mmu_lock_wait_ns_per_sec", traced_json(r->mmu_lock_wait_ns));
}

json_t *stress_to_json(const struct stress_run *run)
{
    const struct vmm_stress_result *r = &run->result;
    const struct {
        const char *key;
        json_t *value;
    } members[] = {
        {"arrangement", json_string(names[run->arrangement])},
        {"vcpus", json_integer(r->vcpus)},
        {"queues", json_integer(r->queues)},
        {"readers", json_integer(r->readers)},
        {"prefetch", json_string(run->prefetch ? "auto" : "off")},
        {"page_bytes", json_integer((json_int_t)r->page_bytes)},
        {"pages", json_integer((json_int_t)r->pages)},
        {"installed_pages", json_integer((json_int_t)r->installed_pages)},
        {"bad_pages", json_integer((json_int_t)r->bad_pages)},
        {"faults", json_integer((json_int_t)r->faults)},
        {"handovers", json_integer((json_int_t)r->handovers)},
        {"seconds", json_real(seconds(r))},
        {"pages_per_sec", json_real(rate(r))},
        {"pages_per_sec_per_vcpu", json_real(rate(r) / r->vcpus)},
        {"fault_p50_us", json_real(microseconds(r->fault_p50_ns))},
        {"fault_p99_us", json_real(microseconds(r->fault_p99_ns))},
        {"stall_p50_us", json_real(microseconds(r->stall_p50_ns))},
        {"stall_p99_us", json_real(microseconds(r->stall_p99_ns))},
        {"context_switches_per_fault", json_real(ratio(r->context_switches, r->faults))},
        {"system_calls_per_fault", json_real(ratio(r->system_calls, r->faults))},
    };
    json_t *object = json_object();

    for (size_t i = 0; i < sizeof(members) / sizeof(members[0]); i++)
        json_object_set_new(object, members[i].key, members[i].value);
    if (run->aging)
        json_object_update_new(object, aging_to_json(run));
    return object;
}

static void plot_aging(const struct stress_run *runs, size_t count, FILE *file)
{
    static const struct plot_panel panels[] = {
        {"Guest's rate, % of that without aging", "vCPUs"},
        {"Microseconds for an aging pass", "vCPUs"},
    };
    static const char *const legend[METHODS] = {"page by page", "the kernel's MGLRU"};
    struct plot_point points[2 * STRESS_MAX_RUNS];
    size_t used = 0;

    for (const struct stress_run *run = runs; run < runs + count; run++) {
        const struct vmm_stress_result *r = &run->result;

        points[used++] = (struct plot_point){0, run->method, r->vcpus, percent_of_baseline(r)};
        points[used++] =
            (struct plot_point){1, run->method, r->vcpus, microseconds(r->aging_pass_ns)};
    }
    plot_write(&(struct plot){"A guest while its memory is aged", panels, 2, legend, METHODS,
                              points, used},
               file);
}

static void plot_paging(const struct stress_run *runs, size_t count, FILE *file)
{
    enum {
        TOTAL,
        EACH,
        BY_QUEUES,
        PANELS
    };
    static const struct plot_panel panels[PANELS] = {
        [TOTAL] = {"Pages a second, in all", "vCPUs"},
        [EACH] = {"Pages a second, for each vCPU", "vCPUs"},
        [BY_QUEUES] = {"Pages a second, with all vCPUs", "userfaultfds"},
    };
    static const char *const legend[ARRANGEMENTS] = {
        "one userfaultfd, one reader", "one userfaultfd, N readers", "a queue for each vCPU",
        "memory-fault exits",          "any number of queues",
    };
    struct plot_point points[2 * STRESS_MAX_RUNS];
    size_t used = 0;

    for (const struct stress_run *run = runs; run < runs + count; run++) {
        const struct vmm_stress_result *r = &run->result;

        if (run->arrangement == ARRANGEMENT_QUEUES) {
            points[used++] = (struct plot_point){BY_QUEUES, run->arrangement, r->queues, rate(r)};
            continue;
        }
        points[used++] = (struct plot_point){TOTAL, run->arrangement, r->vcpus, rate(r)};
        points[used++] = (struct plot_point){EACH, run->arrangement, r->vcpus, rate(r) / r->vcpus};
    }
    plot_write(&(struct plot){runs->prefetch ? "Demand paging, with prefetch"
                                             : "Demand paging, prefetch off",
                              panels, PANELS, legend, ARRANGEMENTS, points, used},
               file);
}

void stress_plot(const struct stress_run *runs, size_t count, FILE *file)
{
    if (runs->aging)
        plot_aging(runs, count, file);
    else
        plot_paging(runs, count, file);
}
