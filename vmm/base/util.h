/* Small arithmetic, clock and descriptor helpers. Any thread. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

#define NS_PER_US  UINT64_C(1000)
#define NS_PER_MS  UINT64_C(1000000)
#define NS_PER_SEC UINT64_C(1000000000)

#define ARRAY_SIZE(array)                   (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t div_round_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline uint64_t align_down(uint64_t value, uint64_t unit)
{
    return value - value % unit;
}

static inline uint64_t align_up(uint64_t value, uint64_t unit)
{
    return div_round_up(value, unit) * unit;
}

/* Whether [start, start + length) lies within [0, limit), whatever the values. */
static inline bool range_within(uint64_t start, uint64_t length, uint64_t limit)
{
    return start <= limit && length <= limit - start;
}

bool is_all_zero(const void *data, size_t length);

size_t host_page_bytes(void);

/*
 * Zeroed address space, of which only what is written costs memory. NULL on failure; munmap() it.
 */
void *reserve_memory(size_t bytes);

uint64_t monotonic_ns(void);
uint64_t boottime_ns(void); /* goes on while the host sleeps */
uint64_t realtime_ns(void);

/* Zero if `then_ns` came from a clock that is ahead of this host's. */
static inline uint64_t realtime_since_ns(uint64_t then_ns)
{
    return max_u64(realtime_ns(), then_ns) - then_ns;
}

#define DEADLINE_NEVER UINT64_MAX

/* A monotonic deadline; a negative timeout gives DEADLINE_NEVER. */
uint64_t deadline_after_ms(int64_t timeout_ms);

/* The time left, as poll() takes it. */
int deadline_poll_ms(uint64_t deadline_ns);

/* pthread_cond_wait() until a monotonic deadline. False once that has passed. */
bool cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns);

/* Closes `*fd` unless it is negative, and sets it to -1. Keeps errno. */
void close_fd(int *fd);

/* Non-blocking eventfds. event_create() returns the fd or a negative errno. */
int event_create(void);
void event_signal(int fd);
uint64_t event_drain(int fd);

int random_bytes(void *buffer, size_t length);
