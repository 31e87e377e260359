/* The porter's own process, which decides what the monitor may have. */
#include "vmm/api/sockets.h"
#include "vmm/api/support.h"
#include "vmm/cli/name.h"
#include "vmm/cli/porter.h"
#include "vmm/cli/user.h"
#include "vmm/common/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define TEMPORARY_NAMES ".vmm-*.tmp"
#define PATIENCE_S      10
#define FD_PATH_BYTES   32

static struct {
    struct sockaddr_un control; /* the address of the control socket */
    pid_t monitor;
    uid_t owner, user; /* who has started the monitor, and whom it runs as */
    bool any_file, named;
} self;

static int refuse(void)
{
    errno = EACCES;
    return -1;
}

static const char *path_of(int fd, char path[FD_PATH_BYTES])
{
    snprintf(path, FD_PATH_BYTES, "/proc/self/fd/%d", fd);
    return path;
}

static bool may(const struct errand *errand, const char *name, unsigned rights)
{
    if (self.any_file && name)
        grants_add(errand->folder, name, rights);
    return self.any_file || grants_find(errand->folder, name) & rights;
}

/* Whether it may make a file that does not exist yet, which is then its own. */
static bool may_make(const struct errand *errand)
{
    return may(errand, errand->name, RIGHT_WRITE) ||
           may(errand, NULL,
               fnmatch(TEMPORARY_NAMES, errand->name, 0) ? RIGHT_FOLDER
                                                         : RIGHT_FOLDER | RIGHT_WRITE);
}

static int note_made(const struct errand *errand, int result)
{
    if (result >= 0)
        grants_add(errand->folder, errand->name, RIGHT_CHANGE);
    return result;
}

static int open_named(const struct errand *errand)
{
    return openat(errand->folder, errand->name, (int)errand->flags | O_NOFOLLOW | O_NOCTTY,
                  errand->mode & DEFFILEMODE);
}

static int open_for_reading(const struct errand *errand, struct vmm_error *why)
{
    unsigned rights = grants_find(errand->folder, errand->name);

    if (!(rights & RIGHT_CHANGE) && !may(errand, errand->name, RIGHT_READ)) {
        int place = openat(errand->folder, errand->name, O_PATH | O_NOFOLLOW);
        bool wanted = place >= 0 && grants_want_base(place, why);

        if (place >= 0)
            close(place);
        if (!wanted)
            return refuse();
        rights = RIGHT_BASES;
    }

    int fd = open_named(errand);

    if (fd >= 0 && rights & RIGHT_BASES)
        grants_note_snapshot(fd);
    return fd;
}

static int open_file(const struct errand *errand, struct vmm_error *why)
{
    bool writes = errand->flags & (O_ACCMODE | O_CREAT | O_TRUNC);

    if (!strcmp(errand->name, "."))
        return may(errand, NULL,
                   RIGHT_FOLDER | RIGHT_WRITE | (writes ? 0 : RIGHT_SOCKET | RIGHT_LIST))
                   ? open_named(errand)
                   : refuse();
    if ((errand->flags & (O_CREAT | O_EXCL | O_PATH)) == (O_CREAT | O_EXCL))
        return may_make(errand) ? note_made(errand, open_named(errand)) : refuse();
    if (!writes)
        return open_for_reading(errand, why);
    return may(errand, errand->name, RIGHT_WRITE) ? open_named(errand) : refuse();
}

/* Anyone can have a descriptor that is only a place, and those prove nothing. */
static bool is_open_for(int fd, unsigned access)
{
    int flags = fcntl(fd, F_GETFL);

    return flags >= 0 && !(flags & O_PATH) &&
           ((flags & O_ACCMODE) == O_RDWR || (unsigned)(flags & O_ACCMODE) == access);
}

static int name_file(const struct errand *errand)
{
    char path[FD_PATH_BYTES];

    if (!is_open_for(errand->file, O_RDWR) || !may_make(errand))
        return refuse();
    return note_made(errand, linkat(AT_FDCWD, path_of(errand->file, path), errand->folder,
                                    errand->name, AT_SYMLINK_FOLLOW));
}

static int remove_file(const struct errand *errand)
{
    struct stat status;
    bool is_socket = !fstatat(errand->folder, errand->name, &status, AT_SYMLINK_NOFOLLOW) &&
                     S_ISSOCK(status.st_mode);

    return may(errand, errand->name, is_socket ? RIGHT_SOCKET : RIGHT_WRITE)
               ? unlinkat(errand->folder, errand->name, 0)
               : refuse();
}

static int bind_socket(const struct errand *errand)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    if (!may(errand, errand->name, RIGHT_SOCKET))
        return refuse();

    if ((size_t)snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/%s",
                         errand->folder, errand->name) >= sizeof(address.sun_path)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    return bind(errand->file, (struct sockaddr *)&address, sizeof(address));
}

static struct ucred peer_of(int connection)
{
    struct ucred peer = {.pid = self.monitor};

    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    return peer;
}

/* A client that cannot lend files itself is taken at the monitor's word. */
static bool is_plain_client(int connection)
{
    struct sockaddr_un address = {0};

    return self.control.sun_family && peer_of(connection).pid != self.monitor &&
           !getsockname(connection, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}) &&
           !memcmp(&address, &self.control, sizeof(address)) && !socket_is_marked(connection);
}

static int take_name(const char *name, struct vmm_error *err)
{
    if (self.named || seteuid(self.owner))
        return fail(err, -EPERM, "it has taken one before");
    self.named = true;

    int result = name_take_path(name, err);

    if (seteuid(self.user))
        _exit(EXIT_FAILURE);
    return result;
}

/* Returns a descriptor or 0, or -1 with errno. */
static int run(const struct errand *errand, struct vmm_error *err)
{
    bool owns_source = errand->folder >= 0 && !strchr(errand->text, '/') &&
                       (errand->kind == ERRAND_LINK || errand->kind == ERRAND_RENAME) &&
                       may(errand, errand->text, RIGHT_WRITE);
    char path[FD_PATH_BYTES];

    switch (errand->kind) {
    case ERRAND_OPEN:
        return open_file(errand, err);
    case ERRAND_REOPEN:
        return is_open_for(errand->file, errand->flags & O_ACCMODE)
                   ? open(path_of(errand->file, path), (int)errand->flags & ~O_TRUNC, 0)
                   : refuse();
    case ERRAND_NAME_FILE:
        return name_file(errand);
    case ERRAND_LINK:
        return owns_source && may_make(errand)
                   ? note_made(errand, linkat(errand->folder, errand->text, errand->folder,
                                              errand->name, 0))
                   : refuse();
    case ERRAND_RENAME:
        return owns_source && may(errand, errand->name, RIGHT_WRITE)
                   ? renameat(errand->folder, errand->text, errand->folder, errand->name)
                   : refuse();
    case ERRAND_UNLINK:
        return remove_file(errand);
    case ERRAND_BIND:
        return bind_socket(errand);
    case ERRAND_MAKE_FOLDER:
        return grants_lead_to_folder(errand->text) ? mkdir(errand->text, S_IRWXU) : refuse();
    case ERRAND_LEND:
        if (!is_plain_client(errand->file))
            return refuse();
        grants_add(errand->folder, errand->name, errand->flags);
        return 0;
    case ERRAND_TAKE_NAME:
        errno = -take_name(errand->text, err);
        return errno ? -1 : 0;
    case ERRAND_SETTLE:
        self.any_file = false;
        return 0;
    }
    return refuse();
}

/* Closes `line`. From the door come only loans. */
static void serve_line(int line, bool from_door)
{
    struct errand errand;
    struct vmm_error outcome = {0};
    int folder = -1, file = -1, result = refuse();
    char byte;

    setsockopt(line, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = PATIENCE_S},
               sizeof(struct timeval));
    if (socket_receive_fd(line, &errand, sizeof(errand), &folder) == sizeof(errand) &&
        socket_receive_fd(line, &byte, 1, &file) == 1) {
        errand.folder = folder;
        errand.file = file;
        errand.name[sizeof(errand.name) - 1] = errand.text[sizeof(errand.text) - 1] = '\0';
        if (strchr(errand.name, '/') || !strcmp(errand.name, ".."))
            result = refuse();
        else if (!from_door)
            result = run(&errand, &outcome);
        else if (!(result = errand.kind == ERRAND_LEND ? 0 : refuse()))
            grants_add(folder, errand.name, errand.flags);
    }
    outcome.code = result < 0 ? -errno : 0;
    if (result > 0)
        socket_send_fd(line, &outcome, sizeof(outcome), result);
    else
        send(line, &outcome, sizeof(outcome), MSG_NOSIGNAL);

    const int fds[] = {result, folder, file, line};

    for (size_t i = 0; i < COUNT(fds); i++)
        if (fds[i] > 0)
            close(fds[i]);
}

static void answer_door(int door)
{
    int line = accept4(door, NULL, NULL, 0);
    struct ucred peer = peer_of(line);

    if (peer.pid != self.monitor && (peer.uid == self.owner || !peer.uid))
        serve_line(line, true);
    else if (line >= 0)
        close(line);
}

/* Whatever else it held would keep a pipe or a connection from its end. */
static void let_go(int link, int door)
{
    int nothing = open("/dev/null", O_RDWR), last = link > door ? link : door;

    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (nothing < 0 || dup2(nothing, fd) < 0)
            dup2(link, fd);
    for (int fd = STDERR_FILENO + 1; fd < last; fd++)
        if (fd != link && fd != door && !(fcntl(fd, F_GETFL) & O_PATH))
            close(fd);
    closefrom(last + 1);
}

void porter_serve(int link, int door, const struct porter_options *options)
{
    struct pollfd fds[] = {{link, POLLIN, 0}, {door, POLLIN, 0}};
    struct vmm_error ignored;
    ssize_t got = 1;
    sigset_t all;

    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    prctl(PR_SET_NAME, "vmm-porter");
    self.monitor = getppid();
    self.owner = geteuid();
    self.any_file = options->any_file;
    getsockname(options->listener, (struct sockaddr *)&self.control,
                &(socklen_t){sizeof(self.control)});
    let_go(link, door);
    if (options->user && become_user(options->user, false, &ignored))
        _exit(EXIT_FAILURE); /* as will the monitor */
    self.user = geteuid();
    for (int line = 0; line >= 0 && poll(fds, COUNT(fds), -1) > 0;) {
        char byte;

        if (fds[1].revents)
            answer_door(door);
        if (!fds[0].revents)
            continue;
        line = -1;
        got = socket_receive_fd(link, &byte, 1, &line);
        if (line >= 0)
            serve_line(line, false);
    }
    if ((got > 0 || options->user) && !seteuid(self.owner))
        sockets_remove_owned();
    _exit(EXIT_SUCCESS);
}
