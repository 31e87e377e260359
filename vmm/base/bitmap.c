#include "vmm/base/bitmap.h"

#include <stdlib.h>

#include "vmm/base/util.h"

static uint64_t load_word(const uint64_t *map, uint64_t bit)
{
    return __atomic_load_n(&map[bit / 64], __ATOMIC_RELAXED);
}

static uint64_t next_word(uint64_t bit)
{
    return (bit | 63) + 1;
}

/* The part of [bit, end) that lies in the word of `bit`. */
static uint64_t word_mask(uint64_t bit, uint64_t end)
{
    uint64_t mask = UINT64_MAX << (bit % 64);

    return end < next_word(bit) ? mask & ~(UINT64_MAX << (end % 64)) : mask;
}

uint64_t *bitmap_new(uint64_t bits)
{
    return calloc(max_u64(bitmap_words(bits), 1), sizeof(uint64_t));
}

void bitmap_set(uint64_t *map, uint64_t first, uint64_t count)
{
    for (uint64_t bit = first, end = first + count; bit < end; bit = next_word(bit))
        __atomic_fetch_or(&map[bit / 64], word_mask(bit, end), __ATOMIC_RELEASE);
}

void bitmap_clear(uint64_t *map, uint64_t first, uint64_t count)
{
    for (uint64_t bit = first, end = first + count; bit < end; bit = next_word(bit))
        __atomic_fetch_and(&map[bit / 64], ~word_mask(bit, end), __ATOMIC_RELAXED);
}

void bitmap_or(uint64_t *map, const uint64_t *other, uint64_t bits)
{
    for (uint64_t bit = 0; bit < bits; bit += 64) {
        uint64_t word = load_word(other, bit) & word_mask(bit, bits);

        if (word)
            __atomic_fetch_or(&map[bit / 64], word, __ATOMIC_RELAXED);
    }
}

uint64_t bitmap_count(const uint64_t *map, uint64_t first, uint64_t end)
{
    uint64_t count = 0;

    for (uint64_t bit = first; bit < end; bit = next_word(bit))
        count += (uint64_t)__builtin_popcountll(load_word(map, bit) & word_mask(bit, end));
    return count;
}

uint64_t bitmap_find(const uint64_t *map, uint64_t first, uint64_t end, bool value)
{
    for (uint64_t bit = first; bit < end; bit = next_word(bit)) {
        uint64_t word = load_word(map, bit);
        uint64_t found = (value ? word : ~word) & word_mask(bit, end);

        if (found)
            return align_down(bit, 64) + (uint64_t)__builtin_ctzll(found);
    }
    return end;
}

uint64_t bitmap_next_run(const uint64_t *map, uint64_t *first, uint64_t end)
{
    *first = bitmap_find(map, *first, end, true);
    return *first == end ? 0 : bitmap_find(map, *first + 1, end, false) - *first;
}
