#include "vmm/machine/guest.h"

static int save(struct vm *vm, struct state *state, struct vmm_error *err)
{
    int ret = arch_save(vm, state, err);

    if (!ret)
        arch_mark_dirty(vm);
    return ret;
}

const struct guest_ops guest_ops = {
    arch_name,
    kvm_open,
    arch_memory_layout,
    arch_has_nested_paging,
    vm_create,
    vm_destroy,
    vm_attach_device,
    vm_add_doorbell,
    arch_boot,
    arch_save_model,
    save,
    arch_load,
    arch_ctrl_alt_del,
};
