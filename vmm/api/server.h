/* HTTP on the control socket. A process has one server, which its main thread starts and stops. */
#pragma once

#include "vmm/api/monitor.h"

#define MAX_CONNECTIONS 64

/* Serves a listening socket from threads of its own. */
int server_start(struct monitor *monitor, int listener, struct vmm_error *err);

/* Lets requests in progress finish. Returns false if one is stuck, and still uses the monitor. */
bool server_stop(void);
