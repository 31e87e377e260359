/*
 * A file, mapped privately, so that VMs share the pages that they have not written.
 *
 * userfaultfd cannot cover a file's mapping. So where it is to be aged, a unit is protected by
 * moving its mapping to the alias and leaving a trap: registered, empty, anonymous memory. A fault
 * moves it back in one step. Setting a trap takes three, between which nothing may touch the unit.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "uffd/backing.h"
#include "vmm/base/file.h"

/* Each may add two mappings, of which a process gets 65,530 by default. */
#define MAX_REMAPS 8192
#define TRAP_PAGES 64

struct file {
    uint64_t offset;
    pthread_mutex_t lock; /* for the rest, and for where each unit is mapped */
    unsigned remaps;
    uint64_t *open;    /* by unit: it is in its place. NULL if there are no traps */
    uint64_t *checked; /* by unit, with a checker */
    uint64_t zeroed[]; /* by unit: anonymous memory has replaced the file */
};

static uint8_t *where(const struct mapping *map, uint64_t unit)
{
    const struct file *file = map->state;

    return (!file->open || bitmap_test(file->open, unit) ? map->layout.base : map->alias) +
           unit * map->unit_bytes;
}

/* As much of the start of `span` as is mapped alike. */
static struct span alike(const struct file *file, struct span span)
{
    span.end =
        bitmap_find(file->zeroed, span.first, span.end, !bitmap_test(file->zeroed, span.first));
    return (struct span){span.first, file->open ? span.first + 1 : span.end};
}

static int map_file(struct mapping *map, int fd, uint64_t offset, struct vmm_error *err)
{
    uint64_t words = bitmap_words(map->units);
    struct file *file;
    int ret;

    if (!range_within(offset, map->config->size_bytes, (uint64_t)lseek(fd, 0, SEEK_END)))
        return error_set(err, EINVAL, "the memory file is shorter than the guest's memory");
    map->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (map->fd < 0)
        return error_errno(err, "cannot keep the memory file open");
    file = map->state = calloc(1, sizeof(*file) + 3 * words * sizeof(uint64_t));
    if (!file)
        return error_no_memory(err);
    pthread_mutex_init(&file->lock, NULL);
    file->offset = offset;
    file->open = map->alias ? file->zeroed + words : NULL;
    file->checked = file->zeroed + 2 * words;
    ret = map_over(where(map, 0), map->config->size_bytes, MAP_PRIVATE, fd, offset);
    return ret ? error_code(err, ret, "cannot map the memory file") : 0;
}

static bool is_unchecked(const struct mapping *map, uint64_t unit)
{
    const struct file *file = map->state;

    return map->checker && !bitmap_test(file->checked, unit) && !bitmap_test(file->zeroed, unit);
}

/* With the lock held. A unit that has not been checked has never been in its place. */
static int check(struct mapping *map, uint64_t unit)
{
    struct file *file = map->state;
    struct page_checker *checker = map->checker;
    uint64_t pages = map->layout.unit_pages;
    struct vmm_error error;
    int ret;

    if (!is_unchecked(map, unit))
        return 0;
    ret = checker->await ? checker->await(checker, unit * pages, pages, &error) : 0;
    if (!ret && checker->check)
        ret = madvise(where(map, unit), map->unit_bytes, MADV_POPULATE_READ)
                  ? error_errno(&error,
                                "cannot read the mapped snapshot, which may have been truncated")
                  : checker->check(checker, unit * pages, pages, where(map, unit), &error);
    if (ret) {
        map->lost(map, &error);
        mprotect(address_of(map, unit), map->unit_bytes, PROT_NONE);
    } else {
        bitmap_set(file->checked, unit, 1);
    }
    return ret;
}

static int check_span(struct mapping *map, struct span span)
{
    struct file *file = map->state;
    int ret = 0;

    for (uint64_t unit = span.first; !ret && unit < span.end; unit++) {
        if (!is_unchecked(map, unit))
            continue;
        pthread_mutex_lock(&file->lock);
        ret = check(map, unit);
        pthread_mutex_unlock(&file->lock);
    }
    return ret;
}

/* Dropping a private page would bring the file's contents back. */
static int drop(struct mapping *map, struct span rest)
{
    struct file *file = map->state;

    pthread_mutex_lock(&file->lock);
    for (struct span part; rest.first < rest.end; rest.first = part.end) {
        uint8_t *start = where(map, rest.first);
        size_t bytes = bytes_in(map, part = alike(file, rest));

        if (bitmap_test(file->zeroed, part.first) && !madvise(start, bytes, MADV_DONTNEED))
            continue;
        if ((file->open || file->remaps < MAX_REMAPS) &&
            !map_over(start, bytes, MAP_PRIVATE, -1, 0)) {
            file->remaps++;
            bitmap_set(file->zeroed, part.first, span_length(part));
        } else if (!is_all_zero(start, bytes)) {
            memset(start, 0, bytes);
        }
    }
    pthread_mutex_unlock(&file->lock);
    return 0;
}

/* The pages that have been written, or all if that cannot be told. Returns how many. */
static uint64_t find_written(const struct mapping *map, struct span span, uint64_t *written)
{
    uint64_t pages = span_length(span) * map->layout.unit_pages;

    memset(written, 0, bitmap_words(pages) * sizeof(*written));
    if (scan_pagemap(map, where(map, span.first), pages, PAGEMAP_PRESENT | PAGEMAP_SWAPPED,
                     PAGEMAP_FILE, written))
        bitmap_set(written, 0, pages);
    return bitmap_count(written, 0, pages);
}

/* A file that has been cut short counts as data, so that reading it fails. */
static void find_data(struct mapping *map, struct span span, uint64_t *data)
{
    struct file *file = map->state;
    off_t start = (off_t)(file->offset + span.first * map->unit_bytes);
    off_t end = start + (off_t)bytes_in(map, span), next = lseek(map->fd, start, SEEK_DATA);
    bool hole = next < 0 ? errno == ENXIO && lseek(map->fd, 0, SEEK_END) >= end : next >= end;
    uint64_t written[BLOCK_MAP_WORDS];

    pthread_mutex_lock(&file->lock);
    for (struct span rest = span, part; rest.first < rest.end; rest.first = part.end) {
        part = alike(file, rest);
        if (is_unchecked(map, part.first) || !(hole || bitmap_test(file->zeroed, part.first)) ||
            find_written(map, part, written))
            bitmap_set(data, part.first - span.first, span_length(part));
    }
    pthread_mutex_unlock(&file->lock);
}

/* Through system calls: once the file is truncated, touching even a written page raises SIGBUS. */
static int copy_out(const struct mapping *map, struct span span, uint8_t *to)
{
    const struct file *file = map->state;
    uint64_t written[BLOCK_MAP_WORDS], pages = span_length(span) * map->layout.unit_pages;
    size_t page_bytes = map->layout.page_bytes;
    int ret = 0;

    find_written(map, span, written);
    for (uint64_t i = 0, end; !ret && i < pages; i = end) {
        end = bitmap_find(written, i, pages, !bitmap_test(written, i));
        struct iovec into = {to + i * page_bytes, (end - i) * page_bytes};
        struct iovec from = {where(map, span.first) + i * page_bytes, into.iov_len};

        if (bitmap_test(written, i)) {
            ssize_t got = process_vm_readv(getpid(), &into, 1, &from, 1, 0);

            if (got != (ssize_t)into.iov_len)
                ret = got < 0 && errno != EFAULT ? -errno : -ENODATA;
        } else if (bitmap_test(file->zeroed, span.first)) {
            memset(into.iov_base, 0, into.iov_len);
        } else {
            ret = pread_exact(map->fd, into.iov_base, into.iov_len,
                              file->offset + span.first * map->unit_bytes + i * page_bytes);
        }
    }
    return ret;
}

static int read_copy(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    struct file *file = map->state;
    int ret = check_span(map, loan->span);

    for (struct span rest = loan->span, part; !ret && rest.first < rest.end;
         rest.first = part.end) {
        pthread_mutex_lock(&file->lock);
        part = alike(file, rest);
        ret = copy_out(map, part, loan->room + (part.first - loan->span.first) * map->unit_bytes);
        pthread_mutex_unlock(&file->lock);
    }
    loan->data = loan->room;
    if (ret == -ENODATA)
        return error_set(err, EBADMSG,
                         "the snapshot that is mapped as the guest's memory has been truncated");
    return ret ? error_code(err, ret, "cannot read the guest's mapped memory") : 0;
}

#define MAPPED .map_file = map_file, .drop = drop, .find_data = find_data, .read = read_copy

const struct backing backing_file = {MAPPED, .resident_bytes = resident_privately};

/* ---- With traps. All of memory starts as one. ---- */

static int create_traps(struct mapping *map, struct vmm_error *err)
{
    uint64_t needed;
    char text[24];

    map->unit_bytes *= TRAP_PAGES;
    needed = 2 * (map->config->size_bytes / map->unit_bytes) + MAX_REMAPS;
    if (!read_text_file("/proc/sys/vm/max_map_count", text, sizeof(text)) &&
        strtoull(text, NULL, 10) < needed)
        return error_set(err, ENOMEM,
                         "aging a mapped snapshot of this size may take %" PRIu64
                         " mappings; raise the sysctl vm.max_map_count, or load it lazily",
                         needed);
    map->alias = map_aligned(map, map->config->size_bytes, MADV_NOHUGEPAGE);
    return map->alias ? 0 : error_no_memory(err);
}

/* The old place stays mapped, so that nothing else can come to lie there. */
static int move(struct mapping *map, uint64_t unit, bool open)
{
    struct file *file = map->state;

    if (mremap(where(map, unit), map->unit_bytes, map->unit_bytes,
               MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
               (open ? map->layout.base : map->alias) + unit * map->unit_bytes) == MAP_FAILED)
        return error_negative(errno);
    (open ? bitmap_set : bitmap_clear)(file->open, unit, 1);
    return 0;
}

static int set_trap(struct mapping *map, int uffd, uint64_t unit)
{
    struct vmm_error error;
    int ret = move(map, unit, false);

    if (ret)
        return ret;
    ret = map_over(address_of(map, unit), map->unit_bytes, MAP_PRIVATE, -1, 0);
    if (!ret)
        ret = uffd_register(uffd, address_of(map, unit), map->unit_bytes,
                            UFFDIO_REGISTER_MODE_MISSING);
    if (ret && move(map, unit, true)) {
        error_write_errno(&error, ret, "cannot put a page back into guest memory");
        map->lost(map, &error);
    }
    return ret;
}

static int protect(struct mapping *map, int uffd, struct span span, bool trap)
{
    struct file *file = map->state;
    int ret = trap ? 0 : check_span(map, span);

    pthread_mutex_lock(&file->lock);
    for (uint64_t unit = span.first; !ret && unit < span.end; unit++)
        if (bitmap_test(file->open, unit) == trap)
            ret = trap ? set_trap(map, uffd, unit) : move(map, unit, true);
    pthread_mutex_unlock(&file->lock);
    if (!trap)
        uffd_wake(uffd, address_of(map, span.first), bytes_in(map, span));
    return ret;
}

static int arm(struct mapping *map, int uffd, struct span span)
{
    return protect(map, uffd, span, true);
}

static int find_accessed(struct mapping *map, struct span span, uint64_t *accessed)
{
    const struct file *file = map->state;

    for (uint64_t run; (run = bitmap_next_run(file->open, &span.first, span.end));
         span.first += run)
        bitmap_set(accessed, span.first * TRAP_PAGES, run * TRAP_PAGES);
    return 0;
}

static uint64_t shed(struct mapping *map, struct span span, uint64_t *data)
{
    const struct file *file = map->state;
    uint64_t freed_bytes = 0, written;

    for (uint64_t unit = span.first; unit < span.end; unit++) {
        bool open = bitmap_test(file->open, unit);

        if (!open && find_written(map, (struct span){unit, unit + 1}, &written))
            continue;
        bitmap_clear(data, unit - span.first, 1);
        if (!open) {
            freed_bytes += count_resident(map, where(map, unit), map->unit_bytes);
            madvise(where(map, unit), map->unit_bytes, MADV_DONTNEED);
        }
    }
    return freed_bytes / map->layout.page_bytes;
}

static int lend(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    int ret = read_copy(map, loan, err);

    if (!ret)
        ret = loan->use(loan, err);
    if (!ret && loan->evict)
        madvise(where(map, loan->span.first), bytes_in(map, loan->span), MADV_DONTNEED);
    return ret;
}

/* Pages that are still as in the file are shared again. */
static int fill(struct mapping *map, int uffd, struct span span, const uint8_t *data)
{
    uint8_t *to = where(map, span.first);
    size_t page_bytes = map->layout.page_bytes;

    if (madvise(to, bytes_in(map, span), MADV_POPULATE_READ))
        return error_negative(errno);
    for (size_t at = 0; at < bytes_in(map, span); at += page_bytes)
        if (memcmp(to + at, data + at, page_bytes) != 0)
            memcpy(to + at, data + at, page_bytes);
    return protect(map, uffd, span, false);
}

static uint64_t resident_bytes(struct mapping *map)
{
    return resident_privately(map) + count_resident(map, map->alias, map->config->size_bytes);
}

const struct backing backing_trapped = {
    MAPPED,
    .create = create_traps,
    .resident_bytes = resident_bytes,
    .fill = fill,
    .protection_arms = true,
    .protect = protect,
    /* Its users do not come by way of the traps. */
    .reach = check_span,
    .lend = lend,
    .shed = shed,
    .arms_stopped = true,
    .arm = arm,
    .find_accessed = find_accessed,
};
