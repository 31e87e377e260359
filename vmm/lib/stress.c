#include "vmm/stress/stress.h"

#include "vmm/aging/aging.h"
#include "vmm/base/abi.h"
#include "vmm/stress/guest.h"

static struct aging_passes count_passes(struct ager *ager)
{
    struct ager_stats stats;

    ager_get_stats(ager, &stats);
    return (struct aging_passes){stats.passes, stats.pass_ns, stats.thread_id};
}

static int measure_aging(const struct vmm_stress *options, struct vmm_stress_result *result,
                         struct vmm_error *err)
{
    struct stress_ager ager = {.hold = ager_hold, .passes = count_passes};
    struct stress_guest guest;
    int status = stress_guest_create(&guest, options, err);

    if (!status)
        status = ager_create(guest.machine, &ager.ager, err);
    if (!status)
        status = stress_aging(&guest, &ager, result, err);

    if (guest.machine)
        machine_exit(guest.machine, VMM_EXIT_STOPPED, NULL);
    ager_stop(ager.ager);
    stress_guest_destroy(&guest);
    ager_destroy(ager.ager);
    return status;
}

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
    status =
        ours.aging ? measure_aging(&ours, &measured, err) : stress_paging(&ours, &measured, err);
    return status ? status : abi_export(result, &measured, err);
}
