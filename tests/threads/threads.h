/*
 * A guest of plain threads, for hosts without KVM. It is the built-in guest's own code, compiled
 * for the host: platform.c is beneath it, and guest.c stands in for KVM.
 *
 * All of its variables and stacks lie in one section, which is its saved state. The program is not
 * position-independent, so that state is good in any process of the same program. A vCPU stops only
 * in platform.c, where no pointer into guest memory or frame of the host's is in use.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <ucontext.h>

#define THREADS_MAX_CPUS 16

/* ---- platform.c ---- */

void threads_boot(const char *cmdline, unsigned cpus, uint64_t memory_bytes);

/* Where a vCPU goes on. It returns to threads_host(). */
ucontext_t *threads_context(unsigned cpu);

/*
 * The parts of the saved state, from index 0 on. NULL after the last, or if the first is unsound.
 */
void *threads_state(unsigned index, size_t *size_bytes);

/* ---- balloon.c ---- */

/* Returns the end of the memory that it leaves to the workload. */
uint64_t balloon_start(uint64_t end_gpa);
void balloon_poll(void);

/* ---- disk.c ---- */

void disk_start(void);
void disk_poll(void);

/* ---- guest.c, on a vCPU's thread ---- */

unsigned threads_cpu(void);
bool threads_must_stop(void);
ucontext_t *threads_host(void);

uint8_t *threads_memory(void);
void threads_wrote(const void *address, size_t size_bytes);

uint8_t threads_uart(unsigned reg, uint8_t value, bool write);

/* A register of the virtio device with that number. Reads give all ones if there is none. */
uint32_t threads_virtio(unsigned device, unsigned offset, uint32_t value, bool write);

/* As platform_sleep(), with a deadline on the real-time clock. */
void threads_sleep(uint64_t deadline_ns);
void threads_wake(unsigned cpu);
void threads_exit(bool reset);
