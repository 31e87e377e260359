#include "vmm/base/codec.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/util.h"

struct codec codec_reader(const void *data, size_t length)
{
    return (struct codec){.data = (uint8_t *)data, .capacity = length, .reading = true};
}

struct codec codec_writer(void *buffer, size_t capacity)
{
    return (struct codec){.data = buffer, .capacity = capacity};
}

struct codec codec_growing_writer(void)
{
    return (struct codec){.growing = true};
}

bool codec_require(struct codec *codec, bool condition, const char *failure)
{
    if (!condition && !codec->failure)
        codec->failure = failure;
    return !codec->failure;
}

static bool make_room(struct codec *codec, size_t length)
{
    size_t capacity = max_u64(2 * codec->capacity, codec->position + length + 4096);
    uint8_t *data;

    if (range_within(codec->position, length, codec->capacity))
        return true;
    if (!codec->growing)
        return codec_require(codec, false, codec->reading ? "it is cut short" : "it is too long");
    data = realloc(codec->data, capacity);
    if (!data)
        return codec_require(codec, false, "out of memory");
    codec->data = data;
    codec->capacity = capacity;
    return true;
}

void codec_bytes(struct codec *codec, void *bytes, size_t length)
{
    if (!length)
        return;
    if (codec->failure || !make_room(codec, length)) {
        if (codec->reading)
            memset(bytes, 0, length);
        return;
    }
    if (codec->reading)
        memcpy(bytes, codec->data + codec->position, length);
    else
        memcpy(codec->data + codec->position, bytes, length);
    codec->position += length;
}

/* Both architectures are little-endian, so a field's bytes are its encoding. */
_Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN, "the codec needs a little-endian host");

void codec_u8(struct codec *codec, uint8_t *value)
{
    codec_bytes(codec, value, sizeof(*value));
}

void codec_u16(struct codec *codec, uint16_t *value)
{
    codec_bytes(codec, value, sizeof(*value));
}

void codec_u32(struct codec *codec, uint32_t *value)
{
    codec_bytes(codec, value, sizeof(*value));
}

void codec_u64(struct codec *codec, uint64_t *value)
{
    codec_bytes(codec, value, sizeof(*value));
}

void codec_bool(struct codec *codec, bool *value)
{
    uint8_t byte = !codec->reading && *value;

    codec_u8(codec, &byte);
    codec_require(codec, byte <= 1, "a flag is neither 0 nor 1");
    if (codec->reading)
        *value = byte == 1;
}

void codec_count(struct codec *codec, uint32_t *value, uint32_t max)
{
    codec_u32(codec, value);
    if (!codec_require(codec, *value <= max, "a number is out of range") && codec->reading)
        *value = 0;
}

void codec_string(struct codec *codec, char *text, size_t capacity)
{
    uint32_t length = codec->reading ? 0 : (uint32_t)strnlen(text, capacity);

    codec_count(codec, &length, (uint32_t)capacity - 1);
    codec_bytes(codec, text, length);
    if (codec->reading) {
        text[length] = '\0';
        codec_require(codec, strlen(text) == length, "a string holds a NUL");
    }
}

int codec_finish(struct codec *codec, const char *what, struct vmm_error *err)
{
    codec_require(codec, !codec->reading || codec->position == codec->capacity, "it is too long");
    if (codec->failure)
        return error_set(err, EBADMSG, "%s is invalid: %s", what, codec->failure);
    return 0;
}
