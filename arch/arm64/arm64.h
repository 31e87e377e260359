/* What the files of arch/arm64 share. arch.h says which thread calls what. */
#pragma once

#include "arch/arm64/compat.h"
#include "arch/arm64/layout.h"
#include "vmm/core/arch.h"

#define MAX_REGISTERS       2048
#define MAX_MODEL_REGISTERS 128
#define REGISTER_NAME_BYTES 48
#define ID_FIELDS           16

#define CORE_REGISTER(field)                                                                       \
    (KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(regs.field))

/* The counter's rate and the registers that identify the CPU. */
struct cpu_model {
    uint32_t counter_hz;
    uint32_t count;
    struct model_register {
        uint64_t id, value;
    } registers[MAX_MODEL_REGISTERS];
};

struct cpu_baseline {
    struct cpu_model common;
};

struct arch_vm {
    struct kvm_vcpu_init init;
    int gic_fd;
    _Atomic uint32_t rtc_offset_s; /* of the guest's clock from the host's */

    struct cpu_model model;
    bool has_baseline; /* the guest may run on another make of CPU than it sees */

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

static inline uint64_t register_bytes(uint64_t id)
{
    return UINT64_C(1) << ((id & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT);
}

/* Saves or loads, as `state` is being written or read. */
int registers_transfer(struct vcpu *vcpu, struct state *state, struct vmm_error *err);

/* ---- model.c ---- */

uint32_t host_counter_hz(void);

/* The register, or NULL. */
struct model_register *model_find(const struct cpu_model *model, uint64_t id);

/* Before there are vCPUs. `saved` is NULL for a boot. */
int model_init(struct vm *vm, struct state *saved, struct vmm_error *err);

/* Gives the vCPUs the model that was loaded or the baseline, or else takes the model from them. */
int model_settle(struct vm *vm, struct vmm_error *err);

/* ---- identity.c ---- */

static inline uint64_t id_field(uint64_t value, unsigned field)
{
    return value >> 4 * field & 0xf;
}

/* The ID registers, and the versions and services of the firmware that KVM stands in for. */
bool identity_is_model(uint64_t id);

/* Whether it only names the implementation, as MIDR does. */
bool identity_is_tag(uint64_t id);
bool identity_has_fields(uint64_t id);

/* Any register's name or, without one, its encoding. */
void identity_name(uint64_t id, char name[REGISTER_NAME_BYTES]);
void identity_field_name(uint64_t id, unsigned field, char name[REGISTER_NAME_BYTES]);

/* Finds a register of the model by its name or its encoding. */
bool identity_find(const char *name, uint64_t *id);

/* The value that is safe on two CPUs. */
uint64_t identity_common(uint64_t id, uint64_t one, uint64_t other);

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
