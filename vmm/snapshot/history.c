#include "vmm/snapshot/history.h"

#include <stdlib.h>

#include "vmm/snapshot/handler.h"
#include "vmm/snapshot/prefetch.h"
#include "vmm/snapshot/store.h"

struct snapshot_history *snapshot_history_new(struct machine *machine)
{
    struct snapshot_history *history = calloc(1, sizeof(*history));

    if (history)
        history->machine = machine;
    return history;
}

void snapshot_history_free(struct snapshot_history *history)
{
    if (!history)
        return;
    checkpoints_free(history);
    prefetcher_stop(history->prefetcher);
    store_source_stop(history->store);
    handler_disconnect(history->handler);
    if (history->changed.pages)
        dirty_close(&machine_memory(history->machine)->dirty, &history->changed);
    image_put(history->flat);
    free(history);
}
