/*
 * What the host and the agent say to each other, over one vsock connection for each command. It is
 * a stored format, since guests outlive monitors. docs/guests.md describes the exchange.
 */
#pragma once

#include <endian.h>
#include <stdint.h>

#define AGENT_PORT             1023
#define AGENT_VERSION_PLAIN    1 /* which every agent knows */
#define AGENT_VERSION_SETTINGS 2 /* settings and an empty word come before argv */
#define AGENT_MAX_DATA_BYTES   65536
#define AGENT_MAX_ARGV_BYTES   (1 << 20)

enum agent_frame_type {
    /* To the agent. */
    AGENT_START = 1,  /* `value` is the version; the data is argv, each word ending in a NUL */
    AGENT_INPUT = 2,  /* no data means end of file; the next must wait for AGENT_MORE */
    AGENT_CLOSE = 3,  /* nobody reads descriptor `value` any more */
    AGENT_RESIZE = 8, /* the data is a struct agent_window */
    AGENT_KILL = 9,   /* ends the command's process group, and the exchange */
    /* To the host. */
    AGENT_OUTPUT = 4,  /* of descriptor `value` */
    AGENT_MORE = 5,    /* the command has taken the last input */
    AGENT_EXIT = 6,    /* `value` is the status, or 128 plus the signal */
    AGENT_REFUSED = 7, /* the data says why the command was not started */
};

/* The first byte of a setting. */
#define AGENT_SET_VARIABLE 'e' /* NAME=VALUE */
#define AGENT_SET_FOLDER   'w'
#define AGENT_SET_USER     'u' /* USER[:GROUP] */
#define AGENT_SET_TERMINAL 't' /* "ROWS COLUMNS" */
#define AGENT_SET_MAIN     'm' /* it is what the guest is for, and does not depend on the host */

/* Begins the path of the guest's own busybox, which an image's root does not hide. */
#define AGENT_OWN_PREFIX "/../"

struct agent_window {
    uint16_t rows, columns; /* little-endian */
};

/* Little-endian, and followed by `length` bytes of data. */
struct agent_frame {
    uint16_t type;
    uint16_t value;
    uint32_t length;
};

static inline struct agent_frame agent_frame_encode(enum agent_frame_type type, unsigned value,
                                                    uint32_t length)
{
    return (struct agent_frame){htole16(type), htole16(value), htole32(length)};
}

static inline struct agent_frame agent_frame_decode(struct agent_frame wire)
{
    return (struct agent_frame){le16toh(wire.type), le16toh(wire.value), le32toh(wire.length)};
}
