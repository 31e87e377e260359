/* A snapshot's whole memory: its own file over those of its bases. Any thread, once set up. */
#pragma once

#include "vmm/snapshot/layer.h"

struct image {
    atomic_uint references;
    unsigned depth;
    struct layer *layers[SNAPSHOT_MAX_CHAIN]; /* the snapshot itself first, the full one last */
    char *memory_path;
    int memory_fd;
};

/* Pages that are all zeros, or lie one after another in one layer. */
struct extent {
    uint64_t first, count;
    struct layer *layer; /* that decides them; the last one if none names them */
    bool zero;
};

int image_open(const char *path, struct image **image, struct vmm_error *err);
struct image *image_get(struct image *image);
void image_put(struct image *image);

static inline struct layer *image_root(const struct image *image)
{
    return image->layers[image->depth - 1];
}

/* Says where the full snapshot's memory is, as `options` do. They must if it is kept apart. */
int image_set_memory(struct image *image, const struct vmm_restore *options, struct vmm_error *err);

/* The entries of `count` pages, never ENTRY_INHERITED. */
int image_entries(struct image *image, uint64_t first, uint64_t count, uint64_t *entries,
                  struct vmm_error *err);

/* The longest extent that starts at `first` and stays below `end`. */
int image_extent(struct image *image, uint64_t first, uint64_t end, struct extent *extent,
                 struct vmm_error *err);

/* Reads and checks pages. Zero pages are left unwritten, and their bits set in `zero`. */
int image_read(struct image *image, uint64_t first, uint64_t count, uint8_t *data, uint64_t *zero,
               struct vmm_error *err);

/* How a diff at `path` should name its base. Both paths are canonical. */
const char *image_base_reference(const char *path, const char *base);
