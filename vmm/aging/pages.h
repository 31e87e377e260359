/* Aging page by page through the pager, with eviction to the cold store. It needs no KVM. */
#pragma once

#include "vmm/aging/method.h"
#include "vmm/core/memory.h"

struct cold_store_settings {
    int fd; /* stays the caller's; -1 opens one in the default folder when it is first needed */
    uint64_t limit_bytes;
};

/* Keeps memory->heat. Destroy the method after the memory. */
int page_aging_create(struct guest_memory *memory, const struct aging_settings *settings,
                      const struct cold_store_settings *store, struct aging_method **method,
                      struct vmm_error *err);

/* Gives the pager the cold store, which otherwise happens at the first eviction. */
int page_aging_open_store(struct aging_method *method, struct vmm_error *err);

/* As vmm_get_heat(), from any thread. Before the first pass all resident memory counts as hot. */
void page_aging_heat(struct guest_memory *memory, struct vmm_heat_cell *cells, size_t count);

/* The method's `reclaim` for a running guest: however often it is called, the guest gets on. */
int page_aging_reclaim_sparingly(struct aging_method *method, uint64_t bytes,
                                 uint64_t *reclaimed_bytes, struct vmm_error *err);
