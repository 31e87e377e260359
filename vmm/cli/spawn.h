/* Other programs that do work for a command, and what they have to say when they fail. */
#pragma once

#include <libvmm.h>
#include <sys/types.h>

/* A file of bounded size for a program's errors, or a negative errno. */
int complaints_open(struct vmm_error *err);

/* Fails with their first line, or the last, after `who`, or else with the status. */
int complaints_tell(int complaints, const char *who, int status, bool last, struct vmm_error *err);

struct helper {
    const char *const *argv; /* only its first word need outlast the start */
    const char *package;     /* Debian's, for whoever lacks the program */
    int input, output;       /* -1 for none */
    int third;               /* becomes its descriptor 3; 0 for none */
    bool talks;              /* its errors are this process's, and it complains to descriptor 3 */
    bool rambles;            /* so its last line is the one that counts */
    const char *name;
    int complaints;
    pid_t pid;
};

int helper_start(struct helper *helper, struct vmm_error *err);

/* Waits for its end, and fails unless that was a success. */
int helper_finish(struct helper *helper, struct vmm_error *err);
