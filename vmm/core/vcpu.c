/*
 * The vCPU threads, and how they are parked.
 *
 * A thread keeps the kick signal blocked, and KVM unblocks it for the length of KVM_RUN. So a kick
 * sent after the thread has read its order stays pending and ends the next KVM_RUN at once: there
 * is no window to lose it in, and no handler to install.
 */
#include "vmm/core/vcpu.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/core/arch.h"

static int set_signal_mask(struct vcpu *vcpu, struct vmm_error *err)
{
    struct {
        uint32_t length;
        uint8_t bits[8];
    } mask = {.length = sizeof(mask.bits)};
    sigset_t blocked;

    sigfillset(&blocked);
    sigdelset(&blocked, VCPU_KICK_SIGNAL);
    sigdelset(&blocked, SIGBUS);
    memcpy(mask.bits, &blocked, sizeof(mask.bits));
    return kvm_ioctl(vcpu->fd, KVM_SET_SIGNAL_MASK, &mask, err);
}

int vcpu_create(struct vm *vm, struct vcpu *vcpu, unsigned index, struct vmm_error *err)
{
    int run_bytes = kvm_ioctl(vm->config.kvm_fd, KVM_GET_VCPU_MMAP_SIZE, 0, err);
    void *run;
    int ret;

    *vcpu = (struct vcpu){.vm = vm, .index = index, .fd = -1, .stats_fd = -1};
    if (run_bytes < 0)
        return run_bytes;
    vcpu->fd = kvm_ioctl(vm->fd, KVM_CREATE_VCPU, index, err);
    if (vcpu->fd < 0)
        return vcpu->fd;
    run = mmap(NULL, (size_t)run_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, vcpu->fd, 0);
    if (run == MAP_FAILED)
        return error_errno(err, "cannot map vCPU %u", index);
    vcpu->stats_fd = kvm_ioctl(vcpu->fd, KVM_GET_STATS_FD, 0, NULL);
    vcpu->run = run;
    vcpu->run_bytes = (size_t)run_bytes;
    ret = set_signal_mask(vcpu, err);
    return ret ? ret : arch_vcpu_init(vcpu, err);
}

void vcpu_destroy(struct vcpu *vcpu)
{
    if (vcpu->run)
        munmap(vcpu->run, vcpu->run_bytes);
    close_fd(&vcpu->stats_fd);
    close_fd(&vcpu->fd);
}

static uint64_t limit_ns(const struct vm *vm)
{
    return vm->config.run_until_ns ? *vm->config.run_until_ns : 0;
}

static bool has_passed(uint64_t until_ns)
{
    return until_ns && boottime_ns() >= until_ns;
}

bool vcpu_may_run(const struct vcpu *vcpu)
{
    return vcpu->vm->order == VCPUS_RUN && !has_passed(vcpu->until_ns);
}

/* The kick comes from the kernel, so it is pending when a process that was stopped goes on. */
static int set_timer(struct vcpu *vcpu, struct vmm_error *err)
{
    uint64_t until_ns = limit_ns(vcpu->vm);
    struct sigevent kick = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = VCPU_KICK_SIGNAL};
    struct itimerspec when = {
        .it_value = {(time_t)(until_ns / NS_PER_SEC), (long)(until_ns % NS_PER_SEC)}};

    if (!until_ns)
        return 0;
    kick._sigev_un._tid = gettid();
    if (!vcpu->until_ns && timer_create(CLOCK_BOOTTIME, &kick, &vcpu->timer))
        return error_errno(err, "cannot make a timer for vCPU %u", vcpu->index);
    vcpu->until_ns = until_ns;
    return timer_settime(vcpu->timer, TIMER_ABSTIME, &when, NULL)
               ? error_errno(err, "cannot set the timer of vCPU %u", vcpu->index)
               : 0;
}

/* Parks until the order is to run or to quit, and returns whether it is to run. */
static bool park(struct vcpu *vcpu)
{
    struct vm *vm = vcpu->vm;
    bool run;

    pthread_mutex_lock(&vm->lock);
    if (vcpu->active && --vm->active_vcpus == 0)
        pthread_cond_broadcast(&vm->changed);
    vcpu->active = false;
    while (vm->order == VCPUS_PARK || (vm->order == VCPUS_RUN && has_passed(limit_ns(vm))))
        pthread_cond_wait(&vm->changed, &vm->lock);
    run = vm->order == VCPUS_RUN;
    vcpu->active = run;
    vm->active_vcpus += run;
    pthread_mutex_unlock(&vm->lock);
    return run;
}

int vcpu_run(struct vcpu *vcpu, struct vmm_error *err)
{
    int ret = 0;

    arch_vcpu_resuming(vcpu);
    while (!ret && vcpu_may_run(vcpu))
        ret = vcpu_step(vcpu, err);

    /* Half an I/O instruction is in no state that can be saved, so let KVM finish it. */
    vcpu->run->immediate_exit = 1;
    while (!ret && vcpu->io_pending && vcpu->vm->order != VCPUS_QUIT)
        ret = vcpu_step(vcpu, err);
    vcpu->run->immediate_exit = 0;
    return ret;
}

static void vcpu_main(void *opaque)
{
    struct vcpu *vcpu = opaque;
    struct vmm_error error;

    while (park(vcpu))
        if (set_timer(vcpu, &error) || vcpu->vm->run(vcpu, &error))
            vm_exit(vcpu->vm, VMM_EXIT_FAILED, &error);
    if (vcpu->until_ns)
        timer_delete(vcpu->timer);
}

int vcpus_start(struct vm *vm, const unsigned *pin_cpus, size_t pin_count, struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < vm->vcpu_count; i++) {
        struct vcpu *vcpu = &vm->vcpus[i];
        char name[32];

        snprintf(name, sizeof(name), "vmm-vcpu%u", i);
        ret = thread_start(&vcpu->thread, vm->config.spawner, THREAD_VCPU, name, vcpu_main, vcpu,
                           err);
        if (!ret && pin_count)
            ret = thread_pin(&vcpu->thread, pin_cpus[i % pin_count], err);
    }
    return ret;
}

void vcpus_order(struct vm *vm, enum vcpu_order order)
{
    pthread_mutex_lock(&vm->lock);
    if (vm->order != VCPUS_QUIT && vm->order != order) {
        vm->order = order;
        pthread_cond_broadcast(&vm->changed);
        for (unsigned i = 0; order != VCPUS_RUN && i < vm->vcpu_count; i++)
            if (vm->vcpus[i].active)
                pthread_kill(vm->vcpus[i].thread.handle, VCPU_KICK_SIGNAL);
    }
    pthread_mutex_unlock(&vm->lock);
}

void vcpus_look_again(struct vm *vm)
{
    pthread_mutex_lock(&vm->lock);
    pthread_cond_broadcast(&vm->changed);
    pthread_mutex_unlock(&vm->lock);
}

bool vcpus_wait_parked(struct vm *vm, uint64_t deadline_ns)
{
    bool parked;

    pthread_mutex_lock(&vm->lock);
    while (vm->active_vcpus && cond_wait_until(&vm->changed, &vm->lock, deadline_ns))
        continue;
    parked = vm->active_vcpus == 0;
    pthread_mutex_unlock(&vm->lock);
    return parked;
}

void vcpus_join(struct vm *vm)
{
    vcpus_order(vm, VCPUS_QUIT);
    for (unsigned i = 0; i < vm->vcpu_count; i++)
        thread_join(&vm->vcpus[i].thread);
}
