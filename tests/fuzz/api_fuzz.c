/*
 * Each line of the input is a request to one monitor: METHOD PATH BODY. Every one gets an
 * answer.
 */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/scratch.h"
#include "vmm/api/routes.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void ask(struct monitor *monitor, char *line)
{
    const char *method = strsep(&line, " "), *path = strsep(&line, " "), *body = line ? line : "";
    struct request request = {.monitor = monitor};

    if (!path || scratch_escapes(body, strlen(body)))
        return;
    routes_dispatch(&request, method, path, body, strlen(body));
    if (request.status == 400 || request.status == 413)
        check_message(get_text(request.reply, "fault_message"));
    else if (request.status != (request.reply || request.text ? 200 : 204))
        abort();
    request_free(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size), *rest = text;
    struct monitor monitor;

    scratch_open(&monitor);
    monitor.closing = true; /* so that no request waits for the VM to end */
    while (rest)
        ask(&monitor, strsep(&rest, "\n"));
    scratch_close(&monitor);
    free(text);
    return 0;
}
