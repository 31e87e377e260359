#include "uffd/table.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int table_create(struct table *table, uint64_t units)
{
    size_t bytes = units * sizeof(*table->words);
    void *words = reserve_memory(bytes);

    if (!words)
        return -ENOMEM;
    /* A boot touches a few words, which must not cost a huge page. */
    madvise(words, bytes, MADV_NOHUGEPAGE);
    table->words = words;
    table->units = units;
    table->initial = PLACE_HERE;
    return 0;
}

void table_destroy(struct table *table)
{
    if (table->words)
        munmap((void *)table->words, table->units * sizeof(*table->words));
}

bool table_start_as(struct table *table, enum place place)
{
    if (atomic_exchange(&table->written, true))
        return false;
    table->initial = place;
    return true;
}

static void note_written(struct table *table)
{
    if (!atomic_load_explicit(&table->written, memory_order_relaxed))
        table->written = true;
}

static uint32_t with_place(const struct table *table, uint32_t word)
{
    return place_of(word) == PLACE_UNSET ? word | table->initial : word;
}

uint32_t table_load(const struct table *table, uint64_t unit)
{
    return with_place(table, table->words[unit]);
}

uint64_t table_run_end(const struct table *table, struct span span, uint32_t mask, uint32_t value)
{
    while (span.first < span.end && (table_load(table, span.first) & mask) == value)
        span.first++;
    return span.first;
}

/* Adds `amount` to a word that is in `place`, unclaimed, and has no bit of `refuse`. */
static bool add_if(struct table *table, uint64_t unit, enum place place, uint32_t refuse,
                   uint32_t amount)
{
    /* Starting with a write spares a new part of the table the fault that a read would add. */
    uint32_t seen = unit % 1024 ? table->words[unit] : atomic_fetch_or(&table->words[unit], 0);
    uint32_t word;

    do {
        word = with_place(table, seen);
        if ((word & (UNIT_PLACE | UNIT_CLAIMED | refuse)) != place)
            return false;
    } while (!atomic_compare_exchange_weak(&table->words[unit], &seen, word + amount));
    return true;
}

struct span table_claim(struct table *table, uint64_t unit, struct span window, struct claim claim)
{
    uint32_t bits = UNIT_CLAIMED | claim.mark;
    struct span got = {unit, unit};

    note_written(table);
    while (got.end < window.end && add_if(table, got.end, claim.place, claim.refuse, bits))
        got.end++;
    while (got.end > unit && got.first > window.first &&
           add_if(table, got.first - 1, claim.place, claim.refuse, bits))
        got.first--;
    return got;
}

bool table_publish(struct table *table, struct span span, enum place place, uint32_t mark)
{
    uint32_t keep = UNIT_HOLDS | (place == PLACE_HERE ? UNIT_FETCHED : 0);
    bool faulted = false;

    for (uint64_t unit = span.first; unit < span.end; unit++) {
        _Atomic uint32_t *word = &table->words[unit];
        uint32_t seen = *word;

        while (!atomic_compare_exchange_weak(word, &seen, (seen & keep) | place | mark))
            ;
        if (seen & UNIT_SLEEPERS)
            syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
        faulted |= (seen & UNIT_FAULTED) != 0;
    }
    return faulted;
}

/* Sets `flag` in a claimed word and returns the result, or 0 if it is not claimed. */
static uint32_t flag_claim(struct table *table, uint64_t unit, uint32_t flag)
{
    uint32_t seen = table->words[unit];

    while (seen & UNIT_CLAIMED)
        if (atomic_compare_exchange_weak(&table->words[unit], &seen, seen | flag))
            return seen | flag;
    return 0;
}

void table_wait(struct table *table, uint64_t unit)
{
    uint32_t word = flag_claim(table, unit, UNIT_SLEEPERS);

    if (word)
        syscall(SYS_futex, &table->words[unit], FUTEX_WAIT_PRIVATE, word, NULL, NULL, 0);
}

bool table_defer_fault(struct table *table, uint64_t unit)
{
    return flag_claim(table, unit, UNIT_FAULTED) != 0;
}

uint64_t table_hold(struct table *table, struct span span)
{
    note_written(table);
    while (span.first < span.end && add_if(table, span.first, PLACE_HERE, 0, UNIT_HOLD))
        span.first++;
    return span.first;
}

void table_release(struct table *table, struct span span)
{
    for (uint64_t unit = span.first; unit < span.end; unit++)
        atomic_fetch_sub(&table->words[unit], UNIT_HOLD);
}
