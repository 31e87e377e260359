/* The bare-metal guest that is built into the library. Any thread may call these. */
#pragma once

#include <stddef.h>

struct vmm_error;

/* An ELF image for this architecture, in static storage. */
const void *builtin_image(size_t *size_bytes);

/*
 * Returns -EINVAL, and lists the valid names, unless the guest would accept
 * `NAME[,key=value...]`.
 */
int builtin_check(const char *spec, struct vmm_error *err);
