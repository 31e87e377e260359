/* The CPU that a guest was promised, and whether this host can keep that promise. */
#include <inttypes.h>

#include "arch/arm64/arm64.h"
#include "arch/shortfall.h"

uint32_t host_counter_hz(void)
{
    uint64_t hz;

    __asm__("mrs %0, cntfrq_el0" : "=r"(hz));
    return (uint32_t)hz;
}

struct model_register *model_find(const struct cpu_model *model, uint64_t id)
{
    for (uint32_t i = 0; i < model->count; i++)
        if (model->registers[i].id == id)
            return (struct model_register *)&model->registers[i];
    return NULL;
}

static int code_model(struct state *state, struct arch_vm *arch, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "CPUM", 0, 1);
    struct cpu_model *model = &arch->model;
    int ret;

    codec_u32(codec, &model->counter_hz);
    codec_count(codec, &model->count, MAX_MODEL_REGISTERS);
    for (uint32_t i = 0; i < model->count; i++) {
        codec_u64(codec, &model->registers[i].id);
        codec_u64(codec, &model->registers[i].value);
        codec_require(codec, register_bytes(model->registers[i].id) == 8,
                      "a register has a wrong size");
    }
    ret = state_end(state, err);
    if (state_reading(state))
        arch->has_baseline = state_has(state, "CPUB", 0);
    if (ret || !arch->has_baseline)
        return ret;
    state_begin(state, "CPUB", 0, 1);
    return state_end(state, err);
}

int arch_save_model(struct vm *vm, struct state *state, struct vmm_error *err)
{
    return code_model(state, vm->arch, err);
}

static int check_counter(const char *whose, uint32_t hz, struct vmm_error *err)
{
    if (hz == host_counter_hz())
        return 0;
    return error_set(err, ENOTSUP, "the %s counter frequency is %u Hz, and this host's is %u Hz",
                     whose, hz, host_counter_hz());
}

int model_init(struct vm *vm, struct state *saved, struct vmm_error *err)
{
    struct kvm_enable_cap any_midr = {.cap = KVM_CAP_ARM_WRITABLE_IMP_ID_REGS};
    const struct cpu_baseline *baseline = vm->config.baseline;
    struct arch_vm *arch = vm->arch;
    int ret;

    if (!saved) {
        arch->has_baseline = baseline;
        return baseline ? check_counter("baseline's", baseline->common.counter_hz, err) : 0;
    }
    ret = code_model(saved, arch, err);
    if (!ret)
        ret = check_counter("VM's", arch->model.counter_hz, err);
    /* A guest picks its workarounds for errata by MIDR, so only a baseline may outvote it. */
    if (!ret && arch->has_baseline && vm_capability(vm, KVM_CAP_ARM_WRITABLE_IMP_ID_REGS))
        ret = kvm_ioctl(vm->fd, KVM_ENABLE_CAP, &any_midr, err);
    return ret;
}

static int take_model(struct vm *vm, struct vmm_error *err)
{
    struct arch_vm *arch = vm->arch;
    struct cpu_model *model = &arch->model;
    int ret = 0;

    model->counter_hz = host_counter_hz();
    for (uint64_t i = 0; !ret && i < arch->registers.count; i++) {
        uint64_t id = arch->registers.ids[i];

        if (!identity_is_model(id) || model->count == MAX_MODEL_REGISTERS)
            continue;
        model->registers[model->count].id = id;
        ret = register_get(&vm->vcpus[0], id, &model->registers[model->count++].value, err);
    }
    return ret;
}

/* KVM does not say why it refuses a value, so this tries each field alone. */
static void explain(struct vcpu *vcpu, const struct model_register *wanted,
                    struct shortfall *shortfall)
{
    char name[REGISTER_NAME_BYTES];
    bool explained = false;
    uint64_t own = 0;

    register_get(vcpu, wanted->id, &own, NULL);
    for (unsigned field = 0; field < ID_FIELDS && identity_has_fields(wanted->id); field++) {
        uint64_t mask = UINT64_C(0xf) << 4 * field;
        uint64_t value = (own & ~mask) | (wanted->value & mask);

        if (value == own || !register_set(vcpu, wanted->id, &value, NULL))
            continue;
        identity_field_name(wanted->id, field, name);
        shortfall_add(shortfall, "%s=%" PRIu64 " (it has %" PRIu64 ")", name,
                      id_field(value, field), id_field(own, field));
        explained = true;
    }
    identity_name(wanted->id, name);
    if (!explained)
        shortfall_add(shortfall, "%s=%#" PRIx64 " (it has %#" PRIx64 ")", name, wanted->value, own);
}

/* Of the firmware's workarounds KVM accepts any lower level, and then shows the guest its own. */
static bool impose(struct vcpu *vcpu, const struct model_register *wanted, bool exactly)
{
    uint64_t own = 0;

    if (!register_set(vcpu, wanted->id, &wanted->value, NULL) && !exactly)
        return true;
    register_get(vcpu, wanted->id, &own, NULL);
    return own == wanted->value;
}

static void impose_all(struct vcpu *vcpu, const struct cpu_model *model, bool exactly,
                       struct shortfall *shortfall)
{
    for (uint32_t i = 0; i < model->count; i++)
        if (!impose(vcpu, &model->registers[i], exactly))
            explain(vcpu, &model->registers[i], shortfall);
}

static int apply_baseline(struct vm *vm, struct vmm_error *err)
{
    struct shortfall shortfall = {.log = vm->config.log};
    struct cpu_model *model = &vm->arch->model;

    for (uint32_t i = 0; i < model->count; i++) {
        struct model_register *own = &model->registers[i];
        const struct model_register *common = model_find(&vm->config.baseline->common, own->id);

        if (!identity_is_tag(own->id))
            own->value = common ? common->value : 0;
    }
    for (unsigned i = 0; i < vm->vcpu_count && !shortfall.listed[0]; i++)
        impose_all(&vm->vcpus[i], model, true, &shortfall);
    return shortfall_refuse(&shortfall, "this host cannot match the baseline's CPU features",
                            "add its file from `vmm doctor --cpu`; KVM cannot hide every feature",
                            err);
}

/* A saved model is tried on the first vCPU. Each gets it again with the rest of its state. */
int model_settle(struct vm *vm, struct vmm_error *err)
{
    struct shortfall shortfall = {.log = vm->config.log};
    struct arch_vm *arch = vm->arch;
    int ret;

    arch->registers.count = MAX_REGISTERS;
    ret = kvm_ioctl(vm->vcpus[0].fd, KVM_GET_REG_LIST, &arch->registers, err);
    if (ret)
        return ret;
    if (arch->model.counter_hz) {
        impose_all(&vm->vcpus[0], &arch->model, false, &shortfall);
        return shortfall_refuse_vm(&shortfall, err);
    }
    ret = take_model(vm, err);
    return ret || !arch->has_baseline ? ret : apply_baseline(vm, err);
}
