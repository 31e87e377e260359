/* Stores, as the command reaches them: through the program vmm-store. */
#pragma once

#include "vmm/cli/spawn.h"

#include <jansson.h>

struct store_options {
    const char *location, *key_file;
    uint64_t lease_ms; /* 0 for the default */
    bool no_prefetch, json;
};

/* Whether it is of a store. A file whose name begins alike can be written with ./ in front. */
bool is_store(const char *location);

/* Starts it for "save", "restore" or "home", with `link` as its side. It ends when that does. */
int store_start(const struct store_options *options, const char *verb, int link,
                struct helper *helper, struct vmm_error *err);

/* The same with a new socket, whose other end it returns. */
int store_connect(const struct store_options *options, const char *verb, struct vmm_error *err);

/* Has the VM saved, with PUT /store and its `body`, which it takes. `*report` is the job's. */
int store_save(const char *vm, const struct store_options *options, json_t *body, json_t **report,
               struct vmm_error *err);
