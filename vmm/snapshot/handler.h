/* Hands guest memory to an outside page-fault handler, by Firecracker's handshake. Control only. */
#pragma once

#include "vmm/machine/machine.h"

struct handler_link;

/* From then on the machine fails if the handler goes away. Free `*link` even after a failure. */
int handler_connect(struct machine *machine, const char *socket_path, struct handler_link **link,
                    struct vmm_error *err);

/* NULL is allowed. */
void handler_disconnect(struct handler_link *link);
