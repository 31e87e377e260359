/*
 * Which virtio devices a VM has: from the configuration at a boot, or from a saved shape matched to
 * this host's files. Nothing here opens anything.
 */
#pragma once

#include <limits.h>
#include <net/ethernet.h>

#include "vmm/base/state.h"

#define SPEC_MAX_DEVICES VMM_MAX_DISKS
#define SPEC_ID_BYTES    128
#define MAC_TEXT_BYTES   sizeof("00:00:00:00:00:00")

/* As the guest sees it. A disk has one limit, the first. */
enum direction {
    DIRECTION_IN,
    DIRECTION_OUT,
    DIRECTIONS
};

struct metadata_spec {
    uint32_t address; /* 0 for none */
    bool needs_token, only_text;
};

/* What the texts of a description point into. */
struct spec_texts {
    char mac[MAC_TEXT_BYTES], address[sizeof("255.255.255.255")];
    struct vmm_metadata metadata;
};

struct device_spec {
    enum vmm_device_kind kind;
    char id[SPEC_ID_BYTES];
    bool saved; /* it comes from a shape, so the host's file must fit it */
    struct vmm_rate_limit limits[DIRECTIONS];
    bool limits_given[DIRECTIONS]; /* by this host, so that they outrank saved ones */
    bool limits_changed;           /* since the shape was last saved */
    uint64_t capacity_bytes;
    bool read_only, ignore_flush, no_io_uring;
    bool cow;
    bool arriving; /* its contents come with the shape that it was loaded from */
    enum vmm_disk_format format;
    struct disk *kept; /* to use, in place of opening one */
    uint8_t mac[ETH_ALEN];
    int stream_fd; /* the configuration's, or 0 */
    struct metadata_spec metadata;
    uint32_t vsock_cid;
    struct vmm_balloon balloon;
    char path[PATH_MAX]; /* the image, tap or socket; may be empty */
    char overlay[PATH_MAX];
};

/* In the order of their slots. */
struct device_specs {
    uint32_t count;
    struct device_spec list[SPEC_MAX_DEVICES];
};

/* `specs` starts zeroed in these two. */
int specs_from_boot(struct device_specs *specs, const struct vmm_config *config,
                    const struct vmm_boot *boot, struct vmm_error *err);

/* Saves or loads. Bit i of `going` says that the contents of device i go along. */
int specs_code(struct device_specs *specs, uint32_t going, struct state *shape,
               struct vmm_error *err);

/* Saves or loads what has changed since the shape was saved, if anything has. */
int spec_code_changes(struct device_spec *spec, struct state *state, uint32_t instance,
                      struct vmm_error *err);

/* Replaces the paths of loaded specs with those that `config` gives, and names any it lacks. */
int specs_match(struct device_specs *specs, const struct vmm_config *config, struct vmm_error *err);

/* Before that, for a fork's child: its disks are temporary, and it has no tap, socket or MAC yet.
 */
int specs_disinherit(struct device_specs *specs, struct vmm_error *err);

/* "disk", "network interface"... */
const char *spec_noun(enum vmm_device_kind kind);

int spec_set_path(struct device_spec *spec, const char *path, struct vmm_error *err);

/* The result points into `spec` and `texts`. */
struct vmm_device_info spec_describe(const struct device_spec *spec, struct spec_texts *texts);
