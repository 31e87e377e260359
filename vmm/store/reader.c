#include "vmm/store/reader.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/store/cache.h"

/* A request costs about as much time as this many bytes do. */
#define DEMAND_BYTES MIB
#define GAP_BYTES    (256 * KIB)
#define HOT_BYTES    (2 * MIB)
#define BULK_BYTES   (PACK_BYTES + MIB)
#define FETCHERS     8
#define RANGES_AHEAD 4
#define READ_TRIES   5

enum frame_state {
    FRAME_NEW,
    FRAME_COMING,      /* with a range that is small */
    FRAME_COMING_LATE, /* with one that no guest should wait for */
    FRAME_FETCHED,
};

/* Of frames in one pack. */
struct range {
    uint32_t first, end;
};

struct reader {
    struct store *store;
    const struct manifest *manifest;
    struct patience patience;

    /* The working set's ranges, and then all of the snapshot's in the order of its pages. */
    struct range *plan;
    uint32_t *place_in_plan; /* by frame */
    uint32_t hot_count, plan_count;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint8_t *states;
    uint32_t next_hot, next_bulk, bulk_end; /* in the plan */
};

bool frame_check(const struct store *store, const struct frame *frame, uint32_t page_bytes,
                 struct bytes stored, uint8_t *pages)
{
    uint8_t digests[FRAME_PAGES][DIGEST_BYTES], digest[DIGEST_BYTES];

    if (!frame_unpack(&store->cipher, stored, pages, (size_t)frame->pages * page_bytes))
        return false;
    for (size_t i = 0; i < frame->pages; i++)
        digest_of(pages + i * page_bytes, page_bytes, digests[i]);
    digest_of(digests, (size_t)frame->pages * DIGEST_BYTES, digest);
    return !memcmp(digest, frame->digest, DIGEST_BYTES);
}

static uint64_t end_of(const struct frame *frame)
{
    return (uint64_t)frame->offset + frame->length;
}

/* Whether one request can have both, the second being the later. */
static bool can_join(const struct frame *first, const struct frame *last, const struct frame *next,
                     uint64_t most_bytes)
{
    return id_is_same(&first->pack, &next->pack) && next->offset <= end_of(last) + GAP_BYTES &&
           end_of(next) - first->offset <= most_bytes;
}

/* With the lock held, which it lets go of meanwhile. A failure is left to whoever needs a frame. */
static void fetch(struct reader *reader, struct range range, enum frame_state state)
{
    const struct frame *frames = reader->manifest->frames;
    struct bucket *bucket = reader->store->bucket;
    char name[OBJECT_NAME_BYTES];
    struct bytes bytes = {0};

    while (range.first < range.end && reader->states[range.first] != FRAME_NEW)
        range.first++;
    while (range.first < range.end && reader->states[range.end - 1] != FRAME_NEW)
        range.end--;
    if (range.first == range.end)
        return;
    for (uint32_t i = range.first; i < range.end; i++)
        reader->states[i] = reader->states[i] == FRAME_NEW ? state : reader->states[i];
    pthread_mutex_unlock(&reader->lock);

    uint64_t offset = frames[range.first].offset, length = end_of(&frames[range.end - 1]) - offset;

    object_name("packs", &frames[range.first].pack, name);
    if (!cache_has(name, offset, length) &&
        !bucket->get(bucket, name, (struct portion){offset, length, true}, &bytes, NULL, NULL))
        cache_write(name, offset, bytes);
    free(bytes.data);
    pthread_mutex_lock(&reader->lock);
    memset(reader->states + range.first, FRAME_FETCHED, range.end - range.first);
    pthread_cond_broadcast(&reader->changed);
}

static void *fetch_ahead(void *opaque)
{
    struct reader *reader = opaque;

    patience = reader->patience;
    pthread_mutex_lock(&reader->lock);
    for (;;) {
        if (reader->next_hot < reader->hot_count)
            fetch(reader, reader->plan[reader->next_hot++], FRAME_COMING);
        else if (reader->next_bulk < reader->bulk_end)
            fetch(reader, reader->plan[reader->next_bulk++], FRAME_COMING_LATE);
        else
            pthread_cond_wait(&reader->changed, &reader->lock);
    }
    return NULL;
}

/* The frames around one, whose pages were its neighbours when they were saved. */
static struct range around(const struct reader *reader, uint32_t frame)
{
    const struct frame *frames = reader->manifest->frames;
    struct range range = {frame, frame + 1};

    while (range.first && reader->states[range.first - 1] == FRAME_NEW &&
           can_join(&frames[range.first - 1], &frames[range.first - 1], &frames[range.first],
                    DEMAND_BYTES) &&
           frames[range.first - 1].offset / DEMAND_BYTES == frames[frame].offset / DEMAND_BYTES)
        range.first--;
    while (range.end < reader->manifest->frame_count && reader->states[range.end] == FRAME_NEW &&
           can_join(&frames[range.first], &frames[range.end - 1], &frames[range.end], DEMAND_BYTES))
        range.end++;
    return range;
}

/* Returns when the frame is in the cache, or it is not worth waiting for that. */
static void bring(struct reader *reader, uint32_t frame, bool demand)
{
    const uint8_t *state = &reader->states[frame];
    uint32_t place = reader->place_in_plan[frame];

    pthread_mutex_lock(&reader->lock);
    if (!demand && place) {
        reader->next_bulk = place;
        reader->bulk_end = min_u64(place + RANGES_AHEAD, reader->plan_count);
        pthread_cond_broadcast(&reader->changed);
    }
    if (*state == FRAME_NEW)
        fetch(reader, demand || !place ? around(reader, frame) : reader->plan[place - 1],
              demand ? FRAME_COMING : FRAME_COMING_LATE);
    while (*state == FRAME_COMING || (*state == FRAME_COMING_LATE && !demand))
        pthread_cond_wait(&reader->changed, &reader->lock);
    pthread_mutex_unlock(&reader->lock);
}

static bool read_cached(const struct reader *reader, const struct frame *frame, const char *name,
                        uint8_t *pages)
{
    uint8_t room[2 * FRAME_BYTES];
    struct bytes stored = {room, frame->length};

    return cache_read(name, frame->offset, stored) &&
           frame_check(reader->store, frame, reader->manifest->outline.page_bytes, stored, pages);
}

int reader_read(struct reader *reader, uint32_t number, bool demand, uint8_t *pages,
                struct vmm_error *err)
{
    const struct frame *frame = &reader->manifest->frames[number];
    struct bucket *bucket = reader->store->bucket;
    char name[OBJECT_NAME_BYTES];
    int ret = -EBADMSG;

    object_name("packs", &frame->pack, name);
    if (bucket->remote) {
        if (demand && read_cached(reader, frame, name, pages))
            return 0;
        bring(reader, number, demand);
        if (read_cached(reader, frame, name, pages))
            return 0;
    }
    for (int i = 0; ret == -EBADMSG && i < READ_TRIES; i++) {
        struct bytes stored;

        ret = bucket->get(bucket, name, (struct portion){frame->offset, frame->length, true},
                          &stored, NULL, err);
        if (!ret && bucket->remote)
            cache_write(name, frame->offset, stored);
        if (!ret &&
            !frame_check(reader->store, frame, reader->manifest->outline.page_bytes, stored, pages))
            ret = error_set(err, EBADMSG, "the store's %s is damaged at byte %u", name,
                            frame->offset);
        free(stored.data);
    }
    return ret == -ENOENT ? error_set(err, ret, "the store has lost %s", name) : ret;
}

static void plan_hot(struct reader *reader, const uint64_t *hot)
{
    const struct manifest *manifest = reader->manifest;
    const struct frame *frames = manifest->frames;
    uint8_t *wanted = reader->states;

    for (uint64_t page = 0, end = manifest->outline.pages;
         (page = bitmap_find(hot, page, end, true)) < end; page++)
        if (bitmap_test(manifest->present, page))
            wanted[manifest->slots[page] / FRAME_PAGES] = true;
    for (uint32_t i = 0; i < manifest->frame_count; i++) {
        struct range *last = reader->plan_count ? &reader->plan[reader->plan_count - 1] : NULL;

        if (wanted[i] && last &&
            can_join(&frames[last->first], &frames[last->end - 1], &frames[i], HOT_BYTES))
            last->end = i + 1;
        else if (wanted[i])
            reader->plan[reader->plan_count++] = (struct range){i, i + 1};
    }
    reader->hot_count = reader->plan_count;
    memset(wanted, FRAME_NEW, manifest->frame_count);
}

/* Each frame's place is one more than its range's index, and so that of the next range. */
static void plan_bulk(struct reader *reader, const uint64_t *hot)
{
    const struct manifest *manifest = reader->manifest;
    const struct frame *frames = manifest->frames;
    uint32_t *places = reader->place_in_plan;

    for (uint64_t page = 0, end = manifest->outline.all_pages;
         (page = bitmap_find(manifest->present, page, end, true)) < end; page++) {
        uint32_t first = manifest->slots[page] / FRAME_PAGES;
        struct range range = {first, first + 1};

        if (places[first] || (hot && page < manifest->outline.pages && bitmap_test(hot, page)))
            continue;
        while (range.end < manifest->frame_count && !places[range.end] &&
               can_join(&frames[first], &frames[range.end - 1], &frames[range.end], BULK_BYTES))
            range.end++;
        reader->plan[reader->plan_count++] = range;
        for (uint32_t i = first; i < range.end; i++)
            places[i] = reader->plan_count;
    }
}

int reader_open(struct store *store, const struct manifest *manifest, const uint64_t *hot,
                struct reader **out, struct vmm_error *err)
{
    struct reader *reader = *out = calloc(1, sizeof(*reader));
    size_t count = manifest->frame_count + 1;
    pthread_t thread;

    if (!reader)
        return error_no_memory(err);
    *reader = (struct reader){.store = store,
                              .manifest = manifest,
                              .patience = patience,
                              .plan = calloc(2 * count, sizeof(struct range)),
                              .place_in_plan = calloc(count, sizeof(uint32_t)),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .states = calloc(count, 1)};
    if (!reader->plan || !reader->place_in_plan || !reader->states)
        return error_no_memory(err);
    if (!store->bucket->remote)
        return 0;
    if (hot)
        plan_hot(reader, hot);
    plan_bulk(reader, hot);
    for (int i = 0; i < FETCHERS && !pthread_create(&thread, NULL, fetch_ahead, reader); i++)
        pthread_detach(thread);
    return 0;
}
