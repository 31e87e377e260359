/* Container images as a VM's root. guest/image/ converts them; this finds them in the cache. */
#pragma once

#include "vmm/cli/host.h"

#define IMAGE_DISKS 2 /* its root and its writable layer, which come before all others */
#define KEY_BYTES   33

struct image_options {
    const char *reference, *entrypoint;
    uint64_t space_bytes;
    bool pull, no_template;
    char root[PATH_MAX], scratch[PATH_MAX];
    char folder[PATH_MAX]; /* of this image, in the cache */
};

/* Finds its disks, and makes those that the cache lacks. */
int image_fetch(struct image_options *image, struct vmm_error *err);

/* That, and gives the VM its guest and its disks. */
int image_prepare(struct image_options *image, struct host_options *host, struct vmm_error *err);

/* The entrypoint and then `given` or, if that is NULL, the image's own command. NULL on failure. */
char **image_words(const struct image_options *image, char **given, struct vmm_error *err);

/* Runs the converter with a verb and up to four words, which end with NULL. */
int image_tool(const char *const *words, struct vmm_error *err);

/* The reference as the cache knows it: a path in it is absolute. */
int image_name(const char *reference, char name[PATH_MAX], struct vmm_error *err);

/* A key for whatever is added to it. */
struct cache_key {
    uint64_t low, high;
};

void key_add(struct cache_key *key, const void *data, size_t length);
void key_add_text(struct cache_key *key, const char *text);

/* Adds what changes whenever the file does. Returns false if there is no such file. */
bool key_add_file(struct cache_key *key, const char *path);

const char *key_text(const struct cache_key *key, char text[KEY_BYTES]);

/* A finished file of the cache has its size as its time, which any later write upsets. */
bool cache_is_sound(const char *path);
int cache_seal(const char *path);
