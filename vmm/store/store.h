/* A store: a bucket whose objects are in envelopes. Any thread. */
#pragma once

#include "vmm/store/manifest.h"

#define MAX_LEASE_MS    3600000
#define MAX_SMALL_BYTES 65536 /* of a head or a pin */

struct store {
    struct bucket *bucket;
    struct cipher cipher;
    char name[VMM_MAX_NAME + 1]; /* of the snapshot that a place names */
    uint64_t lease_ms;
    bool prefetch;
};

/* `is_place` says that the location ends in a snapshot's name. */
int store_open(struct store *store, const char *location, bool is_place, const char *key_file,
               struct vmm_error *err);
bool store_is_remote(const struct store *store);

/* Checks that it is a store, and that the key is its own. With `create`, makes one if need be. */
int store_check(struct store *store, bool create, struct vmm_error *err);

/* Fails unless it honours conditional writes. */
int store_check_conditions(struct store *store, struct vmm_error *err);

/* Each returns `name`. */
const char *object_name(const char *folder, const struct id *id, char name[OBJECT_NAME_BYTES]);
const char *head_name(const char *snapshot, char name[OBJECT_NAME_BYTES]);

/* From what object_name() has made. */
bool object_id(const char *name, struct id *id);

struct id id_new(void);

/* As the bucket's calls. A damaged answer is asked for again. Free `contents` in any case. */
int store_get(struct store *store, const char *name, size_t most_bytes, struct bytes *contents,
              struct tag *tag, struct vmm_error *err);
int store_put(struct store *store, const char *name, struct bytes contents,
              const struct tag *expected, uint64_t *sent_bytes, struct vmm_error *err);

/* Sorted by name. It asks twice and gives all that either has, since nothing vouches for a listing.
 */
int store_list(struct store *store, const char *folder, struct listing *listing,
               struct vmm_error *err);
const struct listed *listing_find(const struct listing *listing, const char *name);

int store_get_manifest(struct store *store, const struct id *id, struct manifest *manifest,
                       struct vmm_error *err);

/* Calls `run` for each number below `count`, on several threads, until one fails. */
int run_each(size_t count, int (*run)(void *opaque, size_t number, struct vmm_error *err),
             void *opaque, struct vmm_error *err);
