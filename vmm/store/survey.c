/* Lists, verifies and removes snapshots. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/store/head.h"
#include "vmm/store/pin.h"
#include "vmm/store/reader.h"
#include "vmm/store/verbs.h"

#define LOOK_US    100000
#define READ_TRIES 3

void snapshot_name(const char *head, char name[VMM_MAX_NAME + 1])
{
    name[hex_read(basename(head), name, VMM_MAX_NAME)] = '\0';
}

static json_t *text_json(const char *text)
{
    char copy[sizeof(((struct vmm_error *)0)->message)];

    snprintf(copy, sizeof(copy), "%s", text);
    text_sanitize(copy);

    json_t *value = json_string(copy);

    for (char *c = copy; !value && *c; c++)
        *c = (char)(*c & 0x80 ? '?' : *c);
    return value ? value : json_string(copy);
}

typedef int head_visitor(struct store *store, const struct head *head, struct vmm_error *err);

/* Describes each snapshot or home. One that cannot be read, or that `visit` fails, has an error. */
static int survey(struct store *store, head_visitor *visit, json_t *list, struct vmm_error *err)
{
    struct listing heads = {0};
    int ret = store_check(store, false, err);

    if (!ret)
        ret = store_list(store, "heads", &heads, err);
    for (size_t i = 0; !ret && i < heads.count; i++) {
        struct head head;

        snapshot_name(heads.list[i].name, store->name);
        ret = head_read(store, store->name, &head, NULL, err);
        if (!ret && !id_is_set(&head.manifest) && !head.holder.id)
            continue;
        if (!ret && visit && id_is_set(&head.manifest))
            ret = visit(store, &head, err);

        json_t *entry =
            json_pack("{so sI sI sI sb}", "name", text_json(store->name), "saved_unix_ms",
                      (json_int_t)head.saved_unix_ms, "memory_bytes", (json_int_t)head.memory_bytes,
                      "data_bytes", (json_int_t)head.data_bytes, "held", head.holder.id != 0);

        if (ret)
            json_object_set_new(entry, "error", text_json(err->message));
        json_array_append_new(list, entry);
        ret = ret == -EAGAIN ? ret : 0;
    }
    free(heads.list);
    return ret;
}

static double mib_in(const json_t *entry, const char *key)
{
    return json_number_value(json_object_get(entry, key)) / MIB;
}

static void print_entry(const json_t *entry, const char *state)
{
    time_t saved = (time_t)(json_integer_value(json_object_get(entry, "saved_unix_ms")) / 1000);
    const char *error = json_string_value(json_object_get(entry, "error"));
    char date[32] = "never";
    struct tm parts;

    if (saved && gmtime_r(&saved, &parts))
        strftime(date, sizeof(date), "%Y-%m-%dT%H:%M:%SZ", &parts);
    if (!state)
        state = json_is_true(json_object_get(entry, "held")) ? "held" : "-";
    printf("%-24s %-20s %9.0f MiB %9.0f MiB  %s\n",
           json_string_value(json_object_get(entry, "name")), date, mib_in(entry, "memory_bytes"),
           mib_in(entry, "data_bytes"), error ? error : state);
}

static int print_survey(struct store *store, head_visitor *visit, bool json, struct vmm_error *err)
{
    json_t *list = json_array(), *report = json_pack("{so}", "snapshots", list), *entry;
    int ret = survey(store, visit, list, err);
    size_t index, damaged = 0;

    if (!ret && !json)
        printf("%-24s %-20s %13s %13s  STATE\n", "NAME", "SAVED", "MEMORY", "DATA");
    json_array_foreach(list, index, entry)
    {
        damaged += json_object_get(entry, "error") != NULL;
        if (!ret && !json)
            print_entry(entry, visit ? "sound" : NULL);
    }
    if (!ret && json && !json_dumpf(report, stdout, 0))
        putchar('\n');
    json_decref(report);
    return !ret && visit && damaged ? error_set(err, EBADMSG, "damaged snapshots: %zu", damaged)
                                    : ret;
}

int store_print_list(struct store *store, bool json, struct vmm_error *err)
{
    return print_survey(store, NULL, json, err);
}

struct inspection {
    struct store *store;
    struct manifest manifest;
    uint32_t *starts; /* each pack's first frame, and then the end */
};

static int check_frames(const struct inspection *inspection, const struct frame *first,
                        const struct frame *last, const char *name, struct vmm_error *err)
{
    struct bucket *bucket = inspection->store->bucket;
    uint64_t end = 0;
    uint8_t pages[FRAME_BYTES];
    struct bytes stored;

    for (const struct frame *frame = first; frame <= last; frame++)
        end = max_u64(end, (uint64_t)frame->offset + frame->length);

    int ret = bucket->get(bucket, name, (struct portion){first->offset, end - first->offset, true},
                          &stored, NULL, err);

    for (const struct frame *frame = first; !ret && frame <= last; frame++)
        if (!frame_check(
                inspection->store, frame, inspection->manifest.outline.page_bytes,
                (struct bytes){stored.data + (frame->offset - first->offset), frame->length},
                pages))
            ret = error_set(err, EBADMSG, "%s is damaged at byte %u", name, frame->offset);
    free(stored.data);
    return ret == -ENOENT ? error_set(err, EBADMSG, "the store has lost %s", name) : ret;
}

/* A damaged pack loses its index, so that later saves store its pages anew. */
static int check_pack(void *opaque, size_t number, struct vmm_error *err)
{
    const struct inspection *inspection = opaque;
    const struct frame *frames = inspection->manifest.frames,
                       *first = frames + inspection->starts[number];
    struct bucket *bucket = inspection->store->bucket;
    char name[OBJECT_NAME_BYTES];
    int ret = -EBADMSG;

    for (int i = 0; ret == -EBADMSG && i < READ_TRIES; i++)
        ret = check_frames(inspection, first, frames + inspection->starts[number + 1] - 1,
                           object_name("packs", &first->pack, name), err);
    if (ret == -EBADMSG)
        bucket->remove(bucket, object_name("indexes", &first->pack, name), NULL);
    return ret;
}

static int inspect(struct store *store, const struct head *head, struct vmm_error *err)
{
    struct inspection inspection = {.store = store};
    const struct manifest *manifest = &inspection.manifest;
    struct pin pin;
    size_t count = 0;

    pin_place(&pin, store, false, &head->manifest, NULL);

    int ret = store_get_manifest(store, &head->manifest, &inspection.manifest, err);

    if (!ret && !(inspection.starts = calloc(manifest->frame_count + 1, sizeof(uint32_t))))
        ret = error_no_memory(err);
    for (uint32_t i = 0; !ret && i < manifest->frame_count; i++)
        if (!i || !id_is_same(&manifest->frames[i].pack, &manifest->frames[i - 1].pack))
            inspection.starts[count++] = i;
    if (!ret) {
        inspection.starts[count] = manifest->frame_count;
        ret = run_each(count, check_pack, &inspection, err);
    }
    pin_remove(&pin);
    free(inspection.starts);
    manifest_free(&inspection.manifest);
    return ret;
}

int store_verify(struct store *store, bool json, struct vmm_error *err)
{
    return print_survey(store, inspect, json, err);
}

struct removal {
    const char *name;
    struct vigil holder, taker;
    bool tried;
};

/* The head stays, since a conditional write is the only safe change. */
static int empty_head(struct head *head, void *opaque, struct vmm_error *err)
{
    struct removal *removal = opaque;
    bool no_holder = vigil_finds_gone(&removal->holder, &head->holder);
    bool no_taker = vigil_finds_gone(&removal->taker, &head->taker);

    if (!id_is_set(&head->manifest) && !head->holder.id)
        return removal->tried
                   ? HEAD_AS_IS
                   : error_set(err, ENOENT, "the store has no snapshot '%s'", removal->name);
    if (removal->holder.has_moved || removal->taker.has_moved)
        return error_set(err, EBUSY, "'%s' is the home of a running VM; stop that first",
                         removal->name);
    if (!no_holder || !no_taker)
        return error_set(err, EINPROGRESS, "its lease has yet to run out");
    *head = (struct head){.epoch = head->epoch};
    removal->tried = true;
    return 0;
}

int store_remove(struct store *store, struct vmm_error *err)
{
    struct removal removal = {.name = store->name};
    char name[OBJECT_NAME_BYTES];
    int ret = store_check(store, false, err);

    if (ret)
        return ret;
    while ((ret = head_update(store, store->name, empty_head, &removal, err)) == -EINPROGRESS)
        usleep(LOOK_US);
    return ret == -EBADMSG ? store->bucket->remove(store->bucket, head_name(store->name, name), err)
                           : ret;
}
