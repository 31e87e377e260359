/* Public structs that begin with their size, as callers of any version pass them. */
#pragma once

#include "vmm/base/error.h"

/*
 * Copies a caller's struct into one of this version's size. Missing fields become zero, and unknown
 * ones must be. NULL gives all defaults.
 */
#define abi_import(ours, theirs, err) abi_import_sized(ours, sizeof(*(ours)), theirs, err)
int abi_import_sized(void *ours, size_t size, const void *theirs, struct vmm_error *err);

/* Fills a caller's struct, as far as its own size goes. */
#define abi_export(theirs, ours, err) abi_export_sized(theirs, ours, sizeof(*(ours)), err)
int abi_export_sized(void *theirs, const void *ours, size_t size, struct vmm_error *err);
