#include "vmm/stress/stress.h"

#include "vmm/base/abi.h"

int vmm_stress(const struct vmm_stress *options, struct vmm_stress_result *result,
               struct vmm_error *err)
{
    struct vmm_stress ours;
    struct vmm_stress_result measured;
    int status = abi_import(&ours, options, err);

    if (!status)
        status = stress_check(&ours, err);
    if (status)
        return status;
    if (ours.aging)
        return error_set(err, ENOTSUP, "this build cannot measure aging");
    status = stress_paging(&ours, &measured, err);
    return status ? status : abi_export(result, &measured, err);
}
