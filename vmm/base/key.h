/* Key files: 256 random bits as one line of hexadecimal. Control threads only. */
#pragma once

#include "vmm/base/error.h"

#define KEY_BYTES 32

int key_generate(const char *path, struct vmm_error *err);

/* Allows a byte-order mark and white space around the digits, which editors and copying add. */
int key_read(const char *path, uint8_t key[KEY_BYTES], struct vmm_error *err);
