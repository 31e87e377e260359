#include "vmm/migrate/tls.h"

#include <dlfcn.h>
#include <gnutls/gnutls.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/key.h"
#include "vmm/base/util.h"

/* Loaded on first use: with the libraries that it needs, it would double every monitor's memory. */
#define TLS_LIBRARY "libgnutls.so.30"
#define TLS_CALLS(X)                                                                               \
    X(credentials_set)                                                                             \
    X(deinit)                                                                                      \
    X(handshake)                                                                                   \
    X(handshake_set_timeout)                                                                       \
    X(init)                                                                                        \
    X(priority_deinit)                                                                             \
    X(priority_init)                                                                               \
    X(priority_set)                                                                                \
    X(psk_allocate_client_credentials)                                                             \
    X(psk_allocate_server_credentials)                                                             \
    X(psk_free_client_credentials)                                                                 \
    X(psk_free_server_credentials)                                                                 \
    X(psk_set_client_credentials)                                                                  \
    X(psk_set_server_credentials_function)                                                         \
    X(record_check_pending)                                                                        \
    X(record_recv)                                                                                 \
    X(record_send)                                                                                 \
    X(session_get_ptr)                                                                             \
    X(session_set_ptr)                                                                             \
    X(strerror)                                                                                    \
    X(transport_set_ptr)                                                                           \
    X(transport_set_pull_function)                                                                 \
    X(transport_set_push_function)
#define DECLARE(name) typeof(gnutls_##name) *(name);
#define RESOLVE(name) found = found && (gnutls.name = dlsym(library, "gnutls_" #name));

static struct {
    TLS_CALLS(DECLARE)
    gnutls_alloc_function *allocate; /* set last */
} gnutls;

static void load_library(void)
{
    void *library = dlopen(TLS_LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    bool found = library;

    TLS_CALLS(RESOLVE)
    gnutls.allocate = found ? dlsym(library, "gnutls_malloc") : NULL;
}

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
    const struct tls *tls = gnutls.session_get_ptr(session);

    if (strcmp(identity, IDENTITY) != 0 || !(secret->data = (*gnutls.allocate)(KEY_BYTES)))
        return -1;
    memcpy(secret->data, tls->key->secret, KEY_BYTES);
    secret->size = KEY_BYTES;
    return 0;
}

static int make_credentials(struct tls_key *key, struct vmm_error *err)
{
    gnutls_datum_t secret = {key->secret, KEY_BYTES};
    int ret = gnutls.priority_init(&key->priorities, PRIORITIES, NULL);

    if (!ret)
        ret = gnutls.psk_allocate_client_credentials(&key->client);
    if (!ret)
        ret = gnutls.psk_set_client_credentials(key->client, IDENTITY, &secret, GNUTLS_PSK_KEY_RAW);
    if (!ret)
        ret = gnutls.psk_allocate_server_credentials(&key->server);
    if (ret)
        return error_set(err, ENOTSUP, "cannot set TLS 1.3 up: %s", gnutls.strerror(ret));
    gnutls.psk_set_server_credentials_function(key->server, find_secret);
    return 0;
}

int tls_key_load(const char *path, struct tls_key **out, struct vmm_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_library);
    if (!gnutls.allocate)
        return error_set(err, ELIBACC, "a key needs GnuTLS; install " TLS_LIBRARY);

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
        gnutls.priority_deinit(key->priorities);
    if (key->client)
        gnutls.psk_free_client_credentials(key->client);
    if (key->server)
        gnutls.psk_free_server_credentials(key->server);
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
    int ret = gnutls.init(&tls->session, flags);

    if (ret) {
        tls->session = NULL;
        return ret;
    }
    gnutls.session_set_ptr(tls->session, tls);
    gnutls.transport_set_ptr(tls->session, tls);
    gnutls.transport_set_pull_function(tls->session, pull);
    gnutls.transport_set_push_function(tls->session, push);
    gnutls.handshake_set_timeout(tls->session, 0);
    ret = gnutls.priority_set(tls->session, tls->key->priorities);
    /* With no other credentials, neither side can be talked into a certificate. */
    return ret ? ret
               : gnutls.credentials_set(tls->session, GNUTLS_CRD_PSK,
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
        return error_set(err, EIO, "cannot start TLS: %s", gnutls.strerror(ret));
    }
    *out = tls;
    return 0;
}

void tls_destroy(struct tls *tls)
{
    if (tls && tls->session)
        gnutls.deinit(tls->session);
    free(tls);
}

bool tls_buffered(struct tls *tls)
{
    return tls->input_start < tls->input_end || gnutls.record_check_pending(tls->session);
}

static bool must_wait(ssize_t result)
{
    return result == GNUTLS_E_AGAIN || result == GNUTLS_E_INTERRUPTED;
}

int tls_handshake(struct tls *tls, struct vmm_error *err)
{
    int ret;

    do
        ret = gnutls.handshake(tls->session);
    while (must_wait(ret) && tls->input_start < tls->input_end);
    if (must_wait(ret))
        return -EAGAIN;
    return ret ? error_set(err, EACCES, "the TLS handshake failed (%s)", gnutls.strerror(ret)) : 0;
}

ssize_t tls_read(struct tls *tls, void *buffer, size_t length, struct vmm_error *err)
{
    ssize_t got;

    do
        got = gnutls.record_recv(tls->session, buffer, length);
    while (must_wait(got) && tls->input_start < tls->input_end);
    if (must_wait(got))
        return -EAGAIN;
    /* The protocol has its own last word, so TLS's is neither sent nor missed. */
    if (got == GNUTLS_E_PREMATURE_TERMINATION || got == GNUTLS_E_PULL_ERROR)
        return 0;
    return got < 0
               ? error_set(err, EBADMSG, "a TLS record is damaged (%s)", gnutls.strerror((int)got))
               : got;
}

ssize_t tls_write(struct tls *tls, const void *data, size_t length, struct vmm_error *err)
{
    if (BUFFER_BYTES - tls->output_bytes < RECORD_ROOM_BYTES)
        return 0;

    ssize_t taken = gnutls.record_send(tls->session, data, length);

    return taken < 0 ? error_set(err, EIO, "cannot encrypt: %s", gnutls.strerror((int)taken))
                     : taken;
}

struct iovec tls_take_output(struct tls *tls)
{
    struct iovec output = {tls->output, tls->output_bytes};

    tls->output_bytes = 0;
    return output;
}
