/*
 * The guest's end of the network and vsock tests. It is static and tiny because, under nested
 * emulation, starting a program such as socat takes seconds.
 *
 *   streams echo tcp|vsock PORT    serves in the background, and sends back what it gets
 *   streams bulk tcp|vsock PORT    the same, but discards; after a first byte 'z' it sends zeros
 *   streams read vsock PORT        connects to the host, prints what it gets and then how it ended
 *   streams churn vsock PORT       connects to the host and closes, for ever
 */
#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#define CHURN_PAUSE_US 50000

static char buffer[256 << 10];

/* Returns the socket, or -1. */
static int attach(bool vsock, unsigned port, bool serve)
{
    struct sockaddr_in tcp = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_vm vm = {.svm_family = AF_VSOCK,
                             .svm_port = port,
                             .svm_cid = serve ? VMADDR_CID_ANY : VMADDR_CID_HOST};
    struct sockaddr *address = vsock ? (struct sockaddr *)&vm : (struct sockaddr *)&tcp;
    int fd = socket(address->sa_family, SOCK_STREAM, 0);

    if (serve ? !bind(fd, address, sizeof(*address)) && !listen(fd, SOMAXCONN)
              : !connect(fd, address, sizeof(*address)))
        return fd;
    close(fd);
    return -1;
}

/* With `to` at -1 it discards. Returns 0 at a clean end. */
static int copy(int from, int to)
{
    ssize_t got;

    while ((got = read(from, buffer, sizeof(buffer))) > 0)
        if (to >= 0 && write(to, buffer, got) != got)
            return -1;
    return (int)got;
}

static void answer(int fd, bool echo)
{
    char first;

    if (echo || read(fd, &first, 1) != 1 || first != 'z')
        copy(fd, echo ? fd : -1);
    else
        while (write(fd, buffer, sizeof(buffer)) > 0)
            continue;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;

    bool vsock = !strcmp(argv[2], "vsock");
    unsigned port = strtoul(argv[3], NULL, 10);

    for (; !strcmp(argv[1], "churn"); usleep(CHURN_PAUSE_US))
        close(attach(vsock, port, false));
    if (!strcmp(argv[1], "read")) {
        int result = copy(attach(vsock, port, false), STDOUT_FILENO);

        puts(result ? strerror(errno) : "a clean end");
        return 0;
    }

    int listener = attach(vsock, port, true);

    signal(SIGCHLD, SIG_IGN);
    if (listener < 0 || daemon(1, 1))
        return 1;
    for (;;) {
        int fd = accept(listener, NULL, NULL);

        if (fd >= 0 && fork() == 0) {
            answer(fd, !strcmp(argv[1], "echo"));
            return 0;
        }
        close(fd);
    }
}
