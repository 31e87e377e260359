#include "vmm/migrate/peer.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"
#include "vmm/migrate/address.h"

/* In /proc/PID/stat. The name may hold spaces, so fields are counted from its end. */
#define NAME_FIELD       2
#define START_TIME_FIELD 22

static uint64_t start_ticks(const char *process)
{
    char path[32], text[1024];

    snprintf(path, sizeof(path), "/proc/%s/stat", process);
    if (read_text_file(path, text, sizeof(text)))
        return 0;

    const char *field = strrchr(text, ')');

    for (int i = NAME_FIELD; field && i < START_TIME_FIELD; i++)
        field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

struct process_identity peer_identify_self(void)
{
    return (struct process_identity){(uint32_t)getpid(), start_ticks("self")};
}

/* A local socket may be a tunnel, and a pid may be another namespace's: hence the start time. */
int peer_watch(const struct link *link, const struct process_identity *process)
{
    char name[16];
    int fd;

    if (!process->start_ticks || !socket_is_local(link->fd))
        return -1;
    fd = (int)syscall(SYS_pidfd_open, process->pid, 0);
    snprintf(name, sizeof(name), "%u", process->pid);
    if (fd >= 0 && start_ticks(name) != process->start_ticks)
        close_fd(&fd);
    return fd;
}

bool peer_has_ended(int watch_fd)
{
    return poll(&(struct pollfd){.fd = watch_fd, .events = POLLIN}, 1, 0) > 0;
}
