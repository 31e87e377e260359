/* The transport and the queue, under the simplest device: the entropy source. */
#include "tests/fuzz/mock_play.h"

/* An indirect table of descriptors that mostly make sense. */
static void act(struct mock *mock, struct script *script)
{
    struct vring_desc table[QUEUE_MAX_SIZE + 8];
    size_t count = script_take(script, 2) % ARRAY_SIZE(table) + 1;
    struct mock_buffer buffer = {table, count * sizeof(*table), NULL};
    struct mock_queue *queue = mock->queues;
    uint16_t head = queue->next_desc;

    for (size_t i = 0; i < count; i++)
        table[i] = (struct vring_desc){MOCK_HEAP_GPA + i, i,
                                       VRING_DESC_F_WRITE | (i + 1 < count ? VRING_DESC_F_NEXT : 0),
                                       i + 1};
    for (unsigned i = script_take(script, 1) % 3; i; i--) {
        size_t position = script_take(script, 2) % buffer.length;

        ((uint8_t *)table)[position] = script_take(script, 1);
    }
    mock_add(mock, 0, &buffer, 1);
    queue->ring.desc[head].flags = VRING_DESC_F_INDIRECT;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mock_play(VMM_DEVICE_RNG, act, NULL, data, size);
    return 0;
}
