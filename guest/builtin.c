#include "guest/builtin.h"

#include <string.h>

#include "guest/workload/spec.h"
#include "vmm/base/error.h"

/* Leaves room for the " cpus=N" that the monitor appends. */
#define MAX_BUILTIN_BYTES (SPEC_MAX_BYTES / 2)

int builtin_check(const char *spec, struct vmm_error *err)
{
    struct spec parsed;
    struct spec_error error;

    if (strlen(spec) > MAX_BUILTIN_BYTES)
        return error_set(err, EINVAL, "built-in guest: the workload's text is over %d bytes",
                         MAX_BUILTIN_BYTES);
    /* The guest ignores further words, so a space would silently drop the keys after it. */
    if (strchr(spec, ' '))
        return error_set(err, EINVAL, "built-in guest: write NAME,key=value,... without spaces");
    if (!spec_parse(spec, &parsed, &error))
        return error_set(err, EINVAL, "built-in guest: %s", error.text);
    return 0;
}
