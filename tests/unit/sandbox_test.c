#include "vmm/machine/sandbox/sandbox.h"

#include <fcntl.h>
#include <linux/kvm.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/util.h"

#define OWN_PID (-77)

/* Written by the child: the name of the call that was stopped. */
static char *stopped;

static void note_violation(UNUSED int signal, siginfo_t *info, UNUSED void *context)
{
    const char *name = vmm_syscall_name(info->si_syscall);

    for (size_t i = 0; name && name[i]; i++)
        stopped[i] = name[i];
    syscall(SYS_exit_group, 0);
}

/* Makes one call in a confined child. Its arguments are such that it fails if let through. */
static const char *attempt(enum thread_role role, long call, long a, long b, long c)
{
    struct sigaction action = {.sa_sigaction = note_violation, .sa_flags = SA_SIGINFO};
    pid_t child;
    int status;

    memset(stopped, 0, 64);
    child = fork();
    if (child == 0) {
        sigaction(SIGSYS, &action, NULL);
        status = sandbox_confine(role, NULL);
        syscall(call, a == OWN_PID ? getpid() : a, b, c);
        syscall(SYS_exit_group, status != 0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    return stopped;
}

static void no_role_starts_a_program_or_reaches_another_process(UNUSED void **state)
{
    for (int role = 0; role < THREAD_LOOKUP; role++) {
        assert_string_equal(attempt(role, SYS_execve, 0, 0, 0), "execve");
        assert_string_equal(attempt(role, SYS_ptrace, -1, 0, 0), "ptrace");
        assert_string_equal(attempt(role, SYS_clone, CLONE_SIGHAND, 0, 0), "clone");
        assert_string_equal(attempt(role, SYS_tgkill, getpid(), getpid(), 0), "tgkill");
        assert_string_equal(attempt(role, SYS_tgkill, OWN_PID, -1, 0), "");
        assert_string_equal(attempt(role, SYS_ioctl, -1, TIOCSTI, 0), "ioctl");
    }
}

static void each_role_has_only_what_it_needs(UNUSED void **state)
{
    assert_string_equal(attempt(THREAD_VCPU, SYS_ioctl, -1, KVM_RUN, 0), "");
    assert_string_equal(attempt(THREAD_VCPU, SYS_ioctl, -1, KVM_CREATE_VM, 0), "ioctl");
    assert_string_equal(attempt(THREAD_DEVICE, SYS_ioctl, -1, KVM_RUN, 0), "ioctl");
    assert_string_equal(attempt(THREAD_DEVICE, SYS_socket, AF_UNIX, -1, 0), "");
    assert_string_equal(attempt(THREAD_DEVICE, SYS_socket, AF_INET, -1, 0), "socket");
    assert_string_equal(attempt(THREAD_PAGER, SYS_socket, AF_UNIX, -1, 0), "socket");
    assert_string_equal(attempt(THREAD_PAGER, SYS_mprotect, 1, 1, PROT_EXEC), "mprotect");
    assert_string_equal(attempt(THREAD_PAGER, SYS_openat, -1, 0, O_RDWR), "openat");
    assert_string_equal(attempt(THREAD_CONTROL, SYS_openat, -1, 0, O_RDWR), "");
}

/* Let through, each of these would fail with another code. */
static void a_lookup_is_refused_the_same_and_lives_on(UNUSED void **state)
{
    pid_t parent = getpid(), child = fork();
    int status;

    if (child == 0) {
        const long calls[][4] = {
            {SYS_execve, 0, 0, 0},       {SYS_ptrace, -1, 0, 0},      {SYS_clone, CLONE_SIGHAND},
            {SYS_tgkill, parent, -1, 0}, {SYS_ioctl, -1, TIOCSTI, 0}, {SYS_ioctl, -1, KVM_RUN, 0},
            {SYS_unshare, -1, 0, 0},     {SYS_mount, 0, 0, 0},
        };

        status = sandbox_confine(THREAD_LOOKUP, NULL) != 0;
        for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
            status += syscall(calls[i][0], calls[i][1], calls[i][2], calls[i][3]) != -1 ||
                      errno != ENOSYS;
        syscall(SYS_exit_group, status);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_role_starts_a_program_or_reaches_another_process),
        cmocka_unit_test(each_role_has_only_what_it_needs),
        cmocka_unit_test(a_lookup_is_refused_the_same_and_lives_on),
    };

    stopped = mmap(NULL, 64, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
