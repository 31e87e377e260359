#include "vmm/api/server.h"

#include "vmm/api/routes.h"
#include "vmm/common/unix_socket.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define HTTP_LIBRARY     "libmicrohttpd.so.12"
#define MAX_HEADER_BYTES (16 * 1024)
#define SLOTS            (4 * MAX_CONNECTIONS) /* the rest are for those being dropped */
#define DRAIN_SECONDS    2
#define DRAIN_BYTES      (16 * MEBIBYTE)

/*
 * The library brings TLS and eight more with it, which would cost a start more time and memory than
 * all the rest. So it is loaded when the first client comes.
 */
#define HTTP_CALLS(X)                                                                              \
    X(start_daemon)                                                                                \
    X(stop_daemon)                                                                                 \
    X(get_connection_info)                                                                         \
    X(get_connection_values)                                                                       \
    X(lookup_connection_value)                                                                     \
    X(create_response_from_buffer)                                                                 \
    X(create_response_for_upgrade)                                                                 \
    X(add_response_header)                                                                         \
    X(queue_response)                                                                              \
    X(destroy_response)                                                                            \
    X(upgrade_action)
#define DECLARE(name) typeof(MHD_##name) *(name);
#define RESOLVE(name) found = found && (http.name = dlsym(library, "MHD_" #name));

static struct {
    HTTP_CALLS(DECLARE)
} http;

struct slot {
    bool used, dropped, handling;
    int fd;
    uint64_t last_turn;
};

static struct {
    struct MHD_Daemon *daemon;
    struct monitor *monitor;
    unsigned max_connections;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t answered;
    struct slot slots[SLOTS];
    uint64_t turn;
    unsigned handling, answering;
} server = {.lock = PTHREAD_MUTEX_INITIALIZER, .answered = PTHREAD_COND_INITIALIZER};

struct exchange {
    struct request request;
    char *body;
    size_t length, capacity;
    bool answering;
};

/* Over the limit, the connection that has been quiet longest goes, so none locks others out. */
static void drop_quietest(unsigned limit)
{
    struct slot *quietest = NULL;
    unsigned count = 0;

    for (struct slot *slot = server.slots; slot < server.slots + SLOTS; slot++) {
        if (!slot->used || slot->dropped)
            continue;
        count++;
        if (!slot->handling && (!quietest || slot->last_turn < quietest->last_turn))
            quietest = slot;
    }
    if (count > limit && quietest) {
        quietest->dropped = true;
        shutdown(quietest->fd, SHUT_RDWR);
    }
}

static void on_connection(void *unused, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode code)
{
    struct slot *slot = *context;

    (void)unused;
    pthread_mutex_lock(&server.lock);
    if (slot) {
        close(slot->fd);
        slot->used = false;
    }
    for (size_t i = 0; code == MHD_CONNECTION_NOTIFY_STARTED && i < SLOTS && !*context; i++) {
        if (server.slots[i].used)
            continue;

        /* The library may close its own descriptor, and the number be reused, before it says so. */
        int own =
            http.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        int fd = fcntl(own, F_DUPFD_CLOEXEC, 0);

        if (fd < 0) {
            /* Without a slot it could never be dropped. */
            shutdown(own, SHUT_RDWR);
            break;
        }
        server.slots[i] = (struct slot){.used = true, .fd = fd, .last_turn = ++server.turn};
        *context = &server.slots[i];
        drop_quietest(server.max_connections);
    }
    pthread_mutex_unlock(&server.lock);
}

/* Returns false once the monitor is closing, after which no new handler may run. */
static bool set_handling(struct MHD_Connection *connection, struct exchange *exchange, bool on)
{
    struct slot *slot =
        http.get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;

    pthread_mutex_lock(&server.lock);

    bool allowed = !on || !server.monitor->closing;

    if (allowed) {
        server.handling += on ? 1 : -1;
        server.answering += on;
        exchange->answering = true;
    }
    if (allowed && slot) {
        slot->handling = on;
        slot->last_turn = ++server.turn;
    }
    pthread_mutex_unlock(&server.lock);
    return allowed;
}

static void on_completed(void *unused, struct MHD_Connection *connection, void **context,
                         enum MHD_RequestTerminationCode code)
{
    struct exchange *exchange = *context;

    (void)unused, (void)connection, (void)code;
    if (!exchange)
        return;
    pthread_mutex_lock(&server.lock);
    server.answering -= exchange->answering;
    pthread_cond_signal(&server.answered);
    pthread_mutex_unlock(&server.lock);
    request_free(&exchange->request);
    free(exchange->body);
    free(exchange);
    *context = NULL;
}

/* The stream itself changes hands, so that no byte of it passes through the monitor again. */
static void pass_stream(void *unused, struct MHD_Connection *connection, void *context,
                        const char *extra, size_t extra_length, MHD_socket socket,
                        struct MHD_UpgradeResponseHandle *handle)
{
    struct request *request = &((struct exchange *)context)->request;

    (void)unused, (void)connection, (void)extra, (void)extra_length;
    socket_send_fd(socket, "\n", 1, request->stream_fd);
    shutdown(socket, SHUT_RDWR);
    close(request->stream_fd);
    request->stream_fd = -1;
    http.upgrade_action(handle, MHD_UPGRADE_ACTION_CLOSE);
}

static enum MHD_Result respond(struct MHD_Connection *connection, struct request *request)
{
    const char *header = "Content-Type", *value = "text/plain; version=0.0.4; charset=utf-8";
    struct MHD_Response *response;

    if (request->reply) {
        request->text = json_dumps(request->reply, JSON_FORMAT);
        value = "application/json";
    }
    if (request->stream_fd >= 0) {
        response = http.create_response_for_upgrade(pass_stream, NULL);
        header = "Upgrade";
        value = "descriptor";
    } else {
        response = http.create_response_from_buffer(request->text ? strlen(request->text) : 0,
                                                    request->text, MHD_RESPMEM_MUST_COPY);
    }
    if (!response)
        return MHD_NO;
    if (request->status != MHD_HTTP_NO_CONTENT)
        http.add_response_header(response, header, value);

    enum MHD_Result result = http.queue_response(connection, request->status, response);

    http.destroy_response(response);
    return result;
}

static enum MHD_Result refuse_size(struct MHD_Connection *connection, struct request *request)
{
    struct vmm_error err;

    fail(&err, -E2BIG, "the body is larger than the limit of %zu bytes",
         server.monitor->max_body_bytes);
    request_fail(request, &err);
    return respond(connection, request);
}

static enum MHD_Result begin_exchange(struct MHD_Connection *connection, void **context)
{
    const char *declared =
        http.lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Length");
    uint64_t length = declared ? strtoull(declared, NULL, 10) : 0;
    struct exchange *exchange = calloc(1, sizeof(*exchange));

    if (!exchange)
        return MHD_NO;
    exchange->request = (struct request){.monitor = server.monitor, .stream_fd = -1};
    *context = exchange;

    /* A client that is still sending would miss an early answer, so within reason it may finish. */
    if (length > server.monitor->max_body_bytes &&
        (length > DRAIN_BYTES ||
         http.lookup_connection_value(connection, MHD_HEADER_KIND, "Expect")))
        return refuse_size(connection, &exchange->request);
    return MHD_YES;
}

/* What is over the limit is only counted. */
static bool add_to_body(struct exchange *exchange, const char *data, size_t length)
{
    size_t at = exchange->length;

    exchange->length += length;
    if (exchange->length > server.monitor->max_body_bytes)
        return exchange->length <= DRAIN_BYTES;
    if (exchange->length > exchange->capacity) {
        char *larger = realloc(exchange->body, 2 * exchange->length);

        if (!larger)
            return false;
        exchange->body = larger;
        exchange->capacity = 2 * exchange->length;
    }
    memcpy(exchange->body + at, data, length);
    return true;
}

static enum MHD_Result add_argument(void *query, enum MHD_ValueKind kind, const char *key,
                                    const char *value)
{
    (void)kind;
    put_json(query, key, printable_json(value ? value : ""));
    return MHD_YES;
}

static enum MHD_Result on_request(void *unused, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *data,
                                  size_t *length, void **context)
{
    struct exchange *exchange = *context;

    (void)unused, (void)version;
    if (!exchange)
        return begin_exchange(connection, context);
    if (*length) {
        bool kept = add_to_body(exchange, data, *length);

        *length = 0;
        return kept ? MHD_YES : MHD_NO;
    }
    if (exchange->length > server.monitor->max_body_bytes)
        return refuse_size(connection, &exchange->request);
    if (!set_handling(connection, exchange, true))
        return MHD_NO;

    /* Through a proxy, and from some clients, the target is a whole URL. */
    if (!strncmp(path, "http://", strlen("http://")))
        path = strchrnul(path + strlen("http://"), '/');
    exchange->request.client_fd =
        http.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    exchange->request.query = json_object();
    http.get_connection_values(connection, MHD_GET_ARGUMENT_KIND, add_argument,
                               exchange->request.query);
    routes_dispatch(&exchange->request, method, *path ? path : "/", exchange->body,
                    exchange->length);
    set_handling(connection, exchange, false);
    return respond(connection, &exchange->request);
}

static int load_library(struct vmm_error *err)
{
    void *library = dlopen(HTTP_LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    bool found = library;

    HTTP_CALLS(RESOLVE)
    return found ? 0 : fail(err, -ELIBACC, "the control socket needs libmicrohttpd: %s", dlerror());
}

/* Each takes two descriptors. Most of those are left to the VM, and to the ones being dropped. */
static unsigned affordable_connections(void)
{
    struct rlimit files = {0};

    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur / 16 < MAX_CONNECTIONS ? (unsigned)files.rlim_cur / 16 + 1
                                                 : MAX_CONNECTIONS;
}

int server_start(struct monitor *monitor, int listener, struct vmm_error *err)
{
    static const int crashes[] = {SIGSYS, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    sigset_t blocked, before;

    if (load_library(err))
        return err->code;

    /* The socket has to look alive until the process has let go of all else. */
    int copy = fcntl(listener, F_DUPFD_CLOEXEC, 0);

    if (copy < 0)
        return fail_errno(err, "cannot serve the control socket");
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT(crashes); i++)
        sigdelset(&blocked, crashes[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    server.monitor = monitor;
    server.max_connections = affordable_connections();
    /* Tolerant, since from version 1.0 the library would refuse a request that names no Host. */
    server.daemon = http.start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
            MHD_ALLOW_UPGRADE,
        0, NULL, NULL, on_request, NULL, MHD_OPTION_LISTEN_SOCKET, copy,
        MHD_OPTION_CONNECTION_LIMIT, SLOTS / MAX_CONNECTIONS * server.max_connections,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)(2 * MAX_HEADER_BYTES),
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, NULL, MHD_OPTION_NOTIFY_COMPLETED,
        on_completed, NULL, MHD_OPTION_STRICT_FOR_CLIENT, -1, MHD_OPTION_END);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return server.daemon ? 0 : fail_errno(err, "cannot serve the control socket");
}

bool server_stop(void)
{
    struct timespec deadline;

    if (!server.daemon)
        return true;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += DRAIN_SECONDS;

    pthread_mutex_lock(&server.lock);
    server.monitor->closing = true;
    while (server.answering &&
           !pthread_cond_clockwait(&server.answered, &server.lock, CLOCK_MONOTONIC, &deadline))
        continue;

    bool idle = !server.handling;

    pthread_mutex_unlock(&server.lock);
    if (idle) {
        http.stop_daemon(server.daemon);
        server.daemon = NULL;
    }
    return idle;
}
