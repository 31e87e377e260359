/*
 * Unix stream sockets by path. Each call returns a descriptor or a negative errno. A path that is
 * too long for an address is reached through its folder, which takes a thread that may open one.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* The caller lends the monitor at the other end no files by this connection; see porter.h. */
#define SOCKET_MARKED 1

/* `flags` may have that, and SOCK_NONBLOCK, without which it waits for 10 s at most. */
int socket_connect(const char *path, int flags);
bool socket_is_marked(int connection);

/*
 * Non-blocking, and of mode 0600. A stale socket is replaced; a live one gives -EADDRINUSE, and
 * another kind of file -EEXIST. The caller unlinks it.
 */
int socket_listen(const char *path);

void socket_remove_if_stale(const char *path);

/* As send() and recv(), with a descriptor. `*fd` is left alone if none comes. */
ssize_t socket_send_fd(int socket, const void *data, size_t length, int fd);
ssize_t socket_receive_fd(int socket, void *buffer, size_t length, int *fd);
