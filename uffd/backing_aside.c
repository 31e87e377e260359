/*
 * Anonymous memory that is watched on a kernel without RWP. A page is armed by moving it aside, to
 * the same place in the alias. Its next access finds a hole, and a handler moves it back. Nothing
 * is copied, and a huge page goes and returns as one.
 *
 * Only a claimer moves a page aside, and never a held one. But a huge page returns under the claim
 * of any one of its pages, so each block has a lock for where its pages are.
 */
#include <stdlib.h>
#include <string.h>

#include "uffd/backing.h"

#define LOCKS 64

struct aside {
    pthread_mutex_t locks[LOCKS];
    uint64_t *whole;  /* by block: it went aside in one piece, and is still in one */
    uint64_t *tabled; /* by block: the alias has a page table there */
    uint64_t words[];
};

static int create(struct mapping *map, struct vmm_error *err)
{
    uint64_t pages = map->layout.pages;
    uint64_t words = bitmap_words(div_round_up(pages, map->layout.huge_pages));
    struct aside *aside = map->state =
        calloc(1, sizeof(*aside) + (2 * words + bitmap_words(pages)) * sizeof(uint64_t));

    if (!aside)
        return error_no_memory(err);
    for (int i = 0; i < LOCKS; i++)
        pthread_mutex_init(&aside->locks[i], NULL);
    aside->whole = aside->words;
    aside->tabled = aside->words + words;
    map->aside = aside->words + 2 * words;
    return alias_create(map, err);
}

static pthread_mutex_t *lock_block(struct mapping *map, uint64_t unit)
{
    pthread_mutex_t *lock = &((struct aside *)map->state)->locks[unit / map->block_units % LOCKS];

    pthread_mutex_lock(lock);
    return lock;
}

static uint8_t *alias_of(const struct mapping *map, uint64_t unit)
{
    return map->alias + unit * map->unit_bytes;
}

static struct span first_block(const struct mapping *map, struct span span)
{
    return (struct span){span.first, min_u64(span.end, (span.first | (map->block_units - 1)) + 1)};
}

static bool any_aside(const struct mapping *map, struct span span)
{
    return bitmap_find(map->aside, span.first, span.end, true) < span.end;
}

/* Before a part of a block is treated apart. Freeing part of a huge page would free nothing. */
static void break_up(struct mapping *map, struct span span)
{
    struct aside *aside = map->state;
    uint64_t block = span.first / map->block_units;

    if (span_length(span) == map->block_units)
        return;
    if (bitmap_test(aside->whole, block))
        madvise(alias_of(map, span.first), map->unit_bytes, MADV_COLD);
    bitmap_clear(aside->whole, block, 1);
    bitmap_set(aside->tabled, block, 1);
}

/* Moves pages that have data, and returns where it stopped: the kernel may have pinned one. */
static uint64_t move_aside(struct mapping *map, struct span span)
{
    struct aside *aside = map->state;
    uint64_t block = span.first / map->block_units, done;
    bool whole = span_length(span) == map->block_units;

    if (whole && bitmap_test(aside->tabled, block) && alias_renew(map, span))
        return span.first;
    done = alias_take(map, span, span.first);
    bitmap_set(map->aside, span.first, done);
    whole &= done == map->block_units;
    (whole ? bitmap_set : bitmap_clear)(aside->whole, block, 1);
    (whole ? bitmap_clear : bitmap_set)(aside->tabled, block, 1);
    return span.first + done;
}

static int arm(struct mapping *map, int uffd, struct span span)
{
    pthread_mutex_t *lock = lock_block(map, span.first);
    uint64_t data[BLOCK_MAP_WORDS];

    (void)uffd;
    memset(data, 0, bitmap_words(span_length(span)) * sizeof(*data));
    break_up(map, span);
    find_anonymous_data(map, span, data);
    for (uint64_t i = 0, run; (run = bitmap_next_run(data, &i, span_length(span))); i += run)
        move_aside(map, (struct span){span.first + i, span.first + i + run});
    pthread_mutex_unlock(lock);
    return 0;
}

static void disarm(struct mapping *map, int uffd, struct span span, struct span if_whole)
{
    struct aside *aside = map->state;
    pthread_mutex_t *lock = lock_block(map, span.first);
    uint64_t block = span.first / map->block_units;

    if (bitmap_test(aside->whole, block))
        span = if_whole;
    break_up(map, span);
    bitmap_clear(aside->whole, block, 1);
    /* Whoever moved it back may have done so before this fault began to wait. */
    if (!any_aside(map, span))
        uffd_wake(uffd, address_of(map, span.first), bytes_in(map, span));
    for (uint64_t run; (run = bitmap_next_run(map->aside, &span.first, span.end));
         span.first += run) {
        alias_return(map, uffd, (struct span){span.first, span.first + run}, span.first);
        bitmap_clear(map->aside, span.first, run);
    }
    pthread_mutex_unlock(lock);
}

static int find_accessed(struct mapping *map, struct span span, uint64_t *accessed)
{
    return find_present(map, span, 0, accessed);
}

static void find_data(struct mapping *map, struct span span, uint64_t *data)
{
    pthread_mutex_t *lock = lock_block(map, span.first);

    if (bitmap_find(map->aside, span.first, span.end, false) < span.end)
        find_anonymous_data(map, span, data);
    for (uint64_t unit = span.first, run; (run = bitmap_next_run(map->aside, &unit, span.end));
         unit += run)
        bitmap_set(data, unit - span.first, run);
    pthread_mutex_unlock(lock);
}

static int drop(struct mapping *map, struct span rest)
{
    struct aside *aside = map->state;
    int ret = 0;

    if (!any_aside(map, rest))
        return drop_entries(map, rest);
    for (struct span part; !ret && rest.first < rest.end; rest.first = part.end) {
        pthread_mutex_t *lock = lock_block(map, rest.first);

        part = first_block(map, rest);
        break_up(map, part);
        ret = madvise(alias_of(map, part.first), bytes_in(map, part), MADV_DONTNEED) ? -errno : 0;
        if (!ret) {
            bitmap_clear(map->aside, part.first, span_length(part));
            bitmap_clear(aside->whole, part.first / map->block_units, 1);
            ret = drop_entries(map, part);
        }
        pthread_mutex_unlock(lock);
    }
    return ret;
}

/* What is aside is copied, since the guest may want it back at any moment. */
static int read_unseen(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    struct span span = loan->span;

    if (!any_aside(map, span))
        return read_in_place(map, loan, err);

    pthread_mutex_t *lock = lock_block(map, span.first);

    for (struct span run = span; run.first < span.end; run.first = run.end) {
        bool aside = bitmap_test(map->aside, run.first);

        run.end = bitmap_find(map->aside, run.first, span.end, !aside);
        memcpy(loan->room + (run.first - span.first) * map->unit_bytes,
               aside ? alias_of(map, run.first) : address_of(map, run.first), bytes_in(map, run));
    }
    pthread_mutex_unlock(lock);
    loan->data = loan->room;
    return 0;
}

/* Pages that are aside and claimed keep still with no protection, and stay there if this fails. */
static int lend(struct mapping *map, struct loan *loan, struct vmm_error *err)
{
    struct span *span = &loan->span;

    if (!loan->evict)
        return lend_protected(map, loan, err);

    pthread_mutex_t *lock = lock_block(map, span->first);
    int ret;

    break_up(map, *span);
    for (uint64_t unit;
         (unit = bitmap_find(map->aside, span->first, span->end, false)) < span->end;) {
        struct span run = {unit, bitmap_find(map->aside, unit, span->end, true)};
        uint64_t end = move_aside(map, run);

        if (end < run.end)
            span->end = end;
    }
    break_up(map, *span);
    pthread_mutex_unlock(lock);
    if (!span_length(*span))
        return error_pinned(err);
    loan->data = alias_of(map, span->first);
    ret = loan->use(loan, err);
    if (!ret && (ret = drop(map, *span)))
        ret = error_code(err, ret, "cannot free guest memory");
    return ret;
}

static uint64_t resident_bytes(struct mapping *map)
{
    uint64_t bytes = 0;

    for (struct span rest = {0, map->units}, part; rest.first < rest.end; rest.first = part.end) {
        pthread_mutex_t *lock = lock_block(map, rest.first);

        part = first_block(map, rest);
        bytes += count_resident(map, address_of(map, part.first), bytes_in(map, part));
        if (any_aside(map, part))
            bytes += count_resident(map, alias_of(map, part.first), bytes_in(map, part));
        pthread_mutex_unlock(lock);
    }
    return bytes;
}

const struct backing backing_aside = {
    .create = create,
    .drop = drop,
    .find_data = find_data,
    .read = read_unseen,
    .resident_bytes = resident_bytes,
    .huge = true,
    .zero_page = true,
    .protection_mode = UFFDIO_REGISTER_MODE_WP,
    .protect = protect_writes,
    .lend = lend,
    .shed = spare_swapped,
    .arm = arm,
    .disarm = disarm,
    .find_accessed = find_accessed,
};
