/* Landlock, which leaves the monitor the system's files and no others but through its porter. */
#pragma once

#include "vmm/cli/host.h"

/* Whether confine_files() would do anything. */
bool confine_is_possible(const struct host_options *host);

/* Makes the files that the options name the VM's own. Call it before the porter starts. */
void confine_grant(const struct host_options *host);

/* Before there are threads. */
int confine_files(const struct host_options *host, struct vmm_error *err);
