/*
 * Saved state, as snapshots store it and migrations send it: a header and checksummed sections,
 * each with a four-letter type, an instance number and a version (docs/state-format.md). One thread
 * at a time.
 */
#pragma once

#include "vmm/base/codec.h"

#define STATE_FORMAT_VERSION 1
#define STATE_MAX_BYTES      (64u << 20)
#define STATE_MAX_SECTIONS   4096

struct state;

/* For writing. NULL if out of memory. */
struct state *state_new(void);

/* For reading. Checks the framing and every checksum, and keeps a copy of `data`. */
int state_parse(const void *data, size_t length, struct state **state, struct vmm_error *err);

void state_free(struct state *state);

bool state_reading(const struct state *state);
bool state_has(const struct state *state, const char type[4], uint32_t instance);

/*
 * Opens a section, to write it at `version` or to read any version up to that (codec->version says
 * which). Never NULL: a missing or newer section gives a failed codec, and state_end() says why.
 * One section is open at a time.
 */
struct codec *state_begin(struct state *state, const char type[4], uint32_t instance,
                          uint32_t version);
int state_end(struct state *state, struct vmm_error *err);

/* The encoded bytes of what has been written. They live as long as `state`. */
int state_encode(struct state *state, const void **data, size_t *length, struct vmm_error *err);

/* Refuses a section that nobody has read, since the guest may depend on it. */
int state_check_all_read(const struct state *state, struct vmm_error *err);
