/* Where a monitor's control socket is, and how a name passes from one monitor to the next. */
#pragma once

#include "vmm/api/monitor.h"
#include "vmm/cli/host.h"

#define SUCCESSOR_SUFFIX ".new" /* of the socket of a monitor that is about to replace another */

/* Names the monitor. `*listener` stays negative if it has to do without a socket. */
int name_listen(struct monitor *monitor, const struct host_options *host, int *listener,
                struct vmm_error *err);

/* The path that the VM is known by, as long as it has taken no other. */
const char *name_path(void);

/* Whether that path now leads to another monitor. */
bool name_has_passed_on(void);

/* Has the control socket take the path that it was to have, or else that of the name. */
int name_take_path(const char *name, struct vmm_error *err);

/* A vmm_arrival_fn, whose `opaque` is the monitor. */
void name_arrived(void *opaque, const char *name);
