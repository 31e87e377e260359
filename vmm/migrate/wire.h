/*
 * The protocol's messages and their framing (docs/migration.md). Everything read is checked against
 * its checksums and its own limits; whether it fits the VM and the moment is for the caller.
 */
#pragma once

#include "vmm/migrate/link.h"

#define WIRE_VERSION      1
#define WIRE_HEADER_BYTES 24
#define WIRE_HELLO_BYTES  256 /* the most that any version's HELLO has after the header */
#define WIRE_ID_BYTES     16

#define WIRE_MAX_DEMAND_LINKS 64
#define WIRE_MAX_BULK_LINKS   8
#define WIRE_MAX_RANGE_PAGES  8192 /* a huge page, where pages are 64 KiB */
#define WIRE_MIN_TIMEOUT_MS   100
#define WIRE_MAX_TIMEOUT_MS   3600000

/* PAGES may say how hot its pages are. */
#define WIRE_FEATURE_HEAT UINT64_C(1)
/* The shape in OFFER has the VM's name. */
#define WIRE_FEATURE_NAME UINT64_C(2)
/* Memory's file follows the first WELCOME, and no page is sent. */
#define WIRE_FEATURE_SHARE UINT64_C(4)
/* The disks that the shape names go along, as pages after those of memory. */
#define WIRE_FEATURE_DISKS UINT64_C(8)

enum message_type {
    MESSAGE_NONE, /* never sent */
    MESSAGE_HELLO,
    MESSAGE_WELCOME,
    MESSAGE_ABORT,
    MESSAGE_PING,
    MESSAGE_OFFER,
    MESSAGE_ACCEPT,
    MESSAGE_PAGES,
    MESSAGE_MARK,
    MESSAGE_STALE,
    MESSAGE_STATE,
    MESSAGE_READY,
    MESSAGE_COMMIT,
    MESSAGE_RUNNING,
    MESSAGE_WANT,
    MESSAGE_FETCH,
    MESSAGE_PROGRESS,
    MESSAGE_DONE,
    MESSAGE_BYE,
    MESSAGE_SUMS,
    MESSAGE_TYPES,
};

enum link_role {
    LINK_CONTROL,
    LINK_DEMAND,
    LINK_BULK,
};

/* Enough to find a process again if it is on this host. Zeros if unknown. */
struct process_identity {
    uint32_t pid;
    uint64_t start_ticks;
};

/* HELLO opens every connection, and WELCOME answers it. */
struct greeting {
    uint32_t version;  /* if it is not ours, nothing else has been read */
    uint64_t features; /* WELCOME has those that both sides want */
    uint32_t page_bytes;
    uint8_t id[WIRE_ID_BYTES];
    uint32_t epoch; /* how many times the source has tried to reconnect */
    uint32_t role, index;
    uint32_t timeout_ms; /* in HELLO a wish or 0, in WELCOME the decision */
    struct process_identity process;
    uint64_t memory_limit_bytes; /* the target's, or 0 */
};

/* With the machine's shape as its blob. */
struct offer {
    uint32_t mode; /* enum vmm_migrate_mode */
    uint32_t bulk_links;
    bool fast;           /* the link is expected to be */
    uint64_t used_bytes; /* of memory; 0 unless the target's limit makes it matter */
};

struct acceptance {
    uint32_t demand_links;
    bool whole_blocks; /* the target can install only whole huge pages */
};

/* Bit i is about page first + i. The data of those carried and not zero follows the frame. */
struct page_range {
    uint64_t first;
    uint32_t count;
    uint64_t carried[WIRE_MAX_RANGE_PAGES / 64], zero[WIRE_MAX_RANGE_PAGES / 64];
    bool has_heat;
    /* Of the pages with data: not in the working set, and of those, not even in memory. */
    uint64_t idle[WIRE_MAX_RANGE_PAGES / 64], cold[WIRE_MAX_RANGE_PAGES / 64];
    uint32_t idle_ms[WIRE_MAX_RANGE_PAGES / 64]; /* at least, for each word of `idle` */
};

struct commit {
    bool paused;
    uint64_t downtime_ns; /* until the source had READY */
};

/* The target's figures, in RUNNING, PROGRESS and DONE. */
struct report {
    uint64_t downtime_ns, faults, fault_p50_ns, fault_p99_ns;
};

struct message {
    enum message_type type;
    union {
        struct greeting greeting;
        struct offer offer;
        struct acceptance acceptance;
        struct page_range pages; /* FETCH has only `first` and `count` */
        struct commit commit;
        struct report report;
        char reason[sizeof(((struct vmm_error *)0)->message)];
    };
    /* Of OFFER, STATE, STALE, WANT and SUMS. When received, it is valid until the link's next
     * message. */
    const void *blob;
    size_t blob_bytes;
};

int wire_send(struct link *link, const struct message *message, struct vmm_error *err);

/* Sends PAGES. The data is in parts[1] and later ones; parts[0] is for the frame. */
int wire_send_pages(struct link *link, const struct message *message, struct iovec *parts,
                    size_t count, bool lend, struct vmm_error *err);

int wire_receive(struct link *link, struct message *message, struct vmm_error *err);

/* A connection's first frame, gathered without waiting. Starts zeroed. */
struct hello_reader {
    uint8_t bytes[WIRE_HEADER_BYTES + WIRE_HELLO_BYTES];
    size_t length;
};

/* 0, -EAGAIN until there is more input, or a failure. */
int wire_receive_hello(struct link *link, struct hello_reader *reader, struct message *message,
                       struct vmm_error *err);

struct message wire_abort(const char *reason);

/* The error for a message that makes no sense now. */
int wire_unexpected(const struct message *message, struct vmm_error *err);

/* Makes the blob of STALE or WANT from the pages in `set` and not in `known`. free() it. */
int wire_pack_bitmap(const uint64_t *set, const uint64_t *known, uint64_t pages,
                     struct message *message, struct vmm_error *err);

/* Adds the pages in such a blob to `set`. */
int wire_unpack_bitmap(const struct message *message, uint64_t *set, uint64_t pages,
                       struct vmm_error *err);

/* Moves `*index` to the range's next run of pages that have data, and returns its length, or 0. */
uint64_t wire_next_data(const struct page_range *range, uint64_t *index);
