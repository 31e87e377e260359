/* The kernel's multi-generational LRU, through debugfs. One thread at a time may use a handle. */
#pragma once

#include "vmm/aging/cgroup.h"

#define MGLRU_MAX_NODES       64
#define MGLRU_MAX_GENERATIONS 4

/* One cgroup's generations on one NUMA node. */
struct mglru_node {
    unsigned id;
    unsigned generations;
    uint64_t youngest;                     /* its sequence number */
    uint64_t pages[MGLRU_MAX_GENERATIONS]; /* anonymous and shared ones, the youngest first */
};

struct mglru_view {
    uint64_t cgroup_id;
    unsigned node_count;
    struct mglru_node nodes[MGLRU_MAX_NODES];
};

struct mglru;

/* Changes nothing. Fails with what is missing and the remedy. */
int mglru_probe(struct vmm_error *err);

int mglru_open(const struct cgroup *cgroup, struct mglru **mglru, struct vmm_error *err);
void mglru_close(struct mglru *mglru);

int mglru_read(struct mglru *mglru, struct mglru_view *view, struct vmm_error *err);

/* Finds a cgroup in the kernel's listing, which it cuts up. False if it is not there. */
bool mglru_parse(char *listing, const char *cgroup_path, struct mglru_view *view);

/* Moves accessed pages to the youngest generation of `view`, and opens a younger one. */
int mglru_age(struct mglru *mglru, const struct mglru_view *view, struct vmm_error *err);

/* Reclaims all but the `kept` youngest generations of `view`, which must be two or more. */
int mglru_evict(struct mglru *mglru, const struct mglru_view *view, unsigned kept,
                struct vmm_error *err);
