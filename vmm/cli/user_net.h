/* A network with no privileges: passt, in a process of its own, makes the guest's connections. */
#pragma once

#include <libvmm.h>
#include <netinet/in.h>

#define MAX_PORTS 64

struct user_net {
    bool wanted, host_loopback;
    unsigned port_count;
    struct port {
        struct in_addr address;
        unsigned host, guest;
        bool udp;
    } ports[MAX_PORTS];
};

/* From "[ADDRESS:]HOST_PORT:GUEST_PORT[/udp]". */
int user_net_add_port(struct user_net *net, const char *text, struct vmm_error *err);

/*
 * Does nothing unless it is wanted. passt ends when `*stream_fd` is closed. With `patient`, a port
 * that is in use is no error: the network comes up once all are free. Before there are threads.
 */
int user_net_start(const struct user_net *net, int *stream_fd, bool patient, struct vmm_error *err);
