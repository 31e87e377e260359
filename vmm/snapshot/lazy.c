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
        bitmap_set(lazy->needed, fetch->first, fetch->count);
        lazy->faults++;
    }
    return image_read(lazy->image, fetch->first, fetch->count, fetch->data, fetch->zero, err);
}

static void release(struct page_source *source)
{
    struct lazy_source *lazy = CONTAINER_OF(source, struct lazy_source, source);

    image_put(lazy->image);
    free(lazy->needed);
    free(lazy->known);
    free(lazy);
}

int lazy_attach(struct pager *pager, struct image *image, uint64_t record_pages,
                struct lazy_source **out, struct vmm_error *err)
{
    struct lazy_source *lazy = calloc(1, sizeof(*lazy));
    int ret;

    if (!lazy)
        return error_no_memory(err);
    lazy->source.fetch = fetch_pages;
    lazy->source.hint = give_hint;
    lazy->source.release = release;
    lazy->image = image_get(image);
    lazy->needed = bitmap_new(pager_layout(pager)->pages);
    lazy->allowance = (int64_t)record_pages;
    /* The pager decides how far to read ahead. */
    for (unsigned i = 0; i < image->depth; i++)
        if (image->layers[i]->memory_fd >= 0)
            posix_fadvise(image->layers[i]->memory_fd, 0, 0, POSIX_FADV_RANDOM);
    ret = lazy->needed ? pager_attach(pager, &lazy->source, NULL, err) : error_no_memory(err);
    if (ret)
        release(&lazy->source);
    else
        *out = lazy;
    return ret;
}
