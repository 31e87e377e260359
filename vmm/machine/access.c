/* The parts of a machine that others may see. */
#include "vmm/base/util.h"
#include "vmm/machine/internal.h"

const struct vmm_config *machine_config(const struct machine *machine)
{
    return &machine->config;
}

const struct log *machine_log(const struct machine *machine)
{
    return &machine->log;
}

const struct spawner *machine_spawner(const struct machine *machine)
{
    return &machine->spawner;
}

struct keeper *machine_keeper(const struct machine *machine)
{
    return machine->keeper;
}

void machine_set_keeper(struct machine *machine, struct keeper *keeper)
{
    machine->keeper = keeper;
}

struct pager_config *machine_paging(struct machine *machine)
{
    return &machine->paging;
}

const struct machine_shape *machine_shape(const struct machine *machine)
{
    return machine->assembled ? &machine->shape : NULL;
}

struct guest_memory *machine_memory(const struct machine *machine)
{
    return machine->assembled ? machine->memory : NULL;
}

struct devices *machine_devices(const struct machine *machine)
{
    return machine->assembled ? machine->devices : NULL;
}

const struct vcpu *machine_vcpu(const struct machine *machine, unsigned index)
{
    return machine->assembled && index < machine->shape.cpus ? &machine->vm->vcpus[index] : NULL;
}

enum vmm_backend machine_backend(struct machine *machine)
{
    pthread_mutex_lock(&machine->lock);
    enum vmm_backend backend = backing_kinds[machine->paging.backing].backend;

    pthread_mutex_unlock(&machine->lock);
    return backend;
}

int machine_list_devices(struct machine *machine, vmm_device_fn report, void *opaque,
                         struct vmm_error *err)
{
    return report && machine->assembled ? devices_list(machine->devices, report, opaque, err) : 0;
}

int machine_event_fd(const struct machine *machine)
{
    return machine->event_fd;
}

unsigned machine_take_events(struct machine *machine)
{
    pthread_mutex_lock(&machine->lock);
    unsigned events = machine->events;

    machine->events = 0;
    event_drain(machine->event_fd);
    pthread_mutex_unlock(&machine->lock);
    return events;
}

int machine_ctrl_alt_del(struct machine *machine, struct vmm_error *err)
{
    int ret = machine_require_live(machine, err);

    return ret ? ret : guest_ops.ctrl_alt_del(machine->vm, err);
}

int machine_check_linux(struct machine *machine, struct vmm_error *err)
{
    struct vmm_error why;

    /* Any other failure is the probe's own, and says nothing about the guest. */
    if (machine->shape.builtin || arch_probe_linux(machine->kvm_fd, &why) != -ENOTSUP)
        return 0;
    return error_set(err, ENOTSUP,
                     "this host cannot run Linux guests: %s; use a host with hardware "
                     "virtualization (see `vmm doctor`)",
                     why.message);
}

/* No job can start while `transition` is held. */
int machine_begin_change(struct machine *machine, bool exclusive, struct vmm_error *err)
{
    pthread_mutex_lock(&machine->transition);
    int ret = machine_require_live(machine, err);

    if (!ret && machine->frozen)
        return error_set(err, EBUSY, "the VM's state is being saved; try again");
    if (!ret && exclusive && machine->job && job_wait(machine->job, 0, NULL) == -EINPROGRESS)
        return error_set(err, EBUSY,
                         "a disk cannot change during a migration, a snapshot or another job");
    return ret;
}

int machine_end_change(struct machine *machine, int result)
{
    pthread_mutex_unlock(&machine->transition);
    return result;
}

const char *machine_note(const struct machine *machine)
{
    return machine->assembled && machine->note ? machine->note : "";
}

int machine_set_metadata(struct machine *machine, const char *text, struct vmm_error *err)
{
    int ret;

    if (!text)
        return error_set(err, EINVAL, "give the metadata as JSON");
    /* Assembly holds it while it starts the loop. */
    pthread_mutex_lock(&machine->transition);
    ret = devices_set_metadata(&machine->device_env, text, err);
    pthread_mutex_unlock(&machine->transition);
    return ret;
}
