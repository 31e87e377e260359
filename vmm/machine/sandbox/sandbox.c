#include "vmm/machine/sandbox/sandbox.h"

#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/machine/sandbox/filters.h"

int sandbox_confine(enum thread_role role, struct vmm_error *err)
{
    const struct sandbox_filter *filter = &sandbox_filters[role];
    struct sock_filter steps[SANDBOX_MAX_STEPS];
    struct sock_fprog program = {.len = filter->count, .filter = steps};

    for (unsigned i = 0; i < filter->count; i++) {
        steps[i] = filter->steps[i];
        if (steps[i].k == SANDBOX_OWN_PID)
            steps[i].k = (uint32_t)getpid();
    }
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) < 0)
        return error_errno(err, "cannot turn the sandbox on (it needs a kernel with seccomp)");
    return 0;
}

const char *sandbox_call_name(int number)
{
    if (number < 0 || number >= SANDBOX_CALLS || !sandbox_call_names[number][0])
        return NULL;
    return sandbox_call_names[number];
}
