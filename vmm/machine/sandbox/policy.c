/*
 * The sandbox's allow-lists. This program runs at build time: it compiles them with libseccomp and
 * prints them as C, so that starting a VM pays only for loading them.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/if_tun.h>
#include <linux/kvm.h>
#include <linux/sockios.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/machine/sandbox/filters.h"

#define CONTROL (1u << THREAD_CONTROL)
#define VCPU    (1u << THREAD_VCPU)
#define DEVICE  (1u << THREAD_DEVICE)
#define PAGER   (1u << THREAD_PAGER)
#define LOOKUP  (1u << THREAD_LOOKUP)
/* A thread inherits its parent's filter, so CONTROL is allowed all that these are. */
#define WORKERS (VCPU | DEVICE | PAGER)
#define ALL     (WORKERS | LOOKUP)

/* An ioctl is matched by its type and number, which are the same on every architecture. */
#define IOCTL_NUMBER 0xffff
#define IOCTL_TYPE   0xff00
#define INT_BITS     0xffffffff

#define PAGEMAP_SCAN_NUMBER _IO('f', 16)
#define NAMESPACE_FLAGS                                                                            \
    (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID |  \
     CLONE_NEWNET)

struct rule {
    unsigned roles;
    const char *calls; /* separated by spaces; one that an architecture lacks is skipped */
    /* With a mask, only where (that argument & mask) == value. */
    unsigned argument;
    uint64_t mask, value;
};

#define ALWAYS(roles, calls)                                                                       \
    {                                                                                              \
        roles, calls, 0, 0, 0                                                                      \
    }
#define WHEN(roles, calls, index, is)                                                              \
    {                                                                                              \
        roles, calls, index, INT_BITS, is                                                          \
    }
#define IOCTL(roles, request)                                                                      \
    {                                                                                              \
        roles, "ioctl", 1, IOCTL_NUMBER, (request)&IOCTL_NUMBER                                    \
    }
#define IOCTL_FAMILY(roles, type)                                                                  \
    {                                                                                              \
        roles, "ioctl", 1, IOCTL_TYPE, (type) << 8                                                 \
    }

static const struct rule allowed[] = {
    /* What the C library needs for memory, locks, time and ending a thread. */
    ALWAYS(ALL, "brk munmap mremap madvise futex sched_yield sched_getaffinity getcpu"),
    ALWAYS(ALL, "clock_gettime gettimeofday time clock_nanosleep nanosleep restart_syscall"),
    ALWAYS(ALL, "getpid gettid getrandom getrusage exit exit_group"),
    ALWAYS(ALL, "rt_sigprocmask rt_sigreturn sigaltstack"),
    ALWAYS(ALL, "sysinfo"), /* qsort() asks how much memory there is */
    {WORKERS, "mmap mprotect", 2, PROT_EXEC, 0},
    WHEN(ALL, "tgkill rt_tgsigqueueinfo", 0, SANDBOX_OWN_PID),

    /* Any of them may have to fetch a page, or save one before it changes. */
    ALWAYS(WORKERS, "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2"),
    ALWAYS(WORKERS, "recvfrom sendto recvmsg sendmsg shutdown close poll ppoll lseek"),
    ALWAYS(WORKERS, "io_uring_enter fallocate sync_file_range fadvise64 mincore"),
    WHEN(WORKERS, "process_vm_readv", 0, SANDBOX_OWN_PID),
    IOCTL_FAMILY(WORKERS, UFFDIO),
    IOCTL(WORKERS, PAGEMAP_SCAN_NUMBER),

    /* Besides running, a vCPU reads its registers to explain a failure. */
    ALWAYS(VCPU, "rt_sigtimedwait timerfd_settime timer_create timer_settime timer_delete"),
    IOCTL(VCPU, KVM_RUN),
    IOCTL(VCPU, KVM_GET_REGS),
    IOCTL(VCPU, KVM_GET_SREGS),
    IOCTL(VCPU, KVM_GET_MP_STATE),
    IOCTL(VCPU, KVM_GET_ONE_REG),
    IOCTL(VCPU, KVM_TRANSLATE),
    IOCTL(VCPU, KVM_KVMCLOCK_CTRL),
    IOCTL(VCPU, KVM_IRQ_LINE),

    ALWAYS(DEVICE, "epoll_wait epoll_pwait epoll_ctl timerfd_settime fdatasync connect accept4"),
    WHEN(DEVICE, "socket", 0, AF_UNIX),
    IOCTL(DEVICE, TUNSETOFFLOAD),

    ALWAYS(PAGER, "splice vmsplice sendfile getsockopt"),
    IOCTL(PAGER, SIOCOUTQ),
    IOCTL(PAGER, SIOCOUTQNSD),
    IOCTL(PAGER, FIONREAD),

    /* Files. */
    ALWAYS(CONTROL, "open openat creat stat lstat fstat newfstatat statx statfs fstatfs"),
    ALWAYS(CONTROL, "access faccessat faccessat2 readlink readlinkat getdents64 getcwd"),
    ALWAYS(CONTROL, "mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat"),
    ALWAYS(CONTROL, "fchmod ftruncate fsync flock fcntl copy_file_range readahead umask"),
    ALWAYS(CONTROL, "dup dup2 dup3 pipe pipe2 memfd_create eventfd2 signalfd4 timerfd_create"),
    ALWAYS(CONTROL, "epoll_create1 select pselect6 io_uring_setup io_uring_register userfaultfd"),
    /* Sockets, and loading a library. */
    WHEN(CONTROL, "socket", 0, AF_INET),
    WHEN(CONTROL, "socket", 0, AF_INET6),
    WHEN(CONTROL, "socket", 0, AF_NETLINK),
    ALWAYS(CONTROL, "socketpair bind listen accept getsockname getpeername setsockopt sendmmsg"),
    ALWAYS(CONTROL, "mmap mprotect"),
    /* Noticing that an outside page-fault handler has died. */
    ALWAYS(CONTROL, "pidfd_open"),
    /* Threads, but no processes. */
    {CONTROL, "clone", 0, CLONE_THREAD | NAMESPACE_FLAGS, CLONE_THREAD},
    ALWAYS(CONTROL, "set_robust_list rseq seccomp sched_setaffinity rt_sigaction rt_sigpending"),
    ALWAYS(CONTROL, "getuid geteuid getgid getegid getpgrp getpgid uname prlimit64"),
    ALWAYS(CONTROL, "getpriority setpriority sched_setscheduler clock_getres setitimer wait4"),
    WHEN(CONTROL, "kill", 0, SANDBOX_OWN_PID),
    WHEN(CONTROL, "prctl", 0, PR_SET_NAME),
    WHEN(CONTROL, "prctl", 0, PR_SET_NO_NEW_PRIVS),
    IOCTL_FAMILY(CONTROL, KVMIO),
    IOCTL(CONTROL, TCGETS),
    IOCTL(CONTROL, TCSETS),
    IOCTL(CONTROL, TCSETSW),
    IOCTL(CONTROL, TCSETSF),
    IOCTL(CONTROL, TIOCGPGRP),
    IOCTL(CONTROL, TIOCGWINSZ),
    IOCTL(CONTROL, FIONBIO),
    IOCTL(CONTROL, TUNSETIFF),
    IOCTL(CONTROL, TUNSETVNETHDRSZ),
    IOCTL(CONTROL, SIOCGIFINDEX),
    IOCTL(CONTROL, FICLONE),

    /* Name service modules read files, load libraries, and ask daemons and servers. */
    ALWAYS(LOOKUP, "openat read pread64 write writev lseek close fcntl mmap mprotect getdents64"),
    ALWAYS(LOOKUP,
           "fstat newfstatat statx fstatfs access faccessat faccessat2 readlink readlinkat"),
    ALWAYS(LOOKUP, "socket bind connect shutdown getsockname getpeername getsockopt setsockopt"),
    ALWAYS(LOOKUP, "sendto sendmsg sendmmsg recvfrom recvmsg poll ppoll select pselect6"),
    ALWAYS(LOOKUP, "epoll_create1 epoll_ctl epoll_wait epoll_pwait timerfd_create timerfd_settime"),
    ALWAYS(LOOKUP,
           "getuid geteuid getgid getegid uname prlimit64 rt_sigaction set_robust_list rseq"),
    {LOOKUP, "clone", 0, CLONE_THREAD | NAMESPACE_FLAGS, CLONE_THREAD},
    WHEN(LOOKUP, "prctl", 0, PR_SET_NAME),
    IOCTL(LOOKUP, FIONREAD),
    IOCTL(LOOKUP, SIOCGIFINDEX),
    /* The kept thread outlasts every VM, and the C library has it follow a change of user. */
    ALWAYS(LOOKUP, "setuid setgid setreuid setregid setresuid setresgid setgroups"),
};

/* Calls that the C library makes of its own accord, and does without if they fail. */
static const struct {
    struct rule rule;
    int code;
} refused[] = {
    /* Its flags are out of a filter's sight, and the fallback is clone. */
    {ALWAYS(CONTROL, "clone3"), ENOSYS},
    /* malloc reads settings from /proc and /sys. */
    {WHEN(WORKERS, "openat", 2, O_RDONLY | O_CLOEXEC), EACCES},
};

static void check(int result, const char *what)
{
    if (result < 0) {
        fprintf(stderr, "sandbox policy: %s: %s\n", what, strerror(-result));
        exit(EXIT_FAILURE);
    }
}

static void add_rule(scmp_filter_ctx filter, uint32_t action, const struct rule *rule)
{
    struct scmp_arg_cmp test = {rule->argument, SCMP_CMP_MASKED_EQ, rule->mask, rule->value};
    char calls[256];
    char *rest = calls;

    snprintf(calls, sizeof(calls), "%s", rule->calls);
    for (const char *call; (call = strsep(&rest, " "));) {
        int number = seccomp_syscall_resolve_name(call);

        check(number == __NR_SCMP_ERROR ? -ENOSYS : 0, call);
        check(seccomp_rule_add_array(filter, action, number, rule->mask != 0, &test), call);
    }
}

static void print_filter(uint32_t arch, enum thread_role role)
{
    scmp_filter_ctx filter =
        seccomp_init(role == THREAD_LOOKUP ? SCMP_ACT_ERRNO(ENOSYS) : SCMP_ACT_TRAP);
    struct sock_filter step;
    FILE *program = tmpfile();

    check(filter && program ? 0 : -ENOMEM, "starting");
    check(seccomp_arch_remove(filter, SCMP_ARCH_NATIVE), "removing the build's architecture");
    check(seccomp_arch_add(filter, arch), "adding the architecture");
    for (size_t i = 0; i < ARRAY_SIZE(allowed); i++)
        if (allowed[i].roles & (role == THREAD_CONTROL ? CONTROL | WORKERS : 1u << role))
            add_rule(filter, SCMP_ACT_ALLOW, &allowed[i]);
    for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
        if (refused[i].rule.roles & (1u << role))
            add_rule(filter, SCMP_ACT_ERRNO(refused[i].code), &refused[i].rule);
    check(seccomp_export_bpf(filter, fileno(program)), "compiling");

    rewind(program);
    printf("static const struct sock_filter role_%d[] = {\n", role);
    while (fread(&step, sizeof(step), 1, program) == 1)
        printf("    {%#x, %u, %u, %#x},\n", step.code, step.jt, step.jf, step.k);
    printf("};\n_Static_assert(sizeof(role_%d) / 8 <= SANDBOX_MAX_STEPS, \"too long\");\n", role);
    fclose(program);
    seccomp_release(filter);
}

int main(int argc, char **argv)
{
    uint32_t arch = argc == 2 ? seccomp_arch_resolve_name(argv[1]) : 0;

    check(arch ? 0 : -EINVAL, "the argument must be an architecture");
    printf("#include \"vmm/machine/sandbox/filters.h\"\n");
    for (int role = 0; role < THREAD_ROLES; role++)
        print_filter(arch, role);
    printf("const struct sandbox_filter sandbox_filters[THREAD_ROLES] = {\n");
    for (int role = 0; role < THREAD_ROLES; role++)
        printf("    {role_%d, sizeof(role_%d) / 8},\n", role, role);

    printf("};\nconst char sandbox_call_names[SANDBOX_CALLS][SANDBOX_NAME_BYTES] = {\n");
    for (int number = 0; number < SANDBOX_CALLS; number++) {
        char *name = seccomp_syscall_resolve_num_arch(arch, number);

        printf("    \"%.*s\",\n", SANDBOX_NAME_BYTES - 1, name ? name : "");
        free(name);
    }
    printf("};\n");
    return fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}
