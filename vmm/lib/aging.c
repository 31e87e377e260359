/* The public calls for aging. */
#include "vmm/aging/aging.h"
#include "vmm/lib/handle.h"

int vmm_get_heat(struct vmm *vm, struct vmm_heat_cell *cells, size_t count, struct vmm_error *err)
{
    return ager_get_heat(vm->ager, cells, count, err);
}

int vmm_reclaim(struct vmm *vm, uint64_t bytes, uint64_t *reclaimed_bytes, struct vmm_error *err)
{
    return ager_reclaim(vm->ager, bytes, reclaimed_bytes, err);
}
