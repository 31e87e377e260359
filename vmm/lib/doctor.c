/* vmm_doctor(): finds out what this host can do by trying it. */
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/aging/aging.h"
#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/core/arch.h"

struct doctor {
    vmm_check_fn report;
    void *opaque;
    int failures;
};

static void tell(struct doctor *doctor, const char *name, enum vmm_check_result result,
                 const char *detail, const char *remedy)
{
    struct vmm_check check = {sizeof(check), name, result, detail, remedy};

    doctor->failures += result == VMM_CHECK_FAILED;
    if (doctor->report)
        doctor->report(doctor->opaque, &check);
}

/* For errors, which read "CAUSE; REMEDY". */
static void tell_error(struct doctor *doctor, const char *name, enum vmm_check_result result,
                       struct vmm_error *error, const char *remedy)
{
    char *split = remedy ? NULL : strstr(error->message, "; ");

    if (split) {
        *split = '\0';
        remedy = split + 2;
    }
    tell(doctor, name, result, error->message, remedy);
}

/* For what the monitor can do without. */
static void tell_optional(struct doctor *doctor, const char *name, bool present, const char *with,
                          const char *without, const char *remedy)
{
    if (present)
        tell(doctor, name, VMM_CHECK_OK, with, NULL);
    else
        tell(doctor, name, VMM_CHECK_LIMITED, without, remedy);
}

static void check_kvm(struct doctor *doctor)
{
    struct vmm_error error;
    int fd = kvm_open(&error);

    if (fd < 0) {
        tell_error(doctor, "kvm", VMM_CHECK_FAILED, &error, NULL);
        return;
    }
    tell(doctor, "kvm", VMM_CHECK_OK, "/dev/kvm is usable", NULL);
    if (arch_probe_linux(fd, &error))
        tell_error(doctor, "linux_guests", VMM_CHECK_LIMITED, &error,
                   "use a host with hardware virtualization; built-in guests run here");
    else
        tell(doctor, "linux_guests", VMM_CHECK_OK, "this KVM can run Linux", NULL);
    tell_optional(doctor, "nested_paging", arch_has_nested_paging(fd),
                  "exit mode is safe for any guest",
                  "KVM uses shadow paging, so exit mode is only for built-in guests",
                  "use a host with EPT, NPT or stage 2, or keep to per-vcpu faults");
    close_fd(&fd);
}

static void tell_ability(struct doctor *doctor, const char *name, enum pager_backing backing,
                         enum ability ability, const struct pager_features *has, const char *with)
{
    struct vmm_error error;

    if (backing_check(backing, ability, has, &error))
        tell_error(doctor, name, VMM_CHECK_LIMITED, &error, NULL);
    else
        tell(doctor, name, VMM_CHECK_OK, with, NULL);
}

static void check_userfaultfd(struct doctor *doctor)
{
    int fd = host_open(HOST_USERFAULTFD);
    struct pager_features has;
    struct vmm_error error;
    int ret = pager_probe(fd, &has, &error);

    close_fd(&fd);
    if (ret) {
        tell_error(doctor, "userfaultfd", VMM_CHECK_FAILED, &error, NULL);
        return;
    }
    tell(doctor, "userfaultfd", VMM_CHECK_OK, "postcopy and lazy restore work", NULL);
    tell_ability(doctor, "uffd_minor", PAGER_MEMFD, CAN_PREFILL, &has,
                 "shared memory is filled in place");
    tell_ability(doctor, "uffd_write_protect", PAGER_ANON_THP, CAN_CAPTURE, &has,
                 "snapshots are live");
    tell_ability(doctor, "uffd_poison", PAGER_ANON_THP, CAN_EXIT, &has, "memory-fault exits work");
    tell_optional(doctor, "uffd_move", has.move, "huge pages are installed without a copy",
                  "arriving pages are copied, which is slower", "use Linux 6.8 or later");
    tell_optional(doctor, "collapse", has.collapse, "split huge pages are mended after a postcopy",
                  "huge pages that a postcopy splits wait for khugepaged",
                  "use Linux 6.1 or later, with transparent huge pages");
    tell_optional(doctor, "uffd_rwp", has.rwp, "aging costs the guest only minor faults",
                  "aging sends the guest's faults through the monitor, which is slower",
                  "use Linux 7.3 or later");
}

static void check_huge_pages(struct doctor *doctor)
{
    size_t size_bytes = host_page_bytes(); /* the kernel rounds it up */
    int fd = memfd_create("vmm-doctor", MFD_CLOEXEC | MFD_HUGETLB);
    char setting[128];
    int ret =
        read_text_file("/sys/kernel/mm/transparent_hugepage/enabled", setting, sizeof(setting));

    tell_optional(doctor, "transparent_huge_pages", !ret && !strstr(setting, "[never]"),
                  "guest memory uses huge pages", "guests and migrations are slower without them",
                  "write madvise to /sys/kernel/mm/transparent_hugepage/enabled");
    tell_optional(doctor, "hugetlb", fd >= 0 && fallocate(fd, 0, 0, (off_t)size_bytes) == 0,
                  "the hugetlb backend has free pages", "the hugetlb backend has no free pages",
                  "if you want that backend, raise the sysctl vm.nr_hugepages");
    close_fd(&fd);
}

static void check_devices(struct doctor *doctor)
{
    struct io_uring_params parameters = {.flags = IORING_SETUP_R_DISABLED};
    int ring_fd = (int)syscall(SYS_io_uring_setup, 1, &parameters);
    int tun_fd = host_open(HOST_TUN);
    uint32_t action = SECCOMP_RET_TRAP;

    tell_optional(doctor, "io_uring", ring_fd >= 0, "disks and snapshots use io_uring",
                  "disks and snapshots use plain system calls, which is slower",
                  "allow io_uring in the sysctl kernel.io_uring_disabled or the container");
    tell_optional(doctor, "tap", tun_fd >= 0, "guests can have a network",
                  "/dev/net/tun cannot be opened, so guests cannot have a network",
                  "load the tun module and allow access to /dev/net/tun");
    tell_optional(doctor, "seccomp",
                  syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &action) == 0,
                  "the sandbox works", "the sandbox cannot be turned on",
                  "use a kernel with CONFIG_SECCOMP_FILTER, or do without the sandbox");
    close_fd(&ring_fd);
    close_fd(&tun_fd);
}

int vmm_doctor(vmm_check_fn report, void *opaque)
{
    struct doctor doctor = {report, opaque, 0};

    check_kvm(&doctor);
    check_userfaultfd(&doctor);
    check_huge_pages(&doctor);
    check_devices(&doctor);
    aging_doctor(report, opaque);
    return doctor.failures;
}
