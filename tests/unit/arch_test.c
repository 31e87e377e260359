/* What no test guest shows: vector registers that survive a move, and CPUs that are refused. */
#include "tests/unit/guest.h"

#ifdef __x86_64__
#include <sys/ioctl.h>

#include "arch/x86/x86.h"

#define XSAVE_XMM_OFFSET    160
#define XSAVE_HEADER_OFFSET 512
#define XSAVE_YMM_OFFSET    576
#define VECTOR_BYTES        256
#define X87_SSE_AVX         7

static struct state *reopen(struct state *written)
{
    struct vmm_error error;
    struct state *state;
    const void *data;
    size_t length;

    assert_ok(state_encode(written, &data, &length, &error));
    assert_ok(state_parse(data, length, &state, &error));
    state_free(written);
    return state;
}

static struct state *shape_of(struct guest *guest)
{
    struct state *shape = state_new();
    struct vmm_error error;

    assert_ok(machine_save_shape(guest->vm->machine, shape, &error));
    return reopen(shape);
}

static struct vm *boot_and_freeze(struct guest *guest)
{
    struct vmm_error error;

    guest_boot(guest, "idle", 1);
    guest_expect(guest, "ready");
    assert_ok(machine_freeze(guest->vm->machine, &error));
    return guest->vm->machine->vm;
}

static void vector_registers_survive(void **state UNUSED)
{
    struct guest source, target;
    struct vm *vm = boot_and_freeze(&source);
    struct state *shape = shape_of(&source), *saved = state_new();
    _Alignas(8) uint8_t before[sizeof(struct kvm_xsave)], after[sizeof(before)];
    struct vmm_error error;

    assert_int_equal(ioctl(vm->vcpus[0].fd, KVM_GET_XSAVE, before), 0);
    assert_int_equal(random_bytes(before + XSAVE_XMM_OFFSET, VECTOR_BYTES), 0);
    assert_int_equal(random_bytes(before + XSAVE_YMM_OFFSET, VECTOR_BYTES), 0);
    before[XSAVE_HEADER_OFFSET] |= X87_SSE_AVX;
    assert_int_equal(ioctl(vm->vcpus[0].fd, KVM_SET_XSAVE, before), 0);
    assert_ok(machine_save(source.vm->machine, saved, &error));
    saved = reopen(saved);

    guest_create(&target, NULL);
    assert_ok(machine_assemble(target.vm->machine, shape, &error));
    assert_ok(machine_load(target.vm->machine, saved, WAKE_MIGRATED, &error));
    assert_int_equal(ioctl(target.vm->machine->vm->vcpus[0].fd, KVM_GET_XSAVE, after), 0);
    assert_memory_equal(before + XSAVE_XMM_OFFSET, after + XSAVE_XMM_OFFSET, VECTOR_BYTES);
    assert_memory_equal(before + XSAVE_YMM_OFFSET, after + XSAVE_YMM_OFFSET, VECTOR_BYTES);
    state_free(shape);
    state_free(saved);
    guest_destroy(&target);
    guest_destroy(&source);
}

/* Flips bits in a word of the source's model, and expects a target to refuse the result. */
static void expect_refusal(struct guest *source, uint32_t *word, uint32_t bits, const char *words)
{
    struct vmm_error error;
    struct guest target;
    struct state *shape;

    *word ^= bits;
    shape = shape_of(source);
    *word ^= bits;
    guest_create(&target, NULL);
    assert_refused(machine_assemble(target.vm->machine, shape, &error), words);
    guest_destroy(&target);
    state_free(shape);
}

static void another_cpu_is_refused_by_name(void **state UNUSED)
{
    struct guest source;
    struct arch_vm *arch = boot_and_freeze(&source)->arch;

    expect_refusal(&source, &cpuid_find(&arch->cpuid, 0, 0)->ebx, 1, "CPU vendor is");
    expect_refusal(&source, &cpuid_find(&arch->cpuid, 1, 0)->ecx, 1 << 5, "lacks: vmx;");
    expect_refusal(&source, &cpuid_find(&arch->cpuid, 0x80000008, 0)->eax, 0x400000,
                   "physical address bits");
    expect_refusal(&source, &arch->tsc_khz, 1u << 31, "TSC frequency is");
    guest_destroy(&source);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(vector_registers_survive),
        cmocka_unit_test(another_cpu_is_refused_by_name),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void)
{
    print_message("only for x86-64\n");
    return 77;
}
#endif
