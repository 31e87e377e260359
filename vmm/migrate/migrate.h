/* Live migration, as docs/migration.md describes it. The options have this version's size. */
#pragma once

#include "vmm/machine/job.h"

int migrate_send(struct machine *machine, const struct vmm_migrate *options, struct vmm_job **job,
                 struct vmm_error *err);

int migrate_recover(struct vmm_job *job, const char *address, struct vmm_error *err);

/*
 * The target's side outlives its job: it goes on to tell the source that all is here.
 */
struct incoming;

int migrate_receive(struct machine *machine, const struct vmm_receive *options,
                    struct incoming **incoming, struct vmm_job **job, struct vmm_error *err);

int migrate_get_address(struct vmm_job *job, char *address, size_t capacity, struct vmm_error *err);

/* The first comes between job_join() and machine_destroy(), the second after. NULL is allowed. */
void incoming_stop(struct incoming *incoming);
void incoming_free(struct incoming *incoming);
