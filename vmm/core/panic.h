/*
 * Two ways for a guest to say that it has panicked. One is the pvpanic device, whose driver may be
 * a module that is not loaded yet, or missing. The other needs no driver: with PANIC_OPTION on its
 * command line, Linux asks for a warm reset after a panic and for a cold one otherwise.
 */
#pragma once

#include "vmm/core/vm.h"

#define PANIC_OPTION       "reboot=panic_warm"
#define PANIC_DEVICE_BYTES 2

/* Adds the device. `mark_gpa` is 8 bytes of reserved RAM, so what they say travels with a guest. */
int panic_init(struct vm *vm, enum bus_space space, uint64_t base, uint64_t mark_gpa,
               struct vmm_error *err);

/* At a boot: notes whether a warm reset will mean a panic. */
int panic_prepare(struct vm *vm, const char *cmdline, struct vmm_error *err);

/* On a vCPU's thread: ends the VM as reset, or as panicked. */
void vm_reset(struct vm *vm, bool warm);
