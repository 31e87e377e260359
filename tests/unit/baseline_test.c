/* Mixed fleets of x86 servers that exist only as tables. It needs no KVM. */
#include "tests/unit/unit.h"

#ifdef __x86_64__
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/fake_guest.h"
#include "vmm/machine/baseline.h"

#define INTEL_HOSTS 6
#define AMD_HOSTS   4

PLUG_IN_FAKE_KVM

static struct fake_guest source, target;
static struct cpu_baseline *baseline;
static struct vmm_error error;
static char logged[4096];

static int reset(void **state UNUSED)
{
    fake_end(&source);
    fake_end(&target);
    source = target = (struct fake_guest){0};
    free(baseline);
    baseline = NULL;
    return 0;
}

/* The Intel ones, and then AMD's, each under both kernels. */
static struct fake_host host(unsigned index)
{
    const struct fake_cpu *cpus[] = {&cascade_lake, &ice_lake, &sapphire_rapids, &milan, &genoa};

    return (struct fake_host){.cpu = *cpus[index / FAKE_KERNELS], .kernel = index % FAKE_KERNELS};
}

/* Adds the host's own file, with the first `old` in it replaced by `new`. */
static int add_edited(struct fake_host from, const char *old, const char *new)
{
    int fd = fake_kvm_open(&from), ret;
    char *text, *edited, *at;

    assert_ok(baseline_describe_host(fd, &text, &error));
    close(fd);
    at = strstr(text, old);
    assert_non_null(at);
    assert_true(asprintf(&edited, "%.*s%s%s", (int)(at - text), text, new, at + strlen(old)) > 0);
    ret = baseline_parse(edited, strlen(edited), &baseline, &error);
    free(edited);
    free(text);
    return ret;
}

static int add(struct fake_host from)
{
    return add_edited(from, "", "");
}

static int boot(struct fake_host on)
{
    fake_end(&source);
    source.host = on;
    source.config.baseline = baseline;
    return fake_boot(&source, &error);
}

static int offer(struct fake_host to)
{
    fake_end(&target);
    target.host = to;
    return fake_offer(&source, &target, &error);
}

static void everyone_moves_everywhere(unsigned first, unsigned count)
{
    for (unsigned i = 0; i < count * count; i++) {
        assert_ok(boot(host(first + i / count)));
        source.vcpu->xcr0 = fake_cpuid(&source, 0xd, 0).eax | 1;
        fake_end(&target);
        target.host = host(first + i % count);
        if (fake_move(&source, &target, &error))
            fail_msg("%s to %s: %s", source.host.cpu.name, target.host.cpu.name, error.message);
        assert_int_equal(target.vcpu->xcr0, source.vcpu->xcr0);
        assert_int_equal(*fake_msr(target.vcpu, 0x10a), *fake_msr(source.vcpu, 0x10a));
    }
}

static void the_oldest_host_is_no_baseline(void **state UNUSED)
{
    assert_ok(boot((struct fake_host){.cpu = cascade_lake}));
    assert_refused(offer((struct fake_host){.cpu = ice_lake}),
                   "lacks: mpx, xstate_bndregs, xstate_bndcsr;");
    assert_ok(boot((struct fake_host){.cpu = milan, .kernel = LINUX_6_1}));
    assert_refused(offer((struct fake_host){.cpu = milan, .kernel = LINUX_6_12}),
                   "lacks: spec_ctrl;");
}

static void the_files_of_a_fleet_let_a_guest_go_anywhere_in_it(void **state UNUSED)
{
    for (unsigned i = 0; i < INTEL_HOSTS; i++)
        assert_ok(add(host(i)));
    everyone_moves_everywhere(0, INTEL_HOSTS);
    assert_int_equal(fake_cpuid(&source, 7, 0).ebx, 0xd19f27eb);
    assert_int_equal(fake_cpuid(&source, 0xd, 0).eax, 0x2e7);
    assert_int_equal(fake_cpuid(&source, 0x80000008, 0).eax, 0x302e);
    /* Two of the three have RRSBA, so the guest hears of it on Ice Lake too. */
    assert_ok(boot((struct fake_host){.cpu = ice_lake}));
    assert_int_equal(*fake_msr(source.vcpu, 0x10a), 0xc08a0e3);
    reset(NULL);

    for (unsigned i = 0; i < AMD_HOSTS; i++)
        assert_ok(add(host(INTEL_HOSTS + i)));
    everyone_moves_everywhere(INTEL_HOSTS, AMD_HOSTS);
    assert_int_equal(fake_cpuid(&source, 0xd, 0).eax, 0x207);
    assert_int_equal(fake_cpuid(&source, 0xd, 7).eax, 0);
    assert_int_equal(fake_cpuid(&source, 0x80000001, 0).edx, 0x2fd3fbff);
}

static void a_hosts_own_file_takes_no_feature_away(void **state UNUSED)
{
    for (unsigned i = 0; i < INTEL_HOSTS + AMD_HOSTS; i++) {
        struct cpuid_table plain;

        assert_ok(boot(host(i)));
        plain = source.vcpu->cpuid;
        assert_ok(add(host(i)));
        assert_ok(boot(host(i)));
        assert_memory_equal(&plain, &source.vcpu->cpuid, sizeof(plain));
        reset(NULL);
    }
}

static void a_level_is_the_same_on_every_host(void **state UNUSED)
{
    const struct {
        const char *name;
        uint32_t l1_ecx, l7_ebx, x1_ecx, xcr0, xsave_bytes;
    } levels[] = {
        {"x86-64-v2", 0x81b82201, 0x2, 0x1, 0, 0x240},
        {"x86-64-v3", 0xb5f83201, 0x12a, 0x21, 7, 0x340},
    };

    for (size_t level = 0; level < ARRAY_SIZE(levels); level++) {
        assert_ok(baseline_read(&levels[level].name, 1, &baseline, &error));
        for (unsigned i = 0; i < INTEL_HOSTS + AMD_HOSTS; i++) {
            assert_ok(boot(host(i)));
            assert_int_equal(fake_cpuid(&source, 1, 0).ecx, levels[level].l1_ecx);
            assert_int_equal(fake_cpuid(&source, 1, 0).edx, 0x178bfbff);
            assert_int_equal(fake_cpuid(&source, 7, 0).ebx, levels[level].l7_ebx);
            assert_int_equal(fake_cpuid(&source, 7, 0).ecx | fake_cpuid(&source, 7, 0).edx, 0);
            assert_int_equal(fake_cpuid(&source, 0xd, 0).eax, levels[level].xcr0);
            assert_int_equal(fake_cpuid(&source, 0xd, 0).ecx, levels[level].xsave_bytes);
            assert_int_equal(fake_cpuid(&source, 0x40000001, 0).eax, 0x1007afa);
            assert_int_equal(fake_cpuid(&source, 0x80000001, 0).ecx, levels[level].x1_ecx);
            assert_int_equal(fake_cpuid(&source, 0x80000008, 0).eax, 48 << 8 | 36);
            assert_int_equal(*fake_msr(source.vcpu, 0x10a), 0);
        }
        everyone_moves_everywhere(0, INTEL_HOSTS);
        everyone_moves_everywhere(INTEL_HOSTS, AMD_HOSTS);
        reset(NULL);
    }
}

static void a_template_keeps_aes_and_moves_within_a_vendor(void **state UNUSED)
{
    const uint32_t aes = 1u << 25, smep = 1u << 7, avx2 = 1u << 5, avx512f = 1u << 16;

    for (unsigned t2 = 0; t2 < 2; t2++) {
        assert_ok(arch_baseline_add_level(&baseline, t2 ? "x86-64-t2" : "x86-64-c3", &error));
        for (unsigned i = 0; i < INTEL_HOSTS + AMD_HOSTS; i++) {
            assert_ok(boot(host(i)));
            assert_true(fake_cpuid(&source, 1, 0).ecx & aes);
            assert_int_equal(fake_cpuid(&source, 7, 0).ebx & (smep | avx2 | avx512f),
                             smep | (t2 ? avx2 : 0));
        }
        everyone_moves_everywhere(0, INTEL_HOSTS);
        reset(NULL);
    }
}

static void the_second_level_needs_no_xsave(void **state UNUSED)
{
    assert_ok(arch_baseline_add_level(&baseline, "x86-64-v3", &error));
    assert_refused(boot((struct fake_host){.cpu = milan, .no_xsave = true}),
                   "lacks: fma, xsave, avx, f16c, avx2, xstate_x87, xstate_sse, xstate_avx;");
    assert_ok(arch_baseline_add_level(&baseline, "x86-64-v2", &error));
    assert_ok(boot((struct fake_host){.cpu = genoa}));
    target.host = (struct fake_host){.cpu = milan, .no_xsave = true};
    assert_ok(fake_move(&source, &target, &error));
}

static void a_host_below_the_baseline_does_not_boot(void **state UNUSED)
{
    assert_ok(add((struct fake_host){.cpu = genoa}));
    assert_refused(boot((struct fake_host){.cpu = milan}),
                   "lacks: 52 physical address bits (it has 48), erms, avx512f, avx512dq, ");
    assert_refused(boot((struct fake_host){.cpu = ice_lake}), "vendor is AuthenticAMD");
    assert_refused(add((struct fake_host){.cpu = ice_lake}), "an earlier file's is AuthenticAMD");
}

static void what_is_struck_from_a_file_takes_its_users_along(void **state UNUSED)
{
    assert_ok(add_edited((struct fake_host){.cpu = genoa}, "\"avx512f\",", ""));
    assert_ok(boot((struct fake_host){.cpu = genoa}));
    assert_int_equal(fake_cpuid(&source, 7, 0).ebx, 0x219c07ab);
    assert_int_equal(fake_cpuid(&source, 7, 0).ecx, 0x41070c);
    assert_int_equal(fake_cpuid(&source, 7, 1).eax, 0);
    assert_int_equal(fake_cpuid(&source, 0xd, 0).eax, 0x207);
}

static void a_feature_can_be_given_by_its_place(void **state UNUSED)
{
    struct fake_host later = {.cpu = milan};

    later.cpu.l7_ebx |= 1 << 22;
    assert_ok(add_edited(later, "\"adx\"", "\"cpuid.0x7.0.ebx.19\", \"cpuid.0x29.3.eax.0\""));
    assert_refused(boot((struct fake_host){.cpu = milan}), "lacks: cpuid.0x7.0.ebx.22;");
    assert_ok(boot(later));
    assert_int_equal(fake_cpuid(&source, 7, 0).ebx, later.cpu.l7_ebx);
    assert_refused(add_edited(later, "\"adx\"", "\"cpuid.7.0.ebx.19\""), "no feature \"cpuid.7.0");
}

static void keep_line(void *opaque UNUSED, enum vmm_log_level level UNUSED, const char *line)
{
    snprintf(logged + strlen(logged), sizeof(logged) - strlen(logged), " %s,", line);
}

static void what_does_not_fit_in_a_refusal_is_in_the_log(void **state UNUSED)
{
    const struct log log = {keep_line, NULL};
    struct features wanted, offered;
    unsigned missing = 0;

    target.host = (struct fake_host){.cpu = cascade_lake, .no_xsave = true};
    assert_ok(fake_boot(&target, &error));
    offered = target.vm->arch->offered;
    assert_ok(boot((struct fake_host){.cpu = sapphire_rapids, .kernel = LINUX_6_12}));
    wanted = source.vm->arch->offered;
    target.config.log = &log;
    assert_refused(offer(target.host), " more in its log; boot VMs with a CPU baseline of both");
    *strstr(error.message, " and ") = '\0';
    keep_line(NULL, VMM_LOG_ERROR, error.message);
    for (unsigned feature = 0; feature < FEATURE_COUNT; feature++) {
        bool lacking = features_have(&wanted, feature) && !features_have(&offered, feature);
        char name[FEATURE_NAME_BYTES], item[FEATURE_NAME_BYTES + 2];

        feature_name(feature, name);
        snprintf(item, sizeof(item), " %s,", name);
        assert_int_equal(strstr(logged, item) != NULL, lacking);
        missing += lacking;
    }
    assert_true(missing > 50);
}

/* No later version may read these files differently. */
static void the_first_format_keeps_its_meaning(void **state UNUSED)
{
    const char *files[] = {FIXTURES "/cpus/1-sapphire-rapids.json", FIXTURES "/cpus/1-genoa.json"};
    const struct fake_cpu *cpus[] = {&sapphire_rapids, &genoa};

    for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
        struct fake_host on = {.cpu = *cpus[i], .kernel = LINUX_6_12};
        struct features kept;

        assert_ok(baseline_read(&files[i], 1, &baseline, &error));
        assert_ok(boot(on));
        kept = features_of(&source.vm->arch->cpuid, source.vm->arch->capabilities);
        assert_memory_equal(&kept, &source.vm->arch->offered, sizeof(kept));
        reset(NULL);
    }
}

#define CASE(name) cmocka_unit_test_teardown(name, reset)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(the_oldest_host_is_no_baseline),
        CASE(the_files_of_a_fleet_let_a_guest_go_anywhere_in_it),
        CASE(a_hosts_own_file_takes_no_feature_away),
        CASE(a_level_is_the_same_on_every_host),
        CASE(a_template_keeps_aes_and_moves_within_a_vendor),
        CASE(the_second_level_needs_no_xsave),
        CASE(a_host_below_the_baseline_does_not_boot),
        CASE(what_is_struck_from_a_file_takes_its_users_along),
        CASE(a_feature_can_be_given_by_its_place),
        CASE(what_does_not_fit_in_a_refusal_is_in_the_log),
        CASE(the_first_format_keeps_its_meaning),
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
