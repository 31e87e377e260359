#include "vmm/snapshot/lazy.h"

#include <fcntl.h>
#include <stdlib.h>

#include "vmm/base/bitmap.h"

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
