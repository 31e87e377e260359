#include "vmm/cli/command.h"
#include "vmm/cli/stress_report.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define SWEEP_BYTES_PER_VCPU (64 * MEBIBYTE)
#define JSON_DIGITS          9
#define NOT_GIVEN            (-1)

struct stress_options {
    struct vmm_stress stress;
    struct cpu_list pins;
    int mode, backing, faults, pattern, prefetch, method; /* positions among the flags' choices */
    unsigned delay_us;
    bool single, sweep, json;
    const char *plot;
};

struct results {
    struct stress_run runs[STRESS_MAX_RUNS];
    size_t count;
};

static FLAG_PARSER(set_bytes)
{
    if (vmm_parse_size(text, 1, field, err))
        return err->code;
    return *(uint64_t *)field ? 0 : fail(err, -EINVAL, "give at least one page");
}

static FLAG_PARSER(set_vcpus)
{
    if (flag_count(flag, text, field, err) || *(unsigned *)field > VMM_MAX_CPUS)
        return fail(err, -EINVAL, "there can be 1 to %d vCPUs, not '%s'", VMM_MAX_CPUS, text);
    return 0;
}

#define AT(member) offsetof(struct stress_options, member)

static const struct flag flags[] = {
    {"vcpus", "N", set_vcpus, AT(stress.vcpus), "vCPUs (default 1)", 'v'},
    {"bytes", "SIZE", set_bytes, AT(stress.bytes_per_vcpu), "memory for each vCPU (default 1G)",
     'b'},
    {"uffd-mode", "MISSING|MINOR", flag_choice, AT(mode), "the kind of fault; turns prefetch off",
     'u'},
    {"backing", "anonymous|anonymous_thp|shmem|anonymous_hugetlb|shared_hugetlb", flag_choice,
     AT(backing), "the kind of memory", 's'},
    {"single-uffd", NULL, flag_set, AT(single), "the same as --faults single", 'a'},
    {"readers", "N", flag_count, AT(stress.readers), "handler threads for each userfaultfd", 'r'},
    {"delay", "USEC", flag_number, AT(delay_us), "sleep this long in every fetch", 'd'},
    {"overlap", NULL, flag_set, AT(stress.overlap), "all vCPUs touch the same memory; implies -a",
     'o'},
    {"pin", "CPU,...", flag_cpus, AT(pins), "pin each vCPU, and its queue's handlers", 'c'},
    {"faults", "per-vcpu|exit|single", flag_choice, AT(faults), "who serves the faults", 0},
    {"queues", "N", flag_count, AT(stress.queues), "userfaultfds (default: by --faults)", 0},
    {"pattern", "sequential|random", flag_choice, AT(pattern), "the order of the touches", 0},
    {"stride", "SIZE", set_bytes, AT(stress.stride_bytes), "touch one page in every SIZE bytes", 0},
    {"prefetch", "off|auto", flag_choice, AT(prefetch), "fetch more than the faulting page", 0},
    {"sweep", NULL, flag_set, AT(sweep), "run every arrangement, with 1 up to -v vCPUs", 0},
    {"aging", NULL, flag_set, AT(stress.aging), "measure the guest while its memory is aged", 0},
    {"method", "pages|kernel", flag_choice, AT(method), "how to age (default: each that works)", 0},
    {"duration", "DURATION", flag_duration, AT(stress.duration_ms),
     "of each half of an aging run (default 2s)", 0},
    {"period", "DURATION", flag_duration, AT(stress.aging_period_ms),
     "between aging passes (default 1ms)", 0},
    {"json", NULL, flag_set, AT(json), "print one JSON object", 0},
    {"plot", "FILE.svg", flag_text, AT(plot), "also draw the rates", 0},
    {0},
};

static bool is_table(const struct stress_options *options)
{
    return options->sweep || options->stress.aging;
}

static void prepare_table(struct stress_options *options)
{
    struct vmm_stress *stress = &options->stress;
    long host_cpus = sysconf(_SC_NPROCESSORS_ONLN);

    if (options->single || options->faults != NOT_GIVEN || stress->queues || stress->readers)
        usage_error(&stress_command,
                    "%s takes no arrangement; leave out -a, -r, --faults and --queues",
                    stress->aging ? "--aging" : "--sweep");
    if (!stress->vcpus)
        stress->vcpus = host_cpus < VMM_MAX_CPUS ? (unsigned)host_cpus : VMM_MAX_CPUS;
    if (!stress->bytes_per_vcpu)
        stress->bytes_per_vcpu = SWEEP_BYTES_PER_VCPU;
}

/* Turns the flags into the library's options. */
static void prepare(struct stress_options *options)
{
    struct vmm_stress *stress = &options->stress;

    if (options->single && options->faults != NOT_GIVEN && options->faults != VMM_FAULTS_SINGLE)
        usage_error(&stress_command, "-a means --faults single; give only one of them");
    if (options->faults != NOT_GIVEN)
        stress->faults = (enum vmm_faults)options->faults;
    else if (options->single || (stress->overlap && !stress->queues))
        stress->faults = VMM_FAULTS_SINGLE;
    if (is_table(options))
        prepare_table(options);
    if (options->method != NOT_GIVEN && !stress->aging)
        usage_error(&stress_command, "--method needs --aging");

    stress->mode = options->mode == VMM_STRESS_MINOR ? VMM_STRESS_MINOR : VMM_STRESS_MISSING;
    stress->backing = options->backing < VMM_STRESS_HUGETLB
                          ? (enum vmm_stress_backing)options->backing
                          : VMM_STRESS_HUGETLB;
    stress->no_prefetch = options->prefetch == NOT_GIVEN
                              ? options->mode != NOT_GIVEN || options->sweep
                              : !options->prefetch;
    stress->random = options->pattern;
    stress->delay_us = options->delay_us;
    stress->pin_cpus = options->pins.cpus;
    stress->pin_count = options->pins.count;
}

/* Hundreds of vCPUs and queues take more descriptors than the usual soft limit. */
static void allow_many_descriptors(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit))
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static enum arrangement arrangement_of(const struct vmm_stress *stress)
{
    if (stress->faults == VMM_FAULTS_EXIT)
        return ARRANGEMENT_EXIT;
    if (stress->faults == VMM_FAULTS_SINGLE)
        return stress->readers > 1 ? ARRANGEMENT_READERS : ARRANGEMENT_SINGLE;
    return stress->queues ? ARRANGEMENT_QUEUES : ARRANGEMENT_PER_VCPU;
}

static int measure(const struct vmm_stress *stress, enum arrangement arrangement,
                   struct results *results, struct vmm_error *err)
{
    struct stress_run *run = &results->runs[results->count];

    *run = (struct stress_run){
        .arrangement = arrangement,
        .prefetch = !stress->no_prefetch,
        .aging = stress->aging,
        .method = stress->kernel_aging ? METHOD_KERNEL : METHOD_PAGES,
        .result.size = sizeof(run->result),
    };
    if (vmm_stress(stress, &run->result, err))
        return err->code;
    results->count++;
    return 0;
}

static int sweep_one(const struct stress_options *options, enum arrangement arrangement,
                     struct results *results, struct vmm_error *err)
{
    unsigned most = options->stress.vcpus;

    for (unsigned n = 1;; n = 2 * n < most ? 2 * n : most) {
        struct vmm_stress stress = options->stress;

        stress.vcpus = arrangement == ARRANGEMENT_QUEUES ? most : n;
        stress.queues = arrangement <= ARRANGEMENT_READERS ? 1 : n;
        stress.readers = arrangement == ARRANGEMENT_READERS ? n : 1;
        stress.faults = arrangement == ARRANGEMENT_EXIT ? VMM_FAULTS_EXIT : VMM_FAULTS_PER_VCPU;
        if (measure(&stress, arrangement, results, err))
            return err->code;
        if (!options->json && results->count == 1)
            stress_print_heading(results->runs);
        if (!options->json)
            stress_print_row(&results->runs[results->count - 1]);
        if (n == most)
            return 0;
    }
}

static int sweep(const struct stress_options *options, struct results *results,
                 struct vmm_error *err)
{
    for (enum arrangement arrangement = 0; arrangement < ARRANGEMENTS; arrangement++) {
        int result = sweep_one(options, arrangement, results, err);

        if (result == -ENOTSUP && arrangement == ARRANGEMENT_EXIT)
            fprintf(stderr, "vmm: leaving out exits: %s\n", err->message);
        else if (result)
            return result;
    }
    return 0;
}

static int sweep_aging(struct stress_options *options, struct results *results,
                       struct vmm_error *err)
{
    for (int method = 0; method < METHODS; method++) {
        if (options->method != NOT_GIVEN && options->method != method)
            continue;
        options->stress.kernel_aging = method == METHOD_KERNEL;

        int result = sweep_one(options, ARRANGEMENT_PER_VCPU, results, err);
        bool unavailable = result == -ENOTSUP || result == -EACCES || result == -EPERM;
        bool last_hope = options->method != NOT_GIVEN || (method == METHODS - 1 && !results->count);

        if (result && (!unavailable || last_hope))
            return result;
        if (result)
            fprintf(stderr, "vmm: leaving out aging %s: %s\n",
                    method == METHOD_KERNEL ? "by the kernel" : "page by page", err->message);
    }
    return 0;
}

/* A table's object is its last run, with all the runs added. */
static void print_json(const struct results *results, bool table)
{
    json_t *object = stress_to_json(&results->runs[results->count - 1]);

    if (table) {
        json_t *runs = json_array();

        for (size_t i = 0; i < results->count; i++)
            json_array_append_new(runs, stress_to_json(&results->runs[i]));
        json_object_set_new(object, "runs", runs);
    }
    json_dumpf(object, stdout, JSON_REAL_PRECISION(JSON_DIGITS));
    putchar('\n');
    json_decref(object);
}

/* Before the runs, which may take minutes, and without touching an earlier plot. */
static int check_plot_path(const char *path, struct vmm_error *err)
{
    char folder[PATH_MAX];

    snprintf(folder, sizeof(folder), "%s", path);
    if (access(path, W_OK) && (errno != ENOENT || access(dirname(folder), W_OK)))
        return fail_errno(err, "cannot write the plot %s", path);
    return 0;
}

static int write_plot(const char *path, const struct results *results, struct vmm_error *err)
{
    FILE *file = fopen(path, "we");

    if (file) {
        stress_plot(results->runs, results->count, file);

        bool failed = ferror(file);

        if (!fclose(file) && !failed)
            return 0;
    }
    return fail_errno(err, "cannot write the plot %s", path);
}

static int check_pages(const struct results *results, struct vmm_error *err)
{
    uint64_t bad_pages = 0;

    for (size_t i = 0; i < results->count; i++)
        bad_pages += results->runs[i].result.bad_pages;
    if (bad_pages)
        return fail(err, -EIO,
                    "the guest found %" PRIu64 " bad pages; report this fault of the pager or the "
                    "kernel, with the command line",
                    bad_pages);
    return 0;
}

static int run(int argc, char **argv)
{
    struct stress_options options = {
        .stress.size = sizeof(options.stress),
        .mode = NOT_GIVEN,
        .faults = NOT_GIVEN,
        .prefetch = NOT_GIVEN,
        .method = NOT_GIVEN,
    };
    struct results results = {0};
    struct vmm_error err;

    parse_arguments(&stress_command, argc, argv, &options);
    prepare(&options);
    allow_many_descriptors();
    if (options.plot && check_plot_path(options.plot, &err))
        return report_error(&err);

    int result;

    if (options.stress.aging)
        result = sweep_aging(&options, &results, &err);
    else if (options.sweep)
        result = sweep(&options, &results, &err);
    else
        result = measure(&options.stress, arrangement_of(&options.stress), &results, &err);
    if (result == -EINVAL)
        usage_error(&stress_command, "%s", err.message);
    if (result)
        return report_error(&err);
    if (options.json)
        print_json(&results, is_table(&options));
    else if (!is_table(&options))
        stress_print_summary(&results.runs[0]);
    if ((options.plot && write_plot(options.plot, &results, &err)) || check_pages(&results, &err))
        return report_error(&err);
    return EXIT_SUCCESS;
}

const struct command stress_command = {
    .name = "stress",
    .usage = "[OPTIONS]",
    .summary = "Measure the pager with real vCPUs",
    .details = "Each vCPU touches every page of its absent memory once, and then checks it all.\n"
               "The short options are those of the kernel's demand_paging_test.",
    .flags = flags,
    .run = run,
};
