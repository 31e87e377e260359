/*
 * Three ways from the settings to a VM. The caller holds monitor->start_lock, or is the only
 * thread. After a failure the monitor is as it was, so that the client can mend the cause and try
 * again.
 */
#pragma once

#include "vmm/api/settings.h"

extern const struct field load_fields[], receive_fields[];

int launch_boot(struct monitor *monitor, struct vmm_error *err);

/* `body` has been checked against load_fields. */
int launch_load(struct monitor *monitor, const json_t *body, struct vmm_error *err);

/* `body` has been checked against receive_fields. The reply has the address that it listens on. */
int launch_receive(struct monitor *monitor, const json_t *body, json_t **reply,
                   struct vmm_error *err);
