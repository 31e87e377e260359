/*
 * Loads for the Linux guests of benchmarks. Each prints "ready", and then answers every line of
 * input with "samples N", the work done so far. It sets to work at the first.
 *
 * chase MIB HOT_MIB N STAY waits as many milliseconds as that line says, and fills MIB with pages
 * that compress N to 1. It follows a random cycle of pointers through HOT_MIB of them, and after
 * every STAY samples moves to the next HOT_MIB.
 *
 * redis KEYS BYTES N SKEW has filled the server at /redis.sock with values that compress N to 1. It
 * gets keys by Zipf's law, with an exponent of SKEW hundredths.
 *
 * locks THREADS contends for a kernel spinlock, and now and then flushes the others' TLBs.
 */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PAGE_BYTES   4096
#define PAGE_WORDS   (PAGE_BYTES / sizeof(uintptr_t))
#define MIB_PAGES    256
#define SAMPLE_STEPS 100
/* The work at each step: 2 us on an instruction clock, and next to nothing for the emulator. */
#define STEP_WORK       ".rept 2000\nnop\n.endr"
#define MAX_VALUE_BYTES 8192

static atomic_ulong samples;
static size_t arguments[4], delay_ms;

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

static size_t *shuffled(size_t count, uint64_t *state)
{
    size_t *order = checked(calloc(count, sizeof(*order)));

    for (size_t i = 0; i < count; i++) {
        size_t other = next_random(state) % (i + 1);

        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

static void *build_cycles(size_t pages, size_t hot_pages, size_t compression)
{
    uint64_t state = 1;
    size_t *order = shuffled(hot_pages, &state);
    uintptr_t *memory = map_pages(pages);

    for (size_t page = 0; page < pages; page++)
        for (size_t word = 0; word < PAGE_WORDS / compression; word++)
            memory[page * PAGE_WORDS + word] = next_random(&state);
    for (size_t first = 0; first + hot_pages <= pages; first += hot_pages)
        for (size_t i = 0; i < hot_pages; i++)
            *link_in(memory, first + order[i]) =
                link_in(memory, first + order[(i + 1) % hot_pages]);
    free(order);
    return memory;
}

static void *chase(void *unused)
{
    usleep((useconds_t)delay_ms * 1000);

    void *memory = build_cycles(arguments[0] * MIB_PAGES, arguments[1] * MIB_PAGES, arguments[2]);
    size_t sets = arguments[0] / arguments[1], stay = arguments[3];

    for (size_t set = 0;; set = (set + 1) % sets) {
        void *link = link_in(memory, set * arguments[1] * MIB_PAGES);

        for (size_t done = 0; done < stay; done++, samples++) {
            for (int step = 0; step < SAMPLE_STEPS; step++) {
                link = *(void *volatile *)link;
                __asm__ volatile(STEP_WORK);
            }
        }
    }
    return unused;
}

struct client {
    FILE *in, *out;
    size_t *keys; /* by rank */
    float *below; /* by rank: the weight of those up to it */
};

/* Reads a reply, which must be of this kind and have this many bytes after its first line. */
static void expect_reply(struct client *client, char kind, size_t bytes)
{
    char reply[MAX_VALUE_BYTES + 2];

    if (fflush(client->out) || !fgets(reply, sizeof(reply), client->in) || reply[0] != kind ||
        reply[1] == '-' || fread(reply, 1, bytes, client->in) != bytes)
        checked(NULL);
}

static void *fill_redis(size_t keys, size_t bytes, size_t compression, size_t skew)
{
    static struct client client;
    struct sockaddr_un address = {AF_UNIX, "/redis.sock"};
    uint64_t state = 1, value[MAX_VALUE_BYTES / sizeof(uint64_t)] = {0};
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    double weight = 0;

    while (connect(fd, (struct sockaddr *)&address, sizeof(address)))
        usleep(100000);
    client = (struct client){checked(fdopen(fd, "r")), checked(fdopen(fd, "w")),
                             shuffled(keys, &state), checked(calloc(keys, sizeof(float)))};
    for (size_t key = 0; key < keys; key++) {
        for (size_t word = 0; word < bytes / compression / sizeof(*value); word++)
            value[word] = next_random(&state);
        fprintf(client.out, "*3\r\n$3\r\nSET\r\n$8\r\n%08zu\r\n$%zu\r\n", key, bytes);
        fwrite(value, 1, bytes, client.out);
        fputs("\r\n", client.out);
        expect_reply(&client, '+', 0);
        weight += pow((double)key + 1, (double)skew / -100);
        client.below[key] = (float)weight;
    }
    return &client;
}

static void *ask_redis(void *opaque)
{
    struct client *client = opaque;
    uint64_t state = 2;

    for (;; samples++) {
        size_t low = 0, high = arguments[0] - 1;
        double weight = ldexp((double)next_random(&state), -64) * client->below[high];

        while (low < high) {
            size_t middle = (low + high) / 2;

            if (client->below[middle] < weight)
                low = middle + 1;
            else
                high = middle;
        }
        fprintf(client->out, "GET %08zu\r\n", client->keys[low]);
        expect_reply(client, '$', arguments[1] + 2);
    }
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
    void *(*run)(void *) = contend;
    void *state = NULL;
    size_t threads = 1;
    char line[64];

    for (int i = 2; i < argc && i < 6; i++)
        arguments[i - 2] = strtoul(argv[i], NULL, 10);

    bool complete = argc == 6 && arguments[0] && arguments[1] && arguments[2];

    if (complete && arguments[1] <= arguments[0] && strcmp(argv[1], "chase") == 0) {
        run = chase;
    } else if (complete && arguments[1] <= MAX_VALUE_BYTES && strcmp(argv[1], "redis") == 0) {
        run = ask_redis;
        state = fill_redis(arguments[0], arguments[1], arguments[2], arguments[3]);
    } else if (argc == 3 && strcmp(argv[1], "locks") == 0) {
        threads = arguments[0];
    } else {
        fputs("usage: linux_load chase MIB HOT_MIB N STAY | redis KEYS BYTES N SKEW | locks "
              "THREADS\n",
              stderr);
        return EXIT_FAILURE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof(line), stdin)) {
        printf("samples %lu\n", samples);
        if (threads)
            delay_ms = strtoul(line, NULL, 10);
        for (; threads; threads--)
            start(run, state);
    }
    return EXIT_SUCCESS;
}
