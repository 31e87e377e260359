/*
 * TLS 1.3 with a pre-shared key and a fresh X25519 exchange. Nothing here blocks: records are read
 * from a non-blocking socket, and written to a buffer that the caller sends. After the handshake,
 * one thread may read while another writes.
 */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "vmm/base/error.h"

struct tls_key;
struct tls;

int tls_key_load(const char *path, struct tls_key **key, struct vmm_error *err);
void tls_key_free(struct tls_key *key);

/* `key` and `fd` must outlive it. */
int tls_create(struct tls_key *key, bool server, int fd, struct tls **tls, struct vmm_error *err);
void tls_destroy(struct tls *tls);

/* 0, or -EAGAIN until the socket is readable, or a failure. Send the output after each call. */
int tls_handshake(struct tls *tls, struct vmm_error *err);

/* Returns how many bytes it read, 0 at the end of the stream, -EAGAIN, or a failure. */
ssize_t tls_read(struct tls *tls, void *buffer, size_t length, struct vmm_error *err);

/* Whether a read may succeed although the socket is not readable. */
bool tls_buffered(struct tls *tls);

/* Returns how many bytes it took, or a failure. 0 means that the output must be sent first. */
ssize_t tls_write(struct tls *tls, const void *data, size_t length, struct vmm_error *err);

/* Takes the output so far, which is valid until the next write. */
struct iovec tls_take_output(struct tls *tls);
