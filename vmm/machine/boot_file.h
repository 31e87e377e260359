/*
 * Brings a kernel or an initrd into view. A regular file is mapped, so that debug information costs
 * nothing, and must not be truncated until the boot call returns. Anything else is read.
 */
#pragma once

#include "vmm/core/arch.h"

/* `limit_bytes` bounds what is read or unpacked. `what` is "kernel" or "initrd". */
int boot_file_open(struct boot_file *file, const char *what, const char *path, uint64_t limit_bytes,
                   struct vmm_error *err);

/* Replaces gzipped contents with what they unpack to. */
int boot_file_gunzip(struct boot_file *file, uint64_t limit_bytes, struct vmm_error *err);

void boot_file_close(struct boot_file *file);
