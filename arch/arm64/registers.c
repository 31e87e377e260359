/* A vCPU's state is every register that KVM lists; its model is those that identify the CPU. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "arch/arm64/arm64.h"

#define MAX_REGISTER_BYTES 16 /* without SVE */
#define MPIDR              ARM64_SYS_REG(3, 0, 0, 0, 5)
#define CSSELR             ARM64_SYS_REG(3, 2, 0, 0, 0)
#define PHYSICAL_COUNTER   ARM64_SYS_REG(3, 3, 14, 0, 1)

#define FIELD(id, name)                                                                            \
    ((unsigned)(((id)&KVM_REG_ARM64_SYSREG_##name##_MASK) >> KVM_REG_ARM64_SYSREG_##name##_SHIFT))

int register_get(struct vcpu *vcpu, uint64_t id, void *value, struct vmm_error *err)
{
    struct kvm_one_reg reg = {id, (uintptr_t)value};

    return kvm_ioctl(vcpu->fd, KVM_GET_ONE_REG, &reg, err);
}

int register_set(struct vcpu *vcpu, uint64_t id, const void *value, struct vmm_error *err)
{
    struct kvm_one_reg reg = {id, (uintptr_t)value};

    return kvm_ioctl(vcpu->fd, KVM_SET_ONE_REG, &reg, err);
}

static uint64_t register_bytes(uint64_t id)
{
    return UINT64_C(1) << ((id & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT);
}

static bool is_system(uint64_t id)
{
    return (id & KVM_REG_ARM_COPROC_MASK) == KVM_REG_ARM64_SYSREG;
}

/* The ID registers, and the versions and workarounds of the firmware that KVM stands in for. */
static bool is_model(uint64_t id)
{
    if (is_system(id))
        return FIELD(id, OP0) == 3 && FIELD(id, CRN) == 0 && id != MPIDR && id != CSSELR;
    return (id & KVM_REG_ARM_COPROC_MASK) == KVM_REG_ARM_FW;
}

static uint32_t counter_hz(void)
{
    uint64_t hz;

    __asm__("mrs %0, cntfrq_el0" : "=r"(hz));
    return (uint32_t)hz;
}

/* Sets a register unless it has the value already, which is all that some of them allow. */
static int require(struct vcpu *vcpu, uint64_t id, const uint64_t value[2], struct vmm_error *err)
{
    uint64_t own[2] = {0};
    char name[32];
    bool exists;

    if (!register_set(vcpu, id, value, NULL))
        return 0;
    exists = !register_get(vcpu, id, own, NULL);
    if (memcmp(own, value, sizeof(own)) == 0)
        return 0;
    if (is_system(id))
        snprintf(name, sizeof(name), "S%u_%u_C%u_C%u_%u", FIELD(id, OP0), FIELD(id, OP1),
                 FIELD(id, CRN), FIELD(id, CRM), FIELD(id, OP2));
    else
        snprintf(name, sizeof(name), "%#" PRIx64, id);
    if (!exists)
        return error_set(err, ENOTSUP, "the VM uses CPU register %s, which this host lacks", name);
    return error_set(err, ENOTSUP,
                     "the VM's CPU feature register %s is %#" PRIx64
                     ", and this host's is %#" PRIx64
                     "; choose a host with the same CPU and kernel",
                     name, value[0], own[0]);
}

static int code_model(struct state *state, struct arch_vm *arch, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "CPUM", 0, 1);

    codec_u32(codec, &arch->counter_hz);
    codec_count(codec, &arch->model_count, MAX_MODEL_REGISTERS);
    for (uint32_t i = 0; i < arch->model_count; i++) {
        codec_u64(codec, &arch->model[i].id);
        codec_u64(codec, &arch->model[i].value);
        codec_require(codec, register_bytes(arch->model[i].id) == 8, "a register has a wrong size");
    }
    return state_end(state, err);
}

int arch_save_model(struct vm *vm, struct state *state, struct vmm_error *err)
{
    return code_model(state, vm->arch, err);
}

int model_load(struct vm *vm, struct state *saved, struct vmm_error *err)
{
    int ret = code_model(saved, vm->arch, err);

    if (!ret && vm->arch->counter_hz != counter_hz())
        return error_set(err, ENOTSUP,
                         "the VM's counter frequency is %u Hz, and this host's is %u Hz",
                         vm->arch->counter_hz, counter_hz());
    return ret;
}

static int take_model(struct vm *vm, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    int ret = 0;

    arch->counter_hz = counter_hz();
    for (uint64_t i = 0; !ret && i < arch->registers.count; i++) {
        uint64_t id = arch->registers.ids[i];

        if (!is_model(id) || arch->model_count == MAX_MODEL_REGISTERS)
            continue;
        arch->model[arch->model_count].id = id;
        ret = register_get(&vm->vcpus[0], id, &arch->model[arch->model_count++].value, err);
    }
    return ret;
}

/* This checks the first vCPU early. Each gets these registers again with the rest of its state. */
int model_settle(struct vm *vm, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    int ret;

    arch->registers.count = MAX_REGISTERS;
    ret = kvm_ioctl(vm->vcpus[0].fd, KVM_GET_REG_LIST, &arch->registers, err);
    if (!ret && !arch->counter_hz)
        return take_model(vm, err);
    for (uint32_t i = 0; !ret && i < arch->model_count; i++)
        ret = require(&vm->vcpus[0], arch->model[i].id, (uint64_t[2]){arch->model[i].value}, err);
    return ret;
}

/*
 * The counters belong to the whole VM, so the first vCPU's stand for all. They move on by the time
 * that the guest was away, which keeps its date right.
 */
static int transfer_register(struct vcpu *vcpu, struct codec *codec, uint64_t id,
                             struct vmm_error *err)
{
    uint64_t value[MAX_REGISTER_BYTES / 8] = {0}, read_ns = realtime_ns();
    bool counter;
    int ret;

    codec_u64(codec, &id);
    if (!codec_require(codec, register_bytes(id) <= sizeof(value), "a register is too large"))
        return 0;
    counter = id == KVM_REG_ARM_TIMER_CNT || id == PHYSICAL_COUNTER;
    ret = codec->reading ? 0 : register_get(vcpu, id, value, err);
    codec_bytes(codec, value, register_bytes(id));
    if (counter)
        codec_u64(codec, &read_ns);
    if (ret || !codec->reading || codec->failure || (counter && vcpu->index))
        return ret;
    if (counter)
        value[0] +=
            (uint64_t)((unsigned __int128)realtime_since_ns(read_ns) * counter_hz() / NS_PER_SEC);
    return require(vcpu, id, value, err);
}

int registers_transfer(struct vcpu *vcpu, struct state *state, struct vmm_error *err)
{
    const struct arch_vm *arch = vcpu->vm->arch;
    struct codec *codec = state_begin(state, "VCPU", vcpu->index, 1);
    uint32_t count = (uint32_t)arch->registers.count;
    struct kvm_vcpu_events events = {0};
    struct kvm_mp_state mp = {0};
    int ret = 0;

    codec_count(codec, &count, MAX_REGISTERS);
    for (uint32_t i = 0; !ret && i < count; i++)
        ret = transfer_register(vcpu, codec, arch->registers.ids[i], err);
    if (!ret && !codec->reading)
        ret = kvm_ioctl(vcpu->fd, KVM_GET_MP_STATE, &mp, err);
    if (!ret && !codec->reading)
        ret = kvm_ioctl(vcpu->fd, KVM_GET_VCPU_EVENTS, &events, err);
    codec_u32(codec, &mp.mp_state);
    codec_bytes(codec, &events, sizeof(events));
    if (!ret)
        ret = state_end(state, err);
    if (!ret && state_reading(state))
        ret = kvm_ioctl(vcpu->fd, KVM_SET_MP_STATE, &mp, err);
    if (!ret && state_reading(state))
        ret = kvm_ioctl(vcpu->fd, KVM_SET_VCPU_EVENTS, &events, err);
    return ret;
}
