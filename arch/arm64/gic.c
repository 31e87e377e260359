/*
 * KVM's GICv3, without an ITS. Its state is its registers, in the order that they must be
 * loaded.
 */
#include "arch/arm64/arm64.h"

#define DISTRIBUTOR   KVM_DEV_ARM_VGIC_GRP_DIST_REGS
#define REDISTRIBUTOR KVM_DEV_ARM_VGIC_GRP_REDIST_REGS
#define CPU_INTERFACE KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS
#define LINE_LEVELS   KVM_DEV_ARM_VGIC_GRP_LEVEL_INFO

#define GICD_CTLR      0x0000
#define GICD_IIDR      0x0008
#define GIC_STATUSR    0x0010
#define GIC_IGROUPR    0x0080
#define GIC_ISENABLER  0x0100
#define GIC_ICENABLER  0x0180
#define GIC_ISPENDR    0x0200
#define GIC_ISACTIVER  0x0300
#define GIC_ICACTIVER  0x0380
#define GIC_IPRIORITYR 0x0400
#define GIC_ICFGR      0x0c00
#define GICD_IROUTER   0x6000
#define SGI_FRAME      0x10000

#define ICC(crn, crm, op2) (ARM64_SYS_REG(3, 0, crn, crm, op2) & KVM_DEV_ARM_VGIC_SYSREG_INSTR_MASK)

/* Arrays with `bits` for each interrupt. */
#define SHARED(base, bits)  DISTRIBUTOR, (base) + PRIVATE_IRQS *(bits) / 8, SHARED_IRQS *(bits) / 32
#define PRIVATE(base, bits) REDISTRIBUTOR, SGI_FRAME + (base), PRIVATE_IRQS *(bits) / 32

struct gic_range {
    uint32_t group, first, count;
    bool optional; /* absent where priorities have few bits */
};

static const struct gic_range shared_ranges[] = {
    {DISTRIBUTOR, GICD_IIDR, 1, false},    {DISTRIBUTOR, GICD_CTLR, 1, false},
    {DISTRIBUTOR, GIC_STATUSR, 1, false},  {SHARED(GIC_IGROUPR, 1), false},
    {SHARED(GICD_IROUTER, 64), false},     {SHARED(GIC_ICFGR, 2), false},
    {SHARED(GIC_IPRIORITYR, 8), false},    {SHARED(GIC_ISENABLER, 1), false},
    {SHARED(GIC_ISPENDR, 1), false},       {SHARED(GIC_ISACTIVER, 1), false},
    {LINE_LEVELS, PRIVATE_IRQS, 1, false},
};

static const struct gic_range private_ranges[] = {
    {REDISTRIBUTOR, GIC_STATUSR, 1, false},
    {PRIVATE(GIC_IGROUPR, 1), false},
    {PRIVATE(GIC_ICFGR, 2), false},
    {PRIVATE(GIC_IPRIORITYR, 8), false},
    {PRIVATE(GIC_ISENABLER, 1), false},
    {PRIVATE(GIC_ISPENDR, 1), false},
    {PRIVATE(GIC_ISACTIVER, 1), false},
    {CPU_INTERFACE, ICC(12, 12, 4), 4, false}, /* CTLR, SRE, IGRPEN0, IGRPEN1 */
    {CPU_INTERFACE, ICC(4, 6, 0), 1, false},   /* PMR */
    {CPU_INTERFACE, ICC(12, 8, 3), 2, false},  /* BPR0, AP0R0 */
    {CPU_INTERFACE, ICC(12, 8, 5), 3, true},   /* AP0R1 to 3 */
    {CPU_INTERFACE, ICC(12, 12, 3), 1, false}, /* BPR1 */
    {CPU_INTERFACE, ICC(12, 9, 0), 1, false},  /* AP1R0 */
    {CPU_INTERFACE, ICC(12, 9, 1), 3, true},   /* AP1R1 to 3 */
    {LINE_LEVELS, 0, 1, false},
};

_Static_assert(SHARED_IRQS == 32, "one word of line levels covers 32 interrupts");

/* KVM uses as many bytes of `value` as the attribute has, and the host is little-endian. */
static int set(struct vm *vm, uint32_t group, uint64_t attribute, uint64_t value,
               struct vmm_error *err)
{
    struct kvm_device_attr attr = {.group = group, .attr = attribute, .addr = (uintptr_t)&value};

    return kvm_ioctl(vm->arch->gic_fd, KVM_SET_DEVICE_ATTR, &attr, err);
}

int gic_create(struct vm *vm, struct vmm_error *err)
{
    struct kvm_create_device gic = {.type = KVM_DEV_TYPE_ARM_VGIC_V3};
    int ret = kvm_ioctl(vm->fd, KVM_CREATE_DEVICE, &gic, NULL);

    if (ret)
        return error_code(err, ret, "cannot make a GICv3, which vmm needs of an arm64 host");
    vm->arch->gic_fd = (int)gic.fd;
    return 0;
}

int gic_start(struct vm *vm, struct vmm_error *err)
{
    int ret = set(vm, KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, PRIVATE_IRQS + SHARED_IRQS, err);

    if (!ret)
        ret = set(vm, KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_DIST, GIC_DISTRIBUTOR_GPA,
                  err);
    if (!ret)
        ret = set(vm, KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_REDIST,
                  GIC_REDISTRIBUTORS_GPA, err);
    return ret ? ret : set(vm, KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0, err);
}

static int transfer_range(struct vm *vm, struct codec *codec, uint64_t cpu,
                          const struct gic_range *range, struct vmm_error *err)
{
    uint64_t step = range->group == CPU_INTERFACE ? 1 : sizeof(uint32_t);

    for (uint32_t i = 0; i < range->count; i++) {
        uint64_t value = 0;
        struct kvm_device_attr attr = {.group = range->group,
                                       .attr = cpu | (range->first + i * step),
                                       .addr = (uintptr_t)&value};
        int ret = codec->reading ? 0 : kvm_ioctl(vm->arch->gic_fd, KVM_GET_DEVICE_ATTR, &attr, err);

        codec_u64(codec, &value);
        if (codec->reading && !codec->failure)
            ret = set(vm, attr.group, attr.attr, value, err);
        if (ret && !(range->optional && !value)) {
            error_prefix(err, "register %#x of the GIC's group %u", (uint32_t)attr.attr,
                         attr.group);
            return ret;
        }
    }
    return 0;
}

/* The saved registers can only enable and activate more, and even a new vCPU has its SGIs enabled.
 */
static int clear(struct vm *vm, uint32_t group, uint64_t base, struct vmm_error *err)
{
    int ret = set(vm, group, base + GIC_ICENABLER, UINT32_MAX, err);

    return ret ? ret : set(vm, group, base + GIC_ICACTIVER, UINT32_MAX, err);
}

int gic_transfer(struct vm *vm, struct state *state, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "GIC3", 0, 1);
    int ret = 0;

    for (size_t i = 0; !ret && i < ARRAY_SIZE(shared_ranges); i++) {
        ret = transfer_range(vm, codec, 0, &shared_ranges[i], err);
        /* KVM wants GICD_IIDR before any other. */
        if (!ret && !i && codec->reading)
            ret = clear(vm, DISTRIBUTOR, PRIVATE_IRQS / 8, err);
    }
    for (unsigned index = 0; !ret && index < vm->vcpu_count; index++) {
        uint64_t cpu = (uint64_t)affinity_of(index) << KVM_DEV_ARM_VGIC_V3_MPIDR_SHIFT;

        if (codec->reading)
            ret = clear(vm, REDISTRIBUTOR, cpu | SGI_FRAME, err);
        for (size_t i = 0; !ret && i < ARRAY_SIZE(private_ranges); i++)
            ret = transfer_range(vm, codec, cpu, &private_ranges[i], err);
    }
    return ret ? ret : state_end(state, err);
}
