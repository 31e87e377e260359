/* What a new monitor needs in order to take a running one's place, as /proc shows it. */
#pragma once

#include "vmm/cli/command.h"

#include <sys/types.h>

struct predecessor {
    pid_t pid;
    uid_t uid; /* that it runs as now */
    int streams[3];
    char *text, **words; /* its command line */
    char **flags;        /* those that the successor needs too, ending with NULL */
    size_t flag_count;
    const char *console_path;
};

/* Also changes to its folder. Refuses a monitor that cannot be replaced from here. */
int predecessor_study(const char *socket_path, struct predecessor *old, struct vmm_error *err);

void predecessor_free(struct predecessor *old);
