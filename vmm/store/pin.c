#include "vmm/store/pin.h"

#include <stdlib.h>
#include <string.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

/* A reader that loses its pin may lose its guest, while a writer only has to start again. */
#define READER_LIFETIME_S (24 * 60 * 60)
#define READER_RENEWAL_MS (10 * 60 * 1000)
#define WRITER_LEASES     3
#define PARTING_MS        3000

static void code_pin(struct codec *codec, struct pin_contents *contents)
{
    codec_bool(codec, &contents->writing);
    codec_bool(codec, &contents->revoked);
    codec_bytes(codec, &contents->manifest, sizeof(contents->manifest));
    codec_u64(codec, &contents->lifetime_s);
    codec_u64(codec, &contents->serial);
    codec_string(codec, contents->snapshot, sizeof(contents->snapshot));
}

int pin_read(struct store *store, const char *name, struct pin_contents *contents, struct tag *tag,
             struct vmm_error *err)
{
    struct bytes bytes;
    int ret = store_get(store, name, MAX_SMALL_BYTES, &bytes, tag, err);
    struct codec codec = codec_reader(bytes.data, bytes.length);

    if (!ret) {
        code_pin(&codec, contents);
        ret = codec_finish(&codec, name, err);
    }
    free(bytes.data);
    return ret;
}

int pin_write(struct store *store, const char *name, struct pin_contents *contents,
              const struct tag *expected, struct vmm_error *err)
{
    uint8_t buffer[256];
    struct codec codec = codec_writer(buffer, sizeof(buffer));

    contents->serial = host_nonce();
    code_pin(&codec, contents);
    return store_put(store, name, (struct bytes){buffer, codec.position}, expected, NULL, err);
}

static int check(struct pin *pin, struct tag *tag, struct vmm_error *err)
{
    struct pin_contents found;
    int ret = pin_read(pin->store, pin->name, &found, tag, err);

    if (ret == -ENOENT || (!ret && found.revoked))
        return error_set(err, ETIMEDOUT,
                         "the save was silent for so long that a collection has "
                         "taken it for dead; try again");
    return ret;
}

int pin_check(struct pin *pin, struct vmm_error *err)
{
    return check(pin, NULL, err);
}

static void *keep(void *opaque)
{
    struct pin *pin = opaque;
    struct pin_contents contents = pin->contents;
    uint64_t period_ms = contents.writing ? pin->store->lease_ms / 2 : READER_RENEWAL_MS;
    struct tag tag;

    patience.total_ms = patience.request_ms = PARTING_MS;
    for (bool ended = false; !ended;) {
        uint64_t deadline_ns = deadline_after_ms((int64_t)period_ms);

        pthread_mutex_lock(&pin->lock);
        while (!pin->ended && cond_wait_until(&pin->ending, &pin->lock, deadline_ns))
            continue;
        ended = pin->ended;
        pthread_mutex_unlock(&pin->lock);
        if (!ended && !(contents.writing && check(pin, &tag, NULL)))
            pin_write(pin->store, pin->name, &contents, contents.writing ? &tag : NULL, NULL);
    }
    return NULL;
}

int pin_place(struct pin *pin, struct store *store, bool writing, const struct id *manifest,
              struct vmm_error *err)
{
    struct id id = id_new();

    *pin = (struct pin){
        .store = store,
        .contents = {.writing = writing,
                     .manifest = *manifest,
                     .lifetime_s = writing ? div_round_up(WRITER_LEASES * store->lease_ms, 1000)
                                           : READER_LIFETIME_S},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .ending = PTHREAD_COND_INITIALIZER,
        .placed = true};
    memcpy(pin->contents.snapshot, store->name, sizeof(store->name));

    /* A writer's is conditional, or a late repeat of this request could undo a revocation. */
    int ret = pin_write(store, object_name("pins", &id, pin->name), &pin->contents,
                        writing ? &(struct tag){""} : NULL, err);

    if (ret && ret != -ESTALE)
        return ret;
    pin->kept = !pthread_create(&pin->thread, NULL, keep, pin);
    return pin->kept ? 0 : error_set(err, EAGAIN, "cannot start a thread");
}

void pin_remove(struct pin *pin)
{
    struct patience before = patience;

    if (pin->kept) {
        pthread_mutex_lock(&pin->lock);
        pin->ended = true;
        pthread_cond_signal(&pin->ending);
        pthread_mutex_unlock(&pin->lock);
        pthread_join(pin->thread, NULL);
    }
    patience = (struct patience){.total_ms = PARTING_MS, .request_ms = PARTING_MS};
    if (pin->placed)
        pin->store->bucket->remove(pin->store->bucket, pin->name, NULL);
    patience = before;
    pin->placed = pin->kept = false;
}
