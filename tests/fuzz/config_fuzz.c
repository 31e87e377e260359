/* A config file is refused in one line, or else what the monitor reports of it is a config file. */
#include <stdlib.h>

#include "tests/fuzz/scratch.h"
#include "vmm/api/launch.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *text = (const char *)data;
    struct monitor monitor;
    struct vmm_error err;

    if (scratch_escapes(text, size))
        return -1;
    scratch_open(&monitor);
    if (!settings_load_text(&monitor, text, size, "the file", &err)) {
        json_t *report = settings_report(&monitor);

        if (schema_check(report, config_fields, &err) || !launch_boot(&monitor, &err))
            abort();
        json_decref(report);
    }
    check_message(err.message);
    scratch_close(&monitor);
    return 0;
}
