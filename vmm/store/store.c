#include "vmm/store/store.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/util.h"

#define FOLDER_SCHEME "store:"
#define S3_SCHEME     "s3://"
#define MARKER        "format"
#define READ_TRIES    5
#define THREADS       8

_Thread_local struct patience patience;

int store_open(struct store *store, const char *location, bool is_place, const char *key_file,
               struct vmm_error *err)
{
    bool remote = !strncmp(location, S3_SCHEME, strlen(S3_SCHEME));
    char path[PATH_MAX];

    if (!remote && strncmp(location, FOLDER_SCHEME, strlen(FOLDER_SCHEME)) != 0)
        return error_set(err, EINVAL, "'%s' is no store; write store:DIR or s3://BUCKET/PREFIX",
                         location);
    if ((size_t)snprintf(path, sizeof(path), "%s",
                         location + strlen(remote ? S3_SCHEME : FOLDER_SCHEME)) >= sizeof(path))
        return error_set(err, ENAMETOOLONG, "the store's name is too long");

    char *slash = strrchr(path, '/');

    if (is_place && (!slash || !slash[1] || strlen(slash + 1) > VMM_MAX_NAME))
        return error_set(err, EINVAL, "'%s' must end in /NAME, of 1 to %d bytes", location,
                         VMM_MAX_NAME);
    if (is_place) {
        memcpy(store->name, slash + 1, strlen(slash + 1) + 1);
        slash[1] = '\0';
    }
    for (size_t length = strlen(path); length > 1 && path[length - 1] == '/';)
        path[--length] = '\0';

    int ret = (remote ? bucket_open_s3 : bucket_open_folder)(path, &store->bucket, err);

    return ret ? ret : cipher_open(&store->cipher, key_file, err);
}

bool store_is_remote(const struct store *store)
{
    return store->bucket->remote;
}

const char *object_name(const char *folder, const struct id *id, char name[OBJECT_NAME_BYTES])
{
    char hex[2 * sizeof(*id) + 1];

    snprintf(name, OBJECT_NAME_BYTES, "%s/%s", folder, hex_of(id, sizeof(*id), hex));
    return name;
}

const char *head_name(const char *snapshot, char name[OBJECT_NAME_BYTES])
{
    char hex[2 * VMM_MAX_NAME + 1];

    snprintf(name, OBJECT_NAME_BYTES, "heads/%s", hex_of(snapshot, strlen(snapshot), hex));
    return name;
}

bool object_id(const char *name, struct id *id)
{
    return hex_read(basename(name), id, sizeof(*id)) == sizeof(*id);
}

struct id id_new(void)
{
    struct id id;

    if (random_bytes(&id, sizeof(id)))
        abort();
    return id;
}

int store_get(struct store *store, const char *name, size_t most_bytes, struct bytes *contents,
              struct tag *tag, struct vmm_error *err)
{
    int ret = -EBADMSG;

    *contents = (struct bytes){0};
    for (int i = 0; ret == -EBADMSG && i < READ_TRIES; i++) {
        struct bytes stored;

        free(contents->data);
        contents->data = NULL;
        ret = store->bucket->get(store->bucket, name,
                                 (struct portion){.most_bytes = frame_bound(most_bytes) + KIB},
                                 &stored, tag, err);
        if (!ret)
            ret = envelope_open(&store->cipher, name, stored, most_bytes, contents, err);
        free(stored.data);
    }
    return ret;
}

int store_put(struct store *store, const char *name, struct bytes contents,
              const struct tag *expected, uint64_t *sent_bytes, struct vmm_error *err)
{
    struct bytes stored = {0};
    int ret = envelope_close(&store->cipher, name, contents, &stored, err);

    if (!ret)
        ret = store->bucket->put(store->bucket, name, stored, expected, err);
    if (sent_bytes)
        *sent_bytes += stored.length;
    free(stored.data);
    return ret;
}

int store_check(struct store *store, bool create, struct vmm_error *err)
{
    for (;; create = false) {
        struct bytes contents;
        int ret = store_get(store, MARKER, MAX_SMALL_BYTES, &contents, NULL, err);

        free(contents.data);
        if (ret != -ENOENT)
            return ret;
        if (!create)
            return error_set(err, ENOENT, "there is no store there; the first snapshot makes one");
        ret = store_put(store, MARKER, (struct bytes){(uint8_t *)"", 1}, &(struct tag){""}, NULL,
                        err);
        if (ret != -ESTALE)
            return ret;
    }
}

/* Neither write may succeed. If one does, it has written what was there. */
int store_check_conditions(struct store *store, struct vmm_error *err)
{
    static const struct tag wrong[] = {{""}, {"\"00000000000000000000000000000000\""}};
    int ret = store_check(store, true, err);

    for (size_t i = 0; !ret && i < ARRAY_SIZE(wrong); i++) {
        ret = store_put(store, MARKER, (struct bytes){(uint8_t *)"", 1}, &wrong[i], NULL, err);
        if (!ret || ret == -ENOTSUP)
            return error_set(
                err, ENOTSUP,
                "the store ignores %s, so it cannot keep two copies of a VM apart; use "
                "a server that has conditional writes",
                i ? "If-Match" : "If-None-Match");
        ret = ret == -ESTALE ? 0 : ret;
    }
    return ret;
}

bool listing_add(struct listing *listing, const char *name, uint64_t bytes, time_t modified)
{
    uint8_t value[VMM_MAX_NAME];
    size_t count = listing->count;

    if (strlen(name) >= OBJECT_NAME_BYTES || strchr(name, '/') != strrchr(name, '/') ||
        !hex_read(basename(name), value, sizeof(value)))
        return true;
    if (!(count & (count - 1))) {
        struct listed *longer = reallocarray(listing->list, 2 * count + 1, sizeof(*longer));

        if (!longer)
            return false;
        listing->list = longer;
    }
    listing->list[count] = (struct listed){.bytes = bytes, .modified = modified};
    memcpy(listing->list[listing->count++].name, name, strlen(name));
    return true;
}

static int compare_names(const void *one, const void *other)
{
    return strcmp(one, other);
}

const struct listed *listing_find(const struct listing *listing, const char *name)
{
    return listing->count
               ? bsearch(name, listing->list, listing->count, sizeof(struct listed), compare_names)
               : NULL;
}

int store_list(struct store *store, const char *folder, struct listing *listing,
               struct vmm_error *err)
{
    size_t count = 0;
    int ret = 0;

    *listing = (struct listing){0};
    for (int tries = 0, whole = 0; whole < 2; tries++) {
        ret = store->bucket->list(store->bucket, folder, listing, err);
        whole += !ret;
        if (ret && (ret != -EBADMSG || tries == READ_TRIES))
            return ret;
    }
    if (listing->count)
        qsort(listing->list, listing->count, sizeof(struct listed), compare_names);
    for (const struct listed *each = listing->list; each < listing->list + listing->count; each++) {
        struct listed *last = count ? &listing->list[count - 1] : NULL;

        if (strncmp(each->name, folder, strlen(folder)) != 0)
            continue;
        if (!last || strcmp(last->name, each->name) != 0)
            listing->list[count++] = *each;
        else if (each->modified > last->modified)
            last->modified = each->modified;
    }
    listing->count = count;
    return 0;
}

int store_get_manifest(struct store *store, const struct id *id, struct manifest *manifest,
                       struct vmm_error *err)
{
    char name[OBJECT_NAME_BYTES];
    struct bytes contents;
    int ret = store_get(store, object_name("manifests", id, name), MAX_MANIFEST_BYTES, &contents,
                        NULL, err);

    if (ret == -ENOENT)
        error_write(err, ret, "the store has lost %s", name);
    if (!ret)
        ret = manifest_read(contents, manifest, err);
    memcpy(manifest->outline.origin, id, sizeof(*id));
    free(contents.data);
    return ret;
}

struct crew {
    size_t count;
    int (*run)(void *opaque, size_t number, struct vmm_error *err);
    void *opaque;
    atomic_size_t next;
    atomic_bool failed;
    struct vmm_error error;
};

static void *work(void *opaque)
{
    struct crew *crew = opaque;
    struct vmm_error error;

    for (size_t number; !crew->failed && (number = crew->next++) < crew->count;)
        if (crew->run(crew->opaque, number, &error) && !atomic_exchange(&crew->failed, true))
            crew->error = error;
    return NULL;
}

int run_each(size_t count, int (*run)(void *opaque, size_t number, struct vmm_error *err),
             void *opaque, struct vmm_error *err)
{
    struct crew crew = {.count = count, .run = run, .opaque = opaque};
    pthread_t threads[THREADS - 1];
    size_t started = 0;

    while (started + 1 < min_u64(count, THREADS) &&
           !pthread_create(&threads[started], NULL, work, &crew))
        started++;
    work(&crew);
    while (started)
        pthread_join(threads[--started], NULL);
    return crew.failed ? error_copy(err, &crew.error) : 0;
}
