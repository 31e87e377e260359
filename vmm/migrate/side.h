/* What the source and the target of a migration both keep. */
#pragma once

#include "vmm/machine/job.h"
#include "vmm/migrate/address.h"
#include "vmm/migrate/session.h"

enum decision {
    DECISION_OPEN,
    DECISION_CANCELLED,
    DECISION_BOUND, /* the source has committed, or the target has promised to take the guest */
};

struct side {
    struct machine *machine;
    struct vmm_job *job;
    struct address address;
    struct tls_key *key;
    uint32_t wished_timeout_ms; /* or 0 */
    struct process_identity process;
    struct session session;
    struct disk_set disks;
    uint8_t id[WIRE_ID_BYTES];
    char name[VMM_MAX_NAME + 1];
    uint32_t epoch;
    uint64_t features; /* that this side wants, and once it has met the other, that both do */
    int peer_fd;       /* see peer_watch() */
    struct log_limit complaints;

    _Atomic enum decision decision;
    atomic_bool stopping; /* the machine has exited */
    _Atomic uint64_t start_ns, end_ns, reconnects;
};

struct side_options {
    const char *address, *key_file;
    bool insecure;
    uint64_t link_timeout_ms;
};

/* Even if it fails, side_destroy() may follow. */
int side_init(struct side *side, struct machine *machine, const struct side_options *options,
              struct vmm_error *err);
void side_destroy(struct side *side);

/* A HELLO or a WELCOME, but for the connection's role. */
struct message side_greeting(const struct side *side, enum message_type type);

/* Names what keeps us from working with the sender of a greeting. */
int side_check_greeting(const struct greeting *greeting, bool from_source, struct vmm_error *err);

/* Takes the step past which there is no cancelling, unless a cancel has come first. */
int side_bind(struct side *side, struct vmm_error *err);

/* Any thread; neither blocks. They wake the coordinator, which then asks side_check(). */
int side_cancel(struct side *side, struct vmm_error *err);
void side_stop(struct side *side);

/* Fails if the migration has been cancelled or the machine has exited; else leaves `err` alone. */
int side_check(struct side *side, struct vmm_error *err);

/* Any thread. Fills in what both sides count alike. */
void side_status(struct side *side, const struct report *report, struct vmm_job_status *status);

/* For disks_sum(). */
uint64_t side_seed(const struct side *side);

/* Adds the name to a shape, or takes it from there, if both sides have that feature. */
int side_code_name(struct side *side, struct state *shape, struct vmm_error *err);
