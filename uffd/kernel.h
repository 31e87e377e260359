/* The userfaultfd calls, and the parts of their interface that older headers lack. Any thread. */
#pragma once

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>

#include "uffd/pager.h"

#ifndef UFFD_FEATURE_POISON
#define UFFD_FEATURE_POISON (1 << 14)
struct uffdio_poison {
    struct uffdio_range range;
    __u64 mode;
    __s64 updated;
};
#define UFFDIO_POISON _IOWR(UFFDIO, 0x08, struct uffdio_poison)
#endif

#ifndef UFFD_FEATURE_MOVE
#define UFFD_FEATURE_MOVE (1 << 16)
struct uffdio_move {
    __u64 dst, src, len, mode;
    __s64 move;
};
#define UFFDIO_MOVE _IOWR(UFFDIO, 0x05, struct uffdio_move)
#endif

#ifndef UFFD_FEATURE_RWP
#define UFFD_FEATURE_RWP          (1 << 17)
#define UFFD_FEATURE_RWP_ASYNC    (1 << 18)
#define UFFD_PAGEFAULT_FLAG_RWP   (1 << 3)
#define UFFDIO_REGISTER_MODE_RWP  ((__u64)1 << 3)
#define UFFDIO_RWPROTECT_MODE_RWP ((__u64)1 << 0)
struct uffdio_rwprotect {
    struct uffdio_range range;
    __u64 mode;
};
struct uffdio_set_mode {
    __u64 enable, disable;
};
#define UFFDIO_RWPROTECT _IOWR(UFFDIO, 0x09, struct uffdio_rwprotect)
#define UFFDIO_SET_MODE  _IOW(UFFDIO, 0x0a, struct uffdio_set_mode)
#endif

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
