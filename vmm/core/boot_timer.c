#include "vmm/core/boot_timer.h"

#include <inttypes.h>

#include "vmm/base/util.h"

#define BOOTED 123

static uint64_t cpu_time_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (uint64_t)now.tv_sec * NS_PER_SEC + (uint64_t)now.tv_nsec;
}

static uint64_t read_nothing(void *opaque, uint64_t offset, unsigned size)
{
    (void)opaque, (void)offset, (void)size;
    return 0;
}

/* Scripts match this line. */
static void report(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct vm *vm = opaque;
    uint64_t start_ns = size == 1 && value == BOOTED ? atomic_exchange(&vm->boot_ns, 0) : 0;
    uint64_t us = (monotonic_ns() - start_ns) / NS_PER_US;
    uint64_t cpu_us = (cpu_time_ns() - vm->boot_cpu_ns) / NS_PER_US;

    (void)offset;
    if (start_ns)
        log_info(vm->config.log,
                 "Guest-boot-time = %6" PRIu64 " us %" PRIu64 " ms, %6" PRIu64 " CPU us %" PRIu64
                 " CPU ms",
                 us, us / 1000, cpu_us, cpu_us / 1000);
}

int boot_timer_start(struct vm *vm, uint64_t gpa, struct vmm_error *err)
{
    vm->boot_ns = monotonic_ns();
    vm->boot_cpu_ns = cpu_time_ns();
    return bus_add(&vm->bus, BUS_MMIO, gpa, 1, &(struct bus_handler){read_nothing, report, vm},
                   err);
}
