#include "arch/shortfall.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool append(char *list, size_t capacity, const char *name)
{
    size_t length = strlen(list);

    if (length + strlen(", ") + strlen(name) >= capacity)
        return false;
    snprintf(list + length, capacity - length, "%s%s", length ? ", " : "", name);
    return true;
}

static void log_overflow(struct shortfall *shortfall)
{
    log_error(shortfall->log, "this host's CPU also lacks: %s", shortfall->overflow);
    shortfall->overflow[0] = '\0';
}

void shortfall_add(struct shortfall *shortfall, const char *format, ...)
{
    char name[128];
    va_list args;

    va_start(args, format);
    vsnprintf(name, sizeof(name), format, args);
    va_end(args);
    if (!shortfall->unlisted && append(shortfall->listed, sizeof(shortfall->listed), name))
        return;
    shortfall->unlisted++;
    while (!append(shortfall->overflow, sizeof(shortfall->overflow), name))
        log_overflow(shortfall);
}

int shortfall_refuse(struct shortfall *shortfall, const char *lead, const char *remedy,
                     struct vmm_error *err)
{
    if (!shortfall->listed[0])
        return 0;
    if (!shortfall->unlisted)
        return error_set(err, ENOTSUP, "%s: %s; %s", lead, shortfall->listed, remedy);
    log_overflow(shortfall);
    return error_set(err, ENOTSUP, "%s: %s and %u more in its log; %s", lead, shortfall->listed,
                     shortfall->unlisted, remedy);
}

int shortfall_refuse_vm(struct shortfall *shortfall, struct vmm_error *err)
{
    return shortfall_refuse(shortfall, "the VM uses CPU features that this host lacks",
                            "boot VMs with a CPU baseline of both hosts", err);
}
