/* The public calls for confining the program's own threads. */
#include "vmm/machine/sandbox/sandbox.h"

#include "vmm/migrate/lookup.h"

int vmm_confine_thread(struct vmm_error *err)
{
    int ret = lookup_prepare(err);

    return ret ? ret : sandbox_confine(THREAD_CONTROL, err);
}

const char *vmm_syscall_name(int number)
{
    return sandbox_call_name(number);
}
