/*
 * Little-endian fields in a buffer. One function describes a record for both directions:
 * codec_u32(codec, &x) writes x or reads it. A failure sticks, later reads give zeros, and
 * codec_finish() reports it. One thread at a time.
 */
#pragma once

#include "vmm/base/error.h"

struct codec {
    uint8_t *data;
    size_t position; /* when writing, the length so far */
    size_t capacity;
    bool reading;
    bool growing;
    uint32_t version;    /* of the state section that this codec covers */
    const char *failure; /* constant text */
};

struct codec codec_reader(const void *data, size_t length);
struct codec codec_writer(void *buffer, size_t capacity);

/* Writes to the heap; free() its `data`. */
struct codec codec_growing_writer(void);

void codec_u8(struct codec *codec, uint8_t *value);
void codec_u16(struct codec *codec, uint16_t *value);
void codec_u32(struct codec *codec, uint32_t *value);
void codec_u64(struct codec *codec, uint64_t *value);
void codec_bool(struct codec *codec, bool *value);
void codec_bytes(struct codec *codec, void *bytes, size_t length);

/* A u32 that is at most `max`; after a failure it is 0. */
void codec_count(struct codec *codec, uint32_t *value, uint32_t max);

/* A u32 length and the bytes of a string that fits `capacity` with its NUL. */
void codec_string(struct codec *codec, char *text, size_t capacity);

/* Fails the codec with constant text unless `condition` holds. Returns whether all is well. */
bool codec_require(struct codec *codec, bool condition, const char *failure);

/* Reports a failure, or bytes left unread, as "WHAT is invalid: ...". */
int codec_finish(struct codec *codec, const char *what, struct vmm_error *err);
