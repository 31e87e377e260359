/* Whatever a driver asks of a disk, the image keeps its size. */
#include <linux/virtio_blk.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tests/fuzz/mock_play.h"

static void act(struct mock *mock, struct script *script)
{
    static const uint8_t zeros[64 * KIB];
    struct virtio_blk_outhdr header = {.type = script_take(script, 1) % 16};
    struct virtio_blk_discard_write_zeroes range = {.flags = script_take(script, 1) % 3};
    uint8_t choice = script_take(script, 1);
    struct mock_buffer buffers[] = {{&header, sizeof(header), NULL}, {0}, {.length = 1}};

    range.sector = header.sector = script_take(script, choice & 1 ? 8 : 1) << (choice >> 6);
    range.num_sectors = script_take(script, choice & 2 ? 4 : 1);
    buffers[1].length = range.num_sectors * (choice & 4 ? 1 : 512) % sizeof(zeros);
    if (header.type == VIRTIO_BLK_T_OUT)
        buffers[1].data = zeros;
    if (header.type >= VIRTIO_BLK_T_DISCARD)
        buffers[1] = (struct mock_buffer){&range, sizeof(range), NULL};
    mock_add(mock, 0, buffers, ARRAY_SIZE(buffers));
}

static void check_image(struct mock *mock)
{
    struct stat status;

    if (devices_pause(mock->devices, DEADLINE_NEVER, NULL) || stat(mock->path, &status) ||
        status.st_size != MIB)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mock_play(VMM_DEVICE_DISK, act, check_image, data, size);
    return 0;
}
