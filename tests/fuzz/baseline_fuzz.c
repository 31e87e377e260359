/* A CPU baseline is refused in one line, or else has all of itself in common with itself. */
#include <stdlib.h>

#include "tests/fuzz/scratch.h"
#include "vmm/machine/baseline.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct cpu_baseline *baseline = NULL;
    struct vmm_error err;

    if (baseline_parse((const char *)data, size, &baseline, &err))
        check_message(err.message);
    else if (!baseline || baseline_parse((const char *)data, size, &baseline, &err))
        abort();
    free(baseline);
    return 0;
}
