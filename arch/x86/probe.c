/* Finds out what this host's KVM can do. */
#include <asm/processor-flags.h>
#include <string.h>
#include <sys/mman.h>

#include "arch/x86/x86.h"

#define PROBE_CODE_GPA  BOOT_TABLES_END_GPA
#define PROBE_RAM_BYTES (PROBE_CODE_GPA + 0x1000)

/* Linux needs the FPU in ring 0, and KVM's instruction emulator has none. */
static const uint8_t probe_code[] = {
    0xd9, 0xe8, /* fld1 */
    0xe6, 0x80, /* out %al, $0x80 */
};

static int run_probe(int kvm_fd, int vcpu_fd, uint8_t *ram, struct vmm_error *err)
{
    struct kvm_regs regs = {.rip = PROBE_CODE_GPA, .rflags = X86_EFLAGS_FIXED};
    struct kvm_run *run = mmap(NULL, sizeof(*run), PROT_READ, MAP_SHARED, vcpu_fd, 0);
    struct cpuid_table cpuid;
    int ret;

    if (run == MAP_FAILED)
        return error_errno(err, "cannot map a vCPU");
    memcpy(ram + PROBE_CODE_GPA, probe_code, sizeof(probe_code));
    ret = cpuid_supported(kvm_fd, &cpuid, err);
    if (!ret)
        ret = kvm_ioctl(vcpu_fd, KVM_SET_CPUID2, &cpuid, err);
    if (!ret)
        ret = boot_set_mode(vcpu_fd, ram, true, err);
    if (!ret)
        ret = kvm_ioctl(vcpu_fd, KVM_SET_REGS, &regs, err);
    if (!ret)
        ret = kvm_ioctl(vcpu_fd, KVM_RUN, 0, err);
    if (!ret && run->exit_reason != KVM_EXIT_IO)
        ret = error_set(err, ENOTSUP,
                        "this KVM interprets a guest's kernel in software, and lacks instructions "
                        "that Linux needs");
    munmap(run, sizeof(*run));
    return ret;
}

int arch_probe_linux(int kvm_fd, struct vmm_error *err)
{
    uint8_t *ram =
        mmap(NULL, PROBE_RAM_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct kvm_userspace_memory_region slot = {.memory_size = PROBE_RAM_BYTES,
                                               .userspace_addr = (uintptr_t)ram};
    int vm_fd, vcpu_fd = -1, ret;

    if (ram == MAP_FAILED)
        return error_no_memory(err);
    ret = vm_fd = kvm_ioctl(kvm_fd, KVM_CREATE_VM, 0, err);
    if (ret >= 0)
        ret = kvm_ioctl(vm_fd, KVM_SET_USER_MEMORY_REGION, &slot, err);
    if (ret >= 0)
        ret = vcpu_fd = kvm_ioctl(vm_fd, KVM_CREATE_VCPU, 0, err);
    if (ret >= 0)
        ret = run_probe(kvm_fd, vcpu_fd, ram, err);
    close_fd(&vcpu_fd);
    close_fd(&vm_fd);
    munmap(ram, PROBE_RAM_BYTES);
    return ret;
}

/* KVM has no call that tells. A built-in module shows its parameters even if it is not in use. */
bool arch_has_nested_paging(int kvm_fd)
{
    return kvm_parameter(__builtin_cpu_is("intel") ? "/sys/module/kvm_intel/parameters/ept"
                                                   : "/sys/module/kvm_amd/parameters/npt") &&
           !arch_probe_linux(kvm_fd, NULL);
}
