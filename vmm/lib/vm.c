/* The public calls for a VM's life cycle. */
#include <stdlib.h>

#include "vmm/aging/aging.h"
#include "vmm/base/util.h"
#include "vmm/core/arch.h"
#include "vmm/lib/handle.h"
#include "vmm/machine/job.h"
#include "vmm/migrate/migrate.h"
#include "vmm/snapshot/snapshot.h"

const char *vmm_version(void)
{
    return VMM_VERSION;
}

const char *vmm_default_cmdline(void)
{
    return arch_default_cmdline;
}

int vmm_create(const struct vmm_config *theirs, struct vmm **out, struct vmm_error *err)
{
    struct vmm_config config;
    struct vmm *vm;
    int ret = abi_import(&config, theirs, err);

    *out = NULL;
    if (ret)
        return ret;
    vm = calloc(1, sizeof(*vm));
    if (!vm)
        return error_no_memory(err);
    ret = machine_create(&config, &vm->machine, err);
    if (!ret)
        ret = ager_create(vm->machine, &vm->ager, err);
    if (ret)
        vmm_destroy(vm);
    else
        *out = vm;
    return ret;
}

/* Ends all that uses the machine. */
static void let_go(struct vmm *vm)
{
    if (vm->machine) {
        vmm_stop(vm);
        job_join(vm->machine);
    }
    incoming_stop(vm->incoming);
    ager_stop(vm->ager);
    snapshot_history_free(atomic_exchange(&vm->history, NULL));
}

void vmm_destroy(struct vmm *vm)
{
    if (!vm)
        return;
    let_go(vm);
    machine_destroy(vm->machine);
    ager_destroy(vm->ager);
    incoming_free(vm->incoming);
    free(vm);
}

int vmm_boot(struct vmm *vm, const struct vmm_boot *theirs, struct vmm_error *err)
{
    struct vmm_balloon balloon;
    struct vmm_error error;
    struct vmm_boot boot;
    int ret = abi_import(&boot, theirs, err);

    if (!ret && boot.balloon) {
        ret = abi_import(&balloon, boot.balloon, err);
        boot.balloon = &balloon;
    }
    if (!ret)
        ret = machine_reserve(vm->machine, false, err);
    if (ret)
        return ret;
    if (machine_boot(vm->machine, &boot, &error) ||
        machine_start(vm->machine, boot.paused, &error)) {
        machine_fail(vm->machine, &error);
        return error_copy(err, &error);
    }
    return 0;
}

int vmm_reboot(struct vmm *vm, const struct vmm_boot *boot, struct vmm_error *err)
{
    struct devices *devices = machine_devices(vm->machine);
    struct vmm_balloon_stats balloon;
    struct vmm_error error;
    enum vmm_exit reason;
    int ret;

    machine_wait(vm->machine, 0, &reason, NULL);
    if (!devices || reason == VMM_EXIT_NONE || reason == VMM_EXIT_MIGRATED ||
        reason == VMM_EXIT_PARKED)
        return error_set(err, EINVAL, "only a VM that has run and has ended here can be rebooted");

    bool has_balloon = !devices_get_balloon(devices, &balloon, NULL);

    let_go(vm);
    ret = machine_reset(vm->machine, &error);
    if (!ret) {
        incoming_free(vm->incoming);
        vm->incoming = NULL;
        ager_reset(vm->ager);
        ret = vmm_boot(vm, boot, &error);
    }
    if (!ret && has_balloon)
        devices_set_balloon(machine_devices(vm->machine), &balloon.target_bytes,
                            &balloon.stats_interval_ms, NULL);
    if (ret)
        machine_fail(vm->machine, &error);
    return ret ? error_copy(err, &error) : 0;
}

const char *vmm_get_note(struct vmm *vm)
{
    return machine_note(vm->machine);
}

const char *vmm_state_name(enum vmm_state state)
{
    return machine_state_name(state);
}

const char *vmm_exit_name(enum vmm_exit reason)
{
    static const char *const names[] = {
        [VMM_EXIT_NONE] = "none",         [VMM_EXIT_POWER_OFF] = "poweroff",
        [VMM_EXIT_RESET] = "reboot",      [VMM_EXIT_STOPPED] = "stopped",
        [VMM_EXIT_MIGRATED] = "migrated", [VMM_EXIT_FAILED] = "error",
        [VMM_EXIT_PANIC] = "panic",       [VMM_EXIT_PARKED] = "parked",
    };

    return (size_t)reason < ARRAY_SIZE(names) ? names[reason] : "unknown";
}

enum vmm_state vmm_get_state(struct vmm *vm)
{
    return machine_state(vm->machine);
}

int vmm_pause(struct vmm *vm, struct vmm_error *err)
{
    return machine_pause(vm->machine, err);
}

int vmm_resume(struct vmm *vm, struct vmm_error *err)
{
    return machine_resume(vm->machine, err);
}

void vmm_run_until(struct vmm *vm, uint64_t boottime_ns)
{
    machine_run_until(vm->machine, max_u64(boottime_ns, 1));
}

void vmm_stop(struct vmm *vm)
{
    machine_exit(vm->machine, VMM_EXIT_STOPPED, NULL);
}

int vmm_ctrl_alt_del(struct vmm *vm, struct vmm_error *err)
{
    return machine_ctrl_alt_del(vm->machine, err);
}

int vmm_wait(struct vmm *vm, int timeout_ms, enum vmm_exit *reason, struct vmm_error *err)
{
    return machine_wait(vm->machine, deadline_after_ms(timeout_ms), reason, err);
}

int vmm_event_fd(struct vmm *vm)
{
    return machine_event_fd(vm->machine);
}

unsigned vmm_take_events(struct vmm *vm)
{
    return machine_take_events(vm->machine);
}
