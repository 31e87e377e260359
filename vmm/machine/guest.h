/*
 * What runs a machine's guest. The library's is KVM, in kvm.c, which holds nothing else: a program
 * that defines `guest_ops` itself is linked without it, as the tests' guest of threads is.
 */
#pragma once

#include "vmm/core/arch.h"

/* Each is as the call in vm.h or arch.h that kvm.c names. */
struct guest_ops {
    const char *arch;
    int (*open)(struct vmm_error *err);
    unsigned (*memory_layout)(uint64_t size_bytes, struct memory_region *regions);
    bool (*has_nested_paging)(int fd);
    int (*create)(const struct vm_config *config, struct state *model, struct vm **vm,
                  struct vmm_error *err);
    void (*destroy)(struct vm *vm);
    int (*attach_device)(struct vm *vm, enum slot_kind kind, const struct bus_handler *handler,
                         const struct device_slot **slot, struct vmm_error *err);
    int (*add_doorbell)(struct vm *vm, uint64_t address, uint32_t value, int event_fd,
                        struct vmm_error *err);
    int (*boot)(struct vm *vm, const struct boot_image *image, struct vmm_error *err);
    int (*save_model)(struct vm *vm, struct state *state, struct vmm_error *err);
    int (*save)(struct vm *vm, struct state *state, struct vmm_error *err);
    int (*load)(struct vm *vm, struct state *state, enum wake_reason wake, struct vmm_error *err);
    int (*ctrl_alt_del)(struct vm *vm, struct vmm_error *err);
};

extern const struct guest_ops guest_ops;
