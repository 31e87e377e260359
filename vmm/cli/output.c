#include "vmm/cli/output.h"

#include "vmm/api/routes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct size_text size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    struct size_text result;
    size_t unit = 0;

    for (; value >= 1024; unit++)
        value /= 1024;

    bool whole = value >= 100 || value == (double)(unsigned)value;

    snprintf(result.text, sizeof(result.text), "%.*f %s", !whole, value, units[unit]);
    return result;
}

struct size_text size_in(const json_t *object, const char *key)
{
    if (!json_is_integer(json_object_get(object, key)))
        return (struct size_text){"-"};
    return size_text(get_number(object, key));
}

const char *text_in(const json_t *object, const char *key)
{
    const char *text = get_text(object, key);

    return text ? text : "-";
}

int name_width(const json_t *vms)
{
    int width = (int)strlen("NAME");

    for (size_t i = 0; i < json_array_size(vms); i++) {
        int length = (int)strlen(text_in(json_array_get(vms, i), "name"));

        width = length > width ? length : width;
    }
    return width;
}

bool is_screen(void)
{
    const char *kind = getenv("TERM");

    return isatty(STDOUT_FILENO) && !(kind && !strcmp(kind, "dumb"));
}

void print_json(const json_t *value)
{
    json_dumpf(value, stdout, JSON_FORMAT | JSON_INDENT(isatty(STDOUT_FILENO) ? 2 : 0));
    putchar('\n');
}

void print_devices(const json_t *devices)
{
    for (size_t i = 0; i < json_array_size(devices); i++) {
        const json_t *device = json_array_get(devices, i);

        printf("%-13s%s", text_in(device, "kind"), text_in(device, "id"));
        if (get_text(device, "path"))
            printf(": %s", get_text(device, "path"));
        if (get_text(device, "mac"))
            printf(", %s", get_text(device, "mac"));
        if (get_number(device, "capacity_bytes"))
            printf(", %s", size_in(device, "capacity_bytes").text);
        if (get_bool(device, "read_only"))
            printf(", read-only");
        if (get_text(device, "overlay"))
            printf(", under %s", get_text(device, "overlay"));
        if (get_bool(device, "cow"))
            printf(", copy-on-write");
        if (get_bool(device, "included"))
            printf(", with its contents");
        if (get_number(device, "operations"))
            printf(", %s read, %s written", size_in(device, "read_bytes").text,
                   size_in(device, "written_bytes").text);
        putchar('\n');
    }
}

json_t *failure_report(const char *message)
{
    return json_pack("{ss so}", "status", "failed", "error", printable_json(message));
}
