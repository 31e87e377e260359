/* The built-in guest's platform and RAM, on threads. See threads.h. */
#include <signal.h>
#include <time.h>

#define WORKLOAD_ON_THREADS 1
#include "guest/workload/runtime.h"
#include "guest/workload/spec.h"
#include "tests/threads/threads.h"

#define ARENA_GPA          (2 * 1024 * 1024UL)
#define HEAP_BYTES         (THREADS_MAX_CPUS * 32 * 1024UL)
#define THREAD_STACK_BYTES (16 * 1024)

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
extern char __start_workload_state[], __stop_workload_state[];

static char cmdline[SPEC_MAX_BYTES];
static unsigned cpu_count;
static uint64_t arena_gpa, end_gpa, heap_bytes;
static bool started;

/* Outside the section, so that only as much as is in use is saved. */
#define APART __attribute__((section(".bss.apart"), aligned(128)))
APART static char heap[HEAP_BYTES];
APART static struct {
    ucontext_t context;
    char stack[THREAD_STACK_BYTES];
} cpus[THREADS_MAX_CPUS];

/* Not swapcontext(), which on arm64 would leave an address in the C library. */
static void stop_if_told(void)
{
    volatile bool resumed = false;

    if (!threads_must_stop())
        return;
    getcontext(&cpus[threads_cpu()].context);
    if (!resumed) {
        resumed = true;
        setcontext(threads_host());
    }
}

static void begin(void)
{
    if (!threads_cpu())
        guest_main(0);
    while (!__atomic_load_n(&started, __ATOMIC_ACQUIRE))
        platform_sleep(NO_DEADLINE);
    cpus_secondary(threads_cpu());
}

static void prepare_cpu(unsigned cpu)
{
    static const int crashes[] = {SIGBUS, SIGSEGV, SIGSYS, SIGILL, SIGFPE, SIGTRAP};
    ucontext_t *context = &cpus[cpu].context;

    context->uc_stack = (stack_t){.ss_sp = cpus[cpu].stack, .ss_size = THREAD_STACK_BYTES};
    sigfillset(&context->uc_sigmask);
    for (size_t i = 0; i < sizeof(crashes) / sizeof(*crashes); i++)
        sigdelset(&context->uc_sigmask, crashes[i]);
    makecontext(context, begin, 0);
}

void threads_boot(const char *text, unsigned count, uint64_t memory_bytes)
{
    for (size_t i = 0; text[i] && i + 1 < sizeof(cmdline); i++)
        cmdline[i] = text[i];
    end_gpa = memory_bytes & ~(ARENA_GPA - 1);
    for (cpu_count = 0; cpu_count < count; cpu_count++) {
        getcontext(&cpus[cpu_count].context);
        prepare_cpu(cpu_count);
    }
}

ucontext_t *threads_context(unsigned cpu)
{
    return &cpus[cpu].context;
}

void *threads_state(unsigned index, size_t *size_bytes)
{
    void *parts[] = {__start_workload_state, heap, cpus};
    size_t sizes[] = {(size_t)(__stop_workload_state - __start_workload_state), heap_bytes,
                      cpu_count * sizeof(*cpus)};

    if (index >= sizeof(parts) / sizeof(*parts) || heap_bytes > HEAP_BYTES ||
        cpu_count > THREADS_MAX_CPUS)
        return NULL;
    *size_bytes = sizes[index];
    return parts[index];
}

void *at_address(uint64_t gpa)
{
    stop_if_told();
    return threads_memory() + gpa;
}

uint64_t gpa_of(const void *address)
{
    return (uint64_t)((const uint8_t *)address - threads_memory());
}

void platform_wrote(const void *address, uint64_t size_bytes)
{
    threads_wrote(address, size_bytes);
}

const char *platform_discover(uint64_t boot_info_gpa)
{
    (void)boot_info_gpa;
    return cmdline;
}

void platform_init(void)
{
    disk_start();
    end_gpa = balloon_start(end_gpa);
}

void platform_start_cpus(unsigned count, uint64_t stacks_gpa)
{
    (void)count, (void)stacks_gpa;
    __atomic_store_n(&started, true, __ATOMIC_RELEASE);
    platform_wake_others();
}

void platform_sleep(uint64_t deadline)
{
    if (!threads_cpu()) {
        balloon_poll();
        disk_poll();
    }
    threads_sleep(deadline);
    stop_if_told();
}

void platform_wake_first(void)
{
    threads_wake(0);
}

void platform_wake_others(void)
{
    for (unsigned cpu = 1; cpu < cpu_count; cpu++)
        threads_wake(cpu);
}

uint64_t platform_cycles(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000 * NS_PER_MS + (uint64_t)now.tv_nsec;
}

uint64_t platform_cycles_per_ms(void)
{
    return NS_PER_MS;
}

uint8_t platform_uart_read(unsigned reg)
{
    stop_if_told();
    return threads_uart(reg, 0, false);
}

void platform_uart_write(unsigned reg, uint8_t value)
{
    threads_uart(reg, value, true);
}

void platform_power_off(void)
{
    for (threads_exit(false);;)
        stop_if_told();
}

void platform_reset(void)
{
    threads_exit(true);
    platform_power_off();
}

void *ram_alloc(uint64_t size_bytes)
{
    char *start = heap + heap_bytes;

    heap_bytes += round_up(size_bytes, 128);
    if (heap_bytes > HEAP_BYTES)
        fail("too little memory for this many CPUs");
    return start;
}

uint64_t ram_claim(uint64_t base_gpa)
{
    arena_gpa = base_gpa > ARENA_GPA ? round_up(base_gpa, ARENA_GPA) : ARENA_GPA;
    return end_gpa - min_u64(arena_gpa, end_gpa);
}

uint64_t ram_arena_gpa(uint64_t offset)
{
    return arena_gpa + offset;
}
