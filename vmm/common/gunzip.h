/* Reads a file that may be gzipped. Any thread. */
#pragma once

#include <stddef.h>

#define GUNZIP_PIECE_BYTES 65536

/* Every piece is whole but the last. A negative errno ends the reading, and is its result. */
typedef int (*gunzip_fn)(void *opaque, const void *piece, size_t length);

/* From the current position of `fd`. -ENODATA if it is truncated, and -EBADMSG if it is damaged. */
int gunzip(int fd, gunzip_fn take, void *opaque);
