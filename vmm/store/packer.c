#include "vmm/store/packer.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/util.h"
#include "vmm/store/cache.h"

#define UPLOADERS       4
#define PACK_FRAMES     (PACK_BYTES / FRAME_BYTES)
#define MAX_INDEX_BYTES MIB
#define MAX_KNOWN_BYTES (256 * MIB) /* of indexes, the newest first: some 30 GiB of pages */
#define INDEX_BATCH     64
#define FIRST_TABLE     4096

typedef uint8_t digest[DIGEST_BYTES];

struct pack {
    struct packer *packer;
    uint32_t first_frame, page_count;
    uint8_t *pages, *stored;
    digest digests[PACK_FRAMES * FRAME_PAGES];
    struct frame frames[PACK_FRAMES];
    uint64_t sent_bytes;
    struct vmm_error error;
    struct patience patience;
    pthread_t thread;
    bool uploading;
};

struct packer {
    struct store *store;
    struct manifest *manifest;
    uint32_t page_bytes, frame_pages;
    size_t frame_room;
    digest *digests; /* by slot */
    uint32_t *table; /* open addressing; one more than a slot */
    size_t table_size, table_used;
    uint64_t seed;
    struct pack packs[UPLOADERS + 1];
    unsigned filling;
    uint64_t sent_bytes;
    struct listing indexes;
};

/* The seed keeps a guest or a store from choosing digests that crowd one place. */
static uint32_t *find(const struct packer *packer, const uint8_t *wanted)
{
    uint64_t words[DIGEST_BYTES / sizeof(uint64_t)], at = 0;

    memcpy(words, wanted, sizeof(words));
    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        at = (at ^ at >> 32 ^ words[i]) * packer->seed;
    for (at >>= 32;; at++) {
        uint32_t *entry = &packer->table[at & (packer->table_size - 1)];

        if (!*entry || !memcmp(packer->digests[*entry - 1], wanted, DIGEST_BYTES))
            return entry;
    }
}

static bool learn(struct packer *packer, uint32_t slot, const uint8_t *sum)
{
    memcpy(packer->digests[slot], sum, DIGEST_BYTES);
    *find(packer, sum) = slot + 1;
    if (++packer->table_used < packer->table_size / 2)
        return true;

    uint32_t *old = packer->table, *larger = calloc(2 * packer->table_size, sizeof(*larger));

    if (!larger)
        return false;
    packer->table = larger;
    packer->table_size *= 2;
    for (size_t i = 0; i < packer->table_size / 2; i++)
        if (old[i])
            *find(packer, packer->digests[old[i] - 1]) = old[i];
    free(old);
    return true;
}

static bool add_frame(struct packer *packer)
{
    struct manifest *manifest = packer->manifest;

    if (manifest->frame_count >= packer->frame_room) {
        size_t room = 2 * (size_t)manifest->frame_count + PACK_FRAMES;
        struct frame *frames = reallocarray(manifest->frames, room, sizeof(*frames));

        manifest->frames = frames ? frames : manifest->frames;

        digest *digests =
            frames ? reallocarray(packer->digests, room * FRAME_PAGES, DIGEST_BYTES) : NULL;

        if (!digests)
            return false;
        packer->digests = digests;
        packer->frame_room = room;
    }
    manifest->frames[manifest->frame_count] = (struct frame){0};
    return ++manifest->frame_count < MAX_FRAMES;
}

/* An index is its pages' size, the number of frames, and each frame with its pages' digests. */
static void code_index(struct codec *codec, uint32_t page_bytes, uint32_t *count,
                       struct frame frames[PACK_FRAMES], digest *digests)
{
    uint32_t size = page_bytes;

    codec_u32(codec, &size);
    codec_require(codec, size == page_bytes, "its pages are of another size");
    codec_count(codec, count, PACK_FRAMES);
    for (size_t i = 0; i < *count && !codec->failure; i++) {
        frame_code(codec, &frames[i], page_bytes);
        if (!codec->failure)
            codec_bytes(codec, digests + i * FRAME_PAGES, (size_t)frames[i].pages * DIGEST_BYTES);
    }
}

static int get_index(struct store *store, const struct listed *listed, struct bytes *contents,
                     struct vmm_error *err)
{
    struct bytes stored = {malloc(listed->bytes + 1), listed->bytes};
    bool cached =
        stored.data && store->bucket->remote && cache_read(listed->name, 0, stored) &&
        !envelope_open(&store->cipher, listed->name, stored, MAX_INDEX_BYTES, contents, NULL);

    free(stored.data);
    if (cached)
        return 0;
    free(contents->data);
    *contents = (struct bytes){0};

    int ret =
        store->bucket->get(store->bucket, listed->name,
                           (struct portion){.most_bytes = MAX_INDEX_BYTES}, &stored, NULL, err);

    if (!ret && store->bucket->remote)
        cache_write(listed->name, 0, stored);
    if (!ret)
        ret = envelope_open(&store->cipher, listed->name, stored, MAX_INDEX_BYTES, contents, err);
    free(stored.data);
    return ret;
}

struct batch {
    struct packer *packer;
    const struct listed *list;
    struct bytes contents[INDEX_BATCH];
};

/* One that is gone or damaged only means that its pages are stored again. */
static int fetch_index(void *opaque, size_t number, struct vmm_error *err)
{
    struct batch *batch = opaque;
    const struct listed *listed = &batch->list[number];
    int ret = listed->bytes <= MAX_INDEX_BYTES
                  ? get_index(batch->packer->store, listed, &batch->contents[number], err)
                  : -EBADMSG;

    if (ret)
        batch->contents[number].length = 0;
    return ret == -ENOENT || ret == -EBADMSG ? 0 : ret;
}

/* Returns false if memory has run out. */
static bool learn_index(struct packer *packer, const char *name, struct bytes contents)
{
    struct pack *found = &packer->packs[0];
    struct codec codec = codec_reader(contents.data, contents.length);
    uint32_t count = 0;
    struct id id;

    code_index(&codec, packer->page_bytes, &count, found->frames, found->digests);
    for (size_t i = 0; !codec.failure && object_id(name, &id) && i < count; i++) {
        uint32_t frame = packer->manifest->frame_count;

        if (!add_frame(packer))
            return false;
        found->frames[i].pack = id;
        packer->manifest->frames[frame] = found->frames[i];
        for (uint32_t page = 0; page < found->frames[i].pages; page++) {
            const uint8_t *sum = found->digests[i * FRAME_PAGES + page];

            if (!*find(packer, sum) && !learn(packer, frame * FRAME_PAGES + page, sum))
                return false;
        }
    }
    return true;
}

/* Of a page that is there twice the newer is used, since it was put where it is for a reason. */
static int read_indexes(struct packer *packer, const struct listed *list, size_t count,
                        struct vmm_error *err)
{
    struct batch batch = {.packer = packer, .list = list};
    int ret = run_each(count, fetch_index, &batch, err);

    for (size_t i = 0; i < count; i++) {
        if (!ret && !learn_index(packer, list[i].name, batch.contents[i]))
            ret = error_no_memory(err);
        free(batch.contents[i].data);
    }
    return ret;
}

static int newest_first(const void *one, const void *other)
{
    time_t ours = ((const struct listed *)one)->modified,
           theirs = ((const struct listed *)other)->modified;

    return (ours < theirs) - (ours > theirs);
}

int packer_open(struct store *store, struct manifest *manifest, struct packer **out,
                struct vmm_error *err)
{
    struct packer *packer = *out = calloc(1, sizeof(*packer));
    size_t count = 0;

    if (!packer || !(packer->table = calloc(FIRST_TABLE, sizeof(uint32_t))))
        return error_no_memory(err);
    packer->store = store;
    packer->manifest = manifest;
    packer->page_bytes = manifest->outline.page_bytes;
    packer->frame_pages = FRAME_BYTES / packer->page_bytes;
    packer->table_size = FIRST_TABLE;
    random_bytes(&packer->seed, sizeof(packer->seed));
    packer->seed |= 1;

    struct listing *indexes = &packer->indexes;
    int ret = store_list(store, "indexes", indexes, err);

    if (ret || !indexes->count)
        return ret;
    qsort(indexes->list, indexes->count, sizeof(struct listed), newest_first);
    for (uint64_t bytes = 0; count < indexes->count && bytes < MAX_KNOWN_BYTES; count++)
        bytes += min_u64(indexes->list[count].bytes, MAX_INDEX_BYTES);
    for (size_t at = 0; !ret && at < count; at += INDEX_BATCH)
        ret = read_indexes(packer, indexes->list + at, min_u64(count - at, INDEX_BATCH), err);
    return ret;
}

/* The pack goes first, so that no index names what is not there. */
static void *upload(void *opaque)
{
    struct pack *pack = opaque;
    const struct packer *packer = pack->packer;
    struct store *store = packer->store;
    uint32_t count = div_round_up(pack->page_count, packer->frame_pages), offset = 0;
    struct codec index = codec_growing_writer();
    char name[OBJECT_NAME_BYTES];
    struct id id = id_new();
    int ret = 0;

    patience = pack->patience;
    for (size_t i = 0; !ret && i < count; i++) {
        struct frame *frame = &pack->frames[i];
        size_t pages = min_u64(packer->frame_pages, pack->page_count - i * packer->frame_pages);
        size_t length = frame_pack(&store->cipher, pack->pages + i * FRAME_BYTES,
                                   pages * packer->page_bytes, pack->stored + offset);

        *frame = (struct frame){id, offset, (uint32_t)length, (uint8_t)pages, {0}};
        digest_of(pack->digests + i * FRAME_PAGES, pages * DIGEST_BYTES, frame->digest);
        offset += length;
        ret = length ? 0 : error_no_memory(&pack->error);
    }
    if (!ret)
        ret = store->bucket->put(store->bucket, object_name("packs", &id, name),
                                 (struct bytes){pack->stored, offset}, NULL, &pack->error);
    pack->sent_bytes = offset;
    code_index(&index, packer->page_bytes, &count, pack->frames, pack->digests);
    if (!ret && !(ret = codec_finish(&index, "an index", &pack->error)))
        ret = store_put(store, object_name("indexes", &id, name),
                        (struct bytes){index.data, index.position}, NULL, &pack->sent_bytes,
                        &pack->error);
    pack->error.code = ret;
    free(index.data);
    return NULL;
}

/* Makes it empty again. */
static int await_upload(struct packer *packer, struct pack *pack, struct vmm_error *err)
{
    if (!pack->uploading)
        return 0;
    pthread_join(pack->thread, NULL);
    memcpy(packer->manifest->frames + pack->first_frame, pack->frames,
           div_round_up(pack->page_count, packer->frame_pages) * sizeof(struct frame));
    packer->sent_bytes += pack->sent_bytes;
    pack->uploading = false;
    pack->page_count = 0;
    return pack->error.code ? error_copy(err, &pack->error) : 0;
}

static int send_off(struct packer *packer, struct vmm_error *err)
{
    struct pack *pack = &packer->packs[packer->filling];

    if (!pack->page_count)
        return 0;
    pack->packer = packer;
    pack->patience = patience;
    pack->uploading = !pthread_create(&pack->thread, NULL, upload, pack);
    if (!pack->uploading)
        return error_set(err, EAGAIN, "cannot start a thread");
    packer->filling = (packer->filling + 1) % ARRAY_SIZE(packer->packs);
    return await_upload(packer, &packer->packs[packer->filling], err);
}

int packer_add(struct packer *packer, const uint8_t *page, bool anew, uint32_t *slot,
               struct vmm_error *err)
{
    struct pack *pack = &packer->packs[packer->filling];
    uint32_t frame = pack->page_count / packer->frame_pages,
             place = pack->page_count % packer->frame_pages;
    uint8_t *sum = pack->digests[frame * FRAME_PAGES + place];

    digest_of(page, packer->page_bytes, sum);
    if (!anew && (*slot = *find(packer, sum))) {
        --*slot;
        return 0;
    }
    if (!pack->page_count)
        pack->first_frame = packer->manifest->frame_count;
    if (!pack->pages && (pack->pages = malloc(PACK_BYTES + PACK_FRAMES * frame_bound(FRAME_BYTES))))
        pack->stored = pack->pages + PACK_BYTES;
    *slot = (pack->first_frame + frame) * FRAME_PAGES + place;
    if (!pack->pages || (!place && !add_frame(packer)) || !learn(packer, *slot, sum))
        return error_no_memory(err);
    memcpy(pack->pages + (size_t)pack->page_count++ * packer->page_bytes, page, packer->page_bytes);
    return pack->page_count == PACK_BYTES / packer->page_bytes ? send_off(packer, err) : 0;
}

int packer_sync(struct packer *packer, uint64_t *sent_bytes, struct vmm_error *err)
{
    int ret = send_off(packer, err);

    for (size_t i = 0; !ret && i < ARRAY_SIZE(packer->packs); i++)
        ret = await_upload(packer, &packer->packs[i], err);
    *sent_bytes = packer->sent_bytes;
    return ret;
}

void packer_close(struct packer *packer)
{
    if (!packer)
        return;
    for (size_t i = 0; i < ARRAY_SIZE(packer->packs); i++) {
        await_upload(packer, &packer->packs[i], NULL);
        free(packer->packs[i].pages);
    }
    free(packer->indexes.list);
    free(packer->digests);
    free(packer->table);
    free(packer);
}
