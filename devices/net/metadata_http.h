/* What the metadata service answers to a request, as Firecracker's MMDS does. */
#pragma once

#include <jansson.h>

#include "devices/spec.h"

#define METADATA_REQUEST_BYTES 2500
#define METADATA_TOKENS        1024

struct metadata_token {
    char text[33];
    uint64_t expiry_ns;
};

struct metadata_site {
    const struct metadata_spec *spec;
    json_t *const *document;
    struct metadata_token *tokens; /* from the first that is asked for; free() it */
};

struct metadata_reply {
    char *text; /* for free() */
    size_t length;
    bool last; /* on its connection */
};

/*
 * Answers the request at the start of `input`, and returns how many bytes that had. Returns 0 while
 * it is incomplete, and -1 if memory ran out.
 */
ssize_t metadata_answer(struct metadata_site *site, const char *input, size_t length,
                        struct metadata_reply *reply);
