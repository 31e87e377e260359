/* A machine with the built-in guest, driven through its console. One control thread uses it. */
#pragma once

#include "vmm/machine/control.h"

#define GUEST_LINE_BYTES 256

struct stress_guest {
    const struct vmm_stress *options;
    struct machine *machine;
    uint64_t start_offset; /* of the measured range, in the pager's */
    int console_fd;
    char line[GUEST_LINE_BYTES]; /* the latest answer */
};

/* Makes the empty machine. Destroy the guest even if this fails. */
int stress_guest_create(struct stress_guest *guest, const struct vmm_stress *options,
                        struct vmm_error *err);
void stress_guest_destroy(struct stress_guest *guest);

/* Boots the memory workload, which then holds. Without `fill`, the host must supply its data. */
int stress_guest_boot(struct stress_guest *guest, bool fill, struct vmm_error *err);

/* Sends a command that has no answer. */
int stress_guest_tell(struct stress_guest *guest, char command, struct vmm_error *err);

/*
 * Sends `command` and reads up to the line whose first word is `answer`. Fails, with the reason,
 * if the guest reports an error or the machine exits.
 */
int stress_guest_ask(struct stress_guest *guest, char command, const char *answer,
                     struct vmm_error *err);

/* The number after ` key=` in that line. */
uint64_t stress_guest_value(const struct stress_guest *guest, const char *key);

/* Lets time pass. Fails, with the reason, if the machine exits. */
int stress_guest_wait(struct stress_guest *guest, uint64_t duration_ms, struct vmm_error *err);

/* Has the guest check every byte, and fills in that and the rest that all experiments share. */
int stress_guest_finish(struct stress_guest *guest, struct vmm_stress_result *result,
                        struct vmm_error *err);

/* The guest-physical address of an offset in the pager's range. */
uint64_t stress_gpa_of(const struct memory_region *regions, uint64_t offset);
