/* Plays a fuzzer's input as the actions of a guest's driver, and of the host, on one device. */
#pragma once

#include "tests/unit/mock.h"

struct script {
    const uint8_t *data;
    size_t size;
};

/* The next few bytes as a number; zeros once the input has run out. */
uint64_t script_take(struct script *script, size_t bytes);

/*
 * Performs one action that suits the device, such as a nearly valid request. The other actions are
 * common: any chain, register or ring entry, a reset, and a save and load, perhaps damaged.
 */
typedef void (*play_fn)(struct mock *mock, struct script *script);

/* Aborts if the device keeps hold of guest memory. `finish` may be NULL. */
void mock_play(enum vmm_device_kind kind, play_fn act, void (*finish)(struct mock *mock),
               const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
