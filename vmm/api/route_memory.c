/* Routes for the heat map and for reclaim. */
#include "vmm/api/routes.h"

#include <errno.h>
#include <stdlib.h>

#define DEFAULT_HEAT_CELLS 256

static const struct field heat_fields[] = {
    {.name = "cells", .type = FIELD_NUMBER, .min = 1, .max = MAX_HEAT_CELLS},
    {0},
};

static json_t *cell_report(const struct vmm_heat_cell *cell)
{
    json_t *report = json_object();

    put_number(report, "hot_bytes", cell->hot_bytes);
    put_number(report, "cold_bytes", cell->cold_bytes);
    put_number(report, "evicted_bytes", cell->evicted_bytes);
    put_number(report, "unused_bytes", cell->unused_bytes);
    return report;
}

static json_t *heat_report(const struct vmm_heat_cell *cells, size_t count)
{
    struct vmm_heat_cell sum = {0};
    json_t *list = json_array();

    for (size_t i = 0; i < count; i++) {
        sum.hot_bytes += cells[i].hot_bytes;
        sum.cold_bytes += cells[i].cold_bytes;
        sum.evicted_bytes += cells[i].evicted_bytes;
        sum.unused_bytes += cells[i].unused_bytes;
        json_array_append_new(list, cell_report(&cells[i]));
    }

    json_t *report = cell_report(&sum);

    put_number(report, "memory_bytes",
               sum.hot_bytes + sum.cold_bytes + sum.evicted_bytes + sum.unused_bytes);
    put_json(report, "cells", list);
    return report;
}

static ROUTE_HANDLER(get_heat)
{
    size_t asked = get_number(request->body, "cells"), count = asked ? asked : DEFAULT_HEAT_CELLS;
    struct vmm_heat_cell *cells = calloc(count, sizeof(*cells));

    if (!cells)
        return fail(err, -ENOMEM, "out of memory");

    int result = vmm_get_heat(request->vm, cells, count, err);

    if (!result) {
        request->reply = heat_report(cells, count);
        put_json(request->reply, "name", printable_json(request->monitor->id));
    }
    free(cells);
    return result;
}

static const struct field reclaim_fields[] = {
    {.name = "bytes", .type = FIELD_NUMBER, .min = 1},
    {0},
};

static ROUTE_HANDLER(reclaim)
{
    uint64_t reclaimed_bytes;

    if (vmm_reclaim(request->vm, get_number(request->body, "bytes"), &reclaimed_bytes, err))
        return err->code;
    request->reply = json_object();
    put_number(request->reply, "reclaimed_bytes", reclaimed_bytes);
    return 0;
}

const struct route memory_routes[] = {
    {"GET", "/heat", get_heat, AFTER_START, heat_fields},
    {"PUT", "/reclaim", reclaim, AFTER_START, reclaim_fields},
    {0},
};
