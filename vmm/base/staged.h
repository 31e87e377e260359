/* A file that appears under its name whole or not at all. Control threads only. */
#pragma once

#include <limits.h>

#include "vmm/base/error.h"

/* Starts zeroed. */
struct staged_file {
    char path[PATH_MAX]; /* with its folder made canonical */
    int folder_fd, fd;
    bool is_new;        /* set it to refuse to replace a file */
    char temporary[32]; /* its name in the folder meanwhile; empty while it has none */
};

/* Makes an empty file of mode 0600. With `follow`, a symbolic link's target is what it replaces. */
int staged_open(struct staged_file *file, const char *path, bool follow, struct vmm_error *err);

/* Does all that can run out of space; with `durable`, that includes reaching the disk. */
int staged_prepare(struct staged_file *file, bool durable, struct vmm_error *err);

/* Gives a prepared file its name. */
int staged_publish(struct staged_file *file, struct vmm_error *err);

/* Makes the name last. */
int staged_sync_folder(struct staged_file *file, struct vmm_error *err);

/* Removes the file unless it has been published. */
void staged_close(struct staged_file *file);
