#include "vmm/store/seal.h"

#include <gnutls/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "vmm/base/util.h"

#define MAGIC        "VMMSTO"
#define HEADER_BYTES 8 /* that, the version, and whether it is encrypted */
#define NONCE_BYTES  12
#define TAG_BYTES    16
#define LEVEL        3
#define KEY_PURPOSE  "libvmm store 1"

/* A thread's, since making one costs as much as a frame. */
struct contexts {
    ZSTD_CCtx *packing;
    ZSTD_DCtx *unpacking;
};

static pthread_key_t contexts_key;
static _Thread_local struct contexts contexts;

static void free_contexts(void *own)
{
    ZSTD_freeCCtx(((struct contexts *)own)->packing);
    ZSTD_freeDCtx(((struct contexts *)own)->unpacking);
}

static void make_key(void)
{
    pthread_key_create(&contexts_key, free_contexts);
}

static bool have_contexts(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (!contexts.packing && !contexts.unpacking) {
        pthread_once(&once, make_key);
        pthread_setspecific(contexts_key, &contexts);
        contexts = (struct contexts){ZSTD_createCCtx(), ZSTD_createDCtx()};
    }
    return contexts.packing && contexts.unpacking;
}

/* The file's own key may also be a migration's. */
int cipher_open(struct cipher *cipher, const char *key_file, struct vmm_error *err)
{
    uint8_t key[KEY_BYTES];
    int ret = key_file ? key_read(key_file, key, err) : 0;

    cipher->on = key_file;
    if (!ret && key_file &&
        gnutls_hmac_fast(GNUTLS_MAC_SHA256, key, sizeof(key), KEY_PURPOSE, strlen(KEY_PURPOSE),
                         cipher->key))
        ret = error_set(err, ENOTSUP, "GnuTLS refuses HMAC-SHA256");
    explicit_bzero(key, sizeof(key));
    return ret;
}

void digest_of(const void *data, size_t length, uint8_t digest[DIGEST_BYTES])
{
    if (gnutls_hash_fast(GNUTLS_DIG_SHA256, length ? data : "", length, digest))
        abort();
}

char *hex_of(const void *data, size_t length, char *text)
{
    size_t room = 2 * length + 1;

    gnutls_hex_encode(&(gnutls_datum_t){(unsigned char *)data, (unsigned)length}, text, &room);
    return text;
}

size_t hex_read(const char *text, void *data, size_t capacity)
{
    size_t digits = strlen(text);

    return digits % 2 || strspn(text, "0123456789abcdef") != digits ||
                   gnutls_hex_decode(&(gnutls_datum_t){(unsigned char *)text, (unsigned)digits},
                                     data, &capacity)
               ? 0
               : capacity;
}

/* In place, on `length` bytes, which the nonce and the tag follow. */
static bool crypt_in_place(const struct cipher *cipher, bool encrypt, const char *label,
                           uint8_t *data, size_t length)
{
    uint8_t *nonce = data + length, *tag = nonce + NONCE_BYTES;
    gnutls_datum_t key = {(unsigned char *)cipher->key, KEY_BYTES};
    giovec_t bound = {(void *)label, strlen(label)}, text = {data, length};
    gnutls_aead_cipher_hd_t handle;

    if (gnutls_aead_cipher_init(&handle, GNUTLS_CIPHER_AES_256_GCM, &key))
        return false;

    bool failed = encrypt ? gnutls_rnd(GNUTLS_RND_NONCE, nonce, NONCE_BYTES) ||
                                gnutls_aead_cipher_encryptv2(handle, nonce, NONCE_BYTES, &bound, 1,
                                                             &text, 1, tag, &(size_t){TAG_BYTES})
                          : gnutls_aead_cipher_decryptv2(handle, nonce, NONCE_BYTES, &bound, 1,
                                                         &text, 1, tag, TAG_BYTES);

    gnutls_aead_cipher_deinit(handle);
    return !failed;
}

size_t frame_bound(size_t length)
{
    return ZSTD_compressBound(length) + NONCE_BYTES + TAG_BYTES;
}

static size_t pack(const struct cipher *cipher, const char *label, struct bytes in, uint8_t *out)
{
    size_t length = have_contexts()
                        ? ZSTD_compressCCtx(contexts.packing, out, ZSTD_compressBound(in.length),
                                            in.data, in.length, LEVEL)
                        : 0;

    if (!length || ZSTD_isError(length))
        return 0;
    if (!cipher->on)
        return length;
    return crypt_in_place(cipher, true, label, out, length) ? length + NONCE_BYTES + TAG_BYTES : 0;
}

static bool decrypt(const struct cipher *cipher, const char *label, struct bytes *in)
{
    if (!cipher->on)
        return true;
    if (in->length <= NONCE_BYTES + TAG_BYTES)
        return false;
    in->length -= NONCE_BYTES + TAG_BYTES;
    return crypt_in_place(cipher, false, label, in->data, in->length);
}

static bool expand(struct bytes in, void *data, size_t length)
{
    return have_contexts() &&
           ZSTD_decompressDCtx(contexts.unpacking, data, length, in.data, in.length) == length;
}

size_t frame_pack(const struct cipher *cipher, const void *data, size_t length, uint8_t *out)
{
    return pack(cipher, "frame", (struct bytes){(uint8_t *)data, length}, out);
}

bool frame_unpack(const struct cipher *cipher, struct bytes in, void *data, size_t length)
{
    return decrypt(cipher, "frame", &in) && expand(in, data, length);
}

/* Of the name, and of all that comes before it in the object. */
static void sum_up(const char *name, const uint8_t *data, size_t length, uint8_t sum[DIGEST_BYTES])
{
    uint8_t parts[2][DIGEST_BYTES];

    digest_of(name, strlen(name), parts[0]);
    digest_of(data, length, parts[1]);
    digest_of(parts, sizeof(parts), sum);
}

int envelope_close(const struct cipher *cipher, const char *name, struct bytes contents,
                   struct bytes *out, struct vmm_error *err)
{
    uint8_t *data = out->data = malloc(HEADER_BYTES + frame_bound(contents.length) + DIGEST_BYTES);
    size_t length = data ? pack(cipher, name, contents, data + HEADER_BYTES) : 0;

    if (!length)
        return error_no_memory(err);
    memcpy(data, MAGIC, sizeof(MAGIC));
    data[HEADER_BYTES - 2] = STORE_VERSION;
    data[HEADER_BYTES - 1] = cipher->on;
    length += HEADER_BYTES;
    sum_up(name, data, length, data + length);
    out->length = length + DIGEST_BYTES;
    return 0;
}

int envelope_open(const struct cipher *cipher, const char *name, struct bytes in, size_t most_bytes,
                  struct bytes *contents, struct vmm_error *err)
{
    uint8_t sum[DIGEST_BYTES];

    *contents = (struct bytes){0};
    if (in.length < HEADER_BYTES + DIGEST_BYTES || memcmp(in.data, MAGIC, strlen(MAGIC)) != 0)
        return error_set(err, EBADMSG, "%s is damaged, or is not a store's", name);
    in.length -= DIGEST_BYTES;
    sum_up(name, in.data, in.length, sum);
    if (memcmp(sum, in.data + in.length, DIGEST_BYTES) != 0)
        return error_set(err, EBADMSG, "%s is damaged: its digest is wrong", name);
    if (in.data[HEADER_BYTES - 2] != STORE_VERSION)
        return error_set(err, ENOTSUP, "the store is of version %u; use a newer vmm",
                         in.data[HEADER_BYTES - 2]);
    if (in.data[HEADER_BYTES - 1] != cipher->on)
        return error_set(err, EKEYREJECTED, "the store is %s",
                         cipher->on ? "not encrypted; leave out --key, or use another store"
                                    : "encrypted; give its --key");

    struct bytes body = {in.data + HEADER_BYTES, in.length - HEADER_BYTES};

    if (!decrypt(cipher, name, &body))
        return error_set(err, EKEYREJECTED, "the --key is not the store's, or %s is forged", name);

    unsigned long long length = ZSTD_getFrameContentSize(body.data, body.length);

    if (length > most_bytes)
        return error_set(err, EBADMSG, "%s is damaged: it is too large", name);
    *contents = (struct bytes){malloc(length + 1), length};
    if (!contents->data)
        return error_no_memory(err);
    return expand(body, contents->data, length)
               ? 0
               : error_set(err, EBADMSG, "%s is damaged: it cannot be unpacked", name);
}
