/* Firecracker's boot timer: the guest writes one byte when it has booted, and the log says when. */
#pragma once

#include "vmm/core/vm.h"

int boot_timer_start(struct vm *vm, uint64_t gpa, struct vmm_error *err);
