#include "devices/rng.h"

#include <linux/virtio_ids.h>

#include "vmm/base/util.h"

/* A larger buffer is only partly filled, as the specification allows. */
#define MAX_REQUEST_BYTES (4 * KIB)

static void serve(struct virtio *device)
{
    uint8_t bytes[MAX_REQUEST_BYTES];
    struct chain chain;

    while (queue_pending(device->queues) && virtio_admit(device, 0) &&
           queue_pop(device->queues, &chain)) {
        size_t length = min_u64(chain.bytes[MEMORY_WRITE], sizeof(bytes));
        int ret = random_bytes(bytes, length);

        if (ret) {
            virtio_host_error(device, "get random bytes", ret);
            length = 0;
        }
        queue_finish(device->queues, &chain, chain_write(&chain, 0, bytes, length));
        virtio_account(device, 0, DIRECTION_IN, length);
    }
}

const struct virtio_type rng_type = {
    .id = VIRTIO_ID_RNG,
    .queue_count = 1,
    .size = sizeof(struct virtio),
    .serve = serve,
};
