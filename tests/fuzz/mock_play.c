#include "tests/fuzz/mock_play.h"

#include <stdlib.h>
#include <string.h>

#define MAX_ACTIONS 200

uint64_t script_take(struct script *script, size_t bytes)
{
    uint64_t value = 0;

    bytes = min_u64(bytes, script->size);
    if (bytes)
        memcpy(&value, script->data, bytes);
    script->data += bytes;
    script->size -= bytes;
    return value;
}

static void add_any_chain(struct mock *mock, struct script *script)
{
    unsigned queue = script_take(script, 1) % VIRTIO_MAX_QUEUES;
    unsigned count = script_take(script, 1) % 4 + 1;
    struct mock_buffer buffers[4];

    for (unsigned i = 0; i < count; i++) {
        buffers[i] = (struct mock_buffer){.length = script_take(script, 2)};
        if (buffers[i].length % 2) {
            buffers[i].data = script->data;
            buffers[i].length = min_u64(buffers[i].length / 2, script->size);
        }
    }
    mock_add(mock, queue, buffers, count);
}

/* Addresses in the rings' own memory make indirect tables, and buffers that overlap the rings. */
static void offer_any_descriptor(struct mock *mock, struct script *script)
{
    unsigned queue = script_take(script, 1) % VIRTIO_MAX_QUEUES;
    uint16_t index = script_take(script, 1) % MOCK_QUEUE_SIZE;
    uint8_t choice = script_take(script, 1);
    struct vring_desc *desc = &mock->queues[queue].ring.desc[index];

    desc->addr = script_take(script, choice & 0x10 ? 8 : 2);
    desc->len = script_take(script, choice & 0x20 ? 4 : 1);
    desc->flags = choice & 7;
    desc->next = script_take(script, 1);
    if (choice & 0x40)
        mock_offer(mock, queue, index);
}

static void access_any_register(struct mock *mock, struct script *script)
{
    uint8_t choice = script_take(script, 1);
    uint64_t offset = script_take(script, 1) * 2;
    unsigned size = choice & 1 ? 4 : choice / 32 + 1;

    if (choice & 2)
        mock->registers.write(mock->registers.opaque, offset, size, script_take(script, size));
    else
        mock->registers.read(mock->registers.opaque, offset, size);
}

/* Behind the checksums, as a hostile peer would. */
static bool load_damaged(struct mock *mock, struct script *script)
{
    struct state *shape, *state;
    bool in_shape = script_take(script, 1) % 4 == 0;
    struct codec *codec;

    mock_save(mock, &shape, &state);
    codec = state_begin(in_shape ? shape : state, in_shape ? "DEVS" : "VIRT", 0, 1);
    for (unsigned i = script_take(script, 1) % 4; i; i--) {
        size_t position = script_take(script, 2) % codec->capacity;

        codec->data[position] = script_take(script, 1);
    }
    codec->position = codec->capacity;
    state_end(in_shape ? shape : state, NULL);
    return mock_load(mock, shape, state, NULL) == 0;
}

/* False if there is no device left. */
static bool act_once(struct mock *mock, play_fn act, struct script *script, uint8_t action)
{
    switch (action % 16) {
    case 0:
        add_any_chain(mock, script);
        break;
    case 1:
        offer_any_descriptor(mock, script);
        break;
    case 2:
        access_any_register(mock, script);
        break;
    case 3: {
        uint16_t gpa = script_take(script, 2);

        mock->ram[gpa] = script_take(script, 1);
        mock_write(mock, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        break;
    }
    case 4:
        mock_drive(mock, script_take(script, 4));
        break;
    case 5:
        return load_damaged(mock, script);
    default:
        act(mock, script);
    }
    return true;
}

void mock_play(enum vmm_device_kind kind, play_fn act, void (*finish)(struct mock *mock),
               const uint8_t *data, size_t size)
{
    struct script script = {data, size};
    struct mock mock;

    mock_init(&mock, kind);
    mock.disk.no_io_uring = script_take(&script, 1) % 2;
    if (mock_create(&mock, NULL))
        abort();
    mock_drive(&mock, 0);
    for (int i = 0; i < MAX_ACTIONS && script.size; i++) {
        uint8_t action = script_take(&script, 1);

        if (!act_once(&mock, act, &script, action))
            break;
        /* Rings that overlap can feed the device for ever, but each turn must end. */
        for (int turn = 0; action < 0xc0 && turn < 4; turn++)
            loop_run_once(mock.env.loop, 0);
    }
    if (finish)
        finish(&mock);
    if (!mock_all_released(&mock))
        abort();
    mock_free(&mock);
}
