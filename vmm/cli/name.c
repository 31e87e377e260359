/*
 * A target listens under a name of its own until its VM has arrived. Then it links its socket to
 * the VM's name, before the source can end, so that on one host the name always leads to a monitor.
 */
#include "vmm/cli/name.h"

#include "vmm/api/sockets.h"
#include "vmm/cli/client.h"
#include "vmm/cli/detach.h"
#include "vmm/cli/porter.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define HOLDER_PATIENCE_MS 10000

static struct {
    char own_path[PATH_MAX], wanted_path[PATH_MAX];
    char default_name[32], name[VMM_MAX_NAME + 1];
    bool takes_any, replaces;
} self;

static bool is_held(const char *path)
{
    int connection = socket_connect(path, SOCKET_MARKED);

    return connection >= 0 && !close(connection);
}

static int choose_path(struct monitor *monitor, const struct host_options *host,
                       struct vmm_error *err)
{
    const char *given = host->replaced ? host->replaced : host->socket_path;

    self.replaces = host->replaced;
    self.takes_any = !given && !host->name;
    if (self.replaces)
        snprintf(self.wanted_path, PATH_MAX, "%s", given);
    if (given) {
        if (snprintf(self.own_path, PATH_MAX, "%s%s", given,
                     self.replaces ? SUCCESSOR_SUFFIX : "") >= PATH_MAX)
            return fail(err, -ENAMETOOLONG, "the path of the control socket is too long");
        return 0;
    }
    if (sockets_path_of(monitor->id, true, self.own_path, err))
        return err->code;
    if (!host->receives || !host->name || !is_held(self.own_path))
        return 0;

    memcpy(self.wanted_path, self.own_path, PATH_MAX);
    snprintf(self.name, sizeof(self.name), "%s", host->name);
    monitor->id = monitor->logger.id = self.default_name;
    monitor->named = false;
    fail(err, 0, "a running VM has the name '%s', so this one is %s until that has moved here",
         self.name, self.default_name);
    logger_write(&monitor->logger, VMM_LOG_WARNING, err->message);
    return sockets_path_of(monitor->id, true, self.own_path, err);
}

int name_listen(struct monitor *monitor, const struct host_options *host, int *listener,
                struct vmm_error *err)
{
    snprintf(self.default_name, sizeof(self.default_name), DEFAULT_NAME_FORMAT, getpid());
    monitor->id = monitor->logger.id = host->name ? host->name : self.default_name;
    monitor->named = host->name && !host->socket_path && !host->no_api;
    if (host->no_api ||
        (!choose_path(monitor, host, err) && (*listener = sockets_listen(self.own_path, err)) >= 0))
        return 0;
    if (!self.takes_any || host->detach)
        return err->code;
    self.takes_any = false;
    fail(err, 0, "this VM has no control socket: %s", err->message);
    logger_write(&monitor->logger, VMM_LOG_WARNING, err->message);
    return 0;
}

const char *name_path(void)
{
    return self.replaces ? self.wanted_path : self.own_path;
}

bool name_has_passed_on(void)
{
    int connection = socket_connect(name_path(), SOCK_NONBLOCK | SOCKET_MARKED);
    bool passed = connection >= 0 && client_peer(connection) != getpid();

    close(connection);
    return passed;
}

static bool is_leaving(const char *path)
{
    struct vmm_error ignored;
    json_t *stats;

    client_receive(client_send(path, "GET", "/stats", NULL, &ignored), HOLDER_PATIENCE_MS, &stats,
                   &ignored);

    bool leaving = text_is(stats, "state", vmm_state_name(VMM_STATE_HANDED_OVER));

    json_decref(stats);
    return leaving;
}

int name_take_path(const char *name, struct vmm_error *err)
{
    char path[PATH_MAX], spare[PATH_MAX + sizeof(SUCCESSOR_SUFFIX)];

    memcpy(path, self.wanted_path, PATH_MAX);
    if (!*path && sockets_path_of(name, false, path, err))
        return err->code;
    snprintf(spare, sizeof(spare), "%s%s", self.own_path, self.replaces ? "" : SUCCESSOR_SUFFIX);
    socket_remove_if_stale(path);

    bool vacant = !self.replaces && !link(self.own_path, path);

    if (!vacant && !self.replaces && !is_leaving(path))
        return fail(err, -EADDRINUSE, "another VM has it");
    if (!vacant && ((!self.replaces && link(self.own_path, spare)) || rename(spare, path)))
        return fail_errno(err, "cannot make %s", path);
    sockets_own(path);
    if (!self.replaces)
        detach_rename(self.own_path, path);
    return 0;
}

void name_arrived(void *opaque, const char *name)
{
    struct monitor *monitor = opaque;
    struct vmm_error err;

    if (self.takes_any)
        snprintf(self.name, sizeof(self.name), "%s", name);
    if (!self.replaces && (!*self.name || !strcmp(self.name, self.default_name)))
        return;
    if (porter_take_name(self.name, &err)) {
        fail(&err, 0, "the VM cannot keep its name, and is at %s: %s", self.own_path, err.message);
        logger_write(&monitor->logger, VMM_LOG_WARNING, err.message);
    } else if (!self.replaces) {
        monitor->id = monitor->logger.id = self.name;
        monitor->named = true;
    }
}
