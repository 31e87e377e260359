#include "vmm/base/util.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

bool is_all_zero(const void *data, size_t length)
{
    const uint8_t *bytes = data;

    return length == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, length - 1) == 0);
}

void *reserve_memory(size_t bytes)
{
    void *area = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    return area == MAP_FAILED ? NULL : area;
}

size_t host_page_bytes(void)
{
    return (size_t)getpagesize();
}

static uint64_t clock_ns(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * NS_PER_SEC + (uint64_t)now.tv_nsec;
}

uint64_t monotonic_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

uint64_t boottime_ns(void)
{
    return clock_ns(CLOCK_BOOTTIME);
}

uint64_t realtime_ns(void)
{
    return clock_ns(CLOCK_REALTIME);
}

uint64_t deadline_after_ms(int64_t timeout_ms)
{
    if (timeout_ms < 0 || (uint64_t)timeout_ms > INT64_MAX / NS_PER_MS)
        return DEADLINE_NEVER;
    return monotonic_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

int deadline_poll_ms(uint64_t deadline_ns)
{
    uint64_t now_ns = monotonic_ns();

    if (deadline_ns == DEADLINE_NEVER)
        return -1;
    if (deadline_ns <= now_ns)
        return 0;
    return (int)min_u64(div_round_up(deadline_ns - now_ns, NS_PER_MS), INT_MAX);
}

bool cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns)
{
    struct timespec at = {(time_t)(deadline_ns / NS_PER_SEC), (long)(deadline_ns % NS_PER_SEC)};

    if (deadline_ns == DEADLINE_NEVER)
        return pthread_cond_wait(cond, mutex) == 0;
    return pthread_cond_clockwait(cond, mutex, CLOCK_MONOTONIC, &at) != ETIMEDOUT;
}

void close_fd(int *fd)
{
    int saved_errno = errno;

    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved_errno;
}

int event_create(void)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    return fd < 0 ? -errno : fd;
}

void event_signal(int fd)
{
    /* It fails only when the counter is full, and then the fd is readable already. */
    (void)eventfd_write(fd, 1);
}

uint64_t event_drain(int fd)
{
    eventfd_t count;

    return eventfd_read(fd, &count) == 0 ? count : 0;
}

int random_bytes(void *buffer, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t n = getrandom((uint8_t *)buffer + done, length - done, 0);

        if (n < 0 && errno != EINTR)
            return -errno;
        done += n > 0 ? (size_t)n : 0;
    }
    return 0;
}
