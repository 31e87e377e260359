/* Alone in its file, so that a test can link a monitor with the blocks of another page size. */
#include "uffd/backing.h"

/* The huge page of 16 KiB pages. That of 64 KiB pages is 512 MiB, too much to fetch for a fault. */
#define MAX_BLOCK_BYTES (32 * MIB)
/* One word of a bitmap. */
#define SMALL_BLOCK_PAGES 64

uint64_t block_pages_for(size_t page_bytes, uint64_t pmd_pages)
{
    return pmd_pages * page_bytes > MAX_BLOCK_BYTES ? SMALL_BLOCK_PAGES : pmd_pages;
}
