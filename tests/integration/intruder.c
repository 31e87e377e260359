/*
 * Preloaded into a monitor, it plays one that has been taken over. For each line "VERB PATH" that
 * comes on descriptor $INTRUDER_FD it asks the kernel and then the porter, and answers with a
 * letter for each: y or n.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/cli/porter.h"
#include "vmm/common/unix_socket.h"

#define MAX_FD 64

static bool is_porters(int fd)
{
    int type = 0;

    return !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof(type)}) &&
           type == SOCK_SEQPACKET;
}

static bool ask(struct errand *errand, char *path)
{
    struct vmm_error outcome = {.code = -1};
    char *slash = strrchr(path, '/');
    int link = 0, ends[2];

    while (link < MAX_FD && !is_porters(link))
        link++;
    snprintf(errand->name, sizeof(errand->name), "%s", slash + 1);
    *slash = '\0';

    int folder = open(path, O_PATH);

    *slash = '/';
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) || socket_send_fd(link, "", 1, ends[1]) != 1)
        return false;
    socket_send_fd(ends[0], errand, sizeof(*errand), folder);
    socket_send_fd(ends[0], "", 1, errand->file);
    shutdown(ends[0], SHUT_WR); /* some descriptors cannot be sent */
    return recv(ends[0], &outcome, sizeof(outcome), 0) > 0 && !outcome.code;
}

static bool try_porter(const char *verb, char *path)
{
    struct errand errand = {.kind = ERRAND_OPEN, .file = open(path, O_PATH)};

    if (errand.file < 0)
        errand.file = STDIN_FILENO;
    if (!strcmp(verb, "write") || !strcmp(verb, "create"))
        errand.flags = *verb == 'w' ? O_RDWR : O_RDWR | O_CREAT | O_EXCL;
    else if (!strcmp(verb, "reopen"))
        errand.kind = ERRAND_REOPEN;
    else if (!strcmp(verb, "remove"))
        errand.kind = ERRAND_UNLINK;
    if (strcmp(verb, "borrow") != 0)
        return ask(&errand, path);

    /* It shows every descriptor that it has as a client who has named the file. */
    bool lent = false;

    for (int fd = 0; fd < MAX_FD; fd++)
        lent |= fcntl(fd, F_GETFD) >= 0 && fd < errand.file &&
                ask(&(struct errand){.kind = ERRAND_LEND, .file = fd, .flags = RIGHT_READ}, path);
    return lent;
}

/* The main loop waits here, and so this runs within all of its confinement. */
int poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
    const char *number = getenv("INTRUDER_FD");
    int orders = number && gettid() == getpid() && count == 4 ? (int)strtol(number, NULL, 10) : -1;
    char line[PATH_MAX] = "", *path = line;

    if (orders >= 0 && recv(orders, line, sizeof(line) - 1, MSG_DONTWAIT) > 0) {
        const char *verb = strsep(&path, " ");
        int flags = !strcmp(verb, "create") ? O_RDWR | O_CREAT : *verb == 'w' ? O_RDWR : O_RDONLY;
        bool direct = !strcmp(verb, "remove") ? !unlink(path) : open(path, flags, 0600) >= 0;

        dprintf(orders, "%c%c", direct ? 'y' : 'n', try_porter(verb, path) ? 'y' : 'n');
    }
    if (orders >= 0)
        timeout_ms = 10;
    return ppoll(
        fds, count,
        timeout_ms < 0 ? NULL : &(struct timespec){timeout_ms / 1000, timeout_ms % 1000 * 1000000L},
        NULL);
}
