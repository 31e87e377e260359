/* Checks what a caller asks for, and makes a private copy of its configuration. */
#pragma once

#include "vmm/machine/machine.h"

/* `from` has this version's size. Call config_free() whether or not it succeeds. */
int config_copy(struct vmm_config *to, const struct vmm_config *from, struct vmm_error *err);
void config_free(struct vmm_config *config);

/* Refuses a shape that no host could run. */
int config_check_shape(const struct machine_shape *shape, struct vmm_error *err);
