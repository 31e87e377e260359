/* The little that the workloads need of an operating system: console, RAM, time and CPUs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "guest/workload/platform.h"

#define NS_PER_US 1000UL
#define NS_PER_MS 1000000UL
#define NO_KEY    (-1)

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t round_up(uint64_t value, uint64_t power_of_two)
{
    return (value + power_of_two - 1) & ~(power_of_two - 1);
}

/* Console. print() knows %s, and %lu and %lx for uint64_t. Any CPU may print; CPU 0 reads. */
__attribute__((format(printf, 1, 2))) void print(const char *format, ...);
void console_put(uint8_t byte);
void console_enable_input(void);
int console_poll(void);
/* Sleeps until a byte arrives, or returns NO_KEY at `deadline`. */
int console_wait(uint64_t deadline);
/* Prints `error TEXT` and powers off. */
_Noreturn void fail(const char *text);

/* RAM. Only CPU 0 calls the first three, and none of them after ram_claim(). */
void ram_add(uint64_t gpa, uint64_t size_bytes);
/* Zeroed memory right after the image, aligned to 4 KiB. */
void *ram_alloc(uint64_t size_bytes);
/* Takes all free RAM from `base_gpa` up as the arena, in whole 2 MiB blocks; returns its size. */
uint64_t ram_claim(uint64_t base_gpa);
/* The address of a byte of the arena, which skips the holes in RAM. */
uint64_t ram_arena_gpa(uint64_t offset);
uint64_t ram_end_gpa(void);

/* Time. */
uint64_t cycles_to_ns(uint64_t cycles);
uint64_t ns_to_cycles(uint64_t ns);

/* CPUs. CPU 0 hands the same job to all the others, which sleep between jobs. */
typedef void cpus_job(unsigned cpu);
void cpus_start(unsigned count);
void cpus_dispatch(cpus_job *job);
/* Whether another CPU is still in the job. The last one to finish wakes CPU 0. */
bool cpus_busy(void);
void cpus_join(void);
/* Runs the job on every CPU, this one included, and waits for all. */
void cpus_run(cpus_job *job);
_Noreturn void cpus_secondary(unsigned cpu);

/* The compiler may call these two by itself. */
void *memset(void *to, int byte, size_t size_bytes);
void *memcpy(void *to, const void *from, size_t size_bytes);
