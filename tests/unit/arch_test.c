/* What no test guest shows: vector registers that survive a move, and CPUs that are compared. */
#include "tests/unit/guest.h"

#ifdef __x86_64__
#include <sys/ioctl.h>

#include "arch/x86/x86.h"
#include "tests/unit/reopen.h"

#define XSAVE_XMM_OFFSET    160
#define XSAVE_HEADER_OFFSET 512
#define XSAVE_YMM_OFFSET    576
#define VECTOR_BYTES        256
#define X87_SSE_AVX         7

static struct state *shape_of(struct guest *guest)
{
    struct state *shape = state_new();
    struct vmm_error error;

    assert_ok(machine_save_shape(guest->vm->machine, NULL, shape, &error));
    return reopen(shape);
}

static struct vm *boot_and_freeze(struct guest *guest)
{
    struct vmm_error error;

    guest_boot(guest, "idle", 1);
    guest_expect(guest, "ready");
    assert_ok(machine_freeze(guest->vm->machine, &error));
    return machine_vcpu(guest->vm->machine, 0)->vm;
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
    assert_int_equal(ioctl(machine_vcpu(target.vm->machine, 0)->fd, KVM_GET_XSAVE, after), 0);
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
#include "arch/arm64/arm64.h"

static uint64_t common(const char *name, uint64_t one, uint64_t other)
{
    uint64_t id;

    assert_true(identity_find(name, &id));
    assert_int_equal(identity_common(id, one, other), identity_common(id, other, one));
    return identity_common(id, one, other);
}

static void two_cpus_share_the_safer_value_of_each_field(void **state UNUSED)
{
    assert_int_equal(common("ID_AA64ISAR0_EL1", 0x211120, 0x1012110), 0x011110);
    assert_int_equal(common("S3_0_C0_C6_0", 0x20, 0x10), 0x10);
    /* For FP and for a granule, 15 means none. */
    assert_int_equal(common("ID_AA64PFR0_EL1", 0x110012, 0x0f0011), 0x0f0011);
    assert_int_equal(common("ID_AA64MMFR0_EL1", 0x00000005, 0x0f000004), 0x0f000004);
    /* SpecSEI and the cache's granules warn, and IDC and DIC are a bit each. */
    assert_int_equal(common("ID_AA64MMFR1_EL1", 0x1000002, 0x0000001), 0x1000001);
    assert_int_equal(common("CTR_EL0", 0x9444c004, 0xa533c003), 0x8543c003);
    assert_int_equal(common("PSCI_VERSION", 0x10000, 0x2), 0x2);
    assert_int_equal(common("VENDOR_HYP_BMAP", 0x5, 0x3), 0x1);
}

static void a_baseline_names_only_registers_of_the_model(void **state UNUSED)
{
    uint64_t id;

    assert_true(identity_find("S3_0_C0_C1_0", &id));
    assert_int_equal(id, ARM64_SYS_REG(3, 0, 0, 1, 0));
    assert_false(identity_find("S3_0_C1_C0_0", &id)); /* SCTLR_EL1 */
    assert_false(identity_find("S3_0_C0_C0_5", &id)); /* MPIDR_EL1 */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_cpus_share_the_safer_value_of_each_field),
        cmocka_unit_test(a_baseline_names_only_registers_of_the_model),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
#endif
