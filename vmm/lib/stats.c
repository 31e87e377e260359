/* The public calls for statistics. */
#include "vmm/aging/aging.h"
#include "vmm/core/vcpu.h"
#include "vmm/lib/handle.h"

int vmm_get_stats(struct vmm *vm, struct vmm_stats *theirs, struct vmm_error *err)
{
    struct machine *machine = vm->machine;
    struct vmm_stats stats = {.state = machine_state(machine), .backend = machine_backend(machine)};
    struct ager_stats aging;

    ager_get_stats(vm->ager, &aging);
    stats.aging = aging.known;
    stats.working_set_bytes = aging.working_set_bytes;
    stats.working_set_age_ms = aging.working_set_age_ms;
    stats.cold_store_bytes = aging.cold_store_bytes;
    stats.aging_passes = aging.passes;
    if (machine_memory(machine)) {
        struct guest_memory *memory = machine_memory(machine);
        struct pager_stats paging;

        pager_get_stats(memory->pager, &paging, NULL);
        stats.cpus = machine_shape(machine)->cpus;
        stats.smt = machine_shape(machine)->smt;
        stats.memory_bytes = memory->size_bytes;
        stats.resident_bytes = pager_resident_bytes(memory->pager);
        stats.huge_bytes = pager_huge_bytes(memory->pager);
        stats.absent_bytes = paging.absent_pages * memory->layout.page_bytes;
        stats.evicted_bytes = paging.evicted_pages * memory->layout.page_bytes;
        stats.faults = paging.faults;
        stats.refaults = paging.refaults;
    }
    return abi_export(theirs, &stats, err);
}

static int check_vcpu(struct machine *machine, unsigned vcpu, struct vmm_error *err)
{
    if (!machine_vcpu(machine, vcpu))
        return error_set(err, ENOENT, "the VM has no vCPU %u", vcpu);
    return 0;
}

int vmm_get_vcpu_stats(struct vmm *vm, unsigned vcpu, struct vmm_vcpu_stats *theirs,
                       struct vmm_error *err)
{
    struct vmm_vcpu_stats stats;
    int ret = check_vcpu(vm->machine, vcpu, err);

    if (ret)
        return ret;
    vcpu_get_stats(machine_vcpu(vm->machine, vcpu), &stats);
    return abi_export(theirs, &stats, err);
}

int vmm_get_kvm_stats(struct vmm *vm, unsigned vcpu, vmm_counter_fn report, void *opaque,
                      struct vmm_error *err)
{
    int ret = check_vcpu(vm->machine, vcpu, err);

    return ret ? ret : vcpu_get_kvm_stats(machine_vcpu(vm->machine, vcpu), report, opaque, err);
}
