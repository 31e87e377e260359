/*
 * A VM that has a home in a store. vmm-store keeps its lease. A thread here passes that on to the
 * vCPUs, and saves, parks or hands over the VM when it is time.
 */
#pragma once

#include "vmm/api/monitor.h"
#include "vmm/cli/host.h"
#include "vmm/cli/store.h"
#include "vmm/common/store_wire.h"

struct home_options {
    struct store_options store;
    const char *advertise;
    uint64_t save_ms, park_ms;
    bool linger;
};

/* Waits until it is clear how the VM is to start. Before the monitor is set up. */
int home_open(const struct home_options *options, enum store_start *start, struct vmm_error *err);

/* Makes the monitor's VM. Unless it is to boot, which the caller then does, it is started too. */
int home_start(struct monitor *monitor, const struct host_options *host, struct vmm_error *err);

/* The rest do nothing for a VM that has no home. This asks for it to be handed over or parked. */
bool home_leave(void);

/* Whether the process is to stay once the VM has gone. */
bool home_lingers(void);

/* Once the VM has exited: gives the lease up. Returns why the home has ended the VM, or NULL. */
const char *home_close(void);
