/* A one-shot timer that the event loop can watch. */
#pragma once

#include <sys/timerfd.h>

#include "vmm/base/util.h"

/* Returns the descriptor, or -1 with errno. event_drain() acknowledges an expiry. */
static inline int timer_open(void)
{
    return timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
}

static inline void timer_arm(int fd, uint64_t deadline_ns)
{
    struct itimerspec when = {
        .it_value = {(time_t)(deadline_ns / NS_PER_SEC), (long)(deadline_ns % NS_PER_SEC)}};

    timerfd_settime(fd, TFD_TIMER_ABSTIME, &when, NULL);
}
