/* Takes a VM from its monitor, and makes it a snapshot. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/state.h"
#include "vmm/base/util.h"
#include "vmm/store/head.h"
#include "vmm/store/packer.h"
#include "vmm/store/pin.h"
#include "vmm/store/verbs.h"

/* Pages of the working set that lie scattered are stored again together, up to this share of all.
 */
#define GATHER_SHARE 100
#define STEP_BYTES   (256 * KIB) /* it stays in the CPU's cache */

struct save {
    struct store *store;
    int link;
    uint64_t holder, sent_bytes;
    struct pin pin;
    struct manifest manifest;
    struct packer *packer;
    struct id id;
    uint64_t *scattered; /* of memory; may be NULL */
    uint8_t pages[STEP_BYTES];
};

static int broken(struct vmm_error *err)
{
    return error_set(err, EPROTO, "the monitor has ended, or is of another release than vmm-store");
}

/* A holder whose lease has passed on must not save, even once its successor has left too. */
static int check_holder(const struct save *save, const struct head *head, struct vmm_error *err)
{
    if (head->holder.id ? head->holder.id == save->holder
                        : !head->taker.id && !(save->holder && head->epoch))
        return 0;
    return error_set(err, EBUSY, "'%s' is another VM's home; choose another name",
                     save->store->name);
}

/* Returns whether pages that are left out can be had from the origin. */
static bool inherit(struct save *save, const struct store_outline *outline)
{
    struct manifest *manifest = &save->manifest;
    const struct id *origin = (const struct id *)outline->origin;

    if (id_is_set(origin) && !store_get_manifest(save->store, origin, manifest, NULL) &&
        manifest->outline.page_bytes == outline->page_bytes &&
        manifest->outline.pages == outline->pages &&
        manifest->outline.all_pages == outline->all_pages)
        return true;
    manifest_free(manifest);
    return false;
}

static int begin(struct save *save, struct vmm_error *err)
{
    struct store *store = save->store;
    struct store_outline outline;
    struct store_message message;
    struct head head;
    int ret;

    if (store_receive(save->link, &message, NULL, err) || message.kind != STORE_BEGIN ||
        message.length != sizeof(outline) || store_take(save->link, &outline, sizeof(outline)) ||
        outline.version != STORE_WIRE_VERSION)
        return broken(err);
    save->holder = outline.holder;
    if ((ret = store_check(store, true, err)) ||
        (ret = head_read(store, store->name, &head, NULL, err)) ||
        (ret = check_holder(save, &head, err)) ||
        (ret = pin_place(&save->pin, store, true, (const struct id *)outline.origin, err)))
        return ret;

    bool inherits = inherit(save, &outline);

    if ((!inherits && (ret = manifest_start(&save->manifest, &outline, err))) ||
        (ret = packer_open(store, &save->manifest, &save->packer, err)))
        return ret;
    return store_send(save->link, (struct store_message){STORE_DONE, .count = inherits}, NULL)
               ? broken(err)
               : 0;
}

static int take_pages(struct save *save, uint64_t first, uint64_t count, struct vmm_error *err)
{
    struct manifest *manifest = &save->manifest;
    size_t size = manifest->outline.page_bytes, step = STEP_BYTES / size;
    int ret = 0;

    for (uint64_t i = 0; !ret && i < count; i++) {
        const uint8_t *page = save->pages + i % step * size;

        if (i % step == 0 && store_take(save->link, save->pages, min_u64(step, count - i) * size))
            return broken(err);
        if (is_all_zero(page, size)) {
            bitmap_clear(manifest->present, first + i, 1);
            continue;
        }
        bitmap_set(manifest->present, first + i, 1);

        bool anew = save->scattered && first + i < manifest->outline.pages &&
                    bitmap_test(save->scattered, first + i);

        if (anew)
            bitmap_clear(save->scattered, first + i, 1);
        ret = packer_add(save->packer, page, anew, &manifest->slots[first + i], err);
    }
    return ret;
}

static bool next_hot(const struct manifest *manifest, uint64_t *page)
{
    uint64_t end = manifest->outline.pages;

    while ((*page = bitmap_find(manifest->hot, *page, end, true)) < end &&
           !bitmap_test(manifest->present, *page))
        ++*page;
    return *page < end;
}

/* Before any page has come, so that the slots are the origin's. */
static void find_scattered(struct save *save)
{
    const struct manifest *manifest = &save->manifest;
    uint64_t room = bitmap_count(manifest->present, 0, manifest->outline.all_pages) / GATHER_SHARE;
    uint8_t *hot_pages = calloc(manifest->frame_count + 1, 1);

    free(save->scattered);
    save->scattered = hot_pages ? bitmap_new(manifest->outline.pages) : NULL;
    for (uint64_t page = 0; save->scattered && next_hot(manifest, &page); page++) {
        uint8_t *count = &hot_pages[manifest->slots[page] / FRAME_PAGES];

        *count += *count < FRAME_PAGES;
    }
    for (uint64_t page = 0; save->scattered && room && next_hot(manifest, &page); page++) {
        uint32_t frame = manifest->slots[page] / FRAME_PAGES;

        if (hot_pages[frame] * 4 <= manifest->frames[frame].pages) {
            bitmap_set(save->scattered, page, 1);
            room--;
        }
    }
    free(hot_pages);
}

static int take_blob(struct save *save, const struct store_message *message, struct vmm_error *err)
{
    struct manifest *manifest = &save->manifest;
    struct bytes *blob = message->first == BLOB_SHAPE ? &manifest->shape : &manifest->state;
    void *into = manifest->hot;

    if (message->first == BLOB_HOT
            ? message->length != bitmap_words(manifest->outline.pages) * sizeof(uint64_t)
            : message->first > BLOB_STATE || message->length > STATE_MAX_BYTES)
        return broken(err);
    if (message->first != BLOB_HOT) {
        free(blob->data);
        *blob = (struct bytes){into = malloc(message->length + 1), message->length};
    }
    if (!into)
        return error_no_memory(err);
    if (store_take(save->link, into, message->length))
        return broken(err);
    if (message->first == BLOB_HOT)
        find_scattered(save);
    return 0;
}

/*
 * The pin is checked after the head has been read. A collection that revokes it then changes the
 * head too, so that this write fails.
 */
static int give_name(struct head *head, void *opaque, struct vmm_error *err)
{
    struct save *save = opaque;
    const struct store_outline *outline = &save->manifest.outline;

    if (id_is_same(&head->manifest, &save->id))
        return HEAD_AS_IS;
    if (check_holder(save, head, err) || pin_check(&save->pin, err))
        return err->code;
    head->manifest = save->id;
    head->saved_unix_ms = realtime_ns() / NS_PER_MS;
    head->memory_bytes = outline->pages * outline->page_bytes;
    head->data_bytes =
        bitmap_count(save->manifest.present, 0, outline->all_pages) * outline->page_bytes;
    return 0;
}

static int commit(struct save *save, struct vmm_error *err)
{
    char name[OBJECT_NAME_BYTES];
    struct bytes contents = {0};
    int ret = manifest_write(&save->manifest, &contents, err);

    save->id = id_new();
    if (!ret)
        ret = store_put(save->store, object_name("manifests", &save->id, name), contents, NULL,
                        &save->sent_bytes, err);
    free(contents.data);
    return ret ? ret : head_update(save->store, save->store->name, give_name, save, err);
}

static int obey(struct save *save, const struct store_message *message, struct vmm_error *err)
{
    const struct store_outline *outline = &save->manifest.outline;
    bool inside = range_within(message->first, message->count, outline->all_pages);

    if (message->kind == STORE_PAGES && inside &&
        message->length == message->count * outline->page_bytes)
        return take_pages(save, message->first, message->count, err);
    if (message->kind == STORE_BLOB)
        return take_blob(save, message, err);
    if (message->kind == STORE_ZEROS && inside) {
        bitmap_clear(save->manifest.present, message->first, message->count);
        return 0;
    }
    if (message->kind != STORE_SYNC && message->kind != STORE_COMMIT)
        return broken(err);

    int ret = packer_sync(save->packer, &save->sent_bytes, err);

    if (!ret && message->kind == STORE_COMMIT)
        ret = commit(save, err);
    if (!ret)
        store_send(save->link, (struct store_message){STORE_DONE, .first = save->sent_bytes}, NULL);
    return ret;
}

int serve_save(struct store *store, int link)
{
    struct save *save = calloc(1, sizeof(*save));
    struct store_message message = {0};
    struct vmm_error error;
    int ret;

    if (!save)
        return -ENOMEM;
    save->store = store;
    save->link = link;
    for (ret = begin(save, &error); !ret && message.kind != STORE_COMMIT;)
        ret = store_receive(link, &message, NULL, &error) ? broken(&error)
                                                          : obey(save, &message, &error);
    if (ret)
        store_send_text(link, STORE_FAILED, ret, error.message);
    shutdown(link, SHUT_RDWR);
    packer_close(save->packer);
    pin_remove(&save->pin);
    manifest_free(&save->manifest);
    free(save->scattered);
    free(save);
    return ret;
}
