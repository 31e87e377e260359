/* What the files of arch/arm64 share. arch.h says which thread calls what. */
#pragma once

#include "arch/arm64/layout.h"
#include "vmm/core/arch.h"

#define MAX_REGISTERS       2048
#define MAX_MODEL_REGISTERS 128

#define CORE_REGISTER(field)                                                                       \
    (KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(regs.field))

struct arch_vm {
    struct kvm_vcpu_init init;
    int gic_fd;
    _Atomic uint32_t rtc_offset_s; /* of the guest's clock from the host's */

    /* The model: the counter's rate and the registers that identify the CPU. */
    uint32_t counter_hz;
    uint32_t model_count;
    struct model_register {
        uint64_t id, value;
    } model[MAX_MODEL_REGISTERS];

    /* struct kvm_reg_list, with room. */
    struct {
        uint64_t count, ids[MAX_REGISTERS];
    } registers;
};

/* The affinity that KVM gives a vCPU: clusters of 16, which is all that one SGI can reach. */
static inline uint32_t affinity_of(unsigned index)
{
    return index / 16 << 8 | index % 16;
}

/* ---- registers.c ---- */

int register_get(struct vcpu *vcpu, uint64_t id, void *value, struct vmm_error *err);
int register_set(struct vcpu *vcpu, uint64_t id, const void *value, struct vmm_error *err);

/* Reads a saved model, before there are vCPUs. */
int model_load(struct vm *vm, struct state *saved, struct vmm_error *err);

/* Gives the vCPUs the model that was loaded, or else takes it from them. */
int model_settle(struct vm *vm, struct vmm_error *err);

/* Saves or loads, as `state` is being written or read. */
int registers_transfer(struct vcpu *vcpu, struct state *state, struct vmm_error *err);

/* ---- gic.c ---- */

int gic_create(struct vm *vm, struct vmm_error *err);

/* Once all the vCPUs exist. */
int gic_start(struct vm *vm, struct vmm_error *err);
int gic_transfer(struct vm *vm, struct state *state, struct vmm_error *err);

/* ---- The rest ---- */

int rtc_init(struct vm *vm, struct vmm_error *err);
int rtc_transfer(struct vm *vm, struct state *state, struct vmm_error *err);

int fdt_write(const struct vm *vm, const struct boot_image *image, uint64_t initrd_gpa, void *fdt,
              size_t capacity, struct vmm_error *err);
