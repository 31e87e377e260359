#pragma once

#include <stdlib.h>

#include "vmm/base/state.h"

/* Turns a state that has been written into one that can be read. For fuzzers too. */
static inline struct state *reopen(struct state *written)
{
    struct state *state;
    const void *data;
    size_t length;

    if (state_encode(written, &data, &length, NULL) || state_parse(data, length, &state, NULL))
        abort();
    state_free(written);
    return state;
}
