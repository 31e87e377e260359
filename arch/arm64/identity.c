/* The registers that identify a CPU: their names, their fields, and what two CPUs share of each. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "arch/arm64/arm64.h"

#define ID(crm, op2) ARM64_SYS_REG(3, 0, 0, crm, op2)
#define MPIDR        ID(0, 5)
#define CSSELR       ARM64_SYS_REG(3, 2, 0, 0, 0)

#define PART(id, name)                                                                             \
    ((unsigned)(((id)&KVM_REG_ARM64_SYSREG_##name##_MASK) >> KVM_REG_ARM64_SYSREG_##name##_SHIFT))

#define AT(field)  (1u << (field))
#define ALL_FIELDS 0xffff

/*
 * A field is four bits, and as a rule an unsigned level of which the lower is safe on both CPUs.
 * The masks give the exceptions. Baseline files hold the registers' names, so none may change, and
 * one that has none must go on being written by its encoding: older releases read only that.
 */
static const struct identity {
    uint64_t id;
    const char *name;
    const char *fields; /* from bit 0 up */
    uint16_t is_signed, higher_is_safe, is_bits;
    bool whole;  /* it has no fields, and the lower value is safe, or as said the higher */
    bool is_tag; /* it names the implementation, and promises nothing */
} identities[] = {
    {ID(0, 0), "MIDR_EL1", .whole = true, .is_tag = true},
    {ID(0, 6), "REVIDR_EL1", .whole = true, .is_tag = true},
    {ARM64_SYS_REG(3, 1, 0, 0, 7), "AIDR_EL1", .whole = true, .is_tag = true},
    {ID(1, 4), "ID_MMFR0_EL1", .is_signed = AT(2) | AT(7)},
    {ID(2, 6), "ID_MMFR4_EL1", .higher_is_safe = AT(0)},
    {ID(4, 0), "ID_AA64PFR0_EL1",
     "EL0,EL1,EL2,EL3,FP,AdvSIMD,GIC,RAS,SVE,SEL2,MPAM,AMU,DIT,RME,CSV2,CSV3",
     .is_signed = AT(4) | AT(5)},
    {ID(4, 1), "ID_AA64PFR1_EL1",
     .fields = "BT,SSBS,MTE,RAS_frac,MPAM_frac,,SME,RNDR_trap,CSV2_frac,NMI,MTE_frac,GCS,THE,MTEX,"
               "DF2,PFAR"},
    {ID(4, 2), "ID_AA64PFR2_EL1", .fields = "MTEPERM,MTESTOREONLY,MTEFAR,,,,,,FPMR"},
    {ID(4, 7), "ID_AA64FPFR0_EL1", .is_bits = ALL_FIELDS},
    {ID(5, 0), "ID_AA64DFR0_EL1",
     "DebugVer,TraceVer,PMUVer,BRPs,,WRPs,,CTX_CMPs,PMSVer,DoubleLock,TraceFilt,TraceBuffer,MTPMU,"
     "BRBE,ExtTrcBuff,HPMN0",
     .is_signed = AT(9)},
    {ID(6, 0), "ID_AA64ISAR0_EL1",
     .fields = ",AES,SHA1,SHA2,CRC32,Atomic,TME,RDM,SHA3,SM3,SM4,DP,FHM,TS,TLB,RNDR"},
    {ID(6, 1), "ID_AA64ISAR1_EL1",
     .fields = "DPB,APA,API,JSCVT,FCMA,LRCPC,GPA,GPI,FRINTTS,SB,SPECRES,BF16,DGH,I8MM,XS,LS64"},
    {ID(6, 2), "ID_AA64ISAR2_EL1",
     .fields = "WFxT,RPRES,GPA3,APA3,MOPS,BC,PAC_frac,CLRBHB,SYSREG_128,SYSINSTR_128,PRFMSLC,,"
               "RPRFM,CSSC,LUT,ATS1A"},
    {ID(6, 3), "ID_AA64ISAR3_EL1", .fields = "CPA,FAMINMAX,TLBIW,PACM"},
    {ID(7, 0), "ID_AA64MMFR0_EL1",
     "PARange,ASIDBits,BigEnd,SNSMem,BigEndEL0,TGran16,TGran64,TGran4,TGran16_2,TGran64_2,TGran4_2,"
     "ExS,,,FGT,ECV",
     .is_signed = AT(6) | AT(7)},
    {ID(7, 1), "ID_AA64MMFR1_EL1",
     "HAFDBS,VMIDBits,VH,HPDS,LO,PAN,SpecSEI,XNX,TWED,ETS,HCX,AFP,nTLBPA,TIDCP1,CMOW,ECBHB",
     .higher_is_safe = AT(6)},
    {ID(7, 2), "ID_AA64MMFR2_EL1",
     .fields = "CnP,UAO,LSM,IESB,VARange,CCIDX,NV,ST,AT,IDS,FWB,,TTL,BBM,EVT,E0PD"},
    {ID(7, 3), "ID_AA64MMFR3_EL1",
     .fields = "TCRX,SCTLRX,S1PIE,S2PIE,S1POE,S2POE,AIE,MEC,D128,D128_2,SNERR,ANERR,,SDERR,ADERR,"
               "Spec_FPACC"},
    {ID(7, 4), "ID_AA64MMFR4_EL1", ",EIESB,ASID2,HACDBS,FGWTE3,NV_frac,E2H0,,,E3DSE",
     .is_signed = AT(6)},
    /* KVM makes this up from CTR_EL0. The more cleaning that it asks for, the higher it is. */
    {ARM64_SYS_REG(3, 1, 0, 0, 1), "CLIDR_EL1", .whole = true, .higher_is_safe = ALL_FIELDS},
    {ARM64_SYS_REG(3, 3, 0, 0, 1), "CTR_EL0", "IminLine,,,L1Ip,DminLine,ERG,CWG,IDC_DIC",
     .higher_is_safe = AT(5) | AT(6), .is_bits = AT(7)},
    {KVM_REG_ARM_FW_REG(0), "PSCI_VERSION", .whole = true},
    {KVM_REG_ARM_FW_REG(1), "SMCCC_ARCH_WORKAROUND_1", .whole = true},
    {KVM_REG_ARM_FW_REG(2), "SMCCC_ARCH_WORKAROUND_2", .whole = true},
    {KVM_REG_ARM_FW_REG(3), "SMCCC_ARCH_WORKAROUND_3", .whole = true},
    {KVM_REG_ARM_FW_FEAT_BMAP_REG(0), "STD_BMAP", .is_bits = ALL_FIELDS},
    {KVM_REG_ARM_FW_FEAT_BMAP_REG(1), "STD_HYP_BMAP", .is_bits = ALL_FIELDS},
    {KVM_REG_ARM_FW_FEAT_BMAP_REG(2), "VENDOR_HYP_BMAP", .is_bits = ALL_FIELDS},
    {KVM_REG_ARM_FW_FEAT_BMAP_REG(3), "VENDOR_HYP_BMAP_2", .is_bits = ALL_FIELDS},
};

static const struct identity *identity_of(uint64_t id)
{
    static const struct identity plain;

    for (size_t i = 0; i < ARRAY_SIZE(identities); i++)
        if (identities[i].id == id)
            return &identities[i];
    return &plain;
}

static bool is_system(uint64_t id)
{
    return (id & KVM_REG_ARM_COPROC_MASK) == KVM_REG_ARM64_SYSREG;
}

bool identity_is_model(uint64_t id)
{
    uint64_t group = id & KVM_REG_ARM_COPROC_MASK;

    if (is_system(id))
        return PART(id, OP0) == 3 && PART(id, CRN) == 0 && id != MPIDR && id != CSSELR;
    return group == KVM_REG_ARM_FW || group == KVM_REG_ARM_FW_FEAT_BMAP;
}

bool identity_is_tag(uint64_t id)
{
    return identity_of(id)->is_tag;
}

bool identity_has_fields(uint64_t id)
{
    return is_system(id) && identity_is_model(id) && !identity_of(id)->whole;
}

static void encode(uint64_t id, char name[REGISTER_NAME_BYTES])
{
    if (is_system(id))
        snprintf(name, REGISTER_NAME_BYTES, "S%u_%u_C%u_C%u_%u", PART(id, OP0), PART(id, OP1),
                 PART(id, CRN), PART(id, CRM), PART(id, OP2));
    else
        snprintf(name, REGISTER_NAME_BYTES, "%#" PRIx64, id);
}

void identity_name(uint64_t id, char name[REGISTER_NAME_BYTES])
{
    if (identity_of(id)->name)
        snprintf(name, REGISTER_NAME_BYTES, "%s", identity_of(id)->name);
    else
        encode(id, name);
}

static bool is_called(uint64_t id, const char *name)
{
    char encoding[REGISTER_NAME_BYTES];

    encode(id, encoding);
    return identity_is_model(id) && !strcmp(name, encoding);
}

bool identity_find(const char *name, uint64_t *id)
{
    for (size_t i = 0; i < ARRAY_SIZE(identities); i++)
        if (*id = identities[i].id, !strcmp(identities[i].name, name))
            return true;
    for (unsigned i = 0; i < 8 * 8 * 8; i++)
        if (is_called(*id = ARM64_SYS_REG(3, i / 64, 0, i / 8 % 8, i % 8), name) ||
            is_called(*id = KVM_REG_ARM_FW_REG(i), name) ||
            is_called(*id = KVM_REG_ARM_FW_FEAT_BMAP_REG(i), name))
            return true;
    return false;
}

void identity_field_name(uint64_t id, unsigned field, char name[REGISTER_NAME_BYTES])
{
    const char *fields = identity_of(id)->fields ? identity_of(id)->fields : "";
    size_t length;

    for (unsigned i = 0; i < field && *fields; fields++)
        i += *fields == ',';
    identity_name(id, name);
    length = strlen(name);
    if (strcspn(fields, ","))
        snprintf(name + length, REGISTER_NAME_BYTES - length, ".%.*s", (int)strcspn(fields, ","),
                 fields);
    else
        snprintf(name + length, REGISTER_NAME_BYTES - length, "[%u:%u]", 4 * field + 3, 4 * field);
}

uint64_t identity_common(uint64_t id, uint64_t one, uint64_t other)
{
    const struct identity *identity = identity_of(id);
    uint64_t common = 0;

    if (identity->whole)
        return identity->higher_is_safe ? max_u64(one, other) : min_u64(one, other);
    for (unsigned field = 0; field < ID_FIELDS; field++) {
        uint64_t a = id_field(one, field), b = id_field(other, field);
        uint64_t sign = identity->is_signed & AT(field) ? 8 : 0;

        if (identity->is_bits & AT(field))
            a &= b;
        else if (identity->higher_is_safe & AT(field))
            a = max_u64(a, b);
        else
            a = min_u64(a ^ sign, b ^ sign) ^ sign;
        common |= a << 4 * field;
    }
    return common;
}
