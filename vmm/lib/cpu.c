/* The public call that describes this host's CPU. */
#include "vmm/base/util.h"
#include "vmm/machine/baseline.h"

int vmm_describe_cpu(char **text, struct vmm_error *err)
{
    int fd = kvm_open(err), ret;

    *text = NULL;
    ret = fd < 0 ? fd : baseline_describe_host(fd, text, err);
    close_fd(&fd);
    return ret;
}
