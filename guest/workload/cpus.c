#include "guest/workload/runtime.h"

#define START_TIMEOUT_NS (120000 * NS_PER_MS)

static unsigned cpu_count;
static unsigned busy_count;
static unsigned job_number;
static cpus_job *current_job;

/* Both divide first, so that they do not overflow in the life of a guest. */
uint64_t cycles_to_ns(uint64_t cycles)
{
    uint64_t per_ms = platform_cycles_per_ms();
    return cycles / per_ms * NS_PER_MS + cycles % per_ms * NS_PER_MS / per_ms;
}

uint64_t ns_to_cycles(uint64_t ns)
{
    uint64_t per_ms = platform_cycles_per_ms();
    return ns / NS_PER_MS * per_ms + ns % NS_PER_MS * per_ms / NS_PER_MS;
}

bool cpus_busy(void)
{
    return __atomic_load_n(&busy_count, __ATOMIC_ACQUIRE) != 0;
}

void cpus_start(unsigned count)
{
    uint64_t deadline = platform_cycles() + ns_to_cycles(START_TIMEOUT_NS);

    cpu_count = count;
    if (count == 1)
        return;
    __atomic_store_n(&busy_count, count - 1, __ATOMIC_RELEASE);
    platform_start_cpus(count, (uint64_t)ram_alloc((uint64_t)(count - 1) * STACK_BYTES));
    while (cpus_busy()) {
        if (platform_cycles() >= deadline)
            fail("a CPU did not start; cpus= must not exceed the machine's CPUs");
        platform_sleep(deadline);
    }
}

void cpus_dispatch(cpus_job *job)
{
    if (cpu_count == 1)
        return;
    current_job = job;
    __atomic_store_n(&busy_count, cpu_count - 1, __ATOMIC_RELAXED);
    __atomic_add_fetch(&job_number, 1, __ATOMIC_SEQ_CST);
    platform_wake_others();
}

void cpus_join(void)
{
    while (cpus_busy())
        platform_sleep(NO_DEADLINE);
}

void cpus_run(cpus_job *job)
{
    cpus_dispatch(job);
    job(0);
    cpus_join();
}

void cpus_secondary(unsigned cpu)
{
    for (unsigned done = 0;; done++) {
        if (__atomic_sub_fetch(&busy_count, 1, __ATOMIC_SEQ_CST) == 0)
            platform_wake_first();
        while (__atomic_load_n(&job_number, __ATOMIC_ACQUIRE) == done)
            platform_sleep(NO_DEADLINE);
        current_job(cpu);
    }
}
