#include "vmm/store/manifest.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/state.h"
#include "vmm/base/util.h"

#define MIN_PAGE_BYTES    (FRAME_BYTES / FRAME_PAGES)
#define CODED_FRAME_BYTES 42

bool id_is_same(const struct id *one, const struct id *other)
{
    return !memcmp(one, other, sizeof(*one));
}

bool id_is_set(const struct id *id)
{
    return !is_all_zero(id, sizeof(*id));
}

int manifest_start(struct manifest *manifest, const struct store_outline *outline,
                   struct vmm_error *err)
{
    uint32_t size = outline->page_bytes;

    if (size < MIN_PAGE_BYTES || size > FRAME_BYTES || size & (size - 1) || !outline->pages ||
        outline->pages > outline->all_pages || outline->all_pages > STORE_MAX_BYTES / size)
        return error_set(err, EBADMSG, "a snapshot's size is impossible");
    manifest->outline = *outline;
    manifest->hot = bitmap_new(outline->pages);
    manifest->present = bitmap_new(outline->all_pages);
    manifest->slots = reserve_memory(outline->all_pages * sizeof(uint32_t));
    return manifest->hot && manifest->present && manifest->slots ? 0 : error_no_memory(err);
}

void manifest_free(struct manifest *manifest)
{
    if (manifest->slots)
        munmap(manifest->slots, manifest->outline.all_pages * sizeof(uint32_t));
    free(manifest->shape.data);
    free(manifest->state.data);
    free(manifest->hot);
    free(manifest->present);
    free(manifest->frames);
    *manifest = (struct manifest){0};
}

static int compare_frames(const struct frame *one, const struct frame *other)
{
    int order = memcmp(&one->pack, &other->pack, sizeof(one->pack));

    return order ? order : (one->offset > other->offset) - (one->offset < other->offset);
}

void frame_code(struct codec *codec, struct frame *frame, uint32_t page_bytes)
{
    codec_count(codec, &frame->offset, 2 * PACK_BYTES);
    codec_count(codec, &frame->length, 2 * FRAME_BYTES);
    codec_u8(codec, &frame->pages);
    codec_bytes(codec, frame->digest, DIGEST_BYTES);
    codec_require(codec, frame->length && frame->pages && frame->pages <= FRAME_BYTES / page_bytes,
                  "a frame's size is impossible");
}

/* Both are below 2^32. A run of no length is the last. */
static bool code_run(struct codec *codec, uint64_t *end, uint64_t *first, uint64_t *count,
                     uint64_t bits)
{
    uint32_t gap = *count ? (uint32_t)(*first - *end) : 0, length = (uint32_t)*count;

    codec_u32(codec, &gap);
    codec_u32(codec, &length);
    *first = *end + gap;
    *count = length;
    *end = *first + length;
    return codec_require(codec, *end <= bits, "it names a page that is not there") && length;
}

void bitmap_code(struct codec *codec, uint64_t *map, uint64_t bits)
{
    for (uint64_t end = 0, first = 0, count;; first = end) {
        count = codec->reading ? 0 : bitmap_next_run(map, &first, bits);
        if (!code_run(codec, &end, &first, &count, bits))
            return;
        bitmap_set(map, first, count);
    }
}

static void code_blob(struct codec *codec, struct bytes *blob)
{
    uint32_t length = (uint32_t)blob->length;

    codec_count(codec, &length,
                codec->reading ? min_u64(STATE_MAX_BYTES, codec->capacity) : STATE_MAX_BYTES);
    if (codec->reading)
        *blob = (struct bytes){malloc(length + 1), length};
    if (codec_require(codec, blob->data, "it has no state"))
        codec_bytes(codec, blob->data, length);
}

static void code_outline(struct codec *codec, struct store_outline *outline)
{
    codec_u32(codec, &outline->page_bytes);
    codec_u64(codec, &outline->pages);
    codec_u64(codec, &outline->all_pages);
}

static void code_listed_frame(struct codec *codec, struct frame *frame,
                              const struct frame *previous, uint32_t page_bytes)
{
    bool same_pack = previous && id_is_same(&frame->pack, &previous->pack);

    codec_bool(codec, &same_pack);
    if (same_pack && previous)
        frame->pack = previous->pack;
    else
        codec_bytes(codec, &frame->pack, sizeof(frame->pack));
    frame_code(codec, frame, page_bytes);
    codec_require(codec, !previous || compare_frames(previous, frame) < 0,
                  "its frames are out of order");
}

static int compare_numbers(const void *one, const void *other, void *frames)
{
    return compare_frames((struct frame *)frames + *(const uint32_t *)one,
                          (struct frame *)frames + *(const uint32_t *)other);
}

/* Writes each frame that is in use once, and fills `numbers` with where it has come to stand. */
static void write_frames(struct codec *codec, const struct manifest *manifest, uint32_t *numbers,
                         uint32_t *used)
{
    struct frame *frames = manifest->frames;
    uint32_t used_count = 0, count = 0;

    for (uint64_t page = 0, end = manifest->outline.all_pages;
         (page = bitmap_find(manifest->present, page, end, true)) < end; page++) {
        uint32_t frame = manifest->slots[page] / FRAME_PAGES;

        if (!numbers[frame])
            used[used_count++] = frame;
        numbers[frame] = 1;
    }
    qsort_r(used, used_count, sizeof(*used), compare_numbers, frames);
    for (uint32_t i = 0; i < used_count; i++) {
        uint32_t frame = used[i];

        if (!count || compare_frames(&frames[used[count - 1]], &frames[frame]))
            used[count++] = frame;
        numbers[frame] = count - 1;
    }
    codec_u32(codec, &count);
    for (uint32_t i = 0; i < count; i++)
        code_listed_frame(codec, &frames[used[i]], i ? &frames[used[i - 1]] : NULL,
                          manifest->outline.page_bytes);
}

static uint32_t renumbered(const struct manifest *manifest, const uint32_t *numbers, uint64_t page)
{
    return numbers[manifest->slots[page] / FRAME_PAGES] * FRAME_PAGES +
           manifest->slots[page] % FRAME_PAGES;
}

/* A run is of pages whose slots follow each other too. */
static void write_slots(struct codec *codec, const struct manifest *manifest,
                        const uint32_t *numbers)
{
    uint64_t bits = manifest->outline.all_pages;

    for (uint64_t end = 0, first, count;;) {
        first = bitmap_find(manifest->present, end, bits, true);

        uint32_t slot = first < bits ? renumbered(manifest, numbers, first) : 0;

        for (count = 0; first + count < bits && bitmap_test(manifest->present, first + count) &&
                        renumbered(manifest, numbers, first + count) == slot + count;)
            count++;
        if (!code_run(codec, &end, &first, &count, bits))
            return;
        codec_u32(codec, &slot);
    }
}

int manifest_write(const struct manifest *manifest, struct bytes *out, struct vmm_error *err)
{
    struct manifest own = *manifest;
    struct codec codec = codec_growing_writer();
    uint32_t *numbers = calloc(2 * (size_t)own.frame_count + 1, sizeof(*numbers));

    if (!numbers)
        return error_no_memory(err);
    code_outline(&codec, &own.outline);
    code_blob(&codec, &own.shape);
    code_blob(&codec, &own.state);
    bitmap_code(&codec, own.hot, own.outline.pages);
    write_frames(&codec, &own, numbers, numbers + own.frame_count);
    write_slots(&codec, &own, numbers);
    codec_require(&codec, codec.position <= MAX_MANIFEST_BYTES, "it is over 1 GiB");
    free(numbers);
    *out = (struct bytes){codec.data, codec.position};
    return codec_finish(&codec, "the manifest", err);
}

static void read_slots(struct codec *codec, struct manifest *manifest)
{
    for (uint64_t end = 0, first = 0, count = 0;
         code_run(codec, &end, &first, &count, manifest->outline.all_pages);) {
        uint32_t slot;

        codec_u32(codec, &slot);
        for (uint64_t page = first; page < end; page++, slot++) {
            if (!codec_require(codec,
                               slot / FRAME_PAGES < manifest->frame_count &&
                                   slot % FRAME_PAGES < manifest->frames[slot / FRAME_PAGES].pages,
                               "a page is in no frame"))
                return;
            manifest->slots[page] = slot;
        }
        bitmap_set(manifest->present, first, count);
    }
}

int manifest_read(struct bytes in, struct manifest *manifest, struct vmm_error *err)
{
    struct codec codec = codec_reader(in.data, in.length);
    struct store_outline outline = {.version = STORE_WIRE_VERSION};

    code_outline(&codec, &outline);

    int ret = manifest_start(manifest, &outline, err);

    if (ret)
        return ret;
    code_blob(&codec, &manifest->shape);
    code_blob(&codec, &manifest->state);
    bitmap_code(&codec, manifest->hot, outline.pages);
    codec_count(&codec, &manifest->frame_count, min_u64(MAX_FRAMES, in.length / CODED_FRAME_BYTES));
    manifest->frames = calloc(manifest->frame_count + 1, sizeof(struct frame));
    if (!manifest->frames)
        return error_no_memory(err);
    for (struct frame *each = manifest->frames; each < manifest->frames + manifest->frame_count;
         each++)
        code_listed_frame(&codec, each, each > manifest->frames ? each - 1 : NULL,
                          outline.page_bytes);
    read_slots(&codec, manifest);
    return codec_finish(&codec, "the manifest", err) ? error_negative(EBADMSG) : 0;
}
