/* Noticing a guest that can never run again, which KVM does not report. */
#pragma once

#include "vmm/core/vcpu.h"

#define HALT_CHECK_MS 2000

/* Ends such a guest. One thread calls it, again after as many ms as it returns. Never blocks. */
int halt_check(struct vm *vm);

/* On a vCPU's thread, after a kick. */
void halt_answer(struct vcpu *vcpu);
