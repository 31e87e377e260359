/*
 * The target's side of guest memory: a thread for each bulk connection, and the page source that
 * sends faults over the demand connections. It outlives sessions: a fault that finds the link down
 * waits for the next one. The calls are the coordinator's. A link's failure breaks the session.
 *
 * At first pages are simply written into memory, as often as they come. From intake_mark_stale()
 * on, or from the start in a pure postcopy, only absent ones are installed.
 */
#pragma once

#include "vmm/machine/keeper.h"
#include "vmm/migrate/disks.h"

struct intake;

struct intake_config {
    struct session *session;
    struct guest_memory *memory;
    struct keeper *keeper; /* or NULL; prepared, if it ages */
    unsigned bulk_links;
    bool may_page; /* otherwise it has no demand connections, and needs no userfaultfd */
    bool with_heat;
    bool shared;                  /* with the source, so that all pages are here already */
    const struct disk_set *disks; /* that come too, or NULL */
};

int intake_create(const struct intake_config *config, struct intake **intake,
                  struct vmm_error *err);

/* Only once the pager has been destroyed. NULL is allowed. */
void intake_destroy(struct intake *intake);

struct acceptance intake_acceptance(const struct intake *intake);

/* Whether there is a free place for such a connection. */
bool intake_expects(struct intake *intake, enum link_role role, unsigned index);

/* Takes an expected link, even if it fails. */
int intake_add(struct intake *intake, enum link_role role, unsigned index, struct link *link,
               struct vmm_error *err);

/* The session must be broken. Ends the threads and closes the links. */
void intake_disconnect(struct intake *intake);

/* Makes the pages in a STALE absent, or with NULL all of them. */
int intake_mark_stale(struct intake *intake, const struct message *stale, struct vmm_error *err);

/* The machine's state has come: from now on no page is overwritten. Fails if one never came. */
int intake_seal(struct intake *intake, struct vmm_error *err);

/* The guest is ours, so from now on a fault waits for a broken link to be mended. */
void intake_commit(struct intake *intake);

/* Once nothing is absent: has the pager finish the source. */
int intake_finish(struct intake *intake, struct vmm_error *err);

/* Any thread. How many pages and blocks are absent. Adds them to `bitmap`, unless that is NULL. */
uint64_t intake_absent_pages(struct intake *intake, uint64_t *bitmap);

/* Any thread. How many are here. */
uint64_t intake_present_pages(struct intake *intake);
uint64_t intake_total_pages(struct intake *intake);

/* Readable when the last page may have arrived, until drained. */
int intake_event_fd(const struct intake *intake);

/* Whether the source has pushed all it has, so that only faults can still be under way. */
bool intake_pushed(const struct intake *intake);
