#include "vmm/snapshot/bulk.h"

#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/ring.h"

#define SLOTS      128
#define SLOT_BYTES (64 * KIB)

/* Waiting for this many reads at a time lets their successors go to the disk together. */
#define BATCH (SLOTS / 4)

struct bulk {
    struct pager *pager;
    const struct pager_layout *layout;
    struct image *image;
    struct page_stage stage;

    bool has_ring;
    struct io_uring ring;
    uint8_t *buffers;
    struct extent reads[SLOTS];
    unsigned free_slots[SLOTS], free_count;
};

static bool open_ring(struct bulk *bulk)
{
    bulk->buffers = malloc(SLOTS * SLOT_BYTES);
    return bulk->buffers && ring_open(&bulk->ring, SLOTS, &(uint8_t){IORING_OP_READ}, 1);
}

/* Reads straight into the stage, which can then be installed as a huge page. */
static int install_now(struct bulk *bulk, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = image_read(bulk->image, first, count, bulk->stage.data, bulk->stage.zero, err);

    return ret ? ret : pager_install(bulk->pager, &bulk->stage, first, count, err);
}

static int install_read(struct bulk *bulk, unsigned slot, int result, struct vmm_error *err)
{
    const struct extent *extent = &bulk->reads[slot];
    size_t length = extent->count * bulk->layout->page_bytes;
    int ret;

    /* Reading again finishes a short read, or explains a failed one. */
    if (result < 0 || (size_t)result != length)
        return install_now(bulk, extent->first, extent->count, err);
    memcpy(bulk->stage.data, bulk->buffers + slot * SLOT_BYTES, length);
    ret = layer_check(extent->layer, extent->first, extent->count, bulk->stage.data, err);
    return ret ? ret : pager_install(bulk->pager, &bulk->stage, extent->first, extent->count, err);
}

/* Submits what is queued, and waits until `wanted` slots are free. After a failure, only waits. */
static int reap(struct bulk *bulk, unsigned wanted, int ret, struct vmm_error *err)
{
    while (bulk->free_count < wanted) {
        struct io_uring_cqe *done;
        int entered = io_uring_submit_and_wait(&bulk->ring, wanted - bulk->free_count);

        if (entered < 0 && entered != -EINTR)
            return ret ? ret : error_code(err, entered, "cannot read with io_uring");
        while (io_uring_peek_cqe(&bulk->ring, &done) == 0) {
            unsigned slot = (unsigned)done->user_data;

            ret = ret ? ret : install_read(bulk, slot, done->res, err);
            io_uring_cqe_seen(&bulk->ring, done);
            bulk->free_slots[bulk->free_count++] = slot;
        }
    }
    return ret;
}

static int queue_read(struct bulk *bulk, const struct extent *extent, struct vmm_error *err)
{
    size_t page_bytes = bulk->layout->page_bytes;
    int ret = bulk->free_count ? 0 : reap(bulk, BATCH, 0, err);
    struct io_uring_sqe *request;
    unsigned slot;

    if (ret)
        return ret;
    slot = bulk->free_slots[--bulk->free_count];
    bulk->reads[slot] = *extent;
    request = io_uring_get_sqe(&bulk->ring);

    uint64_t offset;
    int fd = layer_place(extent->layer, extent->first, &offset);

    io_uring_prep_read(request, fd, bulk->buffers + slot * SLOT_BYTES,
                       (unsigned)(extent->count * page_bytes), offset);
    request->user_data = slot;
    return 0;
}

/* The range lies within one huge page. */
static int install_range(struct bulk *bulk, uint64_t first, uint64_t end, struct vmm_error *err)
{
    uint64_t slot_pages = SLOT_BYTES / bulk->layout->page_bytes;
    struct extent extent;
    int ret = 0;

    if (!bulk->has_ring || end - first == bulk->layout->huge_pages || bulk->layout->unit_pages > 1)
        return install_now(bulk, first, end - first, err);
    for (; first < end && !ret; first += extent.count) {
        ret = image_extent(bulk->image, first, min_u64(end, first + slot_pages), &extent, err);
        if (ret)
            break;
        if (extent.zero || extent.layer->page_source)
            ret = install_now(bulk, first, extent.count, err);
        else
            ret = queue_read(bulk, &extent, err);
    }
    return ret;
}

static int install_set(struct bulk *bulk, const uint64_t *set, const atomic_bool *stop,
                       struct vmm_error *err)
{
    const struct pager_layout *layout = bulk->layout;
    uint64_t first = 0;
    int ret = 0;

    while (!ret && !*stop &&
           (first = bitmap_find(set, first, layout->pages, true)) < layout->pages) {
        uint64_t limit = min_u64(align_up(first + 1, layout->huge_pages), layout->pages);
        uint64_t end = align_up(bitmap_find(set, first, limit, false), layout->unit_pages);

        ret = install_range(bulk, align_down(first, layout->unit_pages), end, err);
        first = end;
    }
    return reap(bulk, SLOTS, ret, err);
}

int bulk_install(struct pager *pager, struct page_source *source, struct image *image,
                 const uint64_t *set, const atomic_bool *stop, struct vmm_error *err)
{
    struct bulk bulk = {.pager = pager, .layout = pager_layout(pager), .image = image};
    int ret = pager_stage_create(pager, source, &bulk.stage, err);

    if (ret)
        return ret;
    for (; bulk.free_count < SLOTS; bulk.free_count++)
        bulk.free_slots[bulk.free_count] = bulk.free_count;
    bulk.has_ring = open_ring(&bulk);
    ret = install_set(&bulk, set, stop, err);
    if (bulk.has_ring)
        io_uring_queue_exit(&bulk.ring);
    /* Reads that could not be waited for may still land in the buffers. */
    if (bulk.free_count == SLOTS)
        free(bulk.buffers);
    pager_stage_destroy(pager, &bulk.stage);
    return ret;
}
