/* The results of `vmm stress`, as text, JSON and a plot. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "libvmm.h"

enum arrangement {
    ARRANGEMENT_SINGLE,
    ARRANGEMENT_READERS,
    ARRANGEMENT_PER_VCPU,
    ARRANGEMENT_EXIT,
    ARRANGEMENT_QUEUES, /* any other number of userfaultfds */
    ARRANGEMENTS,
};

enum aging_method {
    METHOD_PAGES,
    METHOD_KERNEL,
    METHODS,
};

/* Five arrangements, doubling from 1 to VMM_MAX_CPUS. */
#define STRESS_MAX_RUNS (ARRANGEMENTS * 9)

struct stress_run {
    enum arrangement arrangement;
    bool prefetch, aging;
    enum aging_method method;
    struct vmm_stress_result result;
};

void stress_print_summary(const struct stress_run *run);
void stress_print_heading(const struct stress_run *first);
void stress_print_row(const struct stress_run *run);
json_t *stress_to_json(const struct stress_run *run);
void stress_plot(const struct stress_run *runs, size_t count, FILE *file);
