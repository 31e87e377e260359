#include "vmm/cli/client.h"

#include "vmm/api/sockets.h"
#include "vmm/cli/porter.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_ANSWER_BYTES (16 * MEBIBYTE)
#define LIST_PATIENCE_MS 3000
#define LIST_BATCH       128

struct answer {
    char *text;
    size_t length;
    int passed_fd;
};

static int reach(const char *vm, int flags, struct vmm_error *err)
{
    bool named = !strchr(vm, '/');
    char path[PATH_MAX];

    if (named && sockets_path_of(vm, false, path, err))
        return err->code;

    int fd = socket_connect(named ? path : vm, flags);

    if (fd >= 0)
        return fd;
    if (fd != -ENOENT && fd != -ECONNREFUSED)
        return fail(err, fd, "cannot reach the VM %s: %s", vm, strerror(-fd));
    if (!named)
        return fail(err, fd, "no VM listens on %s; 'vmm list' shows the named ones", vm);
    if (!access(vm, F_OK))
        return fail(err, fd, "there is no VM named '%s'; for the socket here, write ./%s", vm, vm);
    return fail(err, fd, "there is no VM named '%s'; 'vmm list' shows those that run", vm);
}

int client_connect(const char *vm, struct vmm_error *err)
{
    return reach(vm, SOCKET_MARKED, err);
}

pid_t client_peer(int connection)
{
    struct ucred peer = {0};

    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    return peer.pid;
}

static bool is_stopped(pid_t process)
{
    char text[128] = "";
    int fd;

    snprintf(text, sizeof(text), "/proc/%d/stat", process);
    fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;

    ssize_t length = read(fd, text, sizeof(text) - 1);

    close(fd);
    text[length > 0 ? length : 0] = '\0';

    const char *name_end = strrchr(text, ')');

    return name_end && !strncmp(name_end, ") T", 3);
}

int client_send(const char *vm, const char *method, const char *path, json_t *body,
                struct vmm_error *err)
{
    char *json = body ? json_dumps(body, JSON_COMPACT) : strdup(""), *text = NULL;
    int length = !json ? -1
                       : asprintf(&text,
                                  "%s %s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
                                  "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                                  method, path, strlen(json), json);
    int fd = length < 0 ? fail(err, -ENOMEM, "out of memory") : client_connect(vm, err);
    pid_t monitor = client_peer(fd);

    /* A request that was sent now would take effect at some surprising time. */
    if (fd >= 0 && is_stopped(monitor)) {
        close(fd);
        fd = fail(err, -ETIMEDOUT, "the monitor has been stopped by a signal; use 'kill -CONT %d'",
                  monitor);
    }
    if (fd >= 0 && !porter_lend(monitor, body)) {
        close(fd);
        fd = reach(vm, 0, err);
    }
    if (fd >= 0 && send(fd, text, (size_t)length, MSG_NOSIGNAL) != length) {
        fail_errno(err, "cannot send a request to the VM %s", vm);
        close(fd);
        fd = err->code;
    }
    if (length >= 0)
        free(text);
    free(json);
    json_decref(body);
    return fd;
}

/* The request asked the monitor to close, so the answer is all that comes. */
static int read_answer(int fd, int timeout_ms, struct answer *answer, struct vmm_error *err)
{
    size_t capacity = 0;

    for (;;) {
        if (answer->length + 1 >= capacity) {
            capacity = capacity ? 2 * capacity : 8192;

            char *larger = capacity <= MAX_ANSWER_BYTES ? realloc(answer->text, capacity) : NULL;

            if (!larger)
                return fail(err, -E2BIG, "the answer is too long; is this a vmm's socket?");
            answer->text = larger;
        }
        answer->text[answer->length] = '\0';
        if (!poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms))
            return fail(err, -ETIMEDOUT, "the monitor does not answer; has it been stopped?");

        ssize_t count = socket_receive_fd(fd, answer->text + answer->length,
                                          capacity - answer->length - 1, &answer->passed_fd);

        if (count > 0)
            answer->length += (size_t)count;
        else if (!count || errno != EINTR)
            return answer->length ? 0
                                  : fail(err, -ECONNRESET, "the monitor ended before it answered");
    }
}

static int interpret(const struct answer *answer, json_t **reply, struct vmm_error *err)
{
    const char *text = answer->text ? answer->text : "", *body = strstr(text, "\r\n\r\n");

    if (!body || strncmp(text, "HTTP/1.1 ", strlen("HTTP/1.1 ")) != 0)
        return fail(err, -EPROTO, "the answer is not HTTP; is this a vmm's control socket?");

    long status = strtol(text + strlen("HTTP/1.1 "), NULL, 10);
    json_t *json = json_loads(body, 0, NULL);
    const char *message = get_text(json, "fault_message");
    int result = 0;

    if (message)
        result = fail(err, status == 503 ? -EAGAIN : -EREMOTEIO, "%s", message);
    else if (status >= 300 || (status == 200 && !json))
        result =
            fail(err, -EPROTO, "the answer (HTTP %ld) is not a vmm's, or is cut short", status);
    if (reply && !result)
        *reply = json;
    else
        json_decref(json);
    return result;
}

static int receive(int connection, int timeout_ms, json_t **reply, int *fd, struct vmm_error *err)
{
    struct answer answer = {.passed_fd = -1};

    if (reply)
        *reply = NULL;
    if (connection < 0)
        return connection;

    int result = read_answer(connection, timeout_ms, &answer, err);

    if (!result)
        result = interpret(&answer, reply, err);
    if (fd && !result)
        *fd = answer.passed_fd;
    else if (answer.passed_fd >= 0)
        close(answer.passed_fd);
    free(answer.text);
    close(connection);
    return result;
}

int client_receive(int connection, int timeout_ms, json_t **reply, struct vmm_error *err)
{
    return receive(connection, timeout_ms, reply, NULL, err);
}

int client_call(const char *vm, const char *method, const char *path, json_t *body, json_t **reply,
                struct vmm_error *err)
{
    return client_receive(client_send(vm, method, path, body, err),
                          strcmp(method, "GET") ? -1 : CLIENT_PATIENCE_MS, reply, err);
}

int client_call_for_fd(const char *vm, const char *path, json_t *body, struct vmm_error *err)
{
    int fd = -1;

    if (receive(client_send(vm, "PUT", path, body, err), -1, NULL, &fd, err))
        return err->code;
    return fd >= 0 ? fd : fail(err, -EPROTO, "the monitor passed no connection");
}

int client_await_job(const char *vm, json_t **report, struct vmm_error *err)
{
    return client_receive(client_send(vm, "GET", "/job/wait", NULL, err), -1, report, err);
}

int client_vsock_connect(const char *vm, uint32_t port, int timeout_ms, struct vmm_error *err)
{
    return client_call_for_fd(
        vm, "/vsock/connect",
        json_pack("{sI si}", "port", (json_int_t)port, "timeout_ms", timeout_ms), err);
}

static int is_named_socket(const struct dirent *entry)
{
    const char *dot = strrchr(entry->d_name, '.');

    return dot && dot != entry->d_name && !strcmp(dot, SOCKET_SUFFIX);
}

/* All are asked before any is waited for, so that stopped monitors cost one wait between them. */
static void list_batch(json_t *list, struct dirent **entries, int count)
{
    int connections[LIST_BATCH];
    struct vmm_error err;
    char path[PATH_MAX];

    for (int i = 0; i < count; i++) {
        char *name = entries[i]->d_name;

        name[strlen(name) - strlen(SOCKET_SUFFIX)] = '\0';
        connections[i] = client_send(name, "GET", "/stats", NULL, &err);
        if (connections[i] == -ECONNREFUSED && !sockets_path_of(name, false, path, &err))
            socket_remove_if_stale(path);
    }

    uint64_t deadline = now_ms() + LIST_PATIENCE_MS;

    for (int i = 0; i < count; i++) {
        uint64_t now = now_ms();
        json_t *stats;

        if (client_receive(connections[i], now < deadline ? (int)(deadline - now) : 1, &stats,
                           &err) == -ETIMEDOUT)
            stats = json_pack("{ss}", "state", "unresponsive");
        /* A VM that has brought a name along keeps the one that its monitor had, unlisted. */
        snprintf(path, sizeof(path), DEFAULT_NAME_FORMAT, (int)get_number(stats, "pid"));
        if (!strcmp(entries[i]->d_name, path) && !text_is(stats, "name", path)) {
            json_decref(stats);
            continue;
        }
        put_json(stats, "name", printable_json(entries[i]->d_name));
        json_array_append_new(list, stats);
    }
}

json_t *client_list(struct vmm_error *err)
{
    struct dirent **entries = NULL;
    char folder[PATH_MAX];

    if (sockets_folder(folder, false, err))
        return NULL;

    int count = scandir(folder, &entries, is_named_socket, versionsort);

    if (count < 0 && errno != ENOENT) {
        fail_errno(err, "cannot read the runtime folder %s", folder);
        return NULL;
    }

    json_t *list = json_array();

    for (int i = 0; i < count; i += LIST_BATCH)
        list_batch(list, entries + i, count - i < LIST_BATCH ? count - i : LIST_BATCH);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    if (!list)
        fail(err, -ENOMEM, "out of memory");
    return list;
}

int put_path(json_t *body, const char *key, const char *prefix, const char *path,
             struct vmm_error *err)
{
    char folder[PATH_MAX] = "";

    if (!path)
        return 0;
    if (!*path)
        return fail(err, -EINVAL, "a path must not be empty");
    if (path[0] != '/' && !getcwd(folder, sizeof(folder)))
        return fail_errno(err, "cannot find the current folder");
    if (json_object_set_new(body, key,
                            json_sprintf("%s%s%s%s", prefix, folder, *folder ? "/" : "", path)))
        return fail(err, -EILSEQ, "the path of %s is not UTF-8, which the control socket needs",
                    path);
    return 0;
}

/* A monitor gives up its socket last, so after this its name, disks and taps are free. */
bool client_await_end(const char *vm, pid_t monitor)
{
    uint64_t deadline = now_ms() + END_PATIENCE_MS;
    struct vmm_error ignored;
    bool alive = true;

    while (alive && now_ms() < deadline) {
        int connection = client_connect(vm, &ignored);

        if (connection < 0)
            return true;
        alive = client_peer(connection) == monitor;
        if (alive)
            poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, END_PATIENCE_MS);
        close(connection);
    }
    return !alive;
}
