#include <asm/kvm_para.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "arch/x86/x86.h"

/* AMD repeats these bits of leaf 1 in its own leaf. */
#define AMD_ALIASES 0x0183f3ff
/* RSBA and RRSBA tell of a flaw, so the feature is to be without them. */
#define FLAWS (BIT(2) | BIT(19))
/* SKIP_L1DFL_VMENTRY is for a guest that has guests, and follows the host's settings. */
#define FOR_NESTING BIT(3)

#define CPUID_WORDS (FEATURE_WORDS - 2)

enum {
    EAX,
    EBX,
    ECX,
    EDX
};

/*
 * The names go from bit 0 up, and are mostly Linux's. Baseline files hold them, so none may change,
 * and a bit that has none must go on being written by its place: older releases read only that.
 */
static const struct word {
    uint32_t leaf, subleaf;
    unsigned reg;
    const char *names;
} words[] = {
    {0x1, 0, EDX,
     "fpu,vme,de,pse,tsc,msr,pae,mce,cx8,apic,,sep,mtrr,pge,mca,cmov,pat,pse36,pn,clflush,,dts,"
     "acpi,mmx,fxsr,sse,sse2,ss,ht"},
    {0x1, 0, ECX,
     "pni,pclmulqdq,dtes64,monitor,ds_cpl,vmx,smx,est,tm2,ssse3,cid,sdbg,fma,cx16,xtpr,pdcm,,pcid,"
     "dca,sse4_1,sse4_2,x2apic,movbe,popcnt,tsc_deadline_timer,aes,xsave,,avx,f16c,rdrand,"
     "hypervisor"},
    {0x6, 0, EAX, ",,arat"},
    {0x7, 0, EBX,
     "fsgsbase,tsc_adjust,sgx,bmi1,hle,avx2,fdp_excptn_only,smep,bmi2,erms,invpcid,rtm,cqm,"
     "zero_fcs_fds,mpx,rdt_a,avx512f,avx512dq,rdseed,adx,smap,avx512ifma,,clflushopt,clwb,intel_pt,"
     "avx512pf,avx512er,avx512cd,sha_ni,avx512bw,avx512vl"},
    {0x7, 0, ECX,
     ",avx512vbmi,umip,pku,,waitpkg,avx512_vbmi2,shstk,gfni,vaes,vpclmulqdq,avx512_vnni,"
     "avx512_bitalg,tme,avx512_vpopcntdq,,la57,,,,,,rdpid,,bus_lock_detect,cldemote,,movdiri,"
     "movdir64b,enqcmd,sgx_lc"},
    {0x7, 0, EDX,
     ",,avx512_4vnniw,avx512_4fmaps,fsrm,,,,avx512_vp2intersect,srbds_ctrl,md_clear,"
     "rtm_always_abort,,tsx_force_abort,serialize,hybrid_cpu,tsxldtrk,,pconfig,arch_lbr,ibt,,"
     "amx_bf16,avx512_fp16,amx_tile,amx_int8,spec_ctrl,intel_stibp,flush_l1d,arch_capabilities,"
     "core_capabilities,spec_ctrl_ssbd"},
    {0x7, 1, EAX,
     "sha512,sm3,sm4,,avx_vnni,avx512_bf16,lass,cmpccxadd,,,fzrm,fsrs,fsrc,,,,,fred,lkgs,wrmsrns,,"
     "amx_fp16,,avx_ifma,,,lam"},
    {0x7, 1, EBX, ""},
    {0x7, 1, ECX, ""},
    {0x7, 1, EDX,
     ",,,,avx_vnni_int8,avx_ne_convert,,,amx_complex,,avx_vnni_int16,,,,prefetchiti,,,,,avx10,,"
     "apx_f"},
    {0x7, 2, EDX, "intel_psfd,ipred_ctrl,rrsba_ctrl,ddpd_u,bhi_ctrl,mcdt_no"},
    {0xd, 0, EAX,
     "xstate_x87,xstate_sse,xstate_avx,xstate_bndregs,xstate_bndcsr,xstate_opmask,xstate_zmm_hi256,"
     "xstate_zmm_hi16,,xstate_pkru,,,,,,,,xstate_tilecfg,xstate_tiledata,xstate_apx"},
    {0xd, 0, EDX, ""},
    {0xd, 1, EAX, "xsaveopt,xsavec,xgetbv1,xsaves,xfd"},
    {KVM_CPUID_FEATURES, 0, EAX,
     ",kvm_nop_io_delay,,kvm_clock,kvm_async_pf,kvm_steal_time,kvm_pv_eoi,kvm_pv_unhalt,,"
     "kvm_pv_tlb_flush,,kvm_pv_send_ipi,kvm_poll_control,kvm_pv_sched_yield,kvm_async_pf_int,"
     ",,,,,,,,,kvm_clock_stable"},
    {0x80000001, 0, ECX,
     "lahf_lm,cmp_legacy,svm,extapic,cr8_legacy,abm,sse4a,misalignsse,3dnowprefetch,osvw,ibs,xop,"
     "skinit,wdt,,lwp,fma4,tce,,nodeid_msr,,tbm,topoext,perfctr_core"},
    {0x80000001, 0, EDX,
     ",,,,,,,,,,,syscall,,,,,,,,,nx,,mmxext,,,fxsr_opt,pdpe1gb,rdtscp,,lm,3dnowext,3dnow"},
    {0x80000007, 0, EDX, ",,,,,,,,invtsc"},
    {0x80000008, 0, EBX,
     "clzero,irperf,xsaveerptr,,rdpru,,,,,wbnoinvd,,,amd_ibpb,,amd_ibrs,amd_stibp,,"
     "amd_stibp_always_on,,amd_ibrs_same_mode,,,,amd_ppin,amd_ssbd,virt_ssbd,amd_ssb_no,cppc,"
     "amd_psfd,btc_no,amd_ibpb_ret,brs"},
    {0x80000021, 0, EAX,
     "no_nested_data_bp,wrmsr_xx_base_ns,lfence_rdtsc,,,verw_clear,null_sel_clr_base,,autoibrs,"
     "no_smm_ctl_msr,,,,,,,,,,,,,,,,,,sbpb,ibpb_brtype,srso_no,srso_user_kernel_no"},
    {0x80000021, 0, ECX, ",tsa_sq_no,tsa_l1_no"},
    /* The two halves of IA32_ARCH_CAPABILITIES. */
    {.names = "rdcl_no,ibrs_all,rsba_no,,ssb_no,mds_no,pschange_mc_no,tsx_ctrl,taa_no,,,,,"
              "sbdr_ssdp_no,fbsdp_no,psdp_no,,fb_clear,,rrsba_no,bhi_no,,,,pbrsb_no,,gds_no,"
              "rfds_no,rfds_clear"},
    {.names = ",,,,,,,,,,,,,,,,,,,,,,,,,,,,,,its_no"},
};

_Static_assert(ARRAY_SIZE(words) == FEATURE_WORDS, "FEATURE_WORDS is out of date");

static uint32_t *register_of(struct cpuid_table *table, const struct word *word)
{
    struct kvm_cpuid_entry2 *entry = cpuid_find(table, word->leaf, word->subleaf);

    return entry ? cpuid_register(entry, word->reg) : NULL;
}

static uint32_t aliases_in(const struct word *word)
{
    return word->leaf == 0x80000001 && word->reg == EDX ? AMD_ALIASES : 0;
}

struct features features_of(struct cpuid_table *table, uint64_t capabilities)
{
    struct features set = {0};

    for (size_t i = 0; i < CPUID_WORDS; i++) {
        const uint32_t *value = register_of(table, &words[i]);

        set.words[i] = value ? *value & ~aliases_in(&words[i]) : 0;
    }
    if (cpuid_has_capabilities(table)) {
        set.words[CPUID_WORDS] = ((uint32_t)capabilities ^ FLAWS) & ~FOR_NESTING;
        set.words[CPUID_WORDS + 1] = (uint32_t)(capabilities >> 32);
    }
    return set;
}

void features_keep(const struct features *kept, struct cpuid_table *table, uint64_t *capabilities)
{
    uint64_t mask = (uint64_t)kept->words[CPUID_WORDS + 1] << 32 | kept->words[CPUID_WORDS];

    for (size_t i = 0; i < CPUID_WORDS; i++) {
        uint32_t *value = register_of(table, &words[i]);

        if (value)
            *value &= kept->words[i] | (kept->words[0] & aliases_in(&words[i]));
    }
    *capabilities = cpuid_has_capabilities(table) ? ((*capabilities ^ FLAWS) & mask) ^ FLAWS : 0;
}

bool features_cover(uint32_t leaf, uint32_t subleaf, unsigned reg)
{
    for (size_t i = 0; i < CPUID_WORDS; i++)
        if (words[i].leaf == leaf && words[i].subleaf == subleaf && words[i].reg == reg)
            return true;
    return false;
}

/* Adds the features with this name, or with a name that begins so. Returns whether there is one. */
static bool add_named(struct features *set, const char *wanted, size_t length, bool prefix)
{
    bool found = false;

    for (size_t i = 0; i < FEATURE_WORDS && length; i++) {
        const char *name = words[i].names;

        for (unsigned bit = 0; *name; bit++) {
            size_t own = strcspn(name, ",");

            if ((prefix ? own >= length : own == length) && !memcmp(name, wanted, length)) {
                set->words[i] |= BIT(bit);
                found = true;
            }
            name += own + (name[own] == ',');
        }
    }
    return found;
}

struct features features_named(const char *names)
{
    struct features set = {0};

    while (*names) {
        size_t length = strcspn(names, " *");

        add_named(&set, names, length, names[length] == '*');
        names += length + strspn(names + length, " *");
    }
    return set;
}

static void feature_place(unsigned feature, char place[FEATURE_NAME_BYTES])
{
    const struct word *word = &words[feature / 32];

    if (feature < 32 * CPUID_WORDS)
        snprintf(place, FEATURE_NAME_BYTES, "cpuid.%#x.%u.e%cx.%u", word->leaf, word->subleaf,
                 "abcd"[word->reg], feature % 32);
    else
        snprintf(place, FEATURE_NAME_BYTES, "msr.%#x.%u", MSR_ARCH_CAPABILITIES,
                 feature - 32 * CPUID_WORDS);
}

bool features_add(struct features *set, const char *name)
{
    char place[FEATURE_NAME_BYTES];

    if (add_named(set, name, strlen(name), false))
        return true;
    if (strlen(name) >= sizeof(place) ||
        fnmatch("@(cpuid.0x+([0-9a-f]).+([0-9]).e[a-d]x|msr.0x+([0-9a-f])).?([1-6])[0-9]", name,
                FNM_EXTMATCH))
        return false;
    for (unsigned feature = 0; feature < FEATURE_COUNT; feature++) {
        feature_place(feature, place);
        if (!strcmp(place, name))
            set->words[feature / 32] |= BIT(feature % 32);
    }
    return true;
}

void feature_name(unsigned feature, char name[FEATURE_NAME_BYTES])
{
    const char *names = words[feature / 32].names;

    for (unsigned bit = 0; bit < feature % 32 && *names; names++)
        bit += *names == ',';
    snprintf(name, FEATURE_NAME_BYTES, "%.*s", (int)strcspn(names, ","), names);
    if (!*name)
        feature_place(feature, name);
}

void features_list_missing(const struct features *wanted, const struct features *offered,
                           struct shortfall *shortfall)
{
    char name[FEATURE_NAME_BYTES];

    for (unsigned feature = 0; feature < FEATURE_COUNT; feature++) {
        if (features_have(wanted, feature) && !features_have(offered, feature)) {
            feature_name(feature, name);
            shortfall_add(shortfall, "%s", name);
        }
    }
}
