#ifdef __x86_64__
#include "tests/unit/fake_guest.h"

#include "guest/builtin.h"
#include "tests/unit/reopen.h"

#define MEMORY_BYTES (4 * MIB)

static int create(struct fake_guest *guest, struct state *shape, struct vmm_error *err)
{
    struct pager_config paging = {.size_bytes = MEMORY_BYTES, .vcpus = 2, .device_fd = -1};
    struct memory_region regions[MEMORY_MAX_REGIONS];
    unsigned count = arch_memory_layout(MEMORY_BYTES, regions);
    struct vmm_error error;
    int ret;

    assert_ok(memory_create(&paging, regions, count, &guest->config.memory, &error));
    guest->config.kvm_fd = fake_kvm_open(&guest->host);
    guest->config.cpus = paging.vcpus;
    ret = vm_create(&guest->config, shape, &guest->vm, err);
    if (ret)
        fake_end(guest);
    else
        guest->vcpu = fake_vcpu_of(guest->vm->vcpus[0].fd);
    return ret;
}

int fake_boot(struct fake_guest *guest, struct vmm_error *err)
{
    struct boot_image image = {.kernel.name = "the built-in guest", .cmdline = "idle"};
    int ret = create(guest, NULL, err);

    image.kernel.data = builtin_image(&image.kernel.size_bytes);
    return ret ? ret : arch_boot(guest->vm, &image, err);
}

int fake_assemble(struct fake_guest *guest, struct state *shape, struct vmm_error *err)
{
    struct state *readable = reopen(shape);
    int ret = create(guest, readable, err);

    if (!ret)
        ret = state_check_all_read(readable, err);
    state_free(readable);
    return ret;
}

int fake_offer(struct fake_guest *from, struct fake_guest *to, struct vmm_error *err)
{
    struct state *shape = state_new();
    struct vmm_error error;

    assert_ok(arch_save_model(from->vm, shape, &error));
    return fake_assemble(to, shape, err);
}

int fake_save(struct fake_guest *guest, struct state **state, struct vmm_error *err)
{
    struct state *written = state_new();
    int ret = arch_save(guest->vm, written, err);

    *state = reopen(written);
    return ret;
}

int fake_move(struct fake_guest *from, struct fake_guest *to, struct vmm_error *err)
{
    struct state *state = NULL;
    int ret = fake_offer(from, to, err);

    if (!ret)
        ret = fake_save(from, &state, err);
    if (!ret)
        ret = arch_load(to->vm, state, WAKE_MIGRATED, err);
    state_free(state);
    return ret;
}

void fake_end(struct fake_guest *guest)
{
    if (!guest->config.memory)
        return;
    vm_destroy(guest->vm);
    memory_destroy(guest->config.memory);
    close_fd(&guest->config.kvm_fd);
    guest->vm = NULL;
    guest->config.memory = NULL;
}

struct kvm_cpuid_entry2 fake_cpuid(struct fake_guest *guest, uint32_t leaf, uint32_t subleaf)
{
    const struct kvm_cpuid_entry2 *entry = cpuid_find(&guest->vcpu->cpuid, leaf, subleaf);

    return entry ? *entry : (struct kvm_cpuid_entry2){0};
}
#endif
