/*
 * Removes what no snapshot needs, beside writers, readers and other collections, and with no lock.
 *
 * A writer uses only its own packs, those of its pinned origin, and those whose indexes it has
 * listed after placing its pin. So once a pack's index is gone and the writers of that moment have
 * ended, nothing can newly come to use it. An index is never put back.
 */
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/store/head.h"
#include "vmm/store/pin.h"
#include "vmm/store/verbs.h"

#define WAIT_US 200000

struct collection {
    struct store *store;
    struct listing doomed;
    void *live; /* a tree of the ids of packs and manifests */
};

static int compare_ids(const void *one, const void *other)
{
    return memcmp(one, other, sizeof(struct id));
}

static int note_live(struct collection *collection, const struct id *id, struct vmm_error *err)
{
    struct id *copy = tfind(id, &collection->live, compare_ids) ? NULL : malloc(sizeof(*copy));

    if (copy && !tsearch(memcpy(copy, id, sizeof(*id)), &collection->live, compare_ids))
        free(copy);
    return tfind(id, &collection->live, compare_ids) ? 0 : error_no_memory(err);
}

static int mark(struct collection *collection, const struct id *id, struct vmm_error *err)
{
    struct manifest manifest = {0};

    if (!id_is_set(id) || tfind(id, &collection->live, compare_ids))
        return 0;

    int ret = store_get_manifest(collection->store, id, &manifest, err);

    for (uint32_t i = 0; !ret && i < manifest.frame_count; i++)
        ret = note_live(collection, &manifest.frames[i].pack, err);
    manifest_free(&manifest);
    return ret ? ret : note_live(collection, id, err);
}

static int touch(struct head *head, void *opaque, struct vmm_error *err)
{
    (void)head, (void)opaque, (void)err;
    return 0;
}

/* A writer may only have been paused. Its commit fails once its head has changed, for good. */
static int revoke_pin(struct store *store, const char *name, struct pin_contents *pin,
                      const struct tag *tag, struct vmm_error *err)
{
    int ret = pin->writing ? store_check_conditions(store, err) : 0;

    pin->revoked = true;
    if (!ret && pin->writing && !(ret = pin_write(store, name, pin, tag, err)))
        ret = head_update(store, pin->snapshot, touch, NULL, err);
    return ret ? ret : store->bucket->remove(store->bucket, name, err);
}

/*
 * Marks what the pins name, and revokes those that are stale. The time is the store's own: that of
 * a pin which is placed for this. `*writing` says whether any of `awaited` still is a writer's.
 */
static int visit_pins(struct collection *collection, struct listing *pins,
                      const struct listing *awaited, bool *writing, struct vmm_error *err)
{
    struct store *store = collection->store;
    char own[OBJECT_NAME_BYTES];
    struct id id = id_new();
    int ret = pin_write(store, object_name("pins", &id, own),
                        &(struct pin_contents){.lifetime_s = 3600}, NULL, err);

    *pins = (struct listing){0};
    if (!ret)
        ret = store_list(store, "pins", pins, err);
    store->bucket->remove(store->bucket, own, NULL);

    const struct listed *now = ret ? NULL : listing_find(pins, own);

    if (!now)
        return ret ? ret : error_set(err, ENOTSUP, "the store's listings lag behind its writes");
    for (const struct listed *each = pins->list; !ret && each < pins->list + pins->count; each++) {
        struct pin_contents pin;
        struct tag tag;

        if (each == now || (ret = pin_read(store, each->name, &pin, &tag, err))) {
            ret = ret == -ENOENT ? 0 : ret;
            continue;
        }

        bool stale = pin.revoked || now->modified - each->modified > (time_t)pin.lifetime_s;

        /* What a pin names may never have been in this store. */
        ret = stale ? revoke_pin(store, each->name, &pin, &tag, err)
                    : mark(collection, &pin.manifest, err);
        *writing |= pin.writing && (!stale || ret == -ESTALE) &&
                    listing_find(awaited ? awaited : pins, each->name);
        ret = ret == -ENOENT || ret == -ESTALE ? 0 : ret;
    }
    return ret;
}

static int await_writers(struct collection *collection, struct vmm_error *err)
{
    struct listing first, later;
    bool writing = false;
    int ret = visit_pins(collection, &first, NULL, &writing, err);

    while (!ret && writing) {
        usleep(WAIT_US);
        writing = false;
        ret = visit_pins(collection, &later, &first, &writing, err);
        free(later.list);
    }
    free(first.list);
    return ret;
}

/* Another collection may have removed a manifest that the head has just ceased to name. */
static int mark_head(struct collection *collection, const char *name, struct vmm_error *err)
{
    struct head head, before = {0};
    int ret;

    while (!(ret = head_read(collection->store, name, &head, NULL, err)) &&
           (ret = mark(collection, &head.manifest, err)) == -ENOENT &&
           !id_is_same(&head.manifest, &before.manifest))
        before = head;
    if (ret)
        error_prefix(err, "nothing is collected while '%s' is unreadable (see 'vmm store rm')",
                     name);
    return ret;
}

/* A snapshot passes from a head to a pin and back, so the pins are read on both sides of the heads.
 */
static int mark_all(struct collection *collection, struct vmm_error *err)
{
    struct listing heads = {0}, pins = {0};
    char name[VMM_MAX_NAME + 1];
    int ret = await_writers(collection, err);

    if (!ret)
        ret = store_list(collection->store, "heads", &heads, err);
    for (size_t i = 0; !ret && i < heads.count; i++) {
        snapshot_name(heads.list[i].name, name);
        ret = mark_head(collection, name, err);
    }
    if (!ret)
        ret = visit_pins(collection, &pins, NULL, &(bool){false}, err);
    free(heads.list);
    free(pins.list);
    return ret;
}

static void spare_live(struct collection *collection)
{
    struct listing *doomed = &collection->doomed;
    size_t count = 0;
    struct id id;

    for (size_t i = 0; i < doomed->count; i++)
        if (object_id(doomed->list[i].name, &id) && !tfind(&id, &collection->live, compare_ids))
            doomed->list[count++] = doomed->list[i];
    doomed->count = count;
}

static bool is_pack(const char *name)
{
    return !strncmp(name, "packs/", strlen("packs/"));
}

/* First go all that could lead someone new to a pack. */
static int remove_leads(void *opaque, size_t number, struct vmm_error *err)
{
    struct collection *collection = opaque;
    struct bucket *bucket = collection->store->bucket;
    const char *name = collection->doomed.list[number].name;
    char index[OBJECT_NAME_BYTES];
    struct id id;

    object_id(name, &id);
    return bucket->remove(bucket, is_pack(name) ? object_name("indexes", &id, index) : name, err);
}

static int remove_pack(void *opaque, size_t number, struct vmm_error *err)
{
    struct collection *collection = opaque;
    struct bucket *bucket = collection->store->bucket;
    const char *name = collection->doomed.list[number].name;

    return is_pack(name) ? bucket->remove(bucket, name, err) : 0;
}

int store_collect(struct store *store, bool json, struct vmm_error *err)
{
    static const char *const folders[] = {"manifests", "records", "packs"};
    struct collection collection = {.store = store};
    struct listing *doomed = &collection.doomed;
    uint64_t bytes = 0;
    int ret = store_check(store, false, err);

    for (size_t i = 0; !ret && i < ARRAY_SIZE(folders); i++) {
        struct listing found;

        ret = store_list(store, folders[i], &found, err);
        for (const struct listed *each = found.list; !ret && each < found.list + found.count;
             each++)
            ret = listing_add(doomed, each->name, each->bytes, 0) ? 0 : error_no_memory(err);
        free(found.list);
    }
    for (int phase = 0; !ret && phase < 2 && !(ret = mark_all(&collection, err)); phase++) {
        spare_live(&collection);
        ret = run_each(doomed->count, phase ? remove_pack : remove_leads, &collection, err);
    }
    for (size_t i = 0; i < doomed->count; i++)
        bytes += doomed->list[i].bytes;
    if (!ret && json)
        printf("{\"objects\": %zu, \"bytes\": %" PRIu64 "}\n", doomed->count, bytes);
    else if (!ret)
        printf("removed %zu objects, %.1f MiB\n", doomed->count, (double)bytes / MIB);
    tdestroy(collection.live, free);
    free(doomed->list);
    return ret;
}
