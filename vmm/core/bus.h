/* Routes port and MMIO accesses. Filled before the vCPUs run, and only read after that. */
#pragma once

#include "vmm/base/error.h"

#define BUS_MAX_RANGES 40

enum bus_space {
    BUS_MMIO,
    BUS_PORT
};

/* Called on vCPU threads, several at once. `size` is 1 to 8 bytes, all within the range. */
struct bus_handler {
    uint64_t (*read)(void *opaque, uint64_t offset, unsigned size);
    void (*write)(void *opaque, uint64_t offset, unsigned size, uint64_t value);
    void *opaque;
};

struct bus {
    struct bus_range {
        enum bus_space space;
        uint64_t base, size_bytes;
        struct bus_handler handler;
    } ranges[BUS_MAX_RANGES];
    unsigned count;
};

int bus_add(struct bus *bus, enum bus_space space, uint64_t base, uint64_t size_bytes,
            const struct bus_handler *handler, struct vmm_error *err);

/* Where nothing answers, as on hardware, reads give all ones and writes are dropped. */
void bus_access(const struct bus *bus, enum bus_space space, uint64_t address, void *data,
                unsigned size, bool is_write);
