/*
 * exit_storm SECONDS: takes timer interrupts while a guest does nothing but exit, with no monitor.
 *
 * QEMU's emulation of AMD-V can lose an interrupt that arrives as it enters the guest; see host.py.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PAGE_BYTES 4096
#define RESET_PAGE 0xfffff000

/* At the reset vector: cpuid, and a jump back to it. */
static _Alignas(PAGE_BYTES) unsigned char page[PAGE_BYTES] = {[0xff0] = 0x0f, 0xa2, 0xeb, 0xfc};

static int must(int result, const char *what)
{
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static void *run(void *vcpu)
{
    must(ioctl(*(int *)vcpu, KVM_RUN, 0), "KVM_RUN");
    errx(1, "the guest stopped");
}

int main(int argc, char **argv)
{
    struct kvm_userspace_memory_region slot = {
        .guest_phys_addr = RESET_PAGE, .memory_size = PAGE_BYTES, .userspace_addr = (size_t)page};
    int kvm = must(open("/dev/kvm", O_RDWR | O_CLOEXEC), "/dev/kvm");
    int vm = must(ioctl(kvm, KVM_CREATE_VM, 0), "KVM_CREATE_VM");
    static int vcpu;
    struct kvm_run *shared;
    pthread_t thread;
    long wakes = 0;

    must(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &slot), "KVM_SET_USER_MEMORY_REGION");
    vcpu = must(ioctl(vm, KVM_CREATE_VCPU, 0), "KVM_CREATE_VCPU");
    shared = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, vcpu, 0);
    if (shared == MAP_FAILED)
        err(1, "mmap");
    /* The guest keeps interrupts off, so KVM sets V_IRQ for every entry. */
    shared->request_interrupt_window = 1;
    if (argc != 2 || pthread_create(&thread, NULL, run, &vcpu))
        errx(2, "usage: exit_storm SECONDS");
    for (time_t end = time(NULL) + strtol(argv[1], NULL, 10); time(NULL) < end; wakes++)
        usleep(300);
    printf("woke %ld times\n", wakes);
    return 0;
}
