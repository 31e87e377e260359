/* A store's manifest is refused in one line, or else is written and read back as it was. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/scratch.h"
#include "vmm/base/bitmap.h"
#include "vmm/store/manifest.h"

#define MAX_PAGES (1 << 20) /* beyond that it is only slow */

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void compare(const struct manifest *one, const struct manifest *other)
{
    uint64_t end = one->outline.all_pages;

    if (memcmp(one->present, other->present, bitmap_words(end) * sizeof(uint64_t)) != 0)
        abort();
    for (uint64_t page = 0; (page = bitmap_find(one->present, page, end, true)) < end; page++) {
        const struct frame *ours = &one->frames[one->slots[page] / FRAME_PAGES];
        const struct frame *theirs = &other->frames[other->slots[page] / FRAME_PAGES];

        if (one->slots[page] % FRAME_PAGES != other->slots[page] % FRAME_PAGES ||
            !id_is_same(&ours->pack, &theirs->pack) || ours->offset != theirs->offset)
            abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct manifest manifest = {0}, again = {0};
    struct bytes written = {0};
    struct vmm_error err;

    if (manifest_read((struct bytes){(uint8_t *)data, size}, &manifest, &err)) {
        check_message(err.message);
    } else if (manifest.outline.all_pages <= MAX_PAGES) {
        if (manifest_write(&manifest, &written, &err) || manifest_read(written, &again, &err))
            abort();
        compare(&manifest, &again);
    }
    manifest_free(&manifest);
    manifest_free(&again);
    free(written.data);
    return 0;
}
