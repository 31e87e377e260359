/* A KVM virtual machine: its memory slots, bus and vCPUs. Control threads build and destroy it. */
#pragma once

#include <linux/kvm.h>

#include "vmm/base/state.h"
#include "vmm/core/device.h"

struct arch_vm;
struct cpu_baseline;
struct vcpu;

struct vm_config {
    int kvm_fd; /* stays the caller's, like `memory` */
    struct guest_memory *memory;
    unsigned cpus;
    bool smt;
    const struct cpu_baseline *baseline; /* optional, for a boot; only vm_create() reads it */
    enum vmm_cpu_mode cpu_mode;
    int64_t halt_poll_ns;
    const _Atomic uint64_t *run_until_ns; /* as vmm_run_until(); NULL or 0 for no limit */
    const struct log *log;
    const struct spawner *spawner;
    /* The guest has ended; `error` comes with a failure or a panic. Any thread; must not block. */
    void (*exited)(void *opaque, enum vmm_exit reason, const struct vmm_error *error);
    void *opaque;
};

enum vcpu_order {
    VCPUS_PARK,
    VCPUS_RUN,
    VCPUS_QUIT
};

struct vm {
    struct vm_config config;
    int fd;
    struct guest_memory *memory;
    struct bus bus;
    struct device_slot slots[MAX_SLOTS];
    unsigned slot_count;
    struct vcpu *vcpus;
    unsigned vcpu_count; /* created so far; config.cpus in the end */
    struct arch_vm *arch;
    uint64_t panic_mark_gpa;
    _Atomic uint64_t boot_ns; /* of the boot timer, until it has been stopped */
    uint64_t boot_cpu_ns;
    /* On a vCPU's thread: runs the guest for as long as that is the order. */
    int (*run)(struct vcpu *vcpu, struct vmm_error *err);

    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic enum vcpu_order order; /* written under `lock` */
    unsigned active_vcpus;         /* not parked */
    uint64_t *kvm_dirty;
};

/* Opens /dev/kvm and checks that it is usable. Returns the fd or a negative errno. */
int kvm_open(struct vmm_error *err);

/* `model` is NULL for a boot, or holds what arch_save_model() wrote. No thread is started. */
int vm_create(const struct vm_config *config, struct state *model, struct vm **vm,
              struct vmm_error *err);
void vm_destroy(struct vm *vm);

/* ioctl(). Every request to KVM but KVM_RUN goes through here. */
int kvm_call(int fd, unsigned long request, unsigned long argument);

/* Whether a module's switch under /sys/module is on. */
bool kvm_parameter(const char *path);

/* KVM_CHECK_EXTENSION, on /dev/kvm or a VM; 0 if absent. */
/*
 * Has KVM drop what it has derived from the guest's page tables, since it does not see the
 * monitor's writes to them. Nothing may be at `spare_gpa` but registers.
 */
int vm_drop_shadow_pages(struct vm *vm, uint64_t spare_gpa, struct vmm_error *err);

int kvm_capability(int fd, long capability);

static inline int vm_capability(const struct vm *vm, long capability)
{
    return kvm_capability(vm->fd, capability);
}

/* An ioctl that retries EINTR and names the request if it fails. Returns its result or -errno. */
#define kvm_ioctl(fd, request, argument, err)                                                      \
    kvm_ioctl_named(fd, request, (unsigned long)(argument), #request, err)
int kvm_ioctl_named(int fd, unsigned long request, unsigned long argument, const char *name,
                    struct vmm_error *err);

/* The two hooks of struct device_env. */
int vm_attach_device(struct vm *vm, enum slot_kind kind, const struct bus_handler *handler,
                     const struct device_slot **slot, struct vmm_error *err);
int vm_add_doorbell(struct vm *vm, uint64_t address, uint32_t value, int event_fd,
                    struct vmm_error *err);

/* The guest has powered off, reset or failed: no vCPU runs it again. Any thread. */
void vm_exit(struct vm *vm, enum vmm_exit reason, const struct vmm_error *error);
