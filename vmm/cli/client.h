/* Talking to a running monitor. `vm` is a name or, if it holds a slash, a socket's path. */
#pragma once

#include "vmm/api/schema.h"
#include "vmm/cli/command.h"

#include <sys/types.h>

#define END_PATIENCE_MS    30000
#define CLIENT_PATIENCE_MS 60000

/* Returns a connection, or a negative errno. */
int client_connect(const char *vm, struct vmm_error *err);

/* The process at the other end, or 0. */
pid_t client_peer(int connection);

/*
 * Connects and sends a request, unless the monitor has been stopped by a signal. Takes over `body`,
 * which may be NULL. Returns the connection.
 */
int client_send(const char *vm, const char *method, const char *path, json_t *body,
                struct vmm_error *err);

/*
 * Waits up to `timeout_ms` (-1: for ever) for the answer, and closes the connection. The caller
 * frees `*reply`, which is NULL if there is no body. `reply` may be NULL. A monitor's refusal is
 * -EREMOTEIO, or -EAGAIN if it is worth trying again.
 */
int client_receive(int connection, int timeout_ms, json_t **reply, struct vmm_error *err);

/* Both steps, with no time limit except for a GET. */
int client_call(const char *vm, const char *method, const char *path, json_t *body, json_t **reply,
                struct vmm_error *err);

/* A PUT that is answered with a descriptor. Returns that. */
int client_call_for_fd(const char *vm, const char *path, json_t *body, struct vmm_error *err);

/* Waits for the VM's latest job other than a migration. */
int client_await_job(const char *vm, json_t **report, struct vmm_error *err);

/* Returns a stream to a vsock port in the guest, or -EAGAIN while nothing listens there. */
int client_vsock_connect(const char *vm, uint32_t port, int timeout_ms, struct vmm_error *err);

/* The statistics of this user's named VMs, by name, as a JSON array. NULL after an error. */
json_t *client_list(struct vmm_error *err);

/* Adds a path, made absolute for the monitor's sake, after `prefix`. Does nothing for NULL. */
int put_path(json_t *body, const char *key, const char *prefix, const char *path,
             struct vmm_error *err);

/* Whether the monitor has ended, and let go of its name and files, within a while. */
bool client_await_end(const char *vm, pid_t monitor);
