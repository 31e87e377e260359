#include "libvmm.h"
int vmm_confine_thread(struct vmm_error *err)
{
    (void)err;
    return 0;
}
const char *vmm_syscall_name(int number)
{
    (void)number;
    return NULL;
}
