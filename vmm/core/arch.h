/*
 * What an architecture provides; the one under arch/ is chosen at link time. Unless it says
 * otherwise, a control thread calls each of these while no vCPU runs.
 */
#pragma once

#include "vmm/core/panic.h"
#include "vmm/core/vcpu.h"

/* "x86_64" or "arm64". */
extern const char arch_name[];
extern const char arch_default_cmdline[];

/* Places RAM and returns the number of regions. */
unsigned arch_memory_layout(uint64_t size_bytes, struct memory_region regions[MEMORY_MAX_REGIONS]);

/* ---- Building, in this order ---- */

/* KVM_CREATE_VM's argument. Refuses memory that this host cannot address. */
int arch_vm_type(const struct vm_config *config, unsigned long *type, struct vmm_error *err);

/*
 * After the memory slots and before the vCPUs: vm->arch, the interrupt controller and the
 * platform's own devices. With a `model`, or else a baseline, the guest gets that CPU or an error
 * that names what this host lacks.
 */
int arch_vm_init(struct vm *vm, struct state *model, struct vmm_error *err);
int arch_vcpu_init(struct vcpu *vcpu, struct vmm_error *err);
int arch_vm_finish(struct vm *vm, struct vmm_error *err);

/* Fills in the space, base, size and irq of the `index`th slot of slot->kind. */
int arch_place_slot(struct vm *vm, unsigned index, struct device_slot *slot, struct vmm_error *err);

/* Also after a failure at any step above. */
void arch_vm_destroy(struct vm *vm);

/* ---- CPU baselines. Any thread. ---- */

struct json_t;

/* A clause that tells a user which levels there are. */
extern const char arch_baseline_levels[];

/*
 * Each narrows `*baseline`, which is NULL at first and is for free() in the end. An unknown level
 * is -ENOENT. `file` is untrusted, and is what arch_baseline_describe() gave on some host.
 */
int arch_baseline_add_level(struct cpu_baseline **baseline, const char *name,
                            struct vmm_error *err);
int arch_baseline_add_host(struct cpu_baseline **baseline, const struct json_t *file,
                           struct vmm_error *err);

/* Adds to a JSON object the CPU of a VM that was built with neither a model nor a baseline. */
int arch_baseline_describe(struct vm *vm, struct json_t *file, struct vmm_error *err);

/* ---- Booting ---- */

/* An untrusted file's contents. A gzipped kernel has been unpacked already. */
struct boot_file {
    const char *name;
    const uint8_t *data;
    size_t size_bytes;
};

struct boot_image {
    struct boot_file kernel;
    struct boot_file initrd; /* `data` is NULL if there is none */
    bool timed;
    const char *cmdline;
};

/* Loads the guest, describes vm->slots to it and sets the first vCPU's registers. */
int arch_boot(struct vm *vm, const struct boot_image *image, struct vmm_error *err);

/* ---- Saved state ---- */

/* The CPU that the guest was promised. It never changes, so the vCPUs may be running. */
int arch_save_model(struct vm *vm, struct state *state, struct vmm_error *err);

/* vCPUs, interrupt controllers, clocks and the platform's own devices. */
int arch_save(struct vm *vm, struct state *state, struct vmm_error *err);

/*
 * The pager is serving by now. KVM's own accesses fail on a poisoned page, so this acquires the
 * paravirtual pages before it tells KVM of them.
 */
int arch_load(struct vm *vm, struct state *state, enum wake_reason wake, struct vmm_error *err);

/* Marks dirty the pages that KVM writes without logging them. Call it before the last sync. */
void arch_mark_dirty(struct vm *vm);

/* ---- Running ---- */

/* On the vCPU's thread, each time it leaves its parking place. */
void arch_vcpu_resuming(struct vcpu *vcpu);

/*
 * On the vCPU's thread, for exits other than I/O, memory faults and system events. Returns 0 if it
 * dealt with the exit, perhaps by vm_exit(), or else an error that explains it.
 */
int arch_vcpu_exit(struct vcpu *vcpu, struct vmm_error *err);

/* Where Firecracker's guests expect the boot timer. */
extern const uint64_t arch_boot_timer_gpa;

/* On the vCPU's thread: whether nothing but another vCPU could make it run again. */
bool arch_vcpu_has_stopped(struct vcpu *vcpu);

/* On the vCPU's thread, for error messages. */
uint64_t arch_vcpu_pc(struct vcpu *vcpu);

/* Any thread, at any time. */
int arch_ctrl_alt_del(struct vm *vm, struct vmm_error *err);

/* ---- The host ---- */

/* Whether KVM uses EPT, NPT or stage 2, which exit mode needs for a general guest. */
bool arch_has_nested_paging(int kvm_fd);

/* Tries what Linux needs of this KVM in a tiny VM. A failure says what did not work. */
int arch_probe_linux(int kvm_fd, struct vmm_error *err);
