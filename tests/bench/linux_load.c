/*
 * Loads for the Linux guests of the fleet and spin benchmarks. Each prints "ready", and then
 * answers every line of input with "samples N", the work done so far.
 *
 *   chase MIB HOT_MIB N   fills MIB with pages that compress N to 1, then follows a random cycle of
 *                         pointers through HOT_MIB of it
 *   locks THREADS         contends for a kernel spinlock, and now and then flushes the others' TLBs
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE_BYTES   4096
#define PAGE_WORDS   (PAGE_BYTES / sizeof(uintptr_t))
#define MIB_PAGES    256
#define SAMPLE_STEPS 100

static atomic_ulong samples;
static size_t random_words; /* the rest of a page is zeros */

static void *checked(void *memory)
{
    if (!memory || memory == MAP_FAILED) {
        perror("linux_load");
        exit(EXIT_FAILURE);
    }
    return memory;
}

static void *map_pages(size_t pages)
{
    return checked(
        mmap(NULL, pages * PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

static uint64_t next_random(uint64_t *state)
{
    *state ^= *state << 13;
    *state ^= *state >> 7;
    return *state ^= *state << 17;
}

/* Each link lies at another offset in its page, or all would compete for one cache set. */
static void **link_in(uintptr_t *memory, size_t page)
{
    return (void **)(memory + page * PAGE_WORDS + page * 8 % (PAGE_WORDS / 4));
}

static void *build_cycle(size_t pages, size_t hot_pages)
{
    size_t *order = checked(calloc(pages, sizeof(*order)));
    uintptr_t *memory = map_pages(pages);
    uint64_t state = 1;

    for (size_t page = 0; page < pages; page++) {
        size_t other = next_random(&state) % (page + 1);

        order[page] = order[other];
        order[other] = page;
        for (size_t word = 0; word < random_words; word++)
            memory[page * PAGE_WORDS + word] = next_random(&state);
    }
    for (size_t i = 0; i < hot_pages; i++)
        *link_in(memory, order[i]) = link_in(memory, order[(i + 1) % hot_pages]);

    void *start = link_in(memory, order[0]);
    free(order);
    return start;
}

static void *chase(void *link)
{
    for (;; samples++)
        for (int step = 0; step < SAMPLE_STEPS; step++)
            link = *(void *volatile *)link;
    return NULL;
}

static void *contend(void *unused)
{
    volatile char *page = map_pages(1);

    for (;; samples++) {
        for (int step = 0; step < SAMPLE_STEPS; step++)
            close(dup(STDIN_FILENO));
        *page = 1;
        madvise((void *)page, PAGE_BYTES, MADV_DONTNEED);
    }
    return unused;
}

static void start(void *(*run)(void *), void *argument)
{
    pthread_t thread;

    if (pthread_create(&thread, NULL, run, argument))
        checked(NULL);
}

int main(int argc, char **argv)
{
    size_t first = argc > 2 ? strtoul(argv[2], NULL, 10) : 0;
    size_t second = argc > 3 ? strtoul(argv[3], NULL, 10) : 0;
    size_t ratio = argc > 4 ? strtoul(argv[4], NULL, 10) : 0;
    char line[64];

    if (second && second <= first && ratio && ratio <= PAGE_WORDS &&
        strcmp(argv[1], "chase") == 0) {
        random_words = PAGE_WORDS / ratio;
        start(chase, build_cycle(first * MIB_PAGES, second * MIB_PAGES));
    } else if (first && strcmp(argv[1], "locks") == 0) {
        while (first--)
            start(contend, NULL);
    } else {
        fputs("usage: linux_load chase MIB HOT_MIB N | locks THREADS\n", stderr);
        return EXIT_FAILURE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof(line), stdin))
        printf("samples %lu\n", samples);
    return EXIT_SUCCESS;
}
