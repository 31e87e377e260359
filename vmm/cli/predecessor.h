/* What a new monitor needs in order to take a running one's place or be its child, as /proc shows
 * it. */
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
    bool forking, has_image;
};

/* Also changes to its folder. Refuses a monitor that cannot be replaced from here. */
int predecessor_study(const char *socket_path, struct predecessor *old, struct vmm_error *err);

/* The same for a fork, with no streams. Also gives the path of the socket, good from that folder.
 */
int predecessor_study_parent(const char *vm, char *socket_path, struct predecessor *old,
                             struct vmm_error *err);

void predecessor_free(struct predecessor *old);
