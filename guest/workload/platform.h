/* What each architecture provides to the portable workloads. Addresses are guest-physical. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define STACK_BYTES 8192
#define NO_DEADLINE UINT64_MAX

#ifdef WORKLOAD_ON_THREADS
/* On the tests' guest of threads, memory lies anywhere, and no hypervisor logs writes. */
void *at_address(uint64_t gpa);
uint64_t gpa_of(const void *address);
void platform_wrote(const void *address, uint64_t size_bytes);
#else
static inline void *at_address(uint64_t gpa)
{
    return (void *)gpa; /* NOLINT(performance-no-int-to-ptr): memory is mapped one to one */
}

#define gpa_of(address)                     ((uint64_t)(address))
#define platform_wrote(address, size_bytes) ((void)0)
#endif

/* Reports RAM with ram_add() and returns the command line. Runs first, on CPU 0. */
const char *platform_discover(uint64_t boot_info_gpa);

/* Maps all RAM and sets up the clock and CPU 0's interrupts. */
void platform_init(void);

/*
 * Starts CPUs 1 to count - 1 in cpus_secondary(). CPU n's stack ends at stacks + n *
 * STACK_BYTES.
 */
void platform_start_cpus(unsigned count, uint64_t stacks_gpa);

/*
 * Halts this CPU until the cycle counter reaches `deadline`, it is woken or, on CPU 0, console
 * input arrives. A wake-up that came since the last call is not lost. It may return early.
 */
void platform_sleep(uint64_t deadline);
void platform_wake_first(void);
void platform_wake_others(void);

uint64_t platform_cycles(void);
uint64_t platform_cycles_per_ms(void);

uint8_t platform_uart_read(unsigned reg);
void platform_uart_write(unsigned reg, uint8_t value);

_Noreturn void platform_power_off(void);
_Noreturn void platform_reset(void);

/* The portable entry points, called from the start-up code with a stack. */
_Noreturn void guest_main(uint64_t boot_info_gpa);
_Noreturn void guest_exception(uint64_t cause, uint64_t address);
