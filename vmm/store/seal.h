/* Digests, compression and encryption, as docs/store.md describes them. Any thread. */
#pragma once

#include "vmm/base/key.h"
#include "vmm/store/bucket.h"

#define DIGEST_BYTES  32
#define STORE_VERSION 1

struct cipher {
    bool on;
    uint8_t key[KEY_BYTES];
};

/* `key_file` may be NULL. */
int cipher_open(struct cipher *cipher, const char *key_file, struct vmm_error *err);

void digest_of(const void *data, size_t length, uint8_t digest[DIGEST_BYTES]);

/* Returns `text`, which has room for 2 * length + 1. */
char *hex_of(const void *data, size_t length, char *text);

/* Returns the number of bytes, or 0 if it is not hexadecimal or too long. */
size_t hex_read(const char *text, void *data, size_t capacity);

/* The most that frame_pack() makes of so much. */
size_t frame_bound(size_t length);

/* Returns the length in `out`, or 0 if memory has run out. */
size_t frame_pack(const struct cipher *cipher, const void *data, size_t length, uint8_t *out);

/* Whether it has given exactly `length` bytes. It may change `in`. */
bool frame_unpack(const struct cipher *cipher, struct bytes in, void *data, size_t length);

/* An object that vouches for itself and its name. */
int envelope_close(const struct cipher *cipher, const char *name, struct bytes contents,
                   struct bytes *out, struct vmm_error *err);

/* -EBADMSG if it is damaged, or has more than `most_bytes`. It may change `in`. */
int envelope_open(const struct cipher *cipher, const char *name, struct bytes in, size_t most_bytes,
                  struct bytes *contents, struct vmm_error *err);
