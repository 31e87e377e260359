/* Any file may be given as a qcow2 image, to read and to write. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "devices/block/volume.h"
#include "tests/fuzz/scratch.h"
#include "vmm/base/file.h"
#include "vmm/base/util.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static uint8_t buffer[8 * KIB];
    int fd = memfd_create("image", MFD_CLOEXEC);
    struct volume *volume = NULL;
    struct vmm_error error = {0};

    if (fd < 0 || write_all(fd, data, size))
        abort();

    int ret = volume_adopt(fd, "image", VMM_DISK_QCOW2, false, &volume, &error);

    for (uint64_t at = SECTOR_BYTES; !ret && at + sizeof(buffer) <= volume->size_bytes; at *= 5) {
        if (!(ret = volume_read(volume, buffer, at, sizeof(buffer), &error)) &&
            !(ret = volume->ops->write(volume, at % 3 == 1 ? buffer : NULL, at, sizeof(buffer),
                                       &error)))
            ret = volume->ops->flush(volume, false, &error);
    }
    if (ret)
        check_message(error.message);
    volume_close(volume);
    return 0;
}
