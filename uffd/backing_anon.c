/*
 * Anonymous memory: in huge pages, in small ones, with an outside handler, or watched with
 * read-write protection (RWP).
 *
 * The kernel lifts RWP by itself, except during a capture, when it asks a handler. Write protection
 * proper cannot be had beside it: the kernel changes from one kind to the other only through an
 * unregistered moment, in which evicted pages would read as zeros. A protected page cannot be read
 * either. So pages that must keep still are moved out to a bench and read there, while whoever
 * touches the hole waits for the claim to end.
 */
#include <stdlib.h>
#include <string.h>

#include "uffd/backing.h"

#define BENCHES 8

static void find_data(struct mapping *map, struct span span, uint64_t *data)
{
    uint64_t count = span_length(span), in_core = 0;
    unsigned char core[MAX_BLOCK_PAGES];
    bool known = !mincore(address_of(map, span.first), bytes_in(map, span), core);

    for (uint64_t i = 0; known && i < count; i++) {
        data[i / 64] |= (uint64_t)(core[i] & 1) << i % 64;
        in_core += core[i] & 1;
    }
    /* mincore() cannot tell a hole from a page that is swapped out. */
    if (in_core < count && scan_pagemap(map, address_of(map, span.first), count,
                                        PAGEMAP_PRESENT | PAGEMAP_SWAPPED, 0, data))
        bitmap_set(data, 0, count);
}

#define ANONYMOUS .drop = drop_entries, .resident_bytes = resident_privately, .zero_page = true
#define WRITE_PROTECTED                                                                            \
    ANONYMOUS, .find_data = find_data, .read = read_in_place,                                      \
               .protection_mode = UFFDIO_REGISTER_MODE_WP, .protect = protect_writes,              \
               .lend = lend_protected

const struct backing backing_huge = {WRITE_PROTECTED, .huge = true};
const struct backing backing_small = {WRITE_PROTECTED};
const struct backing backing_outside = {ANONYMOUS, .read = read_in_place,
                                        .reach = reach_by_touching, .huge = true};

/* The benches are the alias's first blocks. Pages move only into registered memory. */
static int create_benches(struct mapping *map, struct vmm_error *err)
{
    pthread_mutex_t *locks = map->state = calloc(BENCHES, sizeof(pthread_mutex_t));
    int ret;

    map->alias = map_aligned(map, map->config->size_bytes, MADV_NOHUGEPAGE);
    if (!locks || !map->alias)
        return error_no_memory(err);
    for (int i = 0; i < BENCHES; i++)
        pthread_mutex_init(&locks[i], NULL);
    map->fd = uffd_open(map->config->device_fd, 0, 0, NULL, err);
    if (map->fd < 0)
        return map->fd;
    ret = uffd_register(map->fd, map->alias, map->config->size_bytes, UFFDIO_REGISTER_MODE_MISSING);
    return ret ? error_code(err, ret, "cannot register memory with a userfaultfd") : 0;
}

static int protect_reads(struct mapping *map, int uffd, struct span span, bool protect)
{
    return uffd_protect_reads(uffd, address_of(map, span.first), bytes_in(map, span), protect);
}

static int arm(struct mapping *map, int uffd, struct span span)
{
    return protect_reads(map, uffd, span, true);
}

static int find_accessed(struct mapping *map, struct span span, uint64_t *accessed)
{
    return find_mapped(map, span, PAGEMAP_PROTECTED, accessed);
}

/* An access by the guest during the copy goes unseen, which at worst costs it a refault. */
static int read_unseen(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    uint64_t armed[BLOCK_MAP_WORDS] = {0}, first = loan->span.first,
             count = span_length(loan->span);

    scan_pagemap(map, address_of(map, first), count, PAGEMAP_PROTECTED, 0, armed);
    if (!bitmap_count(armed, 0, count))
        return read_in_place(map, loan, err);
    loan->data = memcpy(loan->room, address_of(map, first), bytes_in(map, loan->span));
    for (uint64_t i = 0, run; (run = bitmap_next_run(armed, &i, count)); i += run)
        arm(map, loan->uffd, (struct span){first + i, first + i + run});
    return 0;
}

static void put_back(struct mapping *map, const struct loan *loan)
{
    uint8_t *home = address_of(map, loan->span.first);
    size_t bytes = bytes_in(map, loan->span), done = 0;
    enum uffd_fill how = FILL_MOVE;
    struct vmm_error error;

    while (done < bytes) {
        int64_t more = uffd_fill(loan->uffd, how, home + done, loan->data + done, bytes - done);

        if (more > 0) {
            done += (size_t)more;
        } else if (how == FILL_COPY && more != -EAGAIN) {
            error_write_errno(&error, (int)more, "cannot put a page back into guest memory");
            map->lost(map, &error);
            mprotect(home + done, bytes - done, PROT_NONE);
            return;
        } else {
            how = FILL_COPY;
        }
    }
    arm(map, loan->uffd, loan->span);
}

static int lend_from_bench(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    uint64_t place = loan->span.first % (BENCHES * map->block_units);
    pthread_mutex_t *lock = (pthread_mutex_t *)map->state + place / map->block_units;
    uint8_t *bench = map->alias + place * map->unit_bytes;
    int64_t done;
    int ret;

    pthread_mutex_lock(lock);
    do
        done = uffd_fill(map->fd, FILL_MOVE, bench, address_of(map, loan->span.first),
                         bytes_in(map, loan->span));
    while (done == -EAGAIN);
    loan->span.end = loan->span.first + (done > 0 ? (uint64_t)done / map->unit_bytes : 0);
    loan->data = bench;
    ret = done > 0 ? loan->use(loan, err)
                   : error_set(err, EBUSY, "the kernel has pinned guest memory; try again");
    if (done > 0 && (ret || !loan->evict))
        put_back(map, loan);
    madvise(bench, bytes_in(map, loan->span), MADV_DONTNEED);
    pthread_mutex_unlock(lock);
    return ret;
}

const struct backing backing_rwp = {
    ANONYMOUS,
    .create = create_benches,
    .find_data = find_data,
    .read = read_unseen,
    .uffd_features = UFFD_FEATURE_RWP | UFFD_FEATURE_RWP_ASYNC,
    .protection_mode = UFFDIO_REGISTER_MODE_RWP,
    .protection_arms = true,
    .protect = protect_reads,
    .lend = lend_from_bench,
    .arm = arm,
    .find_accessed = find_accessed,
};
