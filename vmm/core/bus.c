#include "vmm/core/bus.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/util.h"

int bus_add(struct bus *bus, enum bus_space space, uint64_t base, uint64_t size_bytes,
            const struct bus_handler *handler, struct vmm_error *err)
{
    if (bus->count == BUS_MAX_RANGES)
        return error_set(err, ENOSPC, "too many devices");
    for (unsigned i = 0; i < bus->count; i++) {
        const struct bus_range *range = &bus->ranges[i];

        if (range->space == space && base < range->base + range->size_bytes &&
            range->base < base + size_bytes)
            return error_set(err, EEXIST, "two devices overlap at %#" PRIx64, base);
    }
    bus->ranges[bus->count++] = (struct bus_range){space, base, size_bytes, *handler};
    return 0;
}

void bus_access(const struct bus *bus, enum bus_space space, uint64_t address, void *data,
                unsigned size, bool is_write)
{
    const struct bus_range *range = bus->ranges, *end = range + bus->count;
    uint64_t value = 0;

    if (size > sizeof(value))
        return;
    while (range < end && (range->space != space || address < range->base ||
                           !range_within(address - range->base, size, range->size_bytes)))
        range++;

    if (is_write) {
        memcpy(&value, data, size);
        if (range < end && range->handler.write)
            range->handler.write(range->handler.opaque, address - range->base, size, value);
    } else {
        value = UINT64_MAX;
        if (range < end && range->handler.read)
            value = range->handler.read(range->handler.opaque, address - range->base, size);
        memcpy(data, &value, size);
    }
}
