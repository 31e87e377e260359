/* What the ager asks of a way to age memory. Its thread makes all the calls. */
#pragma once

#include "vmm/base/log.h"

/* Written by the method, and read by any thread. */
struct aging_gauges {
    atomic_bool known;
    _Atomic uint64_t working_set_bytes;
    _Atomic uint64_t looked_ns; /* when its oldest part was measured, if before the last pass */
    _Atomic uint64_t cold_store_bytes;
    atomic_bool stopping; /* set by the ager: give up long work */
};

struct aging_settings {
    uint64_t period_ms;
    uint64_t window_ms;        /* the working set is what was used within this time */
    uint64_t reclaim_after_ms; /* 0: only on demand */
    const struct log *log;
    struct aging_gauges *gauges;
    struct need *need;           /* to reclaim by need, or NULL */
    void (*rouse)(void *opaque); /* any thread: has `tend` called now */
    void *opaque;
};

/* -EBUSY from any of these means "not now". Another failure of `age` or `trim` ends aging. */
struct aging_method {
    /* One pass. */
    int (*age)(struct aging_method *method, struct vmm_error *err);
    /* Reclaims what has been idle for long enough. It may stop at the deadline and go on later. */
    int (*trim)(struct aging_method *method, uint64_t deadline_ns, struct vmm_error *err);
    /* As vmm_reclaim(). */
    int (*reclaim)(struct aging_method *method, uint64_t bytes, uint64_t *reclaimed_bytes,
                   struct vmm_error *err);
    void (*destroy)(struct aging_method *method);
    /* With `need`, between passes. Takes the vCPUs' CPU time, and returns when it is next due. */
    uint64_t (*tend)(struct aging_method *method, uint64_t guest_cpu_ns);
};
