#include "uffd/backing.h"

#define OWN   (CAN_FETCH | CAN_EXIT | CAN_CAPTURE)
#define SMALL (CAN_EVICT | CAN_LIMIT)

#define UNSET  "leave the memory backend unset"
#define COPY   "load the snapshot lazily or eagerly"
#define INSIDE "let the monitor load the snapshot"

const struct backing_kind backing_kinds[PAGER_BACKINGS] = {
    {"anonymous memory", VMM_BACKEND_ANON, OWN | SMALL, UNSET, &backing_huge},
    {"anonymous memory in small pages", VMM_BACKEND_ANON, OWN | SMALL, UNSET, &backing_small},
    {"aged anonymous memory", VMM_BACKEND_ANON, OWN | SMALL | CAN_WATCH, UNSET, &backing_rwp},
    {"aged anonymous memory without RWP", VMM_BACKEND_ANON, OWN | SMALL | CAN_WATCH, UNSET,
     &backing_aside},
    {"memfd memory", VMM_BACKEND_MEMFD, OWN | SMALL | CAN_WATCH | CAN_PREFILL, UNSET,
     &backing_memfd},
    {"hugetlb memory", VMM_BACKEND_HUGETLB, OWN | CAN_PREFILL, UNSET, &backing_hugetlb},
    {"a mapped file", VMM_BACKEND_ANON, CAN_MAP | CAN_LIMIT, COPY, &backing_file},
    {"an aged mapped file", VMM_BACKEND_ANON, CAN_MAP | CAN_CAPTURE | CAN_WATCH | SMALL, COPY,
     &backing_trapped},
    {"an outside handler's memory", VMM_BACKEND_ANON, CAN_DELEGATE | CAN_LIMIT, INSIDE,
     &backing_outside},
    {"an outside handler's memfd", VMM_BACKEND_MEMFD, CAN_DELEGATE | CAN_LIMIT, INSIDE,
     &backing_outside_shared},
    {"an outside handler's hugetlb memory", VMM_BACKEND_HUGETLB, CAN_DELEGATE, INSIDE,
     &backing_outside_shared},
};

bool backing_is_shareable(enum pager_backing backing)
{
    return backing_kinds[backing].ops->shareable;
}

const char *ability_verb(enum ability ability)
{
    static const char *const verbs[ABILITIES] = {
        "take pages on demand",
        "use exit mode",
        "take MINOR faults",
        "be saved live",
        "be aged page by page",
        "be evicted",
        "be limited or aged by the kernel",
        "be a mapped snapshot",
        "be served from outside",
    };

    return verbs[__builtin_ctz(ability)];
}

static const char *host_lacks(const struct backing *ops, unsigned needs,
                              const struct pager_features *host)
{
    if (needs & CAN_EXIT && !host->poison)
        return "exit mode needs userfaultfd's poison markers; use Linux 6.6 or later, or --faults "
               "per-vcpu";
    if (needs & CAN_PREFILL && !host->minor)
        return "this kernel's userfaultfd has no MINOR faults; use Linux 5.14 or later";
    if (needs & (CAN_CAPTURE | CAN_WATCH | CAN_EVICT) && !host->write_protect)
        return "this kernel's userfaultfd has no write protection; use Linux 5.19 or later on "
               "x86-64, or 6.10 or later on arm64";
    if ((ops->uffd_features & UFFD_FEATURE_RWP && !host->rwp) || (ops->disarm && !host->move))
        return "this kernel cannot age anonymous memory page by page; " UNSET ", or choose memfd";
    return NULL;
}

int backing_check(enum pager_backing backing, unsigned needs, const struct pager_features *host,
                  struct vmm_error *err)
{
    const struct backing_kind *kind = &backing_kinds[backing];
    const char *lack = host ? host_lacks(kind->ops, needs, host) : NULL;

    if (needs & ~kind->abilities)
        return error_set(err, ENOTSUP, "%s cannot %s; %s", kind->name,
                         ability_verb(needs & ~kind->abilities), kind->remedy);
    return lack ? error_set(err, ENOTSUP, "%s", lack) : 0;
}

int backing_choose(enum vmm_backend backend, unsigned needs, const struct pager_features *host,
                   enum pager_backing *backing, struct vmm_error *err)
{
    enum pager_backing nearest = PAGER_BACKINGS;

    for (enum pager_backing i = 0; i < PAGER_BACKINGS; i++) {
        const struct backing_kind *kind = &backing_kinds[i];

        if ((backend ? kind->backend != backend : kind->backend == VMM_BACKEND_HUGETLB) ||
            kind->abilities & (CAN_MAP | CAN_DELEGATE) & ~needs)
            continue;
        if (!backing_check(i, needs, host, NULL)) {
            *backing = i;
            return 0;
        }
        if (nearest == PAGER_BACKINGS ||
            (kind->abilities & needs) > (backing_kinds[nearest].abilities & needs))
            nearest = i;
    }
    return backing_check(nearest, needs, host, err);
}
