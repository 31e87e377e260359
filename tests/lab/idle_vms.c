/*
 * Keeps idle VMs open for as long as the x86 lab lives.
 *
 * The kernel patches its own code when the first VM, the first vCPU without an APIC or the first
 * disabled APIC appears, and again when the last one goes. QEMU's emulation of several CPUs does
 * not always survive that, so one of each is held from boot.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int must(int result, const char *what)
{
    if (result < 0)
        err(1, "%s", what);
    return result;
}

int main(void)
{
    struct kvm_sregs sregs;
    int kvm = must(open("/dev/kvm", O_RDWR | O_CLOEXEC), "/dev/kvm");

    int without_apic = must(ioctl(kvm, KVM_CREATE_VM, 0), "KVM_CREATE_VM");
    must(ioctl(without_apic, KVM_CREATE_VCPU, 0), "KVM_CREATE_VCPU");

    /* An APIC starts disabled in software; clearing its base disables it in hardware too. */
    int with_apic = must(ioctl(kvm, KVM_CREATE_VM, 0), "KVM_CREATE_VM");
    must(ioctl(with_apic, KVM_CREATE_IRQCHIP, 0), "KVM_CREATE_IRQCHIP");
    int vcpu = must(ioctl(with_apic, KVM_CREATE_VCPU, 0), "KVM_CREATE_VCPU");
    must(ioctl(vcpu, KVM_GET_SREGS, &sregs), "KVM_GET_SREGS");
    sregs.apic_base = 0;
    must(ioctl(vcpu, KVM_SET_SREGS, &sregs), "KVM_SET_SREGS");

    if (must(fork(), "fork") == 0)
        pause();
    return 0;
}
