/*
 * qcow2 images, versions 2 and 3, as QEMU's docs/interop/qcow2.txt describes them. Nothing in one
 * is trusted, and the backing file that it names is never opened.
 */
#pragma once

#include "devices/block/volume.h"

/* For volume_adopt(). */
struct volume *qcow2_new(int fd);

/* Makes an empty file an empty image, which names `base`, if any, for other programs. */
int qcow2_format(int fd, const char *path, uint64_t size_bytes, const struct volume *base,
                 struct vmm_error *err);

/* Refuses an image that was made over another base than the one below it, or needs one. */
int qcow2_check_base(const struct volume *volume, struct vmm_error *err);
