/* Gathers all that a host's CPU lacks, so that one refusal can name it. One thread at a time. */
#pragma once

#include "vmm/base/log.h"

/* Starts zeroed, apart from `log`. */
struct shortfall {
    const struct log *log; /* gets the names for which an error has no room */
    unsigned unlisted;
    char listed[340];
    char overflow[800];
};

void shortfall_add(struct shortfall *shortfall, const char *format, ...) PRINTF_LIKE(2);

/* Returns 0 if nothing was added, or else fails with "LEAD: NAME, NAME; REMEDY". */
int shortfall_refuse(struct shortfall *shortfall, const char *lead, const char *remedy,
                     struct vmm_error *err);

/* shortfall_refuse() for a VM that comes from another host. */
int shortfall_refuse_vm(struct shortfall *shortfall, struct vmm_error *err);
