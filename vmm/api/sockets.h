/* Control sockets: where they live, and making, reaching and removing them. */
#pragma once

#include <libvmm.h>
#include <limits.h>

#include "vmm/common/unix_socket.h"

#define SOCKET_SUFFIX       ".sock"
#define DEFAULT_NAME_FORMAT "vm-%d" /* of the process id */

/* The private folder that holds named VMs' sockets. With `create` it is made if it is missing. */
int sockets_folder(char folder[PATH_MAX], bool create, struct vmm_error *err);

/* Refuses a name that cannot be a VM's. */
int sockets_check_name(const char *name, struct vmm_error *err);

int sockets_path_of(const char *name, bool create, char path[PATH_MAX], struct vmm_error *err);

/* Returns a non-blocking listener with mode 0600, and owns it. A stale socket is replaced. */
int sockets_listen(const char *path, struct vmm_error *err);

/* Adds a socket that this process has just made to those that sockets_remove_owned() removes. */
void sockets_own(const char *path);

/* Leaves alone any that has been replaced since. Any thread; safe in a signal handler. */
void sockets_remove_owned(void);
