/* Page numbers, statistics and reports of free pages, which may cover the rings themselves. */
#include "tests/fuzz/mock_play.h"

static void act(struct mock *mock, struct script *script)
{
    uint8_t choice = script_take(script, 1);
    uint64_t target_bytes = script_take(script, 1) * 16 * KIB, interval_ms = choice >> 6;
    uint32_t words[32];
    size_t count = script_take(script, 1) % ARRAY_SIZE(words);

    for (size_t i = 0; i < count; i++)
        words[i] = script_take(script, choice & 4 ? 2 : 1);
    if (choice & 8)
        devices_set_balloon(mock->devices, &target_bytes, &interval_ms, NULL);
    mock_add(mock, choice % 4, &(struct mock_buffer){words, count * sizeof(*words), NULL}, 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mock_play(VMM_DEVICE_BALLOON, act, NULL, data, size);
    return 0;
}
