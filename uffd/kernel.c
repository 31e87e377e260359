#include "uffd/kernel.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

static int create(int device_fd, int flags, struct vmm_error *err)
{
    int fd = device_fd >= 0 ? ioctl(device_fd, USERFAULTFD_IOC_NEW, flags)
                            : (int)syscall(SYS_userfaultfd, flags);
    bool unknown = fd < 0 && errno == ENOSYS;

    if (fd >= 0)
        return fd;
    if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
        return error_errno(err, "cannot open a userfaultfd");
    if (device_fd < 0) {
        int device = host_open(HOST_USERFAULTFD);

        fd = device < 0 ? -1 : ioctl(device, USERFAULTFD_IOC_NEW, flags);
        close_fd(&device);
    }
    if (fd >= 0)
        return fd;
    if (unknown)
        return error_set(err, EPERM,
                         "userfaultfd is not allowed here, or not in this kernel; use one with "
                         "CONFIG_USERFAULTFD, or allow the system call in the container");
    if (device_fd < 0 && access("/dev/userfaultfd", F_OK))
        return error_set(err, EPERM,
                         "userfaultfd is not allowed here, and there is no /dev/userfaultfd (it "
                         "needs Linux 6.1); set the sysctl vm.unprivileged_userfaultfd=1, or give "
                         "the process CAP_SYS_PTRACE");
    return error_set(err, EPERM,
                     "userfaultfd is not allowed here; give this user read and write access to "
                     "/dev/userfaultfd (setfacl -m u:$USER:rw /dev/userfaultfd), or set the sysctl "
                     "vm.unprivileged_userfaultfd=1");
}

int uffd_open(int device_fd, int flags, uint64_t features, uint64_t *offered, struct vmm_error *err)
{
    struct uffdio_api api = {.api = UFFD_API, .features = features};
    int fd = create(device_fd, flags | O_CLOEXEC, err);

    if (fd >= 0 && ioctl(fd, UFFDIO_API, &api)) {
        close_fd(&fd);
        return error_errno(err, "this kernel's userfaultfd lacks a feature that is needed");
    }
    if (offered)
        *offered = api.features;
    return fd;
}

int pager_probe(int device_fd, struct pager_features *features, struct vmm_error *err)
{
    uint64_t offered = 0;
    int fd = uffd_open(device_fd, 0, 0, &offered, err);

    if (fd < 0)
        return fd;
    close(fd);
    *features = (struct pager_features){
        .minor = offered & UFFD_FEATURE_MINOR_SHMEM,
        .write_protect =
            offered & UFFD_FEATURE_PAGEFAULT_FLAG_WP && offered & UFFD_FEATURE_WP_HUGETLBFS_SHMEM,
        .poison = offered & UFFD_FEATURE_POISON,
        .move = offered & UFFD_FEATURE_MOVE,
        .rwp = offered & UFFD_FEATURE_RWP_ASYNC && offered & UFFD_FEATURE_MOVE,
        /* An empty range fails only if the advice is unknown. */
        .collapse = madvise(NULL, 0, MADV_COLLAPSE) == 0,
    };
    return 0;
}

static int call(int fd, unsigned long request, void *argument)
{
    return ioctl(fd, request, argument) ? -errno : 0;
}

int uffd_register(int fd, const void *start, size_t bytes, unsigned mode)
{
    struct uffdio_register request = {.range = {(uintptr_t)start, bytes}, .mode = mode};

    return mode ? call(fd, UFFDIO_REGISTER, &request) : call(fd, UFFDIO_UNREGISTER, &request.range);
}

int64_t uffd_fill(int fd, enum uffd_fill how, const void *to, const void *from, size_t bytes)
{
    static const unsigned long requests[] = {
        [FILL_COPY] = UFFDIO_COPY,     [FILL_MOVE] = UFFDIO_MOVE,
        [FILL_ZERO] = UFFDIO_ZEROPAGE, [FILL_CONTINUE] = UFFDIO_CONTINUE,
        [FILL_POISON] = UFFDIO_POISON,
    };
    /* The first two share one layout, and the others another. */
    struct uffdio_copy copy = {.dst = (uintptr_t)to, .src = (uintptr_t)from, .len = bytes};
    struct uffdio_zeropage range = {.range = {(uintptr_t)to, bytes}};
    bool copies = how == FILL_COPY || how == FILL_MOVE;
    int ret = call(fd, requests[how], copies ? (void *)&copy : (void *)&range);
    int64_t done = copies ? copy.copy : range.zeropage;

    if (!ret)
        return (int64_t)bytes;
    return done > 0 ? done : ret;
}

int uffd_protect(int fd, const void *start, size_t bytes, bool protect)
{
    struct uffdio_writeprotect request = {.range = {(uintptr_t)start, bytes},
                                          .mode = protect ? UFFDIO_WRITEPROTECT_MODE_WP : 0};

    return call(fd, UFFDIO_WRITEPROTECT, &request);
}

int uffd_protect_reads(int fd, const void *start, size_t bytes, bool protect)
{
    struct uffdio_rwprotect request = {.range = {(uintptr_t)start, bytes},
                                       .mode = protect ? UFFDIO_RWPROTECT_MODE_RWP : 0};

    return call(fd, UFFDIO_RWPROTECT, &request);
}

int uffd_set_async(int fd, bool async)
{
    struct uffdio_set_mode request = {.enable = async ? UFFD_FEATURE_RWP_ASYNC : 0,
                                      .disable = async ? 0 : UFFD_FEATURE_RWP_ASYNC};

    return call(fd, UFFDIO_SET_MODE, &request);
}

void uffd_wake(int fd, const void *start, size_t bytes)
{
    struct uffdio_range range = {(uintptr_t)start, bytes};

    call(fd, UFFDIO_WAKE, &range);
}
