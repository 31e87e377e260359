/* A virtio disk on any back end. */
#pragma once

#include "devices/block/disk.h"
#include "devices/virtio/virtio.h"

extern const struct virtio_type block_type;

/*
 * Changing the image takes two steps. On a control thread, block_prepare() opens and locks the new
 * one. On the loop, block_switch() exchanges it for the old one, which the caller then closes.
 */
int block_prepare(struct virtio *device, const char *path, struct disk **disk,
                  struct vmm_error *err);
bool block_switch(struct virtio *device, struct disk **disk, uint64_t deadline_ns);
