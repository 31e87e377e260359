/*
 * Runs in the Linux guest of test_soak.py: soak_guest MIB DISK. It changes its pages at random, by
 * CPU and by direct disk I/O, and checks them all before it prints each "round N".
 *
 * Every page follows from a seed, and block N of the disk always has the page of seed N. So any
 * copy of the disk suits any snapshot, and a wrong page that reaches the disk shows when it is
 * read.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE_BYTES  4096
#define PAGE_WORDS  (PAGE_BYTES / sizeof(uint64_t))
#define MIB_PAGES   256
#define DISK_BLOCKS 256
#define ROUND_STEPS 400
#define ZEROS       UINT64_MAX

static uint64_t *memory, *seeds;

static void require(int holds, const char *what, size_t page)
{
    if (!holds) {
        printf("bad: %s, page %zu\n", what, page);
        exit(EXIT_FAILURE);
    }
}

/* Odd seeds give pages that compress. */
static uint64_t word_of(uint64_t seed, size_t index)
{
    uint64_t word = (seed * PAGE_WORDS + (seed % 2 ? 0 : index) + 1) * 0x9e3779b97f4a7c15;

    return seed == ZEROS ? 0 : word ^ word >> 31;
}

static uint64_t *data_of(size_t page)
{
    return memory + page * PAGE_WORDS;
}

static void fill(size_t page, uint64_t seed)
{
    seeds[page] = seed;
    for (size_t i = 0; i < PAGE_WORDS; i++)
        data_of(page)[i] = word_of(seed, i);
}

static void check(size_t page)
{
    for (size_t i = 0; i < PAGE_WORDS; i++)
        require(data_of(page)[i] == word_of(seeds[page], i), "wrong contents", page);
}

static void write_out(int disk, size_t page)
{
    require(pwrite(disk, data_of(page), PAGE_BYTES, (off_t)seeds[page] * PAGE_BYTES) == PAGE_BYTES,
            "cannot write", page);
}

/*
 * The disk's turns do not touch the page first, so that the device is the one to find it
 * evicted.
 */
static void step(int disk, size_t page)
{
    switch (random() % 4) {
    case 0:
        check(page);
        fill(page, random() % 8 ? (uint64_t)random() : ZEROS);
        break;
    case 1:
        seeds[page] = (uint64_t)random() % DISK_BLOCKS;
        require(pread(disk, data_of(page), PAGE_BYTES, (off_t)seeds[page] * PAGE_BYTES) ==
                    PAGE_BYTES,
                "cannot read", page);
        break;
    case 2:
        if (seeds[page] < DISK_BLOCKS)
            write_out(disk, page);
        break;
    default:
        /* The page that replaces it may have been in the balloon. */
        madvise(data_of(page), PAGE_BYTES, MADV_DONTNEED);
        fill(page, seeds[page]);
    }
}

int main(int argc, char **argv)
{
    size_t pages = argc == 3 ? strtoul(argv[1], NULL, 10) * MIB_PAGES : 0;
    int disk = pages ? open(argv[2], O_RDWR | O_DIRECT) : -1;

    memory =
        mmap(NULL, pages * PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    seeds = calloc(pages + 1, sizeof(*seeds));
    require(disk >= 0 && memory != MAP_FAILED && seeds, "cannot start", 0);
    for (size_t page = 0; page < pages; page++) {
        fill(page, page % ((size_t)2 * DISK_BLOCKS));
        if (page < DISK_BLOCKS)
            write_out(disk, page);
    }
    for (unsigned round = 0;; round++) {
        printf("round %u\n", round);
        fflush(stdout);
        for (unsigned i = 0; i < ROUND_STEPS; i++) {
            step(disk, (size_t)random() % pages);
            usleep(1000);
        }
        for (size_t page = 0; page < pages; page++)
            check(page);
    }
}
