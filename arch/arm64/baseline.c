/* A CPU that several hosts can all offer: what their ID registers have in common. */
#include <fnmatch.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "arch/arm64/arm64.h"

#define MAX_VALUE_CHARACTERS 18

const char arch_baseline_levels[] = "arm64 has no levels, so give a file from `vmm doctor --cpu`";

int arch_baseline_add_level(struct cpu_baseline **baseline, const char *name, struct vmm_error *err)
{
    (void)baseline, (void)name, (void)err;
    return -ENOENT;
}

static int read_register(struct cpu_model *model, const char *name, const json_t *value,
                         struct vmm_error *err)
{
    const char *digits = json_string_value(value);
    uint64_t id;

    if (!identity_find(name, &id))
        return error_set(err, EINVAL,
                         "there is no ID register \"%.40s\"; `vmm doctor --cpu` shows how they are "
                         "spelled",
                         name);
    if (!digits || json_string_length(value) > MAX_VALUE_CHARACTERS ||
        fnmatch("0x+([0-9a-fA-F])", digits, FNM_EXTMATCH))
        return error_set(err, EINVAL, "%s must be a 64-bit number in quotes, such as \"0x1f\"",
                         name);
    if (model_find(model, id))
        return error_set(err, EINVAL, "%s is there twice, under two names", name);
    if (model->count == MAX_MODEL_REGISTERS)
        return error_set(err, E2BIG, "it has more than %d registers", MAX_MODEL_REGISTERS);
    model->registers[model->count++] = (struct model_register){id, strtoull(digits, NULL, 16)};
    return 0;
}

/* A register that one of the two leaves out is zero there. */
static int narrow(struct cpu_model *common, const struct cpu_model *by, struct vmm_error *err)
{
    if (common->counter_hz != by->counter_hz)
        return error_set(err, EINVAL,
                         "its counter frequency is %u Hz, and an earlier file's is %u Hz; a VM "
                         "cannot move between the two",
                         by->counter_hz, common->counter_hz);
    for (uint32_t i = 0; i < by->count && common->count < MAX_MODEL_REGISTERS; i++)
        if (!model_find(common, by->registers[i].id))
            common->registers[common->count++] = (struct model_register){by->registers[i].id, 0};
    for (uint32_t i = 0; i < common->count; i++) {
        struct model_register *own = &common->registers[i];
        const struct model_register *other = model_find(by, own->id);

        own->value = identity_common(own->id, own->value, other ? other->value : 0);
    }
    return 0;
}

int arch_baseline_add_host(struct cpu_baseline **baseline, const json_t *file,
                           struct vmm_error *err)
{
    json_int_t hz = json_integer_value(json_object_get(file, "counter_hz"));
    json_t *registers = json_object_get(file, "registers"), *value;
    struct cpu_model host = {.counter_hz = (uint32_t)hz};
    const char *name;

    if (hz < 1 || hz > UINT32_MAX)
        return error_set(err, EINVAL, "it needs \"counter_hz\", a whole number above 0");
    if (!json_object_size(registers))
        return error_set(err, EINVAL, "it needs \"registers\", an object of names and values");
    json_object_foreach (registers, name, value) {
        int ret = read_register(&host, name, value, err);

        if (ret)
            return ret;
    }
    if (*baseline)
        return narrow(&(*baseline)->common, &host, err);
    *baseline = malloc(sizeof(**baseline));
    if (!*baseline)
        return error_no_memory(err);
    (*baseline)->common = host;
    return 0;
}

int arch_baseline_describe(struct vm *vm, json_t *file, struct vmm_error *err)
{
    const struct cpu_model *model = &vm->arch->model;
    json_t *registers = json_object();
    char name[REGISTER_NAME_BYTES];
    int failed = 0;

    for (uint32_t i = 0; i < model->count; i++) {
        identity_name(model->registers[i].id, name);
        if (model->registers[i].value)
            failed |= json_object_set_new(registers, name,
                                          json_sprintf("%#" PRIx64, model->registers[i].value));
    }
    failed |= json_object_set_new(file, "counter_hz", json_integer(model->counter_hz));
    failed |= json_object_set_new(file, "registers", registers);
    return failed ? error_no_memory(err) : 0;
}
