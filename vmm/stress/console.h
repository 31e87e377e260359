/* Drives the built-in guest through its console. One control thread uses it. */
#pragma once

#include "vmm/machine/machine.h"

#define GUEST_LINE_BYTES 256

struct guest_console {
    int fd;                    /* our end */
    struct vmm_console device; /* the machine's end, for its configuration */
    char line[GUEST_LINE_BYTES];
};

/* Close it even if this fails. */
int guest_console_open(struct guest_console *console, struct vmm_error *err);
void guest_console_close(struct guest_console *console);

/*
 * Sends `command`, unless it is NUL, and reads up to the line whose first word is `answer`. Fails,
 * with the reason, if the guest reports an error or the machine exits.
 */
int guest_console_ask(struct guest_console *console, struct machine *machine, char command,
                      const char *answer, struct vmm_error *err);

/* The number after ` key=` in that line. */
uint64_t guest_console_value(const struct guest_console *console, const char *key);
