/*
 * Unix stream sockets by path. Each call returns a descriptor or a negative errno. A path that is
 * too long for an address is reached through its folder, which takes a thread that may open one.
 */
#pragma once

/* `flags` may be SOCK_NONBLOCK. Otherwise it waits for 10 s at most. */
int socket_connect(const char *path, int flags);

/*
 * Non-blocking, and of mode 0600. A stale socket is replaced; a live one gives -EADDRINUSE, and
 * another kind of file -EEXIST. The caller unlinks it.
 */
int socket_listen(const char *path);

void socket_remove_if_stale(const char *path);
