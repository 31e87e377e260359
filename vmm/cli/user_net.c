#include "vmm/cli/user_net.h"

#include "vmm/api/support.h"
#include "vmm/cli/spawn.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define PORT_CHECK_MS 20
#define PORT_BYTES    sizeof("-t255.255.255.255/65535:65535")

static bool parse_port(const char *text, unsigned *port)
{
    char *end;
    unsigned long number = strtoul(text, &end, 10);

    *port = (unsigned)number;
    return *text >= '1' && *text <= '9' && !*end && number <= UINT16_MAX;
}

int user_net_add_port(struct user_net *net, const char *text, struct vmm_error *err)
{
    struct port port = {.address.s_addr = htonl(INADDR_LOOPBACK)};
    char copy[64], *protocol = copy;
    bool fits = (size_t)snprintf(copy, sizeof(copy), "%s", text) < sizeof(copy);
    char *rest = strsep(&protocol, "/"), *first = strsep(&rest, ":"), *second = strsep(&rest, ":");

    if (!fits || !second || (protocol && choice_index("tcp|udp", protocol) < 0) ||
        (rest && !inet_pton(AF_INET, first, &port.address)) ||
        !parse_port(rest ? second : first, &port.host) ||
        !parse_port(rest ? rest : second, &port.guest))
        return fail(err, -EINVAL,
                    "write [IPV4_ADDRESS:]HOST_PORT:GUEST_PORT[/udp], such as 8080:80");
    port.udp = protocol && !strcmp(protocol, "udp");
    for (const struct port *other = net->ports; other < net->ports + net->port_count; other++)
        if (other->host == port.host && other->udp == port.udp)
            return fail(err, -EINVAL, "port %u is given twice", port.host);
    if (net->port_count == MAX_PORTS)
        return fail(err, -E2BIG, "give at most %d", MAX_PORTS);
    net->ports[net->port_count++] = port;
    net->wanted = true;
    return 0;
}

/* Some versions of passt pass over a port that they cannot have. */
static int check_ports(const struct user_net *net, struct vmm_error *err)
{
    for (const struct port *port = net->ports; port < net->ports + net->port_count; port++) {
        struct sockaddr_in address = {AF_INET, htons((uint16_t)port->host), port->address, {0}};
        int fd = socket(AF_INET, (port->udp ? SOCK_DGRAM : SOCK_STREAM) | SOCK_CLOEXEC, 0);

        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){!port->udp}, sizeof(int));

        int code = fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) ? errno : 0;

        if (fd >= 0)
            close(fd);
        if (code)
            return fail(err, -code, "cannot publish port %u on %s: %s; give -p another HOST_PORT%s",
                        port->host, inet_ntoa(port->address), strerror(code),
                        code == EACCES ? ", above 1023" : "");
    }
    return 0;
}

/* guest/linux/init.c gives the guest these addresses. passt goes to the background when it is
 * ready. */
static int run_passt(const struct user_net *net, int stream, struct vmm_error *err)
{
    static const char *const fixed[] = {
        "passt", "--quiet", "--stderr", "--fd=3", "--ipv4-only", "--address=10.0.2.15",
        "--netmask=24", "--gateway=10.0.2.2", "--dns-forward=10.0.2.3",
        /* It only takes defaults from an interface, and gives up on a host that has no route. */
        "--interface=lo", "--mac-addr=02:00:0a:00:02:02"};
    const char *argv[COUNT(fixed) + MAX_PORTS + 2] = {0};
    char ports[MAX_PORTS][PORT_BYTES];
    size_t count = COUNT(fixed);
    struct helper helper = {.argv = argv,
                            .package = "passt",
                            .input = -1,
                            .output = -1,
                            .third = stream,
                            .rambles = true};

    memcpy(argv, fixed, sizeof(fixed));
    if (!net->host_loopback)
        argv[count++] = "--no-map-gw";
    for (unsigned i = 0; i < net->port_count; i++) {
        const struct port *port = &net->ports[i];

        snprintf(ports[i], PORT_BYTES, "-%c%s/%u:%u", port->udp ? 'u' : 't',
                 inet_ntoa(port->address), port->host, port->guest);
        argv[count++] = ports[i];
    }
    /* It stays a child, which is how a memory limit tells it from a stranger in the cgroup. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    int result = helper_start(&helper, err) ? err->code : helper_finish(&helper, err);

    prctl(PR_SET_CHILD_SUBREAPER, 0);
    return result;
}

static _Noreturn void await_ports(const struct user_net *net, int stream)
{
    struct pollfd monitor = {.fd = dup2(stream, STDERR_FILENO + 1)};
    struct vmm_error ignored;

    closefrom(monitor.fd + 1);
    for (int fd = 0; fd < monitor.fd; fd++)
        dup2(monitor.fd, fd);
    while (check_ports(net, &ignored))
        if (poll(&monitor, 1, PORT_CHECK_MS))
            _exit(EXIT_FAILURE);
    _exit(!!run_passt(net, monitor.fd, &ignored));
}

int user_net_start(const struct user_net *net, int *stream_fd, bool patient, struct vmm_error *err)
{
    int ends[2];

    if (!net->wanted)
        return 0;

    int result = check_ports(net, err);

    if (result && !(patient && result == -EADDRINUSE))
        return result;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno(err, "cannot make a socket pair");
    if (result) {
        pid_t waiter = fork();

        if (!waiter)
            await_ports(net, ends[1]);
        result = waiter < 0 ? fail_errno(err, "cannot start a process") : 0;
    } else {
        result = run_passt(net, ends[1], err);
    }
    close(ends[1]);
    *stream_fd = ends[0];
    return result;
}
