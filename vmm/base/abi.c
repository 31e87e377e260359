#include "vmm/base/abi.h"

#include <string.h>

#include "vmm/base/util.h"

#define MAX_STRUCT_BYTES (64 * KIB)

static int read_size(const void *theirs, size_t *size, struct vmm_error *err)
{
    if (!theirs)
        return error_set(err, EINVAL, "a struct that must be given is NULL");
    memcpy(size, theirs, sizeof(*size));
    if (*size < sizeof(*size) || *size > MAX_STRUCT_BYTES)
        return error_set(err, EINVAL, "a struct's `size` is %zu; set it to its sizeof", *size);
    return 0;
}

int abi_import_sized(void *ours, size_t size, const void *theirs, struct vmm_error *err)
{
    size_t their_size;
    int ret;

    memset(ours, 0, size);
    if (theirs) {
        ret = read_size(theirs, &their_size, err);
        if (ret)
            return ret;
        if (their_size > size && !is_all_zero((const char *)theirs + size, their_size - size))
            return error_set(err, E2BIG, "a struct sets options that need a newer libvmm");
        memcpy(ours, theirs, min_u64(size, their_size));
    }
    memcpy(ours, &size, sizeof(size));
    return 0;
}

int abi_export_sized(void *theirs, const void *ours, size_t size, struct vmm_error *err)
{
    size_t their_size;
    int ret = read_size(theirs, &their_size, err);

    if (ret)
        return ret;
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, min_u64(size, their_size));
    memcpy(theirs, &their_size, sizeof(their_size));
    return 0;
}
