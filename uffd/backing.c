/* The mappings behind guest memory, and what the kernel knows of their pages. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/memfd.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "uffd/internal.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS  (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

#define PAGEMAP_PRESENT   (UINT64_C(1) << 63)
#define PAGEMAP_SWAPPED   (UINT64_C(1) << 62)
#define PAGEMAP_FILE      (UINT64_C(1) << 61)
#define PAGEMAP_PROTECTED (UINT64_C(1) << 57)
#define PAGEMAP_EXCLUSIVE (UINT64_C(1) << 56)
#define PAGEMAP_BATCH     512

/* Each may add two mappings, of which a process gets 65,530 by default. */
#define MAX_REMAPS 8192

static size_t huge_bytes(const struct pager *pager)
{
    return pager->layout.pmd_pages * pager->layout.page_bytes;
}

static size_t size_bytes(const struct pager *pager)
{
    return pager->config.size_bytes;
}

static void advise(void *start, size_t bytes, int advice)
{
    /* A kernel without transparent huge pages refuses the first, which is harmless. */
    madvise(start, bytes, advice);
    madvise(start, bytes, MADV_DONTFORK);
    madvise(start, bytes, MADV_DONTDUMP);
}

uint8_t *map_aligned(const struct pager *pager, size_t bytes, int advice)
{
    size_t slack = huge_bytes(pager);
    uint8_t *area = mmap(NULL, bytes + slack, READ_WRITE, ANONYMOUS, -1, 0);

    if (area == MAP_FAILED)
        return NULL;
    size_t before = align_up((uintptr_t)area, slack) - (uintptr_t)area;
    if (before)
        munmap(area, before);
    munmap(area + before + bytes, slack - before);
    advise(area + before, bytes, advice);
    return area + before;
}

static int error_hugetlb(const struct pager *pager, struct vmm_error *err)
{
    return error_code(err, errno,
                      "cannot get %zu huge pages of %zu KiB (raise /sys/kernel/mm/hugepages/"
                      "hugepages-%zukB/nr_hugepages, or use another memory backend)",
                      size_bytes(pager) / huge_bytes(pager), huge_bytes(pager) / 1024,
                      huge_bytes(pager) / 1024);
}

static int map_shared(struct pager *pager, struct vmm_error *err)
{
    bool hugetlb = pager->config.backing == PAGER_HUGETLB;
    unsigned size_flag = (unsigned)__builtin_ctzll(huge_bytes(pager)) << MFD_HUGE_SHIFT;
    size_t bytes = size_bytes(pager);
    struct rlimit limit;

    /* Going past the limit would raise SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < bytes)
        return error_set(err, EFBIG,
                         "shared guest memory counts as a file, and is larger than the file size "
                         "limit; raise it (ulimit -f)");
    pager->memfd = memfd_create("guest", MFD_CLOEXEC | (hugetlb ? MFD_HUGETLB | size_flag : 0));
    if (pager->memfd < 0 || ftruncate(pager->memfd, (off_t)bytes) ||
        mmap(pager->layout.base, bytes, READ_WRITE, MAP_SHARED | MAP_FIXED, pager->memfd, 0) ==
            MAP_FAILED)
        return hugetlb ? error_hugetlb(pager, err)
                       : error_errno(err, "cannot create shared guest memory");

    void *alias = mmap(NULL, bytes, READ_WRITE, MAP_SHARED, pager->memfd, 0);
    if (alias == MAP_FAILED)
        return error_errno(err, "cannot map guest memory a second time");
    pager->alias = alias;
    /* A huge page in the file would fill its absent neighbours with zeros. */
    advise(pager->layout.base, bytes, MADV_NOHUGEPAGE);
    advise(alias, bytes, MADV_NOHUGEPAGE);
    return 0;
}

int backing_create(struct pager *pager, struct vmm_error *err)
{
    enum pager_backing backing = pager->config.backing;

    pager->layout.base = map_aligned(pager, size_bytes(pager),
                                     backing == PAGER_ANON_THP ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    if (!pager->layout.base)
        return error_errno(err, "cannot map %" PRIu64 " MiB of guest memory",
                           size_bytes(pager) / MIB);
    /* Opened now because /proc may be out of reach later. Most things work without it. */
    pager->pagemap_fd = pager->config.pagemap_fd > 0
                            ? fcntl(pager->config.pagemap_fd, F_DUPFD_CLOEXEC, 0)
                            : open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    return backing == PAGER_MEMFD || backing == PAGER_HUGETLB ? map_shared(pager, err) : 0;
}

void backing_destroy(struct pager *pager)
{
    if (pager->layout.base)
        munmap(pager->layout.base, size_bytes(pager));
    if (pager->alias)
        munmap(pager->alias, size_bytes(pager));
    close_fd(&pager->memfd);
    close_fd(&pager->pagemap_fd);
}

uint8_t *pager_alias(struct pager *pager)
{
    return pager->alias;
}

int pager_map_file(struct pager *pager, int fd, uint64_t offset, struct vmm_error *err)
{
    struct stat file;

    if (pager->alias)
        return error_set(err, ENOTSUP,
                         "a mapped file cannot back memfd or hugetlb memory; use the anon memory "
                         "backend, or load the memory lazily");
    if (pager->lanes || pager->delegate_fd >= 0)
        return error_set(err, EBUSY, "guest memory is being paged, so a file cannot replace it");
    if (fstat(fd, &file))
        return error_errno(err, "cannot examine the memory file");
    if (S_ISREG(file.st_mode) && !range_within(offset, size_bytes(pager), (uint64_t)file.st_size))
        return error_set(err, EINVAL, "the memory file is shorter than the guest's memory");
    if (mmap(pager->layout.base, size_bytes(pager), READ_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd, (off_t)offset) == MAP_FAILED)
        return error_errno(err, "cannot map the memory file");
    advise(pager->layout.base, size_bytes(pager), MADV_NORMAL);
    pager->file_mapped = true;
    return 0;
}

int backing_unmap(struct pager *pager, struct span span)
{
    return madvise(address_of(pager, span.first), bytes_in(pager, span), MADV_DONTNEED) ? -errno
                                                                                        : 0;
}

/* Dropping a private page would bring the file's contents back. */
static int drop_over_file(struct pager *pager, struct span span)
{
    uint8_t *start = address_of(pager, span.first);

    if (table_run_end(&pager->table, span, UNIT_REMAPPED, UNIT_REMAPPED) == span.end)
        return backing_unmap(pager, span);
    if (pager->remaps >= MAX_REMAPS || mmap(start, bytes_in(pager, span), READ_WRITE,
                                            ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        if (!is_all_zero(start, bytes_in(pager, span)))
            memset(start, 0, bytes_in(pager, span));
        return 0;
    }
    pager->remaps++;
    advise(start, bytes_in(pager, span), MADV_NORMAL);
    for (uint64_t unit = span.first; unit < span.end; unit++)
        pager->table.words[unit] |= UNIT_REMAPPED;
    return 0;
}

int backing_drop(struct pager *pager, struct span span)
{
    if (span_length(span) < pager->block_units)
        block_of(pager, span.first)->split = true;
    if (pager->file_mapped)
        return drop_over_file(pager, span);
    if (!pager->alias)
        return backing_unmap(pager, span);
    /* Not fallocate(), of which an outside handler would not hear. */
    if (madvise(address_of(pager, span.first), bytes_in(pager, span), MADV_REMOVE))
        return -errno;
    /* Poison markers outlive the file's pages. */
    return pager->config.exits ? backing_unmap(pager, span) : 0;
}

/* Reads the entries of at most PAGEMAP_BATCH pages from `page`, and returns how many. */
static int64_t read_pagemap(const struct pager *pager, uint64_t page, uint64_t end,
                            uint64_t *entries)
{
    uint64_t index = (uintptr_t)pager->layout.base / pager->layout.page_bytes + page;
    ssize_t got = pread(pager->pagemap_fd, entries, min_u64(end - page, PAGEMAP_BATCH) * 8,
                        (off_t)(index * 8));

    return got >= 8 ? got / 8 : error_negative(got < 0 ? errno : EIO);
}

/* Sets bit `page - origin` for each page whose entry has a bit of `mask` and none of `unless`. */
static int scan_pagemap(const struct pager *pager, struct span pages, uint64_t mask,
                        uint64_t unless, uint64_t *map, uint64_t origin)
{
    uint64_t entries[PAGEMAP_BATCH];

    while (pages.first < pages.end) {
        int64_t count = read_pagemap(pager, pages.first, pages.end, entries);

        if (count < 0)
            return (int)count;
        for (int64_t i = 0; i < count; i++, pages.first++)
            if (entries[i] & mask && !(entries[i] & unless))
                map[(pages.first - origin) / 64] |= UINT64_C(1) << (pages.first - origin) % 64;
    }
    return 0;
}

int backing_find_mapped(struct pager *pager, struct span span, uint64_t *mapped)
{
    return scan_pagemap(pager, span, PAGEMAP_PRESENT, pager->rwp ? PAGEMAP_PROTECTED : 0, mapped,
                        0);
}

/* SEEK_HOLE is no use here: it would scan to the end of the data, however far that is. */
static void find_swapped_in_file(const struct pager *pager, struct span span, uint64_t *data)
{
    uint64_t count = span_length(span);

    for (uint64_t i = 0; (i = bitmap_find(data, i, count, false)) < count;) {
        off_t next = lseek(pager->memfd, (off_t)((span.first + i) * pager->unit_bytes), SEEK_DATA);

        if (next < 0 && errno == ENXIO)
            return;
        if (next >= 0)
            i = (uint64_t)next / pager->unit_bytes - span.first;
        if (i < count)
            bitmap_set(data, i, 1);
    }
}

void backing_find_data(struct pager *pager, struct span span, uint64_t *data)
{
    uint64_t count = span_length(span), in_core = 0;
    unsigned char core[MAX_BLOCK_PAGES];
    bool known = !pager->file_mapped && pager->delegate_fd < 0 &&
                 pager->config.backing != PAGER_HUGETLB &&
                 !mincore((void *)backing_view(pager, span.first), bytes_in(pager, span), core);

    memset(data, 0, bitmap_words(count) * sizeof(*data));
    for (uint64_t i = 0; known && i < count; i++) {
        data[i / 64] |= (uint64_t)(core[i] & 1) << i % 64;
        in_core += core[i] & 1;
    }
    /* mincore() cannot tell a hole from a page that is swapped out. */
    if (known && in_core < count) {
        if (pager->alias)
            find_swapped_in_file(pager, span, data);
        else
            known =
                !scan_pagemap(pager, span, PAGEMAP_PRESENT | PAGEMAP_SWAPPED, 0, data, span.first);
    }
    if (!known)
        bitmap_set(data, 0, count);
}

const uint8_t *backing_view(const struct pager *pager, uint64_t unit)
{
    return pager->alias && pager->delegate_fd < 0 ? pager->alias + unit * pager->unit_bytes
                                                  : address_of(pager, unit);
}

void backing_end_view(const struct pager *pager, struct span span)
{
    /* Entries left in the alias would count the pages twice in the process's size. */
    if (pager->config.backing == PAGER_MEMFD)
        madvise(pager->alias + span.first * pager->unit_bytes, bytes_in(pager, span),
                MADV_DONTNEED);
}

/* In a span within one block. The shared page of zeros takes no memory, which mincore() hides. */
static uint64_t count_resident(const struct pager *pager, struct span span)
{
    uint64_t entries[PAGEMAP_BATCH], resident = 0, own = 0;
    unsigned char core[MAX_BLOCK_PAGES];

    if (mincore(address_of(pager, span.first), bytes_in(pager, span), core))
        return 0;
    for (uint64_t i = 0; i < span_length(span); i++)
        resident += core[i] & 1;
    while (resident && span.first < span.end) {
        int64_t count = read_pagemap(pager, span.first, span.end, entries);

        if (count < 0)
            return resident;
        for (int64_t i = 0; i < count; i++, span.first++)
            own += entries[i] & PAGEMAP_PRESENT && entries[i] & (PAGEMAP_EXCLUSIVE | PAGEMAP_FILE);
    }
    return own;
}

uint64_t pager_resident_bytes(struct pager *pager)
{
    struct span rest = {0, pager->table.units};
    uint64_t resident = 0;
    struct stat file;

    if (pager->alias)
        return fstat(pager->memfd, &file) ? 0 : (uint64_t)file.st_blocks * 512;
    for (; rest.first < rest.end; rest.first += pager->block_units)
        resident += count_resident(pager, within_block(pager, rest));
    return resident * pager->unit_bytes;
}
