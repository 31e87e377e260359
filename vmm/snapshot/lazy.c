#include "vmm/snapshot/lazy.h"

#include <fcntl.h>
#include <stdlib.h>

#include "vmm/base/bitmap.h"

/* A guest that has waited this often is better served by guessing than by an exact record. */
#define MAX_EXACT_FAULTS 32768

/* Fetching a fault's neighbours would hide which of them the guest needs. */
static enum page_hint give_hint(struct page_source *source, uint64_t first, uint64_t count)
{
    struct lazy_source *lazy = CONTAINER_OF(source, struct lazy_source, source);
    const uint64_t *known = lazy->known;

    if (known && bitmap_find(known, first, first + count, false) == first + count)
        return HINT_WHOLE;
    return lazy->allowance > 0 && lazy->faults < MAX_EXACT_FAULTS ? HINT_SPARSE : HINT_NONE;
}

static int fetch_pages(struct page_source *source, struct page_fetch *fetch, struct vmm_error *err)
{
    struct lazy_source *lazy = CONTAINER_OF(source, struct lazy_source, source);

    if (fetch->demand && lazy->allowance > 0) {
        lazy->allowance -= (int64_t)fetch->count;
        bitmap_set(lazy->heat->hot, fetch->first, fetch->count);
        lazy->faults++;
    }
    return image_read(lazy->image, fetch->first, fetch->count, fetch->data, fetch->zero, err);
}

static bool is_hole(struct page_source *source, uint64_t first, uint64_t count)
{
    struct image *image = CONTAINER_OF(source, struct lazy_source, source)->image;
    struct extent extent;

    for (uint64_t end = first + count; first < end; first += extent.count)
        if (image_extent(image, first, end, &extent, NULL) || !extent.zero)
            return false;
    return true;
}

void lazy_put(struct lazy_source *lazy)
{
    if (!lazy || --lazy->users)
        return;
    image_put(lazy->image);
    free(lazy->known);
    free(lazy);
}

static void release(struct page_source *source)
{
    struct lazy_source *lazy = CONTAINER_OF(source, struct lazy_source, source);

    lazy->released = true;
    lazy_put(lazy);
}

int lazy_attach(struct guest_memory *memory, struct image *image, uint64_t record_pages,
                struct lazy_source **out, struct vmm_error *err)
{
    struct lazy_source *lazy = *out = malloc(sizeof(*lazy));
    int ret;

    if (!lazy)
        return error_no_memory(err);
    *lazy = (struct lazy_source){
        {.fetch = fetch_pages, .release = release, .hint = give_hint, .is_hole = is_hole},
        image_get(image),
        &memory->heat,
        .users = 2};
    lazy->allowance = (int64_t)record_pages;
    /* The pager decides how far to read ahead. */
    for (unsigned i = 0; i < image->depth; i++)
        if (image->layers[i]->memory_fd >= 0)
            posix_fadvise(image->layers[i]->memory_fd, 0, 0, POSIX_FADV_RANDOM);
    ret = pager_attach(memory->pager, &lazy->source, NULL, err);
    if (ret)
        release(&lazy->source);
    return ret;
}
