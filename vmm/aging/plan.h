/* What a VM's options mean for aging: its period, its window, and whether it evicts. */
#pragma once

#include "vmm/aging/method.h"

static inline bool plan_by_need(const struct vmm_config *config)
{
    return config->flags & VMM_CONFIG_RECLAIM_AUTO;
}

static inline bool plan_evicts(const struct vmm_config *config)
{
    return config->reclaim_after_ms || plan_by_need(config);
}

/* Sets the times, or says what cannot work. */
int plan_aging(const struct vmm_config *config, struct aging_settings *settings,
               struct vmm_error *err);

/* Completes them, where they depend on the size of memory. */
void plan_for_size(struct aging_settings *settings, uint64_t memory_bytes);
