/* A guest's end of the link to a metadata service, for its unit tests and its fuzzer. */
#pragma once

#include <netinet/if_ether.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <string.h>

#include "devices/net/metadata.h"

#define SERVICE_ADDRESS 0xa9fea9fe

struct __attribute__((packed)) link_frame {
    struct ether_header ethernet;
    struct iphdr ip;
    struct tcphdr tcp;
    char data[METADATA_FRAME_BYTES - 54];
};

struct link_stream {
    uint16_t port, window;
    uint32_t next, expected;
};

static inline size_t link_frame(struct link_frame *frame, struct link_stream *stream, uint8_t flags,
                                const void *data, size_t length)
{
    *frame = (struct link_frame){
        .ethernet.ether_type = htons(ETHERTYPE_IP),
        .ip = {.version = IPVERSION,
               .ihl = 5,
               .tot_len = htons((uint16_t)(40 + length)),
               .protocol = IPPROTO_TCP,
               .daddr = htonl(SERVICE_ADDRESS)},
        .tcp = {.th_sport = htons(stream->port),
                .th_dport = htons(80),
                .th_seq = htonl(stream->next),
                .th_ack = htonl(stream->expected),
                .th_off = 5,
                .th_flags = flags,
                .th_win = htons(stream->window)},
    };
    memcpy(frame->data, data, length);
    stream->next += (uint32_t)length + !!(flags & (TH_SYN | TH_FIN));
    return offsetof(struct link_frame, data) + length;
}

/* The next frame's bytes of data, which `stream` will acknowledge, or -1 if there is no frame. */
static inline ssize_t link_receive(struct metadata *service, struct link_stream *stream,
                                   struct link_frame *frame)
{
    size_t length = metadata_next(service, (uint8_t *)frame);

    if (length < offsetof(struct link_frame, data))
        return length ? 0 : -1;
    length -= offsetof(struct link_frame, data);
    if (frame->tcp.th_dport == htons(stream->port))
        stream->expected = ntohl(frame->tcp.th_seq) + (uint32_t)length +
                           !!(frame->tcp.th_flags & (TH_SYN | TH_FIN));
    return (ssize_t)length;
}
