#include "vmm/core/boot_timer.h"
#include "vmm/machine/guest.h"

static int boot(struct vm *vm, const struct boot_image *image, struct vmm_error *err)
{
    int ret = image->timed ? boot_timer_start(vm, arch_boot_timer_gpa, err) : 0;

    return ret ? ret : arch_boot(vm, image, err);
}

static int save(struct vm *vm, struct state *state, struct vmm_error *err)
{
    int ret = arch_save(vm, state, err);

    if (!ret)
        arch_mark_dirty(vm);
    return ret;
}

static int load(struct vm *vm, struct state *state, enum wake_reason wake, struct vmm_error *err)
{
    int ret = wake == WAKE_ROLLED_BACK && !guest_ops.has_nested_paging(vm->config.kvm_fd)
                  ? vm_drop_shadow_pages(vm, arch_boot_timer_gpa, err)
                  : 0;

    return ret ? ret : arch_load(vm, state, wake, err);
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
    boot,
    arch_save_model,
    save,
    load,
    arch_ctrl_alt_del,
};
