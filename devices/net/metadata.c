/*
 * ARP, and just enough TCP for a server whose one link never reorders: segments that are out of
 * order are dropped, and a timeout goes back to the first byte that is not acknowledged. The
 * guest's checksums are not looked at, since it leaves them to the device.
 */
#include "devices/net/metadata.h"

#include <netinet/if_ether.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

#include "devices/net/metadata_http.h"
#include "vmm/base/util.h"

#define HTTP_PORT       80
#define MAX_CONNECTIONS 30
#define MAX_RESETS      16
#define SEGMENT_BYTES   536 /* what every peer takes */
#define RESEND_MS       500
#define MAX_RESENDS     60
#define HOPS            1 /* so that the guest does not pass a token on */

static const uint8_t own_mac[ETH_ALEN] = {0x06, 0x01, 0x23, 0x45, 0x67, 0x01};

struct __attribute__((packed)) arp_frame {
    struct ether_header ethernet;
    struct ether_arp arp;
};

struct __attribute__((packed)) tcp_frame {
    struct ether_header ethernet;
    struct iphdr ip;
    struct tcphdr tcp;
};

/* In network order. */
struct peer {
    uint8_t mac[ETH_ALEN];
    uint32_t address;
    uint16_t port, own_port;
};

struct segment {
    struct peer peer;
    uint32_t sequence, acknowledged;
    uint8_t flags;
    uint16_t window;
    const void *data;
    size_t length;
};

struct connection {
    struct peer peer;
    uint32_t expected; /* from the guest */
    /* Ours: the first that is not acknowledged, the next to send, and the first never sent. */
    uint32_t oldest, next, fresh;
    uint32_t start; /* of the reply; our SYN comes before the first, and FIN after the last */
    uint16_t window;
    bool open, owes_ack, guest_done;
    unsigned resends;
    uint64_t resend_ns, heard_ns;
    struct metadata_reply reply;
    size_t input_bytes;
    char input[METADATA_REQUEST_BYTES];
};

struct metadata {
    struct metadata_site site;
    struct connection *connections[MAX_CONNECTIONS];
    struct segment resets[MAX_RESETS];
    unsigned reset_count;
    bool owes_arp;
    struct arp_frame arp_reply;
};

struct metadata *metadata_create(const struct metadata_spec *spec, json_t *const *document)
{
    struct metadata *service = calloc(1, sizeof(*service));

    if (service)
        service->site = (struct metadata_site){.spec = spec, .document = document};
    return service;
}

static void forget(struct connection **slot)
{
    if (*slot)
        free((*slot)->reply.text);
    free(*slot);
    *slot = NULL;
}

void metadata_destroy(struct metadata *service)
{
    for (size_t i = 0; service && i < MAX_CONNECTIONS; i++)
        forget(&service->connections[i]);
    if (service)
        free(service->site.tokens);
    free(service);
}

bool metadata_wants(const struct metadata *service, const uint8_t *frame, size_t length)
{
    const struct arp_frame *arp = (const struct arp_frame *)frame;
    const struct tcp_frame *tcp = (const struct tcp_frame *)frame;
    uint32_t address = htonl(service->site.spec->address);

    if (length < METADATA_PEEK_BYTES)
        return false;
    if (arp->ethernet.ether_type == htons(ETHERTYPE_ARP))
        return !memcmp(arp->arp.arp_tpa, &address, sizeof(address));
    return tcp->ethernet.ether_type == htons(ETHERTYPE_IP) && tcp->ip.daddr == address;
}

/* ---- From the guest ---- */

static void take_arp(struct metadata *service, const struct arp_frame *request)
{
    struct arp_frame *reply = &service->arp_reply;

    if (request->arp.arp_op != htons(ARPOP_REQUEST))
        return;
    *reply = *request;
    reply->arp.arp_op = htons(ARPOP_REPLY);
    memcpy(reply->ethernet.ether_dhost, request->arp.arp_sha, ETH_ALEN);
    memcpy(reply->ethernet.ether_shost, own_mac, ETH_ALEN);
    memcpy(reply->arp.arp_sha, own_mac, ETH_ALEN);
    memcpy(reply->arp.arp_spa, request->arp.arp_tpa, sizeof(reply->arp.arp_spa));
    memcpy(reply->arp.arp_tha, request->arp.arp_sha, ETH_ALEN);
    memcpy(reply->arp.arp_tpa, request->arp.arp_spa, sizeof(reply->arp.arp_tpa));
    service->owes_arp = true;
}

static bool read_segment(const uint8_t *frame, size_t length, struct segment *segment)
{
    const struct tcp_frame *head = (const struct tcp_frame *)frame;
    size_t at = ETH_HLEN + head->ip.ihl * 4u;
    size_t end = min_u64(length, ETH_HLEN + (size_t)ntohs(head->ip.tot_len));
    struct tcphdr tcp;

    if (head->ip.version != IPVERSION || head->ip.protocol != IPPROTO_TCP ||
        ntohs(head->ip.frag_off) & (IP_MF | IP_OFFMASK) || at < offsetof(struct tcp_frame, tcp) ||
        at + sizeof(tcp) > end)
        return false;
    memcpy(&tcp, frame + at, sizeof(tcp));
    at += tcp.doff * 4u;
    if (tcp.doff * 4u < sizeof(tcp) || at > end)
        return false;
    *segment = (struct segment){
        .peer = {.address = head->ip.saddr, .port = tcp.source, .own_port = tcp.dest},
        .sequence = ntohl(tcp.seq),
        .acknowledged = ntohl(tcp.ack_seq),
        .flags = tcp.th_flags,
        .window = ntohs(tcp.window),
        .data = frame + at,
        .length = end - at,
    };
    memcpy(segment->peer.mac, head->ethernet.ether_shost, ETH_ALEN);
    return true;
}

static void owe_reset(struct metadata *service, struct peer peer, uint32_t sequence, uint32_t next)
{
    if (service->reset_count < MAX_RESETS)
        service->resets[service->reset_count++] = (struct segment){
            .peer = peer, .sequence = sequence, .acknowledged = next, .flags = TH_RST | TH_ACK};
}

static void abandon(struct metadata *service, struct connection **slot)
{
    if (*slot)
        owe_reset(service, (*slot)->peer, (*slot)->fresh, (*slot)->expected);
    forget(slot);
}

static struct connection **find(struct metadata *service, struct peer peer)
{
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        const struct connection *each = service->connections[i];

        if (each && each->peer.address == peer.address && each->peer.port == peer.port &&
            each->peer.own_port == peer.own_port)
            return &service->connections[i];
    }
    return NULL;
}

/* With no room, it takes the place of the one that has been quiet longest. */
static void accept_call(struct metadata *service, const struct segment *call)
{
    struct connection **slot = service->connections;
    uint32_t first = (uint32_t)(monotonic_ns() >> 10);

    for (struct connection **each = slot; *slot && each < service->connections + MAX_CONNECTIONS;
         each++)
        if (!*each || (*each)->heard_ns < (*slot)->heard_ns)
            slot = each;
    abandon(service, slot);
    *slot = malloc(sizeof(**slot));
    if (*slot)
        **slot = (struct connection){.peer = call->peer,
                                     .expected = call->sequence + 1,
                                     .oldest = first,
                                     .next = first,
                                     .fresh = first,
                                     .start = first + 1,
                                     .heard_ns = monotonic_ns()};
}

static void take_acknowledgement(struct connection *connection, const struct segment *segment)
{
    uint32_t gain = segment->acknowledged - connection->oldest;

    if (gain > connection->fresh - connection->oldest)
        return;
    if (gain > connection->next - connection->oldest)
        connection->next = segment->acknowledged;
    connection->oldest = segment->acknowledged;
    connection->window = segment->window;
    connection->resends = 0;
    connection->open |= gain != 0;
    if (gain)
        connection->resend_ns = deadline_after_ms(RESEND_MS);
}

static void take_data(struct connection *connection, const struct segment *segment)
{
    uint32_t old = connection->expected - segment->sequence;

    /* One that is before the window is a probe of it. */
    connection->owes_ack |= segment->length || segment->flags & TH_FIN || old == 1;
    if (old > segment->length || connection->guest_done)
        return;

    size_t length =
        min_u64(segment->length - old, sizeof(connection->input) - connection->input_bytes);

    memcpy(connection->input + connection->input_bytes, (const char *)segment->data + old, length);
    connection->input_bytes += length;
    connection->guest_done = segment->flags & TH_FIN && old + length == segment->length;
    connection->expected += (uint32_t)length + connection->guest_done;
}

/* One reply at a time, so that a guest that does not read costs no more. False on a failure. */
static bool advance(struct metadata *service, struct connection *connection)
{
    struct metadata_reply *reply = &connection->reply;
    ssize_t used;

    if (reply->last || connection->oldest != connection->start + (uint32_t)reply->length)
        return true;
    connection->start = connection->oldest;
    free(reply->text);
    *reply = (struct metadata_reply){0};
    used = metadata_answer(&service->site, connection->input, connection->input_bytes, reply);
    if (used < 0)
        return false;
    connection->input_bytes -= (size_t)used;
    memmove(connection->input, connection->input + used, connection->input_bytes);
    reply->last |= !used && connection->guest_done;
    return true;
}

static bool all_is_acknowledged(const struct connection *connection)
{
    return connection->oldest ==
           connection->start + (uint32_t)connection->reply.length + connection->reply.last;
}

static void take_segment(struct metadata *service, const struct segment *segment)
{
    struct connection **slot = find(service, segment->peer), *connection = slot ? *slot : NULL;
    bool calls = (segment->flags & (TH_SYN | TH_ACK | TH_RST)) == TH_SYN;

    if (connection && calls && !connection->open && connection->expected == segment->sequence + 1) {
        connection->next = connection->oldest;
    } else if (segment->flags & TH_RST || (calls && segment->peer.own_port == htons(HTTP_PORT))) {
        if (slot)
            forget(slot);
        if (calls)
            accept_call(service, segment);
    } else if (!connection) {
        owe_reset(service, segment->peer, segment->flags & TH_ACK ? segment->acknowledged : 0,
                  segment->sequence + (uint32_t)segment->length + calls);
    } else if (segment->flags & TH_ACK) {
        connection->heard_ns = monotonic_ns();
        take_acknowledgement(connection, segment);
        if (connection->open)
            take_data(connection, segment);
        if (connection->open && !advance(service, connection))
            abandon(service, slot);
    }
}

void metadata_take(struct metadata *service, const uint8_t *frame, size_t length)
{
    const struct arp_frame *arp = (const struct arp_frame *)frame;
    struct segment segment;

    /* The guest may have changed it since it was peeked at. */
    if (!metadata_wants(service, frame, length))
        return;
    if (arp->ethernet.ether_type == htons(ETHERTYPE_ARP))
        take_arp(service, arp);
    else if (read_segment(frame, length, &segment))
        take_segment(service, &segment);
}

/* ---- To the guest ---- */

static uint16_t checksum(uint32_t sum, const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        sum += i % 2 ? bytes[i] : (uint32_t)bytes[i] << 8;
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return htons((uint16_t)~sum);
}

static size_t write_segment(const struct metadata *service, const struct segment *segment,
                            uint8_t *frame)
{
    const size_t addresses = offsetof(struct tcp_frame, ip.saddr);
    struct tcp_frame *head = (struct tcp_frame *)frame;
    size_t length = sizeof(*head) + segment->length;

    *head = (struct tcp_frame){
        .ethernet.ether_type = htons(ETHERTYPE_IP),
        .ip = {.version = IPVERSION,
               .ihl = sizeof(struct iphdr) / 4,
               .tot_len = htons((uint16_t)(length - ETH_HLEN)),
               .ttl = HOPS,
               .protocol = IPPROTO_TCP,
               .saddr = htonl(service->site.spec->address),
               .daddr = segment->peer.address},
        .tcp = {.th_sport = segment->peer.own_port,
                .th_dport = segment->peer.port,
                .th_seq = htonl(segment->sequence),
                .th_ack = htonl(segment->acknowledged),
                .th_off = sizeof(struct tcphdr) / 4,
                .th_flags = segment->flags,
                .th_win = htons(segment->window)},
    };
    memcpy(head->ethernet.ether_dhost, segment->peer.mac, ETH_ALEN);
    memcpy(head->ethernet.ether_shost, own_mac, ETH_ALEN);
    if (segment->length)
        memcpy(frame + sizeof(*head), segment->data, segment->length);
    head->ip.check = checksum(0, frame + ETH_HLEN, sizeof(struct iphdr));
    /* The addresses lie just before, and are the rest of the pseudo-header. */
    head->tcp.check = checksum(IPPROTO_TCP + (uint32_t)(sizeof(struct tcphdr) + segment->length),
                               frame + addresses, length - addresses);
    return length;
}

/* False if the connection has nothing to say now. */
static bool next_segment(struct connection *connection, struct segment *segment)
{
    const struct metadata_reply *reply = &connection->reply;
    uint32_t done = connection->next - connection->start;
    uint32_t flying = connection->next - connection->oldest;
    /* A byte goes even into a closed window, so that the timer finds out when it opens. */
    uint32_t window = (uint32_t)max_u64(connection->window, 1);

    *segment = (struct segment){
        .peer = connection->peer,
        .sequence = connection->next,
        .acknowledged = connection->expected,
        .flags = TH_ACK,
        .window = (uint16_t)(sizeof(connection->input) - connection->input_bytes),
    };
    if (!connection->open) {
        segment->flags |= flying ? 0 : TH_SYN;
    } else if (done < reply->length && flying < window) {
        segment->data = reply->text + done;
        segment->length = min_u64(min_u64(reply->length - done, window - flying), SEGMENT_BYTES);
    } else if (done == reply->length && reply->last) {
        segment->flags |= TH_FIN;
    }

    uint32_t taken = (uint32_t)segment->length + (segment->flags != TH_ACK);

    if (!taken && !connection->owes_ack)
        return false;
    if (!flying)
        connection->resend_ns = deadline_after_ms(RESEND_MS);
    if (flying + taken > connection->fresh - connection->oldest)
        connection->fresh = connection->next + taken;
    connection->next += taken;
    connection->owes_ack = false;
    return true;
}

size_t metadata_next(struct metadata *service, uint8_t *frame)
{
    struct segment segment;

    if (service->owes_arp) {
        service->owes_arp = false;
        memcpy(frame, &service->arp_reply, sizeof(service->arp_reply));
        return sizeof(service->arp_reply);
    }
    for (struct connection **slot = service->connections;
         slot < service->connections + MAX_CONNECTIONS; slot++) {
        struct connection *connection = *slot;

        if (!connection)
            continue;
        if (connection->next != connection->oldest && monotonic_ns() >= connection->resend_ns) {
            connection->next = connection->oldest;
            connection->resends++;
        }
        if (connection->resends > MAX_RESENDS)
            abandon(service, slot);
        else if (next_segment(connection, &segment))
            return write_segment(service, &segment, frame);
        else if (connection->guest_done && all_is_acknowledged(connection))
            forget(slot);
    }
    return service->reset_count
               ? write_segment(service, &service->resets[--service->reset_count], frame)
               : 0;
}

uint64_t metadata_deadline_ns(const struct metadata *service)
{
    uint64_t deadline_ns = DEADLINE_NEVER;

    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        const struct connection *each = service->connections[i];

        if (each && each->next != each->oldest)
            deadline_ns = min_u64(deadline_ns, each->resend_ns);
    }
    return deadline_ns;
}
