/* Packets of any size, both ways, against receive buffers of any size. */
#include <sys/socket.h>

#include "tests/fuzz/mock_play.h"

static void act(struct mock *mock, struct script *script)
{
    static uint8_t packet[128 * KIB];
    uint8_t choice = script_take(script, 1);
    uint32_t length = script_take(script, 2) << (choice >> 7) >> (choice >> 4 & 7);

    if (choice % 4 == 0)
        send(mock_wire, packet, length, 0);
    else if (choice % 4 == 1)
        mock_add(mock, 1, &(struct mock_buffer){packet, length, NULL}, 1);
    else
        mock_add(mock, 0, &(struct mock_buffer){.length = length}, 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mock_play(VMM_DEVICE_NET, act, NULL, data, size);
    return 0;
}
