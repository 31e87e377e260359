/* A pin tells collection that a snapshot is being read or written. A thread keeps it fresh. */
#pragma once

#include <pthread.h>

#include "vmm/store/store.h"

struct pin_contents {
    bool writing;
    bool revoked;       /* by a collection that has found it stale */
    struct id manifest; /* that must stay, or zeros */
    uint64_t lifetime_s, serial;
    char snapshot[VMM_MAX_NAME + 1]; /* that is being written */
};

/* Starts zeroed. */
struct pin {
    struct store *store;
    char name[OBJECT_NAME_BYTES];
    struct pin_contents contents;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t ending;
    bool placed, kept, ended;
};

/* `manifest` may be zeros. Remove the pin even if this fails. */
int pin_place(struct pin *pin, struct store *store, bool writing, const struct id *manifest,
              struct vmm_error *err);

/* Fails if a writer's pin has been revoked. */
int pin_check(struct pin *pin, struct vmm_error *err);

void pin_remove(struct pin *pin);

int pin_read(struct store *store, const char *name, struct pin_contents *contents, struct tag *tag,
             struct vmm_error *err);
int pin_write(struct store *store, const char *name, struct pin_contents *contents,
              const struct tag *expected, struct vmm_error *err);
