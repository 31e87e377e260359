/*
 * The metadata service of one network interface, which the guest sees as a host on its link. Frames
 * here have no virtio header. On the loop.
 */
#pragma once

#include <jansson.h>

#include "devices/spec.h"

#define METADATA_PEEK_BYTES  42   /* of a frame, to tell whom it is for */
#define METADATA_FRAME_BYTES 4096 /* the most of one that it looks at, or makes */

struct metadata;

/* `*document` may change between calls, or be NULL. Returns NULL if memory ran out. */
struct metadata *metadata_create(const struct metadata_spec *spec, json_t *const *document);
void metadata_destroy(struct metadata *service);

bool metadata_wants(const struct metadata *service, const uint8_t *frame, size_t length);
void metadata_take(struct metadata *service, const uint8_t *frame, size_t length);

/* Writes the next frame for the guest and returns its length, or 0. */
size_t metadata_next(struct metadata *service, uint8_t *frame);

/* When there will be another though the guest stays silent, or DEADLINE_NEVER. */
uint64_t metadata_deadline_ns(const struct metadata *service);
