/*
 * Parts of a remote store's objects, in files that all of a user's VMs on this host share. Nothing
 * in it is trusted, and no failure of it matters. Any thread, once it is open.
 */
#pragma once

#include "vmm/store/bucket.h"

/* From $XDG_CACHE_HOME and $VMM_STORE_CACHE_SIZE. */
int cache_open(struct vmm_error *err);

/* Whether the range has probably been written. */
bool cache_has(const char *name, uint64_t offset, uint64_t length);

bool cache_read(const char *name, uint64_t offset, struct bytes into);
void cache_write(const char *name, uint64_t offset, struct bytes bytes);
