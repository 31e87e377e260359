/* Starting the porter, and asking it. porter_serve.c is its own side. */
#include "vmm/cli/porter.h"

#include "vmm/api/support.h"
#include "vmm/cli/client.h"
#include "vmm/cli/name.h"
#include "vmm/common/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define DOOR_BACKLOG 16

static struct {
    int link;
    pid_t process;
} self = {.link = -1};

/* The keys by which a request names a file to a running VM. */
static const struct {
    const char *key;
    unsigned rights;
} path_keys[] = {
    {"path", RIGHT_CHANGE},          {"memory_path", RIGHT_CHANGE},
    {"snapshot_path", RIGHT_CHANGE}, {"mem_file_path", RIGHT_CHANGE},
    {"path_on_host", RIGHT_CHANGE},  {"base", RIGHT_READ | RIGHT_BASES},
    {"key_file", RIGHT_READ},
};

static int reach_door(pid_t monitor, bool listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const struct sockaddr *any = (struct sockaddr *)&address;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

    snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "vmm-porter-%d", monitor);
    if (fd < 0 || (listening ? !bind(fd, any, sizeof(address)) && !listen(fd, DOOR_BACKLOG)
                             : !connect(fd, any, sizeof(address)) && client_peer(fd) == monitor))
        return fd;
    close(fd);
    return -1;
}

int porter_start(const struct porter_options *options, struct vmm_error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail_errno(err, "cannot make a socket pair");

    int door = options->listener < 0 ? -1 : reach_door(getpid(), true);

    self.process = fork();
    if (self.process == 0)
        porter_serve(ends[1], door, options);

    int result = self.process < 0 ? fail_errno(err, "cannot start a process") : 0;

    self.link = ends[0];
    close(ends[1]);
    if (door >= 0)
        close(door);
    return result;
}

static bool send_with(int line, const void *data, size_t length, int fd)
{
    return TEMP_FAILURE_RETRY(fd < 0 ? send(line, data, length, MSG_NOSIGNAL)
                                     : socket_send_fd(line, data, length, fd)) == (ssize_t)length;
}

/* Closes `line`. */
static int converse(int line, const struct errand *errand, struct vmm_error *err)
{
    struct vmm_error outcome = {-EPIPE, "the process that opens the VM's files has ended"};
    int fd = 0;

    if (send_with(line, errand, sizeof(*errand), errand->folder) &&
        send_with(line, "", 1, errand->file))
        TEMP_FAILURE_RETRY(socket_receive_fd(line, &outcome, sizeof(outcome), &fd));
    close(line);
    if (err)
        *err = outcome;
    /* The kernel drops a descriptor for which there is no room. */
    errno = !outcome.code && !fd && errand->kind <= ERRAND_REOPEN ? EMFILE : -outcome.code;
    return errno ? -1 : fd;
}

/* Each errand has a line of its own, so that threads need no lock. */
int porter_run(const struct errand *errand, struct vmm_error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return -1;
    send_with(self.link, "", 1, ends[1]);
    close(ends[1]);
    return converse(ends[0], errand, err);
}

int porter_take_name(const char *name, struct vmm_error *err)
{
    struct errand errand = {.kind = ERRAND_TAKE_NAME, .folder = -1, .file = -1};

    if (self.link < 0)
        return name_take_path(name, err);
    snprintf(errand.text, sizeof(errand.text), "%s", name);
    fail(err, -EMFILE, "there are too many open files");
    return porter_run(&errand, err) ? err->code : 0;
}

void porter_settle(void)
{
    if (self.link >= 0)
        porter_run(&(struct errand){.kind = ERRAND_SETTLE, .folder = -1, .file = -1}, NULL);
}

void porter_dismiss(void)
{
    if (self.link >= 0 && send_with(self.link, "", 1, -1))
        TEMP_FAILURE_RETRY(waitpid(self.process, NULL, 0));
}

/* From a client if `client` is negative. A folder that is missing is the request's own failure. */
static bool lend_one(pid_t monitor, int client, const char *path, unsigned rights)
{
    struct errand errand = {.kind = ERRAND_LEND, .file = client, .flags = rights};

    errand.folder = open_place(AT_FDCWD, path, errand.name);
    if (errand.folder < 0)
        return true;

    int line = client < 0 ? reach_door(monitor, false) : -1;
    bool lent =
        client < 0 ? line >= 0 && !converse(line, &errand, NULL) : !porter_run(&errand, NULL);

    close(errand.folder);
    return lent;
}

static bool lend_all(pid_t monitor, int client, const json_t *body)
{
    char real[PATH_MAX];
    bool lent = true;

    for (size_t i = 0; lent && i < COUNT(path_keys); i++) {
        const char *path = json_string_value(json_object_get(body, path_keys[i].key));

        lent = !path || lend_one(monitor, client, path, path_keys[i].rights);
        if (path && lent && realpath(path, real) && strcmp(real, path) != 0)
            lent = lend_one(monitor, client, real, path_keys[i].rights);
    }
    return lent;
}

void porter_admit(int client, const json_t *body)
{
    if (self.link >= 0 && client >= 0 && !socket_is_marked(client))
        lend_all(0, client, body);
}

bool porter_lend(pid_t monitor, const json_t *body)
{
    return lend_all(monitor, -1, body);
}
