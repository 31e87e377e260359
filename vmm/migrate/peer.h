/*
 * A broken link says nothing about whether the peer lives, unless both are on one host: there its
 * process can be watched. Control threads only.
 */
#pragma once

#include "vmm/migrate/wire.h"

struct process_identity peer_identify_self(void);

/* A descriptor that is readable once the process has ended, or -1 if it cannot be found here. */
int peer_watch(const struct link *link, const struct process_identity *process);

bool peer_has_ended(int watch_fd);
