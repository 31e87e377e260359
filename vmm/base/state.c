#include "vmm/base/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "vmm/base/util.h"

#define MAGIC                "VMMSTATE"
#define MAGIC_BYTES          8
#define HEADER_BYTES         16
#define SECTION_HEADER_BYTES 16
#define CHECKSUM_BYTES       8

struct section {
    char type[4];
    uint32_t instance, version, length;
    size_t offset; /* of the payload */
    bool read;
};

struct state {
    struct codec bytes;       /* the whole encoding */
    struct section *sections; /* when reading, sorted by type and instance */
    uint32_t count;
    struct section open;
    struct codec payload;
    uint32_t newest_version; /* of the open section, that its reader knows */
};

static void code_header(struct codec *codec, char *magic, uint32_t *version, uint32_t *count)
{
    codec_bytes(codec, magic, MAGIC_BYTES);
    codec_u32(codec, version);
    codec_u32(codec, count);
}

static void code_section_header(struct codec *codec, struct section *section)
{
    codec_bytes(codec, section->type, sizeof(section->type));
    codec_u32(codec, &section->instance);
    codec_u32(codec, &section->version);
    codec_u32(codec, &section->length);
}

static uint64_t section_checksum(const struct state *state, const struct section *section)
{
    return XXH3_64bits(state->bytes.data + section->offset - SECTION_HEADER_BYTES,
                       SECTION_HEADER_BYTES + (size_t)section->length);
}

static int compare_sections(const void *left, const void *right)
{
    const struct section *a = left, *b = right;
    int order = memcmp(a->type, b->type, sizeof(a->type));

    return order ? order : (a->instance > b->instance) - (a->instance < b->instance);
}

static struct section *find(const struct state *state, const char type[4], uint32_t instance)
{
    struct section key = {.instance = instance};

    memcpy(key.type, type, sizeof(key.type));
    if (!state->sections)
        return NULL;
    return bsearch(&key, state->sections, state->count, sizeof(key), compare_sections);
}

struct state *state_new(void)
{
    struct state *state = calloc(1, sizeof(*state));
    uint8_t header[HEADER_BYTES] = {0};

    if (state) {
        state->bytes = codec_growing_writer();
        state->payload = codec_growing_writer();
        codec_bytes(&state->bytes, header, sizeof(header));
    }
    return state;
}

static int parse_sections(struct state *state, struct vmm_error *err)
{
    struct codec *bytes = &state->bytes;

    for (uint32_t i = 0; i < state->count; i++) {
        struct section *section = &state->sections[i];
        uint64_t checksum;

        code_section_header(bytes, section);
        section->offset = bytes->position;
        if (bytes->failure ||
            !range_within(section->offset, (uint64_t)section->length + CHECKSUM_BYTES,
                          bytes->capacity))
            return error_set(err, EBADMSG, "the saved state is truncated");
        bytes->position += section->length;
        codec_u64(bytes, &checksum);
        if (checksum != section_checksum(state, section))
            return error_set(err, EBADMSG, "the saved state is damaged: bad checksum in section %u",
                             i);
    }
    qsort(state->sections, state->count, sizeof(struct section), compare_sections);
    for (uint32_t i = 1; i < state->count; i++)
        codec_require(bytes, compare_sections(&state->sections[i - 1], &state->sections[i]) != 0,
                      "a section appears twice");
    return codec_finish(bytes, "the saved state", err);
}

int state_parse(const void *data, size_t length, struct state **out, struct vmm_error *err)
{
    struct codec header = codec_reader(data, length);
    char magic[MAGIC_BYTES];
    uint32_t version, count;
    struct state *state;
    int ret;

    *out = NULL;
    code_header(&header, magic, &version, &count);
    if (header.failure || memcmp(magic, MAGIC, MAGIC_BYTES) != 0)
        return error_set(err, EBADMSG, "this is not vmm's saved state");
    if (version != STATE_FORMAT_VERSION)
        return error_set(err, ENOTSUP,
                         "the saved state has format version %u, and this vmm reads "
                         "%u; use a newer vmm",
                         version, STATE_FORMAT_VERSION);
    if (length > STATE_MAX_BYTES || count > STATE_MAX_SECTIONS)
        return error_set(err, EBADMSG, "the saved state exceeds %u MiB or %u sections",
                         STATE_MAX_BYTES >> 20, STATE_MAX_SECTIONS);

    state = calloc(1, sizeof(*state));
    if (!state)
        return error_no_memory(err);
    state->bytes = header;
    state->bytes.data = malloc(length);
    state->sections = calloc(count + 1, sizeof(*state->sections));
    state->count = count;
    if (state->bytes.data && state->sections) {
        memcpy(state->bytes.data, data, length);
        ret = parse_sections(state, err);
    } else {
        ret = error_no_memory(err);
    }
    if (ret)
        state_free(state);
    else
        *out = state;
    return ret;
}

void state_free(struct state *state)
{
    if (!state)
        return;
    if (state->payload.growing)
        free(state->payload.data);
    free(state->bytes.data);
    free(state->sections);
    free(state);
}

bool state_reading(const struct state *state)
{
    return state->bytes.reading;
}

bool state_has(const struct state *state, const char type[4], uint32_t instance)
{
    return find(state, type, instance) != NULL;
}

struct codec *state_begin(struct state *state, const char type[4], uint32_t instance,
                          uint32_t version)
{
    struct section *section = find(state, type, instance);

    state->open = (struct section){.instance = instance, .version = version};
    memcpy(state->open.type, type, sizeof(state->open.type));
    state->newest_version = version;
    if (!state_reading(state)) {
        state->payload.position = 0;
    } else if (section) {
        section->read = true;
        state->open = *section;
        state->payload = codec_reader(state->bytes.data + section->offset, section->length);
        codec_require(&state->payload, section->version <= version, "it is too new");
    } else {
        state->payload = codec_reader(NULL, 0);
        codec_require(&state->payload, false, "it is missing");
    }
    state->payload.version = state->open.version;
    return &state->payload;
}

int state_end(struct state *state, struct vmm_error *err)
{
    struct section *section = &state->open;
    uint64_t checksum;
    char what[64];
    int ret;

    snprintf(what, sizeof(what), "state section %.4s/%u", section->type, section->instance);
    if (section->version > state->newest_version)
        return error_set(err, ENOTSUP,
                         "%s has version %u, and this vmm reads up to %u; use a "
                         "newer vmm",
                         what, section->version, state->newest_version);
    ret = codec_finish(&state->payload, what, err);
    if (ret || state_reading(state))
        return ret;

    section->length = (uint32_t)state->payload.position;
    code_section_header(&state->bytes, section);
    section->offset = state->bytes.position;
    codec_bytes(&state->bytes, state->payload.data, state->payload.position);
    if (state->bytes.failure)
        return error_no_memory(err);
    checksum = section_checksum(state, section);
    codec_u64(&state->bytes, &checksum);
    state->count++;
    return 0;
}

int state_encode(struct state *state, const void **data, size_t *length, struct vmm_error *err)
{
    struct codec header = codec_writer(state->bytes.data, HEADER_BYTES);
    uint32_t version = STATE_FORMAT_VERSION;
    char magic[] = MAGIC;

    if (state->bytes.failure)
        return error_no_memory(err);
    if (state->bytes.position > STATE_MAX_BYTES || state->count > STATE_MAX_SECTIONS)
        return error_set(err, E2BIG, "the VM's state exceeds %u MiB or %u sections",
                         STATE_MAX_BYTES >> 20, STATE_MAX_SECTIONS);
    code_header(&header, magic, &version, &state->count);
    *data = state->bytes.data;
    *length = state->bytes.position;
    return 0;
}

int state_check_all_read(const struct state *state, struct vmm_error *err)
{
    for (uint32_t i = 0; i < state->count; i++) {
        const struct section *section = &state->sections[i];

        if (!section->read)
            return error_set(err, ENOTSUP, "state section %.4s/%u is unknown; use a newer vmm",
                             section->type, section->instance);
    }
    return 0;
}
