/* A kernel or an initrd, in memory. Control threads only. */
#pragma once

#include "vmm/core/arch.h"

/*
 * Maps the file, or reads one such as a pipe up to the limit. With `unpack` it may be gzipped.
 * `what` names it in errors. Call boot_file_close() even if this fails.
 */
int boot_file_open(struct boot_file *file, const char *what, const char *path, bool unpack,
                   uint64_t limit_bytes, struct vmm_error *err);

void boot_file_close(struct boot_file *file);
