/* The metadata store, which can be filled before there is a VM. */
#pragma once

#include "vmm/api/monitor.h"

int mmds_load_file(struct monitor *monitor, const char *path, struct vmm_error *err);

/* With start_lock held: gives the document to a VM that is about to start. */
int mmds_give(struct monitor *monitor, struct vmm *vm, struct vmm_error *err);
