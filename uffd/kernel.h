/* The userfaultfd calls. Any thread. */
#pragma once

#include "vmm/base/compat.h"
#include "vmm/base/error.h"

struct pager_features {
    bool minor, write_protect, poison, move, rwp, collapse;
};

/*
 * What the kernel offers, found by trying. Fails, with the remedy, if userfaultfd is not allowed.
 */
int pager_probe(int device_fd, struct pager_features *features, struct vmm_error *err);

/* Returns a blocking descriptor unless `flags` has O_NONBLOCK. `offered` may be NULL. */
int uffd_open(int device_fd, int flags, uint64_t features, uint64_t *offered,
              struct vmm_error *err);

/* A `mode` of 0 unregisters. */
int uffd_register(int fd, const void *start, size_t bytes, unsigned mode);

enum uffd_fill {
    FILL_COPY,
    FILL_MOVE,
    FILL_ZERO,
    FILL_CONTINUE,
    FILL_POISON
};

/* One call, which wakes what it fills. Returns the bytes done, if there were any. */
int64_t uffd_fill(int fd, enum uffd_fill how, const void *to, const void *from, size_t bytes);

/* Lifting the protection wakes the range. */
int uffd_protect(int fd, const void *start, size_t bytes, bool protect);
int uffd_protect_reads(int fd, const void *start, size_t bytes, bool protect);

/* Whether the kernel lifts read-write protection by itself, with no message. */
int uffd_set_async(int fd, bool async);

void uffd_wake(int fd, const void *start, size_t bytes);
