/*
 * The seam between the library and KVM. This file holds nothing else, so a test program that
 * defines both calls is linked without it, and can stand in for a host that is not at hand.
 */
#include <sys/ioctl.h>

#include "vmm/base/file.h"
#include "vmm/core/vm.h"

int kvm_call(int fd, unsigned long request, unsigned long argument)
{
    return ioctl(fd, request, argument);
}

bool kvm_parameter(const char *path)
{
    char value[2];

    return !read_text_file(path, value, sizeof(value)) && (*value == 'Y' || *value == '1');
}
