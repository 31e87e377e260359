/* Runs the guest of threads in KVM's place. See threads.h. A process has one such VM. */
#include "vmm/machine/guest.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "guest/builtin.h"
#include "tests/threads/threads.h"
#include "vmm/base/util.h"

#define FIRST_VIRTIO_SLOT  2 /* after the UART and the generation ID */
#define SLOT_BYTES         (4 * KIB)
#define SIGNAL_STACK_BYTES (256 * KIB)
#define MAX_SAME_FAULTS    1000

static struct {
    struct vm vm;
    struct vcpu vcpus[THREADS_MAX_CPUS];
    const struct device_slot *uart;
    int kick_fd;
    struct sigaction crash;
} the;

static _Thread_local struct {
    struct vcpu *vcpu;
    ucontext_t host;
    struct vmm_error *err;
    int result;
} own;

static _Alignas(64) char signal_stacks[THREADS_MAX_CPUS][SIGNAL_STACK_BYTES];

unsigned threads_cpu(void)
{
    return own.vcpu->index;
}

bool threads_must_stop(void)
{
    return !vcpu_may_run(own.vcpu);
}

ucontext_t *threads_host(void)
{
    return &own.host;
}

uint8_t *threads_memory(void)
{
    return the.vm.memory->layout.base;
}

void threads_wrote(const void *address, size_t size_bytes)
{
    memory_mark_dirty(the.vm.memory, address, size_bytes);
}

uint8_t threads_uart(unsigned reg, uint8_t value, bool write)
{
    own.vcpu->exits[EXIT_IO]++;
    bus_access(&the.vm.bus, BUS_MMIO, the.uart->base + reg, &value, 1, write);
    return value;
}

uint32_t threads_virtio(unsigned device, unsigned offset, uint32_t value, bool write)
{
    own.vcpu->exits[EXIT_MMIO]++;
    bus_access(&the.vm.bus, BUS_MMIO, (FIRST_VIRTIO_SLOT + 1 + device) * SLOT_BYTES + offset,
               &value, sizeof(value), write);
    return value;
}

void threads_sleep(uint64_t deadline_ns)
{
    struct pollfd fds[] = {{the.kick_fd, POLLIN, 0},
                           {threads_cpu() ? -1 : the.uart->irq_fd, POLLIN, 0}};
    uint64_t left_ns = deadline_ns - min_u64(deadline_ns, realtime_ns());
    struct signalfd_siginfo kick;

    ppoll(fds, ARRAY_SIZE(fds),
          &(struct timespec){(time_t)(left_ns / NS_PER_SEC), (long)(left_ns % NS_PER_SEC)}, NULL);
    while (read(the.kick_fd, &kick, sizeof(kick)) > 0)
        continue;
    if (fds[1].revents)
        event_drain(fds[1].fd);
}

void threads_wake(unsigned cpu)
{
    pthread_kill(the.vcpus[cpu].thread.handle, VCPU_KICK_SIGNAL);
}

void threads_exit(bool reset)
{
    vm_exit(&the.vm, reset ? VMM_EXIT_RESET : VMM_EXIT_POWER_OFF, NULL);
}

/* A memory-fault exit. The guest's code holds no lock, so this may call anything. */
static void on_fault(int number, siginfo_t *info, void *context)
{
    const struct guest_memory *memory = the.vm.memory;
    uint64_t page =
        ((uintptr_t)info->si_addr - (uintptr_t)memory->layout.base) / memory->layout.page_bytes;
    struct vcpu *vcpu = own.vcpu;

    (void)context;
    if (!vcpu || page >= memory->layout.pages) {
        sigaction(number, &the.crash, NULL);
        return;
    }
    vcpu->exits[EXIT_MEMORY_FAULT]++;
    vcpu->same_faults = page == vcpu->last_fault ? vcpu->same_faults + 1 : 0;
    vcpu->last_fault = page;
    own.result =
        vcpu->same_faults < MAX_SAME_FAULTS
            ? pager_resolve(memory->pager, vcpu->index, page, own.err)
            : error_set(own.err, EFAULT, "vCPU %u touched memory that the host could not supply",
                        vcpu->index);
    if (own.result)
        setcontext(&own.host);
}

static int run(struct vcpu *vcpu, struct vmm_error *err)
{
    own.vcpu = vcpu;
    own.err = err;
    sigaltstack(&(stack_t){.ss_sp = signal_stacks[vcpu->index], .ss_size = SIGNAL_STACK_BYTES},
                NULL);
    swapcontext(&own.host, threads_context(vcpu->index));
    return own.result;
}

static int open_nothing(struct vmm_error *err)
{
    int fd = event_create();

    return fd < 0 ? error_code(err, fd, "cannot make an eventfd") : fd;
}

static unsigned memory_layout(uint64_t size_bytes, struct memory_region *regions)
{
    regions[0] = (struct memory_region){.size_bytes = size_bytes};
    return 1;
}

static bool has_nested_paging(int fd)
{
    (void)fd;
    return true;
}

static int code_model(struct vm *vm, struct state *state, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "THRM", 0, 1);
    uint64_t address = (uintptr_t)threads_boot;

    (void)vm;
    codec_u64(codec, &address);
    codec_require(codec, address == (uintptr_t)threads_boot, "another program has saved it");
    return state_end(state, err);
}

static int create(const struct vm_config *config, struct state *model, struct vm **vm,
                  struct vmm_error *err)
{
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigset_t kick;

    if (the.vm.memory || config->cpus > THREADS_MAX_CPUS)
        return error_set(err, ENOTSUP, "a process has one guest of threads, with at most %d vCPUs",
                         THREADS_MAX_CPUS);
    the.vm = (struct vm){*config,
                         -1,
                         config->memory,
                         .vcpus = the.vcpus,
                         .vcpu_count = config->cpus,
                         .run = run,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .changed = PTHREAD_COND_INITIALIZER};
    for (unsigned i = 0; i < config->cpus; i++)
        the.vcpus[i] = (struct vcpu){.vm = &the.vm, .index = i, .fd = -1, .stats_fd = -1};
    *vm = &the.vm;
    sigemptyset(&kick);
    sigaddset(&kick, VCPU_KICK_SIGNAL);
    the.kick_fd = signalfd(-1, &kick, SFD_NONBLOCK | SFD_CLOEXEC);
    if (the.kick_fd < 0 || sigaction(SIGBUS, &action, &the.crash) ||
        sigaction(SIGSEGV, &action, NULL))
        return error_errno(err, "cannot catch signals");
    return model ? code_model(*vm, model, err) : 0;
}

static void destroy(struct vm *vm)
{
    if (!vm)
        return;
    vcpus_join(vm);
    for (unsigned i = 0; i < vm->slot_count; i++)
        close_fd(&vm->slots[i].irq_fd);
    close_fd(&the.kick_fd);
    vm->memory = NULL;
}

/* The generation ID needs RAM, and the guest leaves its first 2 MiB alone. */
static int attach_device(struct vm *vm, enum slot_kind kind, const struct bus_handler *handler,
                         const struct device_slot **out, struct vmm_error *err)
{
    struct device_slot *slot = &vm->slots[vm->slot_count++];

    *slot = (struct device_slot){kind,       BUS_MMIO, vm->slot_count * SLOT_BYTES,
                                 SLOT_BYTES, 0,        open_nothing(err)};
    *out = slot;
    if (kind == SLOT_UART)
        the.uart = slot;
    if (slot->irq_fd < 0)
        return slot->irq_fd;
    return handler ? bus_add(&vm->bus, BUS_MMIO, slot->base, SLOT_BYTES, handler, err) : 0;
}

/* The bus takes these writes too. */
static int add_doorbell(struct vm *vm, uint64_t address, uint32_t value, int event_fd,
                        struct vmm_error *err)
{
    (void)vm, (void)address, (void)value, (void)event_fd, (void)err;
    return 0;
}

static int boot(struct vm *vm, const struct boot_image *image, struct vmm_error *err)
{
    if (image->kernel.data != builtin_image(&(size_t){0}))
        return error_set(err, ENOTSUP, "a guest of threads can only be a built-in one");
    threads_boot(image->cmdline, vm->vcpu_count, vm->memory->size_bytes);
    return 0;
}

static int code_state(struct vm *vm, struct state *state, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "THRD", 0, 1);
    size_t size_bytes;
    void *part;

    (void)vm;
    for (unsigned i = 0; (part = threads_state(i, &size_bytes)); i++)
        codec_bytes(codec, part, size_bytes);
    return state_end(state, err);
}

static int load(struct vm *vm, struct state *state, enum wake_reason wake, struct vmm_error *err)
{
    (void)wake;
    return code_state(vm, state, err);
}

static int ctrl_alt_del(struct vm *vm, struct vmm_error *err)
{
    (void)vm;
    return error_set(err, ENOTSUP, "a guest of threads has no keyboard");
}

const struct guest_ops guest_ops = {
    "threads",     open_nothing, memory_layout, has_nested_paging, create,     destroy,
    attach_device, add_doorbell, boot,          code_model,        code_state, load,
    ctrl_alt_del,
};
