/*
 * The thread that follows a lazy restore: it fetches the pages that the record names, adds
 * those that the guest still had to wait for, and then has the pager load the rest.
 * None of its failures harms the guest.
 */
#pragma once

#include "vmm/snapshot/lazy.h"

struct prefetcher;

/* The most that restores put in a record, so that an idle clone stays small. */
uint64_t prefetch_limit_pages(const struct pager_layout *layout);

/* NULL if it cannot start. */
struct prefetcher *prefetcher_start(struct machine *machine, struct lazy_source *lazy);

/* Stores what has been learnt so far. Call it before the pager is destroyed. NULL is allowed. */
void prefetcher_stop(struct prefetcher *prefetcher);
