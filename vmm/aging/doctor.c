#include <string.h>

#include "vmm/aging/aging.h"
#include "vmm/aging/kernel.h"
#include "vmm/aging/mglru.h"
#include "vmm/aging/store.h"
#include "vmm/base/util.h"

static int check_cgroup(struct vmm_error *err)
{
    struct cgroup_place place;

    return cgroup_find_place(&place, err);
}

static int check_cold_store(struct vmm_error *err)
{
    int fd = cold_store_open(COLD_STORE_DEFAULT_FOLDER, err);
    bool in_memory = fd >= 0 && cold_store_in_memory(fd);

    if (fd < 0)
        return fd;
    close_fd(&fd);
    if (in_memory)
        return error_set(err, ENOTSUP,
                         COLD_STORE_DEFAULT_FOLDER
                         " is in memory, so eviction only compresses pages; put the cold store on "
                         "a disk");
    return 0;
}

void aging_doctor(vmm_check_fn report, void *opaque)
{
    static const struct {
        const char *name;
        int (*check)(struct vmm_error *err); /* its error reads "CAUSE; REMEDY" */
        const char *detail;
    } checks[] = {
        {"memory_cgroup", check_cgroup, "a VM can have a memory cgroup and a limit"},
        {"mglru", mglru_probe, "the kernel can age guest memory"},
        {"swap", kernel_aging_check_swap, "the kernel can reclaim guest memory"},
        {"cold_store", check_cold_store, "evicted pages can go to " COLD_STORE_DEFAULT_FOLDER},
    };

    for (size_t i = 0; report && i < ARRAY_SIZE(checks); i++) {
        struct vmm_check check = {sizeof(check), checks[i].name, VMM_CHECK_OK, checks[i].detail,
                                  NULL};
        struct vmm_error error;

        if (checks[i].check(&error)) {
            char *split = strstr(error.message, "; ");

            check.result = VMM_CHECK_LIMITED;
            check.detail = error.message;
            if (split) {
                *split = '\0';
                check.remedy = split + 2;
            }
        }
        report(opaque, &check);
    }
}
