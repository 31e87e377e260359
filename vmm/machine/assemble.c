/* Builds the machine, for a boot or from a saved shape, and saves and loads its state. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "devices/timer.h"
#include "guest/builtin.h"
#include "vmm/base/util.h"
#include "vmm/core/halt.h"
#include "vmm/machine/baseline.h"
#include "vmm/machine/boot_file.h"
#include "vmm/machine/config.h"
#include "vmm/machine/internal.h"

#define DEFAULT_MEMORY_BYTES (256 * MIB)
#define SHAPE_VERSION        1

/* The built-in guest's code, stacks and page tables. */
#define BUILTIN_RESIDENT_BYTES (2 * MIB)

static void guest_exited(void *opaque, enum vmm_exit reason, const struct vmm_error *error)
{
    struct machine *machine = opaque;

    pthread_mutex_lock(&machine->lock);

    bool later = machine->lingers;

    if (later && !machine->late_reason) {
        machine->late_reason = reason;
        machine->late_error = error ? *error : (struct vmm_error){0};
    }
    pthread_mutex_unlock(&machine->lock);
    if (!later)
        machine_exit(machine, reason, error);
}

void machine_linger(struct machine *machine, bool linger)
{
    pthread_mutex_lock(&machine->lock);

    enum vmm_exit reason = machine->late_reason;
    struct vmm_error error = machine->late_error;

    machine->lingers = linger;
    pthread_mutex_unlock(&machine->lock);
    if (!linger && reason)
        machine_exit(machine, reason, &error);
}

static int attach_device(struct device_env *env, enum slot_kind kind,
                         const struct bus_handler *handler, const struct device_slot **slot,
                         struct vmm_error *err)
{
    return guest_ops.attach_device(CONTAINER_OF(env, struct machine, device_env)->vm, kind, handler,
                                   slot, err);
}

static int add_doorbell(struct device_env *env, uint64_t address, uint32_t value, int event_fd,
                        struct vmm_error *err)
{
    return guest_ops.add_doorbell(CONTAINER_OF(env, struct machine, device_env)->vm, address, value,
                                  event_fd, err);
}

static int check_host(struct machine *machine, struct vmm_error *err)
{
    const struct machine_shape *shape = &machine->shape;

    if (strcmp(shape->arch, guest_ops.arch) != 0)
        return error_set(err, ENOTSUP, "the VM's architecture is %s, and this host's is %s",
                         shape->arch, guest_ops.arch);
    if (shape->page_bytes != host_page_bytes())
        return error_set(err, ENOTSUP,
                         "the VM comes from a host with a page size of %u KiB, and "
                         "this host's is %zu KiB",
                         shape->page_bytes >> 10, host_page_bytes() >> 10);
    if (machine->paging.exits && !shape->builtin && !guest_ops.has_nested_paging(machine->kvm_fd))
        return error_set(err, ENOTSUP,
                         "exit mode is unsafe with this host's shadow paging, where "
                         "an absent page table would give the guest a false page fault; use "
                         "per-vcpu faults");
    return 0;
}

static int build_vm(struct machine *machine, const struct cpu_baseline *baseline,
                    struct state *saved, struct vmm_error *err)
{
    struct memory_region regions[MEMORY_MAX_REGIONS];
    unsigned region_count = guest_ops.memory_layout(machine->shape.memory_bytes, regions);
    struct vm_config config = {
        .kvm_fd = machine->kvm_fd,
        .cpus = machine->shape.cpus,
        .smt = machine->shape.smt,
        .baseline = baseline,
        .cpu_mode = machine->config.cpu_mode,
        .halt_poll_ns = machine->config.halt_poll_ns,
        .run_until_ns = &machine->run_until_ns,
        .log = &machine->log,
        .spawner = &machine->spawner,
        .exited = guest_exited,
        .opaque = machine,
    };
    int ret;

    machine->paging.size_bytes = machine->shape.memory_bytes;
    machine->paging.vcpus = machine->shape.cpus;
    ret = memory_create(&machine->paging, regions, region_count, &machine->memory, err);
    config.memory = machine->memory;
    return ret ? ret : guest_ops.create(&config, saved, &machine->vm, err);
}

static void check_for_halt(void *opaque, uint32_t events)
{
    struct machine *machine = opaque;

    (void)events;
    event_drain(machine->halt_timer.fd);
    timer_arm(machine->halt_timer.fd, deadline_after_ms(halt_check(machine->vm)));
}

/* The built-in guest rests in just the way that this looks for. */
static int watch_for_halt(struct machine *machine, struct vmm_error *err)
{
    struct loop_watch *timer = &machine->halt_timer;

    if (machine->shape.builtin)
        return 0;
    *timer = (struct loop_watch){timer_open(), check_for_halt, machine, 0};
    if (timer->fd < 0 || loop_watch(machine->loop, timer, EPOLLIN))
        return error_errno(err, "cannot make a timer");
    timer_arm(timer->fd, deadline_after_ms(HALT_CHECK_MS));
    return 0;
}

/* `boot`, `saved` or, for a reboot, both are given. */
static int build(struct machine *machine, const struct vmm_boot *boot, struct state *saved,
                 struct vmm_error *err)
{
    struct cpu_baseline *baseline = NULL;
    int ret = check_host(machine, err);

    if (!ret && boot && !saved)
        ret = baseline_read(boot->cpu_baselines, boot->cpu_baseline_count, &baseline, err);
    if (!ret)
        ret = build_vm(machine, baseline, saved, err);
    free(baseline);
    if (!ret)
        ret = loop_create(&machine->loop, err);
    pthread_mutex_lock(&machine->transition);
    machine->device_env.memory = machine->memory;
    machine->device_env.loop = machine->loop;
    machine->device_env.log = &machine->log;
    machine->device_env.spawner = &machine->spawner;
    machine->device_env.creates_taps = machine->config.flags & VMM_CONFIG_CREATE_TAPS;
    machine->device_env.disk_folder = machine->config.disk_folder;
    machine->device_env.paged = machine->needs & (CAN_FETCH | CAN_EVICT);
    machine->device_env.attach = attach_device;
    machine->device_env.doorbell = add_doorbell;
    if (!ret)
        ret = devices_create(&machine->device_env, &machine->config, boot, saved, &machine->devices,
                             err);
    if (!ret)
        ret = watch_for_halt(machine, err);
    if (!ret)
        ret = loop_start(machine->loop, &machine->spawner, err);
    pthread_mutex_unlock(&machine->transition);
    if (!ret)
        ret = vcpus_start(machine->vm, machine->config.pin_cpus, machine->config.pin_count, err);
    if (ret)
        return ret;

    /* machine_exit() sets the state and then looks at this, so one of the two sees the other. */
    machine->assembled = true;
    if (machine_state(machine) == VMM_STATE_EXITED)
        return error_set(err, ECANCELED, "the VM was stopped before it started");
    return 0;
}

void machine_take_apart(struct machine *machine)
{
    job_join(machine);
    if (machine->memory)
        pager_shutdown(machine->memory->pager);
    if (machine->vm)
        vcpus_join(machine->vm);
    if (machine->loop)
        loop_stop(machine->loop);
    machine->assembled = false;
    devices_destroy(machine->devices);
    loop_destroy(machine->loop);
    close_fd(&machine->halt_timer.fd);
    if (machine->memory)
        pager_disown(machine->memory->pager);
    guest_ops.destroy(machine->vm);
    memory_destroy(machine->memory);
    machine_adopt_memory(machine, -1);
    machine->devices = NULL;
    machine->device_env.loop = machine->loop = NULL;
    machine->vm = NULL;
    machine->memory = NULL;
}

static int describe_builtin(const struct vmm_boot *boot, unsigned cpus, struct boot_image *image,
                            char *cmdline, size_t capacity, struct vmm_error *err)
{
    if (boot->kernel || boot->initrd || boot->cmdline)
        return error_set(err, EINVAL, "a built-in guest takes no kernel, initrd or command line");
    if ((size_t)snprintf(cmdline, capacity, "%s cpus=%u", boot->builtin, cpus) >= capacity)
        return error_set(err, E2BIG, "the built-in guest's options are too long");
    image->kernel.name = "the built-in guest";
    image->kernel.data = builtin_image(&image->kernel.size_bytes);
    image->cmdline = cmdline;
    return builtin_check(boot->builtin, err);
}

static int open_kernel(const struct vmm_boot *boot, uint64_t memory_bytes, struct boot_image *image,
                       struct vmm_error *err)
{
    /* With little memory, let the loader say how much the kernel needs. */
    uint64_t limit_bytes = max_u64(memory_bytes, DEFAULT_MEMORY_BYTES);
    int ret;

    if (!boot->kernel)
        return error_set(err, EINVAL, "give a kernel or a built-in guest to boot");
    image->cmdline = boot->cmdline ? boot->cmdline : arch_default_cmdline;
    ret = boot_file_open(&image->kernel, "kernel", boot->kernel, true, limit_bytes, err);
    if (!ret && boot->initrd)
        ret = boot_file_open(&image->initrd, "initrd", boot->initrd, false, limit_bytes, err);
    return ret;
}

int machine_boot(struct machine *machine, const struct vmm_boot *boot, struct vmm_error *err)
{
    struct machine_shape *shape = &machine->shape;
    struct boot_image image = {0};
    char cmdline[1024];
    int ret;

    *shape = (struct machine_shape){
        .page_bytes = (uint32_t)host_page_bytes(),
        .cpus = boot->cpus ? boot->cpus : 1,
        .memory_bytes = boot->memory_bytes ? boot->memory_bytes : DEFAULT_MEMORY_BYTES,
        .smt = boot->smt,
    };
    snprintf(shape->arch, sizeof(shape->arch), "%s", guest_ops.arch);
    ret = machine->former_shape ? machine_read_shape(machine->former_shape, shape, err)
                                : config_check_shape(shape, err);
    if (ret)
        return ret;

    if (boot->note && !machine->former_shape) {
        if (strlen(boot->note) > VMM_MAX_NOTE)
            return error_set(err, E2BIG, "a VM's note can have %d bytes at most", VMM_MAX_NOTE);
        machine->note = strdup(boot->note);
        if (!machine->note)
            return error_no_memory(err);
    }
    shape->builtin = boot->builtin != NULL;
    image.timed = boot->boot_timer;
    ret = shape->builtin
              ? describe_builtin(boot, shape->cpus, &image, cmdline, sizeof(cmdline), err)
              : open_kernel(boot, shape->memory_bytes, &image, err);
    if (!ret) {
        log_info(&machine->log, "booting %s", image.kernel.name);
        ret = build(machine, boot, machine->former_shape, err);
    }
    state_free(machine->former_shape);
    machine->former_shape = NULL;
    if (!ret)
        ret = devices_claim(machine->devices, err);
    if (!ret)
        ret = guest_ops.boot(machine->vm, &image, err);
    if (!shape->builtin) {
        boot_file_close(&image.kernel);
        boot_file_close(&image.initrd);
    }
    return ret;
}

static int code_shape(struct state *state, struct machine_shape *shape, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "MACH", 0, SHAPE_VERSION);

    codec_string(codec, shape->arch, sizeof(shape->arch));
    codec_u32(codec, &shape->page_bytes);
    codec_u32(codec, &shape->cpus);
    codec_u64(codec, &shape->memory_bytes);
    codec_bool(codec, &shape->smt);
    codec_bool(codec, &shape->builtin);
    codec_require(codec,
                  shape->page_bytes >= 4 * KIB && shape->page_bytes <= 64 * KIB &&
                      __builtin_popcount(shape->page_bytes) == 1,
                  "its page size is impossible");
    return state_end(state, err);
}

int machine_read_shape(struct state *saved, struct machine_shape *shape, struct vmm_error *err)
{
    int ret = code_shape(saved, shape, err);

    if (ret)
        return ret;
    text_sanitize(shape->arch);
    return config_check_shape(shape, err);
}

static int code_note(struct machine *machine, struct state *shape, struct vmm_error *err)
{
    bool reading = state_reading(shape);

    if (reading ? !state_has(shape, "NOTE", 0) : !machine->note)
        return 0;
    if (reading && !(machine->note = calloc(1, VMM_MAX_NOTE + 1)))
        return error_no_memory(err);
    codec_string(state_begin(shape, "NOTE", 0, 1), machine->note, VMM_MAX_NOTE + 1);
    return state_end(shape, err);
}

int machine_list_disks(struct machine *machine, enum disk_choice choice, struct disk_set *disks,
                       struct vmm_error *err)
{
    return disk_set_make(machine->devices, choice, disks, err);
}

void machine_disinherit(struct machine *machine)
{
    machine->device_env.forked = true;
}

void machine_forget(struct machine *machine)
{
    machine->torn = true;
    devices_forget(machine->devices);
}

int machine_check_whole(const struct machine *machine, struct vmm_error *err)
{
    return machine->torn ? error_set(err, EIO, "a rollback has failed half way; roll back again")
                         : 0;
}

int machine_save_shape(struct machine *machine, const struct disk_set *disks, struct state *shape,
                       struct vmm_error *err)
{
    int ret = code_shape(shape, &machine->shape, err);

    if (!ret)
        ret = code_note(machine, shape, err);
    if (!ret)
        ret = guest_ops.save_model(machine->vm, shape, err);
    return ret ? ret : devices_save_shape(machine->devices, disks, shape, err);
}

int machine_assemble(struct machine *machine, struct state *shape, struct vmm_error *err)
{
    int ret = machine_read_shape(shape, &machine->shape, err);

    if (!ret)
        ret = code_note(machine, shape, err);
    return ret ? ret : build(machine, NULL, shape, err);
}

/* Devices come first, so that the interrupt controllers are saved with all that they raised. */
int machine_save(struct machine *machine, struct state *state, struct vmm_error *err)
{
    int ret = machine_check_whole(machine, err);

    if (!ret)
        ret = devices_save(machine->devices, state, err);
    return ret ? ret : guest_ops.save(machine->vm, state, err);
}

/* Under shadow paging KVM reads these itself, and cannot wait for them. They stay held. */
static int hold_builtin_guest(struct machine *machine, struct vmm_error *err)
{
    struct guest_memory *memory = machine->memory;
    int ret = pager_hold(memory->pager, 0, BUILTIN_RESIDENT_BYTES / memory->layout.page_bytes);

    return ret ? error_code(err, ret, "cannot fetch the guest's page tables") : 0;
}

int machine_load(struct machine *machine, struct state *state, enum wake_reason wake,
                 struct vmm_error *err)
{
    int ret = 0;

    if (machine->paging.exits && machine->shape.builtin)
        ret = hold_builtin_guest(machine, err);
    if (!ret)
        ret = guest_ops.load(machine->vm, state, wake, err);
    if (!ret)
        ret = devices_load(machine->devices, state, wake, err);
    if (!ret)
        ret = state_check_all_read(state, err);
    machine->torn = machine->torn && ret;
    /* A migration's target promises to take the guest, so it cannot wait. */
    return ret || (wake == WAKE_RESTORED && machine->config.flags & VMM_CONFIG_CLAIM_LATE)
               ? ret
               : devices_claim(machine->devices, err);
}
