#include "vmm/migrate/address.h"

#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"
#include "vmm/migrate/lookup.h"

#define UNIX_PREFIX "unix:"
#define TCP_PREFIX  "tcp:"

static bool parse_tcp(const char *host, struct address *address)
{
    const char *colon = strrchr(host, ':');

    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "0123456789")])
        return false;

    size_t length = (size_t)(colon - host);
    unsigned long port = strtoul(colon + 1, NULL, 10);

    if (length > 2 && host[0] == '[' && host[length - 1] == ']') {
        host++;
        length -= 2;
    } else if (strcspn(host, ":[]") < length) {
        return false;
    }
    if (!length || length >= sizeof(address->name) || port > UINT16_MAX)
        return false;
    memcpy(address->name, host, length);
    address->port = (uint16_t)port;
    address->tcp = true;
    return true;
}

static bool parse_unix(const char *path, struct address *address)
{
    return *path && (size_t)snprintf(address->name, sizeof(address->name), "%s", path) <
                        sizeof(address->name);
}

int address_parse(const char *text, struct address *address, struct vmm_error *err)
{
    *address = (struct address){0};
    if (!text)
        return error_set(err, EINVAL, "give an address: unix:PATH or tcp:HOST:PORT");
    if (strlen(text) >= sizeof(address->name))
        return error_set(err, ENAMETOOLONG, "the address '%.60s...' is too long", text);
    snprintf(address->text, sizeof(address->text), "%s", text);
    if (!strncmp(text, UNIX_PREFIX, strlen(UNIX_PREFIX)) &&
        parse_unix(text + strlen(UNIX_PREFIX), address))
        return 0;
    if (!strncmp(text, TCP_PREFIX, strlen(TCP_PREFIX)) &&
        parse_tcp(text + strlen(TCP_PREFIX), address))
        return 0;
    return error_set(err, EINVAL,
                     "'%s' is not an address; use unix:PATH, tcp:HOST:PORT or tcp:[IPV6]:PORT",
                     text);
}

static int tcp_socket(int family)
{
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    return fd < 0 ? error_negative(errno) : fd;
}

static int listen_at(const struct addrinfo *where, uint16_t *port)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound = {.v6 = {0}};
    int fd = tcp_socket(where->ai_family);

    if (fd < 0)
        return fd;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(fd, where->ai_addr, where->ai_addrlen) || listen(fd, SOMAXCONN) ||
        getsockname(fd, &bound.any, &(socklen_t){sizeof(bound)})) {
        close_fd(&fd);
        return error_negative(errno);
    }
    *port = ntohs(where->ai_family == AF_INET ? bound.v4.sin_port : bound.v6.sin6_port);
    return fd;
}

int address_listen(struct address *address, struct vmm_error *err)
{
    struct addrinfo *list;
    int fd = -EADDRNOTAVAIL, ret;

    if (!address->tcp)
        return unix_listen(address->name, err);
    ret = lookup_host(address->name, address->port, -1, &list, err);
    if (ret)
        return ret;
    for (const struct addrinfo *each = list; each && fd < 0; each = each->ai_next)
        fd = listen_at(each, &address->port);
    freeaddrinfo(list);
    if (fd < 0)
        return error_code(err, fd, "cannot listen on %s", address->text);

    char *port = strrchr(address->text, ':') + 1;

    snprintf(port, sizeof(address->text) - (size_t)(port - address->text), "%u", address->port);
    return fd;
}

static int await_connection(int fd, int wake_fd, int timeout_ms)
{
    struct pollfd fds[] = {{.fd = fd, .events = POLLOUT}, {.fd = wake_fd, .events = POLLIN}};
    int ready, code = 0;

    while ((ready = poll(fds, ARRAY_SIZE(fds), timeout_ms)) < 0 && errno == EINTR)
        continue;
    if (ready <= 0 || fds[1].revents)
        return ready ? -EINTR : -ETIMEDOUT;
    if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof(code)}))
        code = errno;
    return -code;
}

static int connect_to(const void *where, socklen_t bytes, int wake_fd, int timeout_ms)
{
    int fd = tcp_socket(((const struct sockaddr *)where)->sa_family), ret = 0;

    if (fd >= 0 && connect(fd, where, bytes))
        ret = errno == EINPROGRESS ? await_connection(fd, wake_fd, timeout_ms)
                                   : error_negative(errno);
    if (ret)
        close_fd(&fd);
    return ret ? ret : fd;
}

int address_connect(struct address *address, int wake_fd, int timeout_ms, struct vmm_error *err)
{
    struct addrinfo *list;
    int fd = -EHOSTUNREACH;

    if (!address->tcp)
        return unix_connect(address->name, SOCK_NONBLOCK, err);
    if (address->resolved_bytes) {
        fd = connect_to(&address->resolved, address->resolved_bytes, wake_fd, timeout_ms);
    } else {
        int ret = lookup_host(address->name, address->port, wake_fd, &list, err);

        if (ret)
            return ret;
        for (struct addrinfo *each = list; each && fd < 0 && fd != -EINTR; each = each->ai_next) {
            fd = connect_to(each->ai_addr, each->ai_addrlen, wake_fd, timeout_ms);
            if (fd >= 0) {
                memcpy(&address->resolved, each->ai_addr, each->ai_addrlen);
                address->resolved_bytes = each->ai_addrlen;
            }
        }
        freeaddrinfo(list);
    }
    return fd < 0 ? error_code(err, fd, "cannot connect to %s", address->text) : fd;
}

bool socket_is_local(int fd)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } peer = {.v6 = {0}};

    if (getpeername(fd, &peer.any, &(socklen_t){sizeof(peer)}))
        return false;
    if (peer.any.sa_family == AF_INET)
        return ntohl(peer.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (peer.any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&peer.v6.sin6_addr);
    return peer.any.sa_family == AF_UNIX;
}
