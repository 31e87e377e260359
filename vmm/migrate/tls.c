#include "vmm/migrate/tls.h"

#include <gnutls/gnutls.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/util.h"
#include "vmm/migrate/key.h"

#define IDENTITY "libvmm"
#define PRIORITIES                                                                                 \
    "NORMAL:-VERS-ALL:+VERS-TLS1.3:-KX-ALL:+ECDHE-PSK:-GROUP-ALL:+GROUP-X25519:-CIPHER-ALL:"       \
    "+AES-128-GCM:+CHACHA20-POLY1305"

/* A system call for each record of 16 KiB would cost more than the cipher does. */
#define BUFFER_BYTES (256 * KIB)
/* A record, and a key update before it. */
#define RECORD_ROOM_BYTES (17 * KIB)

struct tls_key {
    uint8_t secret[KEY_BYTES];
    gnutls_priority_t priorities;
    gnutls_psk_client_credentials_t client;
    gnutls_psk_server_credentials_t server;
};

struct tls {
    gnutls_session_t session;
    struct tls_key *key;
    int fd;
    size_t input_start, input_end, output_bytes;
    uint8_t *input, *output;
};

static int find_secret(gnutls_session_t session, const char *identity, gnutls_datum_t *secret)
{
    const struct tls *tls = gnutls_session_get_ptr(session);

    if (strcmp(identity, IDENTITY) != 0 || !(secret->data = gnutls_malloc(KEY_BYTES)))
        return -1;
    memcpy(secret->data, tls->key->secret, KEY_BYTES);
    secret->size = KEY_BYTES;
    return 0;
}

static int make_credentials(struct tls_key *key, struct vmm_error *err)
{
    gnutls_datum_t secret = {key->secret, KEY_BYTES};
    int ret = gnutls_priority_init(&key->priorities, PRIORITIES, NULL);

    if (!ret)
        ret = gnutls_psk_allocate_client_credentials(&key->client);
    if (!ret)
        ret = gnutls_psk_set_client_credentials(key->client, IDENTITY, &secret, GNUTLS_PSK_KEY_RAW);
    if (!ret)
        ret = gnutls_psk_allocate_server_credentials(&key->server);
    if (ret)
        return error_set(err, ENOTSUP, "cannot set TLS 1.3 up: %s", gnutls_strerror(ret));
    gnutls_psk_set_server_credentials_function(key->server, find_secret);
    return 0;
}

int tls_key_load(const char *path, struct tls_key **out, struct vmm_error *err)
{
    struct tls_key *key = calloc(1, sizeof(*key));
    int ret = key ? key_read(path, key->secret, err) : error_no_memory(err);

    if (!ret)
        ret = make_credentials(key, err);
    if (ret)
        tls_key_free(key);
    else
        *out = key;
    return ret;
}

void tls_key_free(struct tls_key *key)
{
    if (!key)
        return;
    if (key->priorities)
        gnutls_priority_deinit(key->priorities);
    if (key->client)
        gnutls_psk_free_client_credentials(key->client);
    if (key->server)
        gnutls_psk_free_server_credentials(key->server);
    explicit_bzero(key, sizeof(*key));
    free(key);
}

static ssize_t pull(gnutls_transport_ptr_t opaque, void *buffer, size_t length)
{
    struct tls *tls = opaque;

    if (tls->input_start == tls->input_end) {
        ssize_t got = recv(tls->fd, tls->input, BUFFER_BYTES, MSG_DONTWAIT);

        if (got <= 0)
            return got;
        tls->input_start = 0;
        tls->input_end = (size_t)got;
    }
    length = min_u64(length, tls->input_end - tls->input_start);
    memcpy(buffer, tls->input + tls->input_start, length);
    tls->input_start += length;
    return (ssize_t)length;
}

static ssize_t push(gnutls_transport_ptr_t opaque, const void *data, size_t length)
{
    struct tls *tls = opaque;

    if (length > BUFFER_BYTES - tls->output_bytes) {
        errno = ENOBUFS;
        return -1;
    }
    memcpy(tls->output + tls->output_bytes, data, length);
    tls->output_bytes += length;
    return (ssize_t)length;
}

static int open_session(struct tls *tls, bool server)
{
    unsigned flags = (server ? GNUTLS_SERVER : GNUTLS_CLIENT) | GNUTLS_NONBLOCK | GNUTLS_NO_TICKETS;
    int ret = gnutls_init(&tls->session, flags);

    if (ret) {
        tls->session = NULL;
        return ret;
    }
    gnutls_session_set_ptr(tls->session, tls);
    gnutls_transport_set_ptr(tls->session, tls);
    gnutls_transport_set_pull_function(tls->session, pull);
    gnutls_transport_set_push_function(tls->session, push);
    gnutls_handshake_set_timeout(tls->session, 0);
    ret = gnutls_priority_set(tls->session, tls->key->priorities);
    /* With no other credentials, neither side can be talked into a certificate. */
    return ret ? ret
               : gnutls_credentials_set(tls->session, GNUTLS_CRD_PSK,
                                        server ? (void *)tls->key->server : tls->key->client);
}

int tls_create(struct tls_key *key, bool server, int fd, struct tls **out, struct vmm_error *err)
{
    struct tls *tls = malloc(sizeof(*tls) + 2 * BUFFER_BYTES);
    int ret;

    if (!tls)
        return error_no_memory(err);
    *tls = (struct tls){.key = key, .fd = fd, .input = (uint8_t *)(tls + 1)};
    tls->output = tls->input + BUFFER_BYTES;
    ret = open_session(tls, server);
    if (ret) {
        tls_destroy(tls);
        return error_set(err, EIO, "cannot start TLS: %s", gnutls_strerror(ret));
    }
    *out = tls;
    return 0;
}

void tls_destroy(struct tls *tls)
{
    if (tls && tls->session)
        gnutls_deinit(tls->session);
    free(tls);
}

bool tls_buffered(struct tls *tls)
{
    return tls->input_start < tls->input_end || gnutls_record_check_pending(tls->session);
}

static bool must_wait(ssize_t result)
{
    return result == GNUTLS_E_AGAIN || result == GNUTLS_E_INTERRUPTED;
}

int tls_handshake(struct tls *tls, struct vmm_error *err)
{
    int ret;

    do
        ret = gnutls_handshake(tls->session);
    while (must_wait(ret) && tls->input_start < tls->input_end);
    if (must_wait(ret))
        return -EAGAIN;
    return ret ? error_set(err, EACCES, "the TLS handshake failed (%s)", gnutls_strerror(ret)) : 0;
}

ssize_t tls_read(struct tls *tls, void *buffer, size_t length, struct vmm_error *err)
{
    ssize_t got;

    do
        got = gnutls_record_recv(tls->session, buffer, length);
    while (must_wait(got) && tls->input_start < tls->input_end);
    if (must_wait(got))
        return -EAGAIN;
    /* The protocol has its own last word, so TLS's is neither sent nor missed. */
    if (got == GNUTLS_E_PREMATURE_TERMINATION || got == GNUTLS_E_PULL_ERROR)
        return 0;
    return got < 0
               ? error_set(err, EBADMSG, "a TLS record is damaged (%s)", gnutls_strerror((int)got))
               : got;
}

ssize_t tls_write(struct tls *tls, const void *data, size_t length, struct vmm_error *err)
{
    if (BUFFER_BYTES - tls->output_bytes < RECORD_ROOM_BYTES)
        return 0;

    ssize_t taken = gnutls_record_send(tls->session, data, length);

    return taken < 0 ? error_set(err, EIO, "cannot encrypt: %s", gnutls_strerror((int)taken))
                     : taken;
}

struct iovec tls_take_output(struct tls *tls)
{
    struct iovec output = {tls->output, tls->output_bytes};

    tls->output_bytes = 0;
    return output;
}
