/* A vCPU's state is every register that KVM lists. */
#include <inttypes.h>
#include <string.h>

#include "arch/arm64/arm64.h"

#define MAX_REGISTER_BYTES 16 /* without SVE */
#define PHYSICAL_COUNTER   ARM64_SYS_REG(3, 3, 14, 0, 1)
/* What KVM resets a register to where the architecture gives it no value. */
#define NEVER_WRITTEN UINT64_C(0x1de7ec7edbadc0de)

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

/* Sets a register unless it has the value already, which is all that some of them allow. */
static int require(struct vcpu *vcpu, uint64_t id, const uint64_t value[2], struct vmm_error *err)
{
    uint64_t own[2] = {0};
    char name[REGISTER_NAME_BYTES];
    bool exists;

    if (!register_set(vcpu, id, value, NULL))
        return 0;
    exists = !register_get(vcpu, id, own, NULL);
    /* Older kernels list registers of features that the guest does not have, such as PIRE0_EL1. */
    if (memcmp(own, value, sizeof(own)) == 0 || (!exists && value[0] == NEVER_WRITTEN))
        return 0;
    identity_name(id, name);
    if (!exists)
        return error_set(err, ENOTSUP, "the VM uses CPU register %s, which this host lacks", name);
    return error_set(err, ENOTSUP,
                     "the VM's CPU feature register %s is %#" PRIx64
                     ", and this host's is %#" PRIx64
                     "; choose a host with the same CPU and kernel",
                     name, value[0], own[0]);
}

/*
 * The counters belong to the whole VM, so the first vCPU's stand for all. They move on by the time
 * that the guest was away, which keeps its date right.
 */
static int transfer_register(struct vcpu *vcpu, struct codec *codec, uint64_t id,
                             struct vmm_error *err)
{
    uint64_t value[MAX_REGISTER_BYTES / 8] = {0}, read_ns = realtime_ns();
    const struct model_register *promised = model_find(&vcpu->vm->arch->model, id);
    bool counter;
    int ret;

    codec_u64(codec, &id);
    if (!codec_require(codec, register_bytes(id) <= sizeof(value), "a register is too large"))
        return 0;
    counter = id == KVM_REG_ARM_TIMER_CNT || id == PHYSICAL_COUNTER;
    ret = codec->reading ? 0 : register_get(vcpu, id, value, err);
    /* This host's firmware may claim more than the guest was told when it booted. */
    if (promised && !codec->reading)
        value[0] = promised->value;
    codec_bytes(codec, value, register_bytes(id));
    if (counter)
        codec_u64(codec, &read_ns);
    if (ret || !codec->reading || codec->failure || (counter && vcpu->index))
        return ret;
    if (counter)
        value[0] += (uint64_t)((unsigned __int128)realtime_since_ns(read_ns) * host_counter_hz() /
                               NS_PER_SEC);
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
