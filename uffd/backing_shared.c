/* Memory in a file of its own: a memfd, in small pages or on hugetlb. The alias never faults. */
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/memfd.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "uffd/backing.h"
#include "vmm/base/file.h"

static int adopt(struct mapping *map, bool hugetlb, struct vmm_error *err)
{
    struct statfs system;
    struct stat file;

    map->shared = true;
    map->fd = fcntl(map->config->memory_fd, F_DUPFD_CLOEXEC, 0);
    if (map->fd < 0 || fstat(map->fd, &file) || fstatfs(map->fd, &system))
        return error_errno(err, "cannot take the source's memory");
    if ((uint64_t)file.st_size != map->config->size_bytes ||
        system.f_type != (hugetlb ? HUGETLBFS_MAGIC : TMPFS_MAGIC))
        return error_set(err, EINVAL, "the source's memory has another size or backend");
    return 0;
}

static int create(struct mapping *map, struct vmm_error *err)
{
    bool hugetlb = backing_kinds[map->config->backing].backend == VMM_BACKEND_HUGETLB;
    size_t bytes = map->config->size_bytes, huge_bytes = map->layout.pmd_pages * map->unit_bytes;
    unsigned size_flag = (unsigned)__builtin_ctzll(huge_bytes) << MFD_HUGE_SHIFT;
    struct rlimit limit;

    if (hugetlb)
        map->unit_bytes = huge_bytes;
    /* Going past the limit would raise SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < bytes)
        return error_set(err, EFBIG,
                         "shared guest memory counts as a file, and is larger than the file size "
                         "limit; raise it (ulimit -f)");
    int ret = map->config->memory_fd ? adopt(map, hugetlb, err) : 0;

    if (ret)
        return ret;
    if (!map->shared)
        map->fd = memfd_create("guest", MFD_CLOEXEC | (hugetlb ? MFD_HUGETLB | size_flag : 0));
    if (map->fd >= 0 && (map->shared || !ftruncate(map->fd, (off_t)bytes)) &&
        !map_over(map->layout.base, bytes, MAP_SHARED, map->fd, 0) &&
        (map->alias = map_aligned(map, bytes, MADV_NORMAL)) &&
        !map_over(map->alias, bytes, MAP_SHARED, map->fd, 0))
        return 0;
    if (!hugetlb)
        return error_errno(err, "cannot create shared guest memory");
    return error_errno(err,
                       "cannot get %zu huge pages of %zu KiB (raise /sys/kernel/mm/hugepages/"
                       "hugepages-%zukB/nr_hugepages, or use another memory backend)",
                       bytes / huge_bytes, huge_bytes / 1024, huge_bytes / 1024);
}

static int drop(struct mapping *map, struct span span)
{
    /* Not fallocate(), of which an outside handler would not hear. */
    if (madvise(address_of(map, span.first), bytes_in(map, span), MADV_REMOVE))
        return -errno;
    /* Poison markers outlive the file's pages. */
    return map->config->exits ? drop_entries(map, span) : 0;
}

static uint64_t resident_bytes(struct mapping *map)
{
    struct stat file;

    return fstat(map->fd, &file) ? 0 : (uint64_t)file.st_blocks * 512;
}

/* SEEK_HOLE is no use here: it would scan to the end of the data, however far that is. */
static void find_data(struct mapping *map, struct span span, uint64_t *data)
{
    unsigned char core[MAX_BLOCK_PAGES];
    uint64_t count = span_length(span);

    if (!mincore(map->alias + span.first * map->unit_bytes, bytes_in(map, span), core))
        for (uint64_t i = 0; i < count; i++)
            data[i / 64] |= (uint64_t)(core[i] & 1) << i % 64;
    /* The others may be swapped out. */
    for (uint64_t i = 0; (i = bitmap_find(data, i, count, false)) < count;) {
        off_t next = lseek(map->fd, (off_t)((span.first + i) * map->unit_bytes), SEEK_DATA);

        if (next < 0 && errno == ENXIO)
            return;
        if (next >= 0)
            i = (uint64_t)next / map->unit_bytes - span.first;
        if (i < count)
            bitmap_set(data, i, 1);
    }
}

static int read_file(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    int ret = pread_exact(map->fd, loan->room, bytes_in(map, loan->span),
                          loan->span.first * map->unit_bytes);

    loan->data = loan->room;
    return ret ? error_code(err, ret, "cannot read guest memory") : 0;
}

/* Mapping a page would make it look used, and under a claim the fault might never be served. */
static int read_memfd(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    return (map->watched || loan->use ? read_file : read_in_place)(map, loan, err);
}

/* Nothing tells a hole from a page that is not mapped, and touching a hole would allocate it. */
static int read_hugetlb(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    unsigned char mapped = 0;

    mincore(address_of(map, loan->span.first), map->layout.page_bytes, &mapped);
    return (mapped & 1 ? read_in_place : read_file)(map, loan, err);
}

static int arm(struct mapping *map, int uffd, struct span span)
{
    (void)uffd;
    return drop_entries(map, span);
}

static int find_accessed(struct mapping *map, struct span span, uint64_t *accessed)
{
    uint64_t first = align_down(span.first, 64);

    return scan_pagemap(map, address_of(map, first), span.end - first, PAGEMAP_PRESENT, 0,
                        accessed + first / 64);
}

#define SHARED .create = create, .drop = drop, .resident_bytes = resident_bytes
#define WRITE_PROTECTED                                                                            \
    SHARED, .protection_mode = UFFDIO_REGISTER_MODE_WP, .protect = protect_writes,                 \
            .lend = lend_protected, .shareable = true

const struct backing backing_memfd = {WRITE_PROTECTED, .find_data = find_data, .read = read_memfd,
                                      .arm = arm, .find_accessed = find_accessed};
const struct backing backing_hugetlb = {WRITE_PROTECTED, .read = read_hugetlb};
const struct backing backing_outside_shared = {SHARED, .read = read_in_place,
                                               .reach = reach_by_touching};
