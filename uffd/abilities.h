/*
 * What each kind of guest memory can do. The table in abilities.c is the only place that knows: it
 * chooses a VM's backing, words every refusal, and is what vmm doctor and the manual show.
 */
#pragma once

#include "uffd/kernel.h"

/* In order of preference. */
enum pager_backing {
    PAGER_ANON_THP,
    PAGER_ANON,
    PAGER_ANON_WATCHED,
    PAGER_ANON_ASIDE,
    PAGER_MEMFD,
    PAGER_HUGETLB,
    PAGER_FILE,
    PAGER_FILE_WATCHED,
    PAGER_OUTSIDE,
    PAGER_OUTSIDE_MEMFD,
    PAGER_OUTSIDE_HUGETLB,
    PAGER_BACKINGS,
};

/* A refusal blames the backing that has the highest of those that were asked for. */
enum ability {
    CAN_FETCH = 1 << 0,    /* pager_attach() */
    CAN_EXIT = 1 << 1,     /* pager_config.exits */
    CAN_PREFILL = 1 << 2,  /* page_source.prefilled */
    CAN_CAPTURE = 1 << 3,  /* pager_capture_begin() */
    CAN_WATCH = 1 << 4,    /* pager_watch_start() */
    CAN_EVICT = 1 << 5,    /* pager_use_store() */
    CAN_LIMIT = 1 << 6,    /* a memory cgroup counts it, and the kernel can age it */
    CAN_MAP = 1 << 7,      /* pager_map_file(), which a backing with this must be given */
    CAN_DELEGATE = 1 << 8, /* the same for pager_delegate() */
};
#define ABILITIES 9

struct backing_kind {
    const char *name;
    enum vmm_backend backend;
    unsigned abilities;
    const char *remedy; /* how a user gets another */
    const struct backing *ops;
};

extern const struct backing_kind backing_kinds[PAGER_BACKINGS];

/* See pager_share(). */
bool backing_is_shareable(enum pager_backing backing);

/* What completes "it can...". */
const char *ability_verb(enum ability ability);

/* -ENOTSUP reads "CAUSE; REMEDY". With a NULL `host`, any kernel is taken to be enough. */
int backing_check(enum pager_backing backing, unsigned needs, const struct pager_features *host,
                  struct vmm_error *err);

/* The first backing of a backend that passes that check. */
int backing_choose(enum vmm_backend backend, unsigned needs, const struct pager_features *host,
                   enum pager_backing *backing, struct vmm_error *err);
