/* Whatever a kernel file holds, loading it stays within the file and guest memory. No KVM. */
#include <stdlib.h>

#include "vmm/base/util.h"
#include "vmm/core/arch.h"

#define MEMORY_BYTES (32 * MIB)

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct pager_config paging = {
        .size_bytes = MEMORY_BYTES, .backing = PAGER_ANON, .vcpus = 1, .device_fd = -1};
    struct boot_image image = {.kernel = {"kernel", data, size},
                               .initrd = {"initrd", data, size},
                               .cmdline = "quiet -- word"};
    struct memory_region regions[MEMORY_MAX_REGIONS];
    struct vcpu vcpu = {.fd = -1};
    struct vm vm = {.config.cpus = 1, .vcpus = &vcpu, .vcpu_count = 1};
    struct vmm_error error = {0};

    if (memory_create(&paging, regions, arch_memory_layout(MEMORY_BYTES, regions), &vm.memory,
                      NULL))
        abort();
    /* A good kernel gets as far as setting registers, which fails here. */
    if (!arch_boot(&vm, &image, &error) || !error.message[0])
        abort();
    memory_destroy(vm.memory);
    return 0;
}
