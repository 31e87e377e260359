/* Takes the place of uffd/block.c, for test_small_blocks.py. */
#include "uffd/internal.h"

uint64_t block_pages_for(size_t page_bytes, uint64_t pmd_pages)
{
    (void)page_bytes;
    return min_u64(pmd_pages, 64);
}
