/* Boots, saves and loads on x86 servers that exist only as tables. It needs no KVM. */
#include "tests/unit/unit.h"

#ifdef __x86_64__
#include <asm/kvm_para.h>

#include "tests/unit/fake_guest.h"

#define TSX_CTRL          0x122
#define ARCH_CAPABILITIES 0x10a
#define PERF_CAPABILITIES 0x345
#define TSC_DEADLINE      0x6e0
#define LSTAR             0xc0000082
#define AMD_COUNTER       0xc0010004
#define AMD_HWCR          0xc0010015

#define MDS_NO    (1 << 5)
#define RRSBA     (1 << 19)
#define TILECFG   (1 << 17)
#define AMX_FP16  (1 << 21)
#define TIMER_IRR 0x270 /* of vectors 224 and up */

PLUG_IN_FAKE_KVM

static struct fake_guest source, target;
static struct vmm_error error;

static int end_both(void **state UNUSED)
{
    fake_kvm_hook = NULL;
    fake_end(&source);
    fake_end(&target);
    source = target = (struct fake_guest){0};
    return 0;
}

static void boot_on(const struct fake_cpu *cpu, enum fake_kernel kernel)
{
    source.host.cpu = target.host.cpu = *cpu;
    source.host.kernel = target.host.kernel = kernel;
    assert_ok(fake_boot(&source, &error));
}

static void every_host_takes_its_own_guests(void **state UNUSED)
{
    const struct fake_cpu *cpus[] = {&cascade_lake, &ice_lake, &sapphire_rapids, &milan, &genoa};

    for (size_t i = 0; i < ARRAY_SIZE(cpus) * FAKE_KERNELS; i++) {
        boot_on(cpus[i / FAKE_KERNELS], i % FAKE_KERNELS);
        source.vcpu->xcr0 = 7;
        *fake_msr(source.vcpu, LSTAR) = 0xffffffff81000000 + i;
        if (fake_move(&source, &target, &error))
            fail_msg("%s: %s", source.host.cpu.name, error.message);
        assert_int_equal(target.vcpu->xcr0, 7);
        assert_int_equal(*fake_msr(target.vcpu, LSTAR), 0xffffffff81000000 + i);
        assert_int_equal(*fake_msr(target.vcpu, ARCH_CAPABILITIES),
                         source.host.cpu.arch_capabilities);
        assert_memory_equal(&source.vcpu->cpuid, &target.vcpu->cpuid, sizeof(struct cpuid_table));
        end_both(NULL);
    }
}

/* The shape that version 0.1 writes for the source: its CPUID and TSC rate, and no more. */
static struct state *first_release_shape(void)
{
    struct arch_vm *arch = source.vm->arch;
    struct state *shape = state_new();
    struct codec *codec = state_begin(shape, "CPUM", 0, 1);

    codec_u32(codec, &arch->tsc_khz);
    codec_u32(codec, &arch->cpuid.count);
    for (uint32_t i = 0; i < arch->cpuid.count; i++)
        codec_bytes(codec, &arch->cpuid.entries[i], 7 * sizeof(uint32_t));
    assert_ok(state_end(shape, &error));
    return shape;
}

/* Loads the source as version 0.1 saves it, with every MSR that tells of the host. */
static int move_as_first_release(void)
{
    const uint32_t indices[] = {ARCH_CAPABILITIES, PERF_CAPABILITIES, AMD_COUNTER, LSTAR};
    struct arch_vm *arch = source.vm->arch;
    struct state *saved;
    int ret;

    arch->msr_count = ARRAY_SIZE(indices);
    memcpy(arch->msr_indices, indices, sizeof(indices));
    assert_ok(fake_save(&source, &saved, &error));
    ret = fake_assemble(&target, first_release_shape(), &error);
    if (!ret)
        ret = arch_load(target.vm, saved, WAKE_RESTORED, &error);
    state_free(saved);
    return ret;
}

static void a_snapshot_that_holds_perf_capabilities_loads(void **state UNUSED)
{
    boot_on(&ice_lake, LINUX_6_12);
    assert_int_not_equal(*fake_msr(source.vcpu, PERF_CAPABILITIES), 0);
    *fake_msr(source.vcpu, LSTAR) = 0x1234;
    assert_ok(move_as_first_release());
    assert_int_equal(*fake_msr(target.vcpu, LSTAR), 0x1234);
}

static void what_only_the_firmware_set_does_not_stop_a_move(void **state UNUSED)
{
    boot_on(&genoa, LINUX_6_12);
    assert_int_equal(*fake_msr(source.vcpu, AMD_HWCR), 0x1000000);
    *fake_msr(source.vcpu, AMD_HWCR) |= 0x40000;
    target.host.kernel = LINUX_6_1;
    target.host.cpu.l7_edx[LINUX_6_1] = genoa.l7_edx[LINUX_6_12];
    target.host.cpu.x21_eax[LINUX_6_1] = genoa.x21_eax[LINUX_6_12];
    target.host.no_smm = true;
    assert_ok(fake_move(&source, &target, &error));
    assert_int_equal(*fake_msr(target.vcpu, AMD_HWCR), 0x40000);
    fake_end(&target);

    *fake_msr(source.vcpu, 0x9e) = 0xa0000;
    assert_refused(fake_move(&source, &target, &error), "MSR 0x9e = 0xa0000");
}

static void a_kernel_without_xsave_restores(void **state UNUSED)
{
    source.host.no_xsave = target.host.no_xsave = true;
    boot_on(&milan, LINUX_6_12);
    assert_ok(fake_move(&source, &target, &error));
}

static unsigned calls_left;

static int fail_one_call(int fd UNUSED, unsigned long request)
{
    /* To these, a failure means "none". */
    if (request == KVM_CHECK_EXTENSION || request == KVM_GET_MSRS || request == KVM_SET_MSRS)
        return 0;
    return --calls_left ? 0 : EIO;
}

static void every_failed_request_is_called_by_its_name(void **state UNUSED)
{
    unsigned failures = 0;

    boot_on(&milan, LINUX_6_12);
    fake_kvm_hook = fail_one_call;
    for (unsigned nth = 1; nth == 1 || (int)calls_left <= 0; nth++) {
        calls_left = nth;
        if (fake_move(&source, &target, &error)) {
            if (!strstr(error.message, "KVM_") || strchr(error.message, '('))
                fail_msg("%s", error.message);
            failures++;
        }
        fake_end(&target);
    }
    assert_true(failures > 50);
}

/* apic_timer_expired(), where timer interrupts are posted: it needs no running vCPU. */
static int fire_the_timer(int fd UNUSED, unsigned long request UNUSED)
{
    if (!--calls_left) {
        *fake_msr(source.vcpu, TSC_DEADLINE) = 0;
        source.vcpu->lapic.regs[TIMER_IRR] = 1;
    }
    return 0;
}

static void a_deadline_that_fires_during_the_save_is_not_lost(void **state UNUSED)
{
    unsigned delivered = 0, armed = 0;

    boot_on(&milan, LINUX_6_12);
    fake_kvm_hook = fire_the_timer;
    for (unsigned nth = 1; nth == 1 || (int)calls_left <= 0; nth++) {
        *fake_msr(source.vcpu, TSC_DEADLINE) = 1000;
        source.vcpu->lapic.regs[TIMER_IRR] = 0;
        calls_left = nth;
        assert_ok(fake_move(&source, &target, &error));
        assert_true(target.vcpu->lapic.regs[TIMER_IRR] || *fake_msr(target.vcpu, TSC_DEADLINE));
        delivered += target.vcpu->lapic.regs[TIMER_IRR];
        armed += *fake_msr(target.vcpu, TSC_DEADLINE) != 0;
        fake_end(&target);
    }
    assert_true(delivered && armed);
}

static void a_guest_that_waits_for_kicks_keeps_its_halt_exits(void **state UNUSED)
{
    boot_on(&milan, LINUX_6_12);
    target.config.cpu_mode = VMM_CPU_DEDICATED;
    assert_ok(fake_move(&source, &target, &error));
    assert_true(fake_cpuid(&target, KVM_CPUID_FEATURES, 0).eax >> KVM_FEATURE_PV_UNHALT & 1);
    assert_int_equal(target.vcpu->vm->disabled_exits, KVM_X86_DISABLE_EXITS_PAUSE);
    end_both(NULL);

    source.config.cpu_mode = target.config.cpu_mode = VMM_CPU_DEDICATED;
    boot_on(&milan, LINUX_6_12);
    assert_ok(fake_move(&source, &target, &error));
    assert_int_equal(target.vcpu->vm->disabled_exits,
                     KVM_X86_DISABLE_EXITS_PAUSE | KVM_X86_DISABLE_EXITS_HLT);
}

static void a_host_with_a_flaw_that_the_guest_does_not_expect_refuses(void **state UNUSED)
{
    boot_on(&ice_lake, LINUX_6_12);
    target.host.cpu.arch_capabilities ^= MDS_NO | RRSBA;
    assert_refused(fake_offer(&source, &target, &error), "lacks: mds_no, rrsba_no;");
    assert_refused(move_as_first_release(), "lacks: mds_no, rrsba_no;");
}

static void a_guest_keeps_its_own_list_of_flaws(void **state UNUSED)
{
    struct fake_guest third = {.host = {ice_lake, LINUX_6_12}};

    third.host.cpu.arch_capabilities ^= MDS_NO | RRSBA;
    for (int released = 0; released < 2; released++) {
        boot_on(&third.host.cpu, LINUX_6_12);
        target.host.cpu = ice_lake;
        assert_ok(released ? move_as_first_release() : fake_move(&source, &target, &error));
        assert_int_equal(*fake_msr(target.vcpu, ARCH_CAPABILITIES),
                         third.host.cpu.arch_capabilities);
        assert_ok(fake_move(&target, &third, &error));
        fake_end(&third);
        end_both(NULL);
    }
}

static void tsx_stays_off_on_a_kernel_that_does_not_list_its_switch(void **state UNUSED)
{
    boot_on(&cascade_lake, LINUX_6_1);
    *fake_msr(source.vcpu, TSX_CTRL) = 3;
    assert_ok(fake_move(&source, &target, &error));
    assert_int_equal(*fake_msr(target.vcpu, TSX_CTRL), 3);
}

static void nothing_of_amx_is_offered(void **state UNUSED)
{
    struct fake_cpu granite_rapids = sapphire_rapids;

    granite_rapids.l7_1_eax[LINUX_6_1] |= AMX_FP16;
    granite_rapids.l7_1_edx |= 1 << 8;
    boot_on(&granite_rapids, LINUX_6_1);
    assert_int_equal(fake_cpuid(&source, 7, 0).edx & 0x3400000, 0);
    assert_int_equal(fake_cpuid(&source, 7, 1).eax & AMX_FP16, 0);
    assert_int_equal(fake_cpuid(&source, 7, 1).edx, 0);
    assert_int_equal(fake_cpuid(&source, 0xd, 0).eax, 0x2e7);
    assert_int_equal(fake_cpuid(&source, 0xd, 0).ecx, 0xa88);
    assert_int_equal(fake_cpuid(&source, 0xd, 17).eax, 0);
    assert_int_equal(fake_cpuid(&source, 0x1d, 0).eax | fake_cpuid(&source, 0x1e, 0).ebx, 0);
}

static void what_version_0_1_left_of_amx_is_not_asked_of_a_host(void **state UNUSED)
{
    boot_on(&sapphire_rapids, LINUX_6_1);
    cpuid_find(&source.vm->arch->cpuid, 0xd, 0)->eax |= TILECFG;
    cpuid_find(&source.vm->arch->cpuid, 7, 1)->eax |= AMX_FP16;
    target.host.kernel = LINUX_6_12;
    assert_ok(move_as_first_release());
}

static void an_amd_guest_has_no_counters(void **state UNUSED)
{
    boot_on(&milan, LINUX_6_12);
    assert_false(source.vcpu->vm->pmu);
    assert_ok(fake_move(&source, &target, &error));
    assert_false(target.vcpu->vm->pmu);
}

static void one_that_version_0_1_booted_keeps_them(void **state UNUSED)
{
    boot_on(&milan, LINUX_6_12);
    *fake_msr(source.vcpu, AMD_COUNTER) = 77;
    assert_ok(move_as_first_release());
    fake_end(&source);
    assert_ok(fake_move(&target, &source, &error));
    assert_int_equal(*fake_msr(source.vcpu, AMD_COUNTER), 77);
}

static void the_pit_leaves_avic_on(void **state UNUSED)
{
    boot_on(&genoa, LINUX_6_12);
    assert_true(source.vcpu->vm->pit_reinjects);
    target.host.avic = true;
    assert_ok(fake_move(&source, &target, &error));
    assert_false(target.vcpu->vm->pit_reinjects);
}

#define CASE(name) cmocka_unit_test_teardown(name, end_both)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(every_host_takes_its_own_guests),
        CASE(a_snapshot_that_holds_perf_capabilities_loads),
        CASE(what_only_the_firmware_set_does_not_stop_a_move),
        CASE(a_kernel_without_xsave_restores),
        CASE(every_failed_request_is_called_by_its_name),
        CASE(a_deadline_that_fires_during_the_save_is_not_lost),
        CASE(a_guest_that_waits_for_kicks_keeps_its_halt_exits),
        CASE(a_host_with_a_flaw_that_the_guest_does_not_expect_refuses),
        CASE(a_guest_keeps_its_own_list_of_flaws),
        CASE(tsx_stays_off_on_a_kernel_that_does_not_list_its_switch),
        CASE(nothing_of_amx_is_offered),
        CASE(what_version_0_1_left_of_amx_is_not_asked_of_a_host),
        CASE(an_amd_guest_has_no_counters),
        CASE(one_that_version_0_1_booted_keeps_them),
        CASE(the_pit_leaves_avic_on),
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
