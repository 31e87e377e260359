#include "vmm/core/panic.h"

#include <string.h>

#define PVPANIC_PANICKED 1

static const char mark[8] = "WARMPNIC";

static void panic(struct vm *vm)
{
    struct vmm_error error;

    error_write(&error, -EIO, "the guest's kernel has panicked; its console says why");
    vm_exit(vm, VMM_EXIT_PANIC, &error);
}

/* A guest that has a crash kernel loaded has another event for that, which is not offered. */
static uint64_t read_events(void *opaque, uint64_t offset, unsigned size)
{
    (void)opaque, (void)size;
    return offset ? 0 : PVPANIC_PANICKED;
}

static void write_event(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    (void)size;
    if (!offset && value & PVPANIC_PANICKED)
        panic(opaque);
}

int panic_init(struct vm *vm, enum bus_space space, uint64_t base, uint64_t mark_gpa,
               struct vmm_error *err)
{
    vm->panic_mark_gpa = mark_gpa;
    return bus_add(&vm->bus, space, base, PANIC_DEVICE_BYTES,
                   &(struct bus_handler){read_events, write_event, vm}, err);
}

/* Whether some reboot= has `mode` at the start of an item. Too many matches only lose a message. */
static bool asks_for(const char *cmdline, char mode)
{
    for (const char *at = cmdline; (at = strstr(at, "reboot="));)
        for (at += strlen("reboot"); *at == '=' || *at == ','; at += strcspn(at, ", "))
            if (*++at == mode)
                return true;
    return false;
}

int panic_prepare(struct vm *vm, const char *cmdline, struct vmm_error *err)
{
    int ret = 0;

    /* On arm64 a soft reset is a warm one too. */
    if (strstr(cmdline, PANIC_OPTION) && !asks_for(cmdline, 'w') && !asks_for(cmdline, 's'))
        ret = memory_write(vm->memory, vm->panic_mark_gpa, mark, sizeof(mark));
    return ret ? error_code(err, ret, "cannot write to guest memory") : 0;
}

void vm_reset(struct vm *vm, bool warm)
{
    char found[sizeof(mark)];

    if (warm && !memory_read(vm->memory, vm->panic_mark_gpa, found, sizeof(found)) &&
        !memcmp(found, mark, sizeof(mark)))
        panic(vm);
    else
        vm_exit(vm, VMM_EXIT_RESET, NULL);
}
