/* The files that are a VM's own, as its porter keeps track of them. */
#pragma once

#include <libvmm.h>
#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

enum right {
    RIGHT_READ = 1,
    RIGHT_WRITE = 2,  /* and to make, replace or remove it, and to have temporary files beside it */
    RIGHT_BASES = 4,  /* it is a snapshot, whose bases may be read */
    RIGHT_SOCKET = 8, /* to make or remove a socket there */
    RIGHT_FOLDER = 16, /* to make it, and new files in it */
    RIGHT_LIST = 32,   /* a folder that was given for a file, which the monitor has to find out */
};

#define RIGHT_CHANGE (RIGHT_READ | RIGHT_WRITE)

/* By path, to whatever file that leads to when it is asked for. NULL is allowed. */
void grants_add_path(const char *path, unsigned rights);

/* By a name in a folder. When there are too many of these the oldest is forgotten. */
void grants_add(int folder, const char *name, unsigned rights);

/* The rights to that name or, for NULL, all rights to and in the folder. */
unsigned grants_find(int folder, const char *name);

/* Whether the path is of a folder that is granted, or leads to one. */
bool grants_lead_to_folder(const char *path);

/* Whether the file is the base of a snapshot that has RIGHT_BASES and has been noted. */
bool grants_want_base(int file, struct vmm_error *why);
void grants_note_snapshot(int file);

/* Opens a path's folder, only as a place, and gives its last name. Returns -1 with errno. */
int open_place(int at, const char *path, char name[NAME_MAX + 1]);
