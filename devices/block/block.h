/* A virtio disk on any back end. */
#pragma once

#include "devices/block/disk.h"
#include "devices/virtio/virtio.h"

extern const struct virtio_type block_type;

struct disk *block_disk(struct virtio *device);

/* Has the device's end put its disk there, open, unless it is a raw image that can be opened anew.
 */
void block_keep_disk(struct virtio *device, struct disk **place);

/*
 * Changing the image takes two steps. On a control thread, block_prepare() opens and locks the new
 * one. On the loop, block_switch() exchanges it for the old one, which the caller then closes.
 */
int block_prepare(struct virtio *device, const char *path, struct disk **disk, bool *same,
                  struct vmm_error *err);
bool block_switch(struct virtio *device, struct disk **disk, bool same, uint64_t deadline_ns);
