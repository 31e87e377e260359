/*
 * The porter: a small process that stays outside the monitor's confinement and does for it what it
 * no longer may. It opens the VM's own files, which are those of the command line and those that a
 * client lends it, and moves and removes the control socket, for which it keeps root's privileges.
 * It trusts nothing that the monitor says.
 */
#pragma once

#include "vmm/cli/grants.h"

#include <jansson.h>
#include <libvmm.h>

struct errand {
    enum {
        ERRAND_OPEN,      /* `name`, or with "." the folder or a file with no name in it */
        ERRAND_REOPEN,    /* `file`, for reading */
        ERRAND_NAME_FILE, /* gives `file`, which has none, a name */
        ERRAND_LINK,      /* `text` becomes `name` as well */
        ERRAND_RENAME,    /* or instead */
        ERRAND_UNLINK,
        ERRAND_BIND,        /* `file`, a socket */
        ERRAND_MAKE_FOLDER, /* at the path `text` */
        ERRAND_LEND,        /* `flags` are rights. From the monitor, `file` is its client */
        ERRAND_TAKE_NAME,   /* `text`, as name_take_path() */
        ERRAND_SETTLE,
    } kind;
    int folder, file; /* descriptors, or -1 */
    unsigned flags, mode;
    char name[NAME_MAX + 1], text[PATH_MAX];
};

struct porter_options {
    int listener;     /* of the control socket, or -1 */
    const char *user; /* as whom it opens files, or NULL */
    bool any_file;    /* every file becomes the VM's own, until porter_settle() */
};

/* Before there are threads, and after grants_add_path(). */
int porter_start(const struct porter_options *options, struct vmm_error *err);

/* Returns a descriptor or 0, or -1 with errno. `err` may be NULL. Safe in a signal handler. */
int porter_run(const struct errand *errand, struct vmm_error *err);

/* These three also do without a porter. */
int porter_take_name(const char *name, struct vmm_error *err);
void porter_settle(void);
void porter_dismiss(void);

/* In the monitor: the client of this connection has named the files in that request. */
void porter_admit(int client, const json_t *body);

/* In a client: lends the monitor the files of a request. False if its porter is out of reach. */
bool porter_lend(pid_t monitor, const json_t *body);

/* The porter's process. `link` leads to the monitor, and clients connect to `door`. */
_Noreturn void porter_serve(int link, int door, const struct porter_options *options);
