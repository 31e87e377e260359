#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "uffd/backing.h"
#include "vmm/base/host.h"

#define READ_WRITE    (PROT_READ | PROT_WRITE)
#define PAGEMAP_BATCH 512

static void advise(void *start, size_t bytes, int advice)
{
    /* A kernel without transparent huge pages refuses the first, which is harmless. */
    madvise(start, bytes, advice);
    madvise(start, bytes, MADV_DONTFORK);
    madvise(start, bytes, MADV_DONTDUMP);
}

uint8_t *map_aligned(const struct mapping *map, size_t bytes, int advice)
{
    size_t slack = map->layout.pmd_pages * map->layout.page_bytes;
    uint8_t *area = reserve_memory(bytes + slack);

    if (!area)
        return NULL;
    size_t before = align_up((uintptr_t)area, slack) - (uintptr_t)area;
    if (before)
        munmap(area, before);
    munmap(area + before + bytes, slack - before);
    advise(area + before, bytes, advice);
    return area + before;
}

int map_over(void *start, size_t bytes, int flags, int fd, uint64_t offset)
{
    flags |= MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0) | (flags & MAP_PRIVATE ? MAP_NORESERVE : 0);
    if (mmap(start, bytes, READ_WRITE, flags, fd, (off_t)offset) == MAP_FAILED)
        return error_negative(errno);
    /* A huge page in a shared file would fill its absent neighbours with zeros. */
    advise(start, bytes, flags & MAP_SHARED ? MADV_NOHUGEPAGE : MADV_NORMAL);
    return 0;
}

int mapping_create(struct mapping *map, struct vmm_error *err)
{
    const struct pager_config *config = map->config;
    struct pager_layout *layout = &map->layout;
    int ret;

    /* Opened now because /proc may be out of reach later. Most things work without it. */
    map->pagemap_fd = config->pagemap_fd > 0 ? fcntl(config->pagemap_fd, F_DUPFD_CLOEXEC, 0)
                                             : host_open(HOST_PAGEMAP);
    map->fd = -1;
    map->huge = map->ops->huge && !config->small_pages;
    map->unit_bytes = layout->page_bytes = host_page_bytes();
    layout->pages = config->size_bytes / layout->page_bytes;
    /* A huge page is what one page of 8-byte table entries maps. */
    layout->pmd_pages = layout->page_bytes / sizeof(uint64_t);
    layout->huge_pages = block_pages_for(layout->page_bytes, layout->pmd_pages);
    layout->base =
        map_aligned(map, config->size_bytes, map->huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    if (!layout->base)
        return error_errno(err, "cannot map %" PRIu64 " MiB of guest memory",
                           config->size_bytes / MIB);
    ret = map->ops->create ? map->ops->create(map, err) : 0;
    if (!config->size_bytes || config->size_bytes % map->unit_bytes)
        return error_set(err, EINVAL, "guest memory must be a positive multiple of %zu KiB",
                         map->unit_bytes / 1024);
    layout->unit_pages = map->unit_bytes / layout->page_bytes;
    layout->huge_pages = max_u64(layout->huge_pages, layout->unit_pages);
    layout->huge = map->huge && layout->huge_pages == layout->pmd_pages;
    layout->arms_aside = map->ops->disarm != NULL;
    map->units = layout->pages / layout->unit_pages;
    map->block_units = layout->huge_pages / layout->unit_pages;
    return ret;
}

void mapping_destroy(struct mapping *map)
{
    if (map->layout.base)
        munmap(map->layout.base, map->config->size_bytes);
    if (map->alias)
        munmap(map->alias, map->config->size_bytes);
    close_fd(&map->fd);
    close_fd(&map->pagemap_fd);
    free(map->state);
    if (map->checker)
        map->checker->release(map->checker);
}

int scan_pagemap(const struct mapping *map, const uint8_t *start, uint64_t pages, uint64_t any,
                 uint64_t unless, uint64_t *found)
{
    uint64_t entries[PAGEMAP_BATCH], origin = (uintptr_t)start / map->layout.page_bytes;

    for (uint64_t page = 0; page < pages;) {
        ssize_t got = pread(map->pagemap_fd, entries, min_u64(pages - page, PAGEMAP_BATCH) * 8,
                            (off_t)((origin + page) * 8));

        if (got < 8)
            return error_negative(got < 0 ? errno : EIO);
        for (ssize_t i = 0; i < got / 8; i++, page++)
            if (entries[i] & any && !(entries[i] & unless))
                found[page / 64] |= UINT64_C(1) << page % 64;
    }
    return 0;
}

/* The shared page of zeros takes no memory, which mincore() hides; but it is much the quicker. */
uint64_t count_resident(const struct mapping *map, const uint8_t *start, size_t bytes)
{
    size_t page_bytes = map->layout.page_bytes;
    uint64_t total = 0;

    for (size_t done = 0; done < bytes; done += PAGEMAP_BATCH * page_bytes) {
        uint64_t pages = min_u64((bytes - done) / page_bytes, PAGEMAP_BATCH), resident = 0;
        uint64_t own[PAGEMAP_BATCH / 64] = {0};
        unsigned char core[PAGEMAP_BATCH] = {0};

        mincore((void *)(start + done), pages * page_bytes, core);
        for (uint64_t i = 0; i < pages; i++)
            resident += core[i] & 1;
        if (resident && !scan_pagemap(map, start + done, pages, PAGEMAP_EXCLUSIVE | PAGEMAP_FILE,
                                      PAGEMAP_SWAPPED, own))
            resident = bitmap_count(own, 0, pages);
        total += resident;
    }
    return total * page_bytes;
}

/* Counts the bytes that `scan` asks for, and sets their pages' bits, from `bit` on. */
static int64_t scan_ranges(const struct mapping *map, const uint8_t *start, size_t bytes,
                           struct pm_scan_arg scan, uint64_t *found, uint64_t bit)
{
    struct page_region regions[64];
    size_t page_bytes = map->layout.page_bytes;
    uint64_t total = 0;

    scan.size = sizeof(scan);
    scan.walk_end = (uintptr_t)start;
    scan.end = (uintptr_t)start + bytes;
    scan.vec = (uintptr_t)regions;
    scan.vec_len = ARRAY_SIZE(regions);
    /* A call that does not fill its regions has seen everything. */
    for (int count = ARRAY_SIZE(regions); count == ARRAY_SIZE(regions);) {
        scan.start = scan.walk_end;
        count = ioctl(map->pagemap_fd, PAGEMAP_SCAN, &scan);
        if (count < 0)
            return error_negative(errno);
        for (const struct page_region *region = regions; region < regions + count; region++) {
            total += region->end - region->start;
            if (found)
                bitmap_set(found, bit + (region->start - (uintptr_t)start) / page_bytes,
                           (region->end - region->start) / page_bytes);
        }
    }
    return (int64_t)total;
}

int find_present(struct mapping *map, struct span span, uint64_t categories, uint64_t *found)
{
    struct pm_scan_arg scan = {.category_mask = PAGE_IS_PRESENT | categories,
                               .return_mask = PAGE_IS_PRESENT};
    int64_t ret =
        scan_ranges(map, address_of(map, span.first), bytes_in(map, span), scan, found, span.first);

    return ret < 0 ? (int)ret : 0;
}

int64_t count_huge(const struct mapping *map, const uint8_t *start, size_t bytes)
{
    struct pm_scan_arg scan = {.category_inverted = PAGE_IS_PFNZERO,
                               .category_mask = PAGE_IS_HUGE | PAGE_IS_PRESENT | PAGE_IS_PFNZERO,
                               .return_mask = PAGE_IS_HUGE};

    return scan_ranges(map, start, bytes, scan, NULL, 0);
}

uint64_t resident_privately(struct mapping *map)
{
    return count_resident(map, map->layout.base, map->config->size_bytes);
}

int drop_entries(struct mapping *map, struct span span)
{
    return madvise(address_of(map, span.first), bytes_in(map, span), MADV_DONTNEED) ? -errno : 0;
}

int read_in_place(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    (void)err;
    loan->data = address_of(map, loan->span.first);
    return 0;
}

int protect_writes(struct mapping *map, int uffd, struct span span, bool protect)
{
    return uffd_protect(uffd, address_of(map, span.first), bytes_in(map, span), protect);
}

/*
 * A write waits for the claim to end. After a failure, it is the handler that lifts the protection.
 */
int lend_protected(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    int ret = loan->evict ? protect_writes(map, loan->uffd, loan->span, true) : 0;

    if (ret)
        return error_code(err, ret, "cannot write-protect guest memory");
    ret = map->ops->read(map, loan, err);
    if (!ret)
        ret = loan->use(loan, err);
    if (!ret && loan->evict && (ret = map->ops->drop(map, loan->span)))
        ret = error_code(err, ret, "cannot free guest memory");
    return ret;
}

/* For memory whose absent pages the pager does not know. A system call can fail safely. */
int reach_by_touching(struct mapping *map, struct span span)
{
    while (madvise(address_of(map, span.first), bytes_in(map, span), MADV_POPULATE_READ) < 0)
        if (errno != EINTR)
            return -errno;
    return 0;
}
