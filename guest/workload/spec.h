/*
 * The bare-metal guest's command line: `NAME[,key=value...] [cpus=N] [ignored words]`.
 * Freestanding, so that the host refuses a mistake with the same code that the guest would use.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SPEC_MAX_BYTES 2048
#define SPEC_MAX_CPUS  255

enum spec_workload {
    SPEC_HELLO,
    SPEC_IDLE,
    SPEC_ECHO,
    SPEC_MEMORY,
};

/* Every option is a uint64_t so that one table can describe them. docs/guests.md explains each. */
struct spec {
    enum spec_workload workload;
    uint64_t cpus;
    uint64_t reset;
    uint64_t tick_ns;
    uint64_t echo_bytes;
    uint64_t size_bytes;
    uint64_t base_gpa;
    uint64_t page_bytes;
    uint64_t hot_bytes;
    uint64_t readonly_bytes;
    uint64_t stride_bytes;
    uint64_t random;
    uint64_t write;
    uint64_t light;
    uint64_t cluster;
    uint64_t overlap;
    uint64_t fill;
    uint64_t wait;
    uint64_t passes;
    uint64_t seed;
    uint64_t rest_ns;
    uint64_t progress_ns;
    uint64_t floor_ns;
};

struct spec_error {
    char text[256];
    size_t length;
};

/* Returns false, with a sentence in `error`, if `text` is not a valid command line. */
bool spec_parse(const char *text, struct spec *spec, struct spec_error *error);
