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

void find_anonymous_data(struct mapping *map, struct span span, uint64_t *data)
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

/* Taking what the kernel has swapped out would cost a swap-in, and free nothing. */
uint64_t spare_swapped(struct mapping *map, struct span span, uint64_t *data)
{
    uint64_t swapped[BLOCK_MAP_WORDS] = {0}, count = span_length(span);

    scan_pagemap(map, address_of(map, span.first), count, PAGEMAP_SWAPPED, 0, swapped);
    if (map->aside)
        scan_pagemap(map, map->alias + span.first * map->unit_bytes, count, PAGEMAP_SWAPPED, 0,
                     swapped);
    /* A few are worth it, for the rest to leave in one piece. */
    if (2 * bitmap_count(swapped, 0, count) > count)
        for (uint64_t word = 0; word < bitmap_words(count); word++)
            data[word] &= ~swapped[word];
    return 0;
}

#define ANONYMOUS .drop = drop_entries, .resident_bytes = resident_privately, .zero_page = true
#define WRITE_PROTECTED                                                                            \
    ANONYMOUS, .find_data = find_anonymous_data, .read = read_in_place,                            \
               .protection_mode = UFFDIO_REGISTER_MODE_WP, .protect = protect_writes,              \
               .lend = lend_protected

const struct backing backing_huge = {WRITE_PROTECTED, .huge = true};
const struct backing backing_small = {WRITE_PROTECTED};
const struct backing backing_outside = {ANONYMOUS, .read = read_in_place,
                                        .reach = reach_by_touching, .huge = true};

/* The benches are the alias's first blocks. */
static int create_benches(struct mapping *map, struct vmm_error *err)
{
    pthread_mutex_t *locks = map->state = calloc(BENCHES, sizeof(pthread_mutex_t));

    if (!locks)
        return error_no_memory(err);
    for (int i = 0; i < BENCHES; i++)
        pthread_mutex_init(&locks[i], NULL);
    return alias_create(map, err);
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
    return find_present(map, span, PAGE_IS_ACCESSED, accessed);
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
    /* A huge page loses its protection as one. */
    if (count_huge(map, address_of(map, first), bytes_in(map, loan->span)) > 0) {
        first = align_down(first, map->block_units);
        bitmap_set(armed, 0, count = map->block_units);
    }
    for (uint64_t i = 0, run; (run = bitmap_next_run(armed, &i, count)); i += run)
        arm(map, loan->uffd, (struct span){first + i, first + i + run});
    return 0;
}

static int lend_from_bench(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    struct span *span = &loan->span;
    uint64_t place = span->first % (BENCHES * map->block_units);
    pthread_mutex_t *lock = (pthread_mutex_t *)map->state + place / map->block_units;
    int ret;

    pthread_mutex_lock(lock);
    if (span_length(*span) == map->block_units)
        alias_renew(map, (struct span){place, place + map->block_units});
    span->end = span->first + alias_take(map, *span, place);
    loan->data = map->alias + place * map->unit_bytes;
    ret = span_length(*span) ? loan->use(loan, err) : error_pinned(err);
    if (span_length(*span) && (ret || !loan->evict)) {
        alias_return(map, loan->uffd, *span, place);
        arm(map, loan->uffd, *span);
    }
    madvise((void *)loan->data, bytes_in(map, *span), MADV_DONTNEED);
    pthread_mutex_unlock(lock);
    return ret;
}

const struct backing backing_rwp = {
    ANONYMOUS,
    .create = create_benches,
    .find_data = find_anonymous_data,
    .read = read_unseen,
    .huge = true,
    .uffd_features = UFFD_FEATURE_RWP | UFFD_FEATURE_RWP_ASYNC,
    .protection_mode = UFFDIO_REGISTER_MODE_RWP,
    .protection_arms = true,
    .protect = protect_reads,
    .lend = lend_from_bench,
    .shed = spare_swapped,
    .arm = arm,
    .find_accessed = find_accessed,
};
