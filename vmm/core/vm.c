#include "vmm/core/vm.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/core/arch.h"

int kvm_ioctl_named(int fd, unsigned long request, unsigned long argument, const char *name,
                    struct vmm_error *err)
{
    int ret;

    do
        ret = kvm_call(fd, request, argument);
    while (ret < 0 && errno == EINTR);
    return ret < 0 ? error_errno(err, "%s failed", name) : ret;
}

int kvm_open(struct vmm_error *err)
{
    int fd = host_open(HOST_KVM);

    if (fd < 0 && (errno == EACCES || errno == EPERM))
        return error_set(err, errno,
                         "no permission to open /dev/kvm; join the group that owns it "
                         "(usually kvm) and log in again");
    if (fd < 0)
        return error_set(err, errno,
                         "cannot open /dev/kvm (%s); turn virtualization on in the "
                         "firmware and load the kvm module",
                         strerrordesc_np(errno));
    if (kvm_call(fd, KVM_GET_API_VERSION, 0) != KVM_API_VERSION ||
        !kvm_capability(fd, KVM_CAP_IMMEDIATE_EXIT)) {
        close_fd(&fd);
        return error_set(err, ENOTSUP, "/dev/kvm is not a usable KVM; use Linux 5.10 or later");
    }
    return fd;
}

int kvm_capability(int fd, long capability)
{
    int value = kvm_call(fd, KVM_CHECK_EXTENSION, (unsigned long)capability);

    return value < 0 ? 0 : value;
}

static int set_memory_slots(void *opaque, bool log_dirty, struct vmm_error *err)
{
    struct vm *vm = opaque;
    int ret = 0;

    for (unsigned i = 0; !ret && i < vm->memory->region_count; i++) {
        const struct memory_region *region = &vm->memory->regions[i];
        struct kvm_userspace_memory_region slot = {
            .slot = i,
            .flags = log_dirty ? KVM_MEM_LOG_DIRTY_PAGES : 0,
            .guest_phys_addr = region->gpa,
            .memory_size = region->size_bytes,
            .userspace_addr = (uintptr_t)(vm->memory->layout.base + region->offset),
        };

        ret = kvm_ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &slot, err);
    }
    return ret;
}

/* Deleting any slot does that. */
int vm_drop_shadow_pages(struct vm *vm, uint64_t spare_gpa, struct vmm_error *err)
{
    struct kvm_userspace_memory_region slot = {MEMORY_MAX_REGIONS, 0, spare_gpa, host_page_bytes(),
                                               (uintptr_t)vm->memory->layout.base};
    int ret = kvm_ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &slot, err);

    slot.memory_size = 0;
    return ret ? ret : kvm_ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &slot, err);
}

static int collect_dirty(void *opaque, uint64_t *pages, struct vmm_error *err)
{
    struct vm *vm = opaque;
    const struct pager_layout *layout = &vm->memory->layout;
    int ret = 0;

    if (!vm->kvm_dirty)
        vm->kvm_dirty = bitmap_new(layout->pages);
    if (!vm->kvm_dirty)
        return error_no_memory(err);
    for (unsigned i = 0; !ret && i < vm->memory->region_count; i++) {
        const struct memory_region *region = &vm->memory->regions[i];
        struct kvm_dirty_log log = {.slot = i, .dirty_bitmap = vm->kvm_dirty};

        /* Regions start on gigabytes, so on whole words of the bitmap. */
        ret = kvm_ioctl(vm->fd, KVM_GET_DIRTY_LOG, &log, err);
        if (!ret)
            bitmap_or(pages + region->offset / layout->page_bytes / 64, vm->kvm_dirty,
                      region->size_bytes / layout->page_bytes);
    }
    return ret;
}

static int set_halt_polling(struct vm *vm, struct vmm_error *err)
{
    int64_t poll_ns = vm->config.halt_poll_ns;
    struct kvm_enable_cap cap = {.cap = KVM_CAP_HALT_POLL, .args = {poll_ns < 0 ? 0 : poll_ns}};

    if (poll_ns && kvm_ioctl(vm->fd, KVM_ENABLE_CAP, &cap, NULL))
        return error_set(err, ENOTSUP, "this KVM cannot set halt polling for one VM");
    return 0;
}

static int build(struct vm *vm, struct state *model, struct vmm_error *err)
{
    unsigned cpus = vm->config.cpus;
    unsigned long type;
    int max_cpus, ret;

    ret = arch_vm_type(&vm->config, &type, err);
    if (ret)
        return ret;
    vm->fd = kvm_ioctl(vm->config.kvm_fd, KVM_CREATE_VM, type, err);
    if (vm->fd < 0)
        return vm->fd;
    max_cpus = vm_capability(vm, KVM_CAP_MAX_VCPUS);
    if (cpus > (unsigned)max_cpus)
        return error_set(err, EINVAL, "this KVM allows %d vCPUs, not %u", max_cpus, cpus);
    vm->vcpus = aligned_alloc(_Alignof(struct vcpu), cpus * sizeof(struct vcpu));
    if (!vm->vcpus)
        return error_no_memory(err);

    /* Changing a slot waits for an SRCU grace period, which is quick only while none is running. */
    ret = set_memory_slots(vm, false, err);
    if (!ret)
        ret = set_halt_polling(vm, err);
    if (!ret)
        ret = arch_vm_init(vm, model, err);
    while (!ret && vm->vcpu_count < cpus) {
        unsigned index = vm->vcpu_count++;

        ret = vcpu_create(vm, &vm->vcpus[index], index, err);
    }
    return ret ? ret : arch_vm_finish(vm, err);
}

int vm_create(const struct vm_config *config, struct state *model, struct vm **out,
              struct vmm_error *err)
{
    struct vm *vm = calloc(1, sizeof(*vm));
    int ret;

    if (!vm)
        return error_no_memory(err);
    vm->config = *config;
    vm->memory = config->memory;
    vm->fd = -1;
    vm->run = vcpu_run;
    pthread_mutex_init(&vm->lock, NULL);
    pthread_cond_init(&vm->changed, NULL);
    ret = build(vm, model, err);
    if (ret) {
        vm_destroy(vm);
        return ret;
    }
    vm->memory->dirty.tracker = (struct dirty_tracker){set_memory_slots, collect_dirty, vm};
    *out = vm;
    return 0;
}

void vm_destroy(struct vm *vm)
{
    if (!vm)
        return;
    vcpus_join(vm);
    vm->memory->dirty.tracker = (struct dirty_tracker){0};
    if (vm->arch)
        arch_vm_destroy(vm);
    for (unsigned i = 0; i < vm->vcpu_count; i++)
        vcpu_destroy(&vm->vcpus[i]);
    close_fd(&vm->fd);
    for (unsigned i = 0; i < vm->slot_count; i++)
        close_fd(&vm->slots[i].irq_fd);
    free(vm->vcpus);
    free(vm->kvm_dirty);
    free(vm);
}

int vm_attach_device(struct vm *vm, enum slot_kind kind, const struct bus_handler *handler,
                     const struct device_slot **out, struct vmm_error *err)
{
    struct device_slot *slot;
    struct kvm_irqfd irqfd;
    unsigned index = 0;
    int ret;

    if (vm->slot_count == MAX_SLOTS)
        return error_set(err, ENOSPC, "too many devices");
    for (unsigned i = 0; i < vm->slot_count; i++)
        index += vm->slots[i].kind == kind;
    slot = &vm->slots[vm->slot_count++];
    *slot = (struct device_slot){.kind = kind, .irq_fd = event_create()};
    *out = slot;
    if (slot->irq_fd < 0)
        return error_code(err, slot->irq_fd, "cannot make an interrupt line");

    ret = arch_place_slot(vm, index, slot, err);
    if (!ret && handler)
        ret = bus_add(&vm->bus, slot->space, slot->base, slot->size_bytes, handler, err);
    irqfd = (struct kvm_irqfd){.fd = (uint32_t)slot->irq_fd, .gsi = slot->irq};
    return ret ? ret : kvm_ioctl(vm->fd, KVM_IRQFD, &irqfd, err);
}

int vm_add_doorbell(struct vm *vm, uint64_t address, uint32_t value, int event_fd,
                    struct vmm_error *err)
{
    struct kvm_ioeventfd doorbell = {.datamatch = value,
                                     .addr = address,
                                     .len = sizeof(value),
                                     .fd = event_fd,
                                     .flags = KVM_IOEVENTFD_FLAG_DATAMATCH};

    return kvm_ioctl(vm->fd, KVM_IOEVENTFD, &doorbell, err);
}

void vm_exit(struct vm *vm, enum vmm_exit reason, const struct vmm_error *error)
{
    vcpus_order(vm, VCPUS_QUIT);
    if (vm->config.exited)
        vm->config.exited(vm->config.opaque, reason, error);
}
