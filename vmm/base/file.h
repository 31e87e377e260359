/* Whole reads and writes. They retry short transfers and return 0 or a negative errno. */
#pragma once

#include "vmm/base/error.h"

/* An early end of file is -ENODATA. */
int read_exact(int fd, void *buffer, size_t length);
int pread_exact(int fd, void *buffer, size_t length, uint64_t offset);

/* The library's threads block SIGPIPE. On a caller's thread, use send() for sockets. */
int write_all(int fd, const void *buffer, size_t length);
int pwrite_all(int fd, const void *buffer, size_t length, uint64_t offset);

/* Frees the range of a file where it can. The range must lie within the file. */
int pwrite_zeros(int fd, uint64_t length, uint64_t offset);

/* Reads up to capacity - 1 bytes of a file such as those in /proc, and ends them with a NUL. */
int read_text_file(const char *path, char *buffer, size_t capacity);

/* Writes to a control file that exists already. */
int write_text_file(const char *path, const char *text);

/* socket_listen() and socket_connect(), with a message. The path must fit an address. */
int unix_listen(const char *path, struct vmm_error *err);
int unix_connect(const char *path, int flags, struct vmm_error *err);
