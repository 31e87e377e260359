/* What a `struct vmm *` points to: the machine, and what the layers above it keep. */
#pragma once

#include "vmm/base/abi.h"
#include "vmm/machine/control.h"

struct ager;
struct incoming;
struct snapshot_history;

struct vmm {
    struct machine *machine;
    struct ager *ager;         /* NULL unless the configuration asks for it */
    struct incoming *incoming; /* NULL unless the VM came, or is to come, by migration */
    struct snapshot_history *_Atomic history; /* NULL until the first snapshot or restore */
};
