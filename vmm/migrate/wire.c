#include "vmm/migrate/wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/codec.h"
#include "vmm/base/util.h"

#define MAGIC       "VMMm"
#define MAGIC_BYTES 4

#define MAX_FIELD_BYTES (sizeof(struct page_range))
/* The bitmap of the largest guest, which is more than its state can be. */
#define MAX_BLOB_BYTES (96 * MIB)

struct header {
    uint32_t type, length;
    uint64_t body_sum;
    uint32_t header_sum;
};

static const char *const type_names[MESSAGE_TYPES] = {
    "nothing", "HELLO", "WELCOME", "ABORT",   "PING", "OFFER", "ACCEPT",   "PAGES", "MARK", "STALE",
    "STATE",   "READY", "COMMIT",  "RUNNING", "WANT", "FETCH", "PROGRESS", "DONE",  "BYE",  "SUMS",
};

static bool has_blob(uint32_t type)
{
    return type == MESSAGE_OFFER || type == MESSAGE_STATE || type == MESSAGE_STALE ||
           type == MESSAGE_WANT || type == MESSAGE_SUMS;
}

static void code_greeting(struct codec *codec, struct greeting *greeting)
{
    codec_u32(codec, &greeting->version);
    if (codec->reading && greeting->version != WIRE_VERSION) {
        *greeting = (struct greeting){.version = greeting->version};
        codec->position = codec->capacity;
        return;
    }
    codec_u64(codec, &greeting->features);
    codec_u32(codec, &greeting->page_bytes);
    codec_bytes(codec, greeting->id, sizeof(greeting->id));
    codec_u32(codec, &greeting->epoch);
    codec_count(codec, &greeting->role, LINK_BULK);
    codec_u32(codec, &greeting->index);
    codec_count(codec, &greeting->timeout_ms, WIRE_MAX_TIMEOUT_MS);
    codec_u32(codec, &greeting->process.pid);
    codec_u64(codec, &greeting->process.start_ticks);
    codec_u64(codec, &greeting->memory_limit_bytes);
    codec_require(codec, !greeting->timeout_ms || greeting->timeout_ms >= WIRE_MIN_TIMEOUT_MS,
                  "its timeout is too short");
}

static void code_range(struct codec *codec, struct page_range *range, bool with_maps)
{
    codec_u64(codec, &range->first);
    codec_count(codec, &range->count, WIRE_MAX_RANGE_PAGES);
    codec_require(codec, range->count, "it has no pages");
    for (uint64_t i = 0; with_maps && i < bitmap_words(range->count); i++) {
        uint64_t rest = range->count - i * 64;

        codec_u64(codec, &range->carried[i]);
        codec_u64(codec, &range->zero[i]);
        codec_require(codec,
                      !(range->zero[i] & ~range->carried[i]) &&
                          (rest >= 64 || !(range->carried[i] >> rest)),
                      "it describes pages that it does not carry");
    }
    if (codec->reading)
        range->has_heat = with_maps && codec->position < codec->capacity;
    for (uint64_t i = 0; range->has_heat && i < bitmap_words(range->count); i++) {
        codec_u64(codec, &range->idle[i]);
        codec_u64(codec, &range->cold[i]);
        codec_u32(codec, &range->idle_ms[i]);
        codec_require(codec,
                      !(range->idle[i] & (range->zero[i] | ~range->carried[i])) &&
                          !(range->cold[i] & ~range->idle[i]),
                      "it gives the heat of pages that have no data");
    }
}

static void code_fields(struct codec *codec, struct message *message)
{
    switch (message->type) {
    case MESSAGE_HELLO:
    case MESSAGE_WELCOME:
        code_greeting(codec, &message->greeting);
        break;
    case MESSAGE_ABORT:
        codec_string(codec, message->reason, sizeof(message->reason));
        break;
    case MESSAGE_OFFER:
        codec_count(codec, &message->offer.mode, VMM_MIGRATE_PRECOPY);
        codec_count(codec, &message->offer.bulk_links, WIRE_MAX_BULK_LINKS);
        codec_bool(codec, &message->offer.fast);
        codec_u64(codec, &message->offer.used_bytes);
        codec_require(codec, message->offer.bulk_links, "it offers no connection for pages");
        break;
    case MESSAGE_ACCEPT:
        codec_count(codec, &message->acceptance.demand_links, WIRE_MAX_DEMAND_LINKS);
        codec_bool(codec, &message->acceptance.whole_blocks);
        break;
    case MESSAGE_PAGES:
    case MESSAGE_FETCH:
        code_range(codec, &message->pages, message->type == MESSAGE_PAGES);
        break;
    case MESSAGE_COMMIT:
        codec_bool(codec, &message->commit.paused);
        codec_u64(codec, &message->commit.downtime_ns);
        break;
    case MESSAGE_RUNNING:
    case MESSAGE_PROGRESS:
    case MESSAGE_DONE:
        codec_u64(codec, &message->report.downtime_ns);
        codec_u64(codec, &message->report.faults);
        codec_u64(codec, &message->report.fault_p50_ns);
        codec_u64(codec, &message->report.fault_p99_ns);
        break;
    default:
        break;
    }
}

static void code_header(struct codec *codec, struct header *header)
{
    char magic[] = MAGIC;

    codec_bytes(codec, magic, MAGIC_BYTES);
    codec_u32(codec, &header->type);
    codec_u32(codec, &header->length);
    codec_u64(codec, &header->body_sum);
    codec_u32(codec, &header->header_sum);
}

/* Seeded with the frame's number, so that a lost or repeated frame is noticed too. */
static uint32_t sum_header(const uint8_t *bytes, uint64_t number)
{
    return (uint32_t)XXH3_64bits_withSeed(bytes, WIRE_HEADER_BYTES - sizeof(uint32_t), number);
}

/* Writes the whole frame, for which `frame` has room, and returns its length. */
static size_t encode(struct link *link, const struct message *message, uint8_t *frame)
{
    uint8_t *body = frame + WIRE_HEADER_BYTES;
    struct codec codec = codec_writer(body, MAX_FIELD_BYTES + message->blob_bytes);
    struct header header = {.type = message->type};

    code_fields(&codec, (struct message *)message); /* writing changes no value */
    if (message->blob_bytes)
        codec_bytes(&codec, (void *)message->blob, message->blob_bytes);
    header.length = (uint32_t)codec.position;
    header.body_sum = XXH3_64bits(body, header.length);

    codec = codec_writer(frame, WIRE_HEADER_BYTES);
    code_header(&codec, &header);
    header.header_sum = sum_header(frame, link->frames_sent++);
    codec = codec_writer(frame, WIRE_HEADER_BYTES);
    code_header(&codec, &header);
    return WIRE_HEADER_BYTES + header.length;
}

int wire_send_pages(struct link *link, const struct message *message, struct iovec *parts,
                    size_t count, bool lend, struct vmm_error *err)
{
    uint8_t small[WIRE_HEADER_BYTES + MAX_FIELD_BYTES];
    uint8_t *frame = message->blob_bytes ? malloc(sizeof(small) + message->blob_bytes) : small;
    int ret;

    if (!frame)
        return error_no_memory(err);
    parts[0] = (struct iovec){frame, encode(link, message, frame)};
    ret = link_write(link, parts, count, lend, err);
    parts[0] = (struct iovec){0};
    if (frame != small)
        free(frame);
    return ret;
}

int wire_send(struct link *link, const struct message *message, struct vmm_error *err)
{
    return wire_send_pages(link, message, &(struct iovec){0}, 1, false, err);
}

static int error_damaged(struct vmm_error *err)
{
    return error_set(err, EBADMSG, "a message was damaged on its way");
}

static int check_magic(const struct link *link, const uint8_t *bytes, size_t length,
                       struct vmm_error *err)
{
    if (!memcmp(bytes, MAGIC, min_u64(length, MAGIC_BYTES)))
        return 0;
    return link->frames_received
               ? error_damaged(err)
               : error_set(err, EPROTO, "the peer does not speak vmm's migration protocol");
}

static int decode_header(const struct link *link, const uint8_t *bytes, struct header *header,
                         struct vmm_error *err)
{
    struct codec codec = codec_reader(bytes, WIRE_HEADER_BYTES);

    code_header(&codec, header);
    if (header->header_sum != sum_header(bytes, link->frames_received))
        return error_damaged(err);
    if (header->type == MESSAGE_NONE || header->type >= MESSAGE_TYPES)
        return error_set(err, EPROTO, "the peer sent a message of unknown type %u", header->type);
    if (header->length > MAX_FIELD_BYTES + (has_blob(header->type) ? MAX_BLOB_BYTES : 0))
        return error_set(err, EPROTO, "the peer's %s of %u bytes is too long",
                         type_names[header->type], header->length);
    return 0;
}

static int decode_body(struct link *link, const struct header *header, const uint8_t *body,
                       struct message *message, struct vmm_error *err)
{
    struct codec codec = codec_reader(body, header->length);
    int ret;

    if (header->body_sum != XXH3_64bits(body, header->length))
        return error_damaged(err);
    link->frames_received++;
    memset(message, 0, sizeof(*message));
    message->type = header->type;
    code_fields(&codec, message);
    if (has_blob(header->type)) {
        message->blob = body + codec.position;
        message->blob_bytes = header->length - codec.position;
        codec.position = header->length;
    }
    ret = codec_finish(&codec, type_names[header->type], err);
    if (ret)
        error_prefix(err, "the peer broke the protocol");
    else if (message->type == MESSAGE_ABORT)
        text_sanitize(message->reason);
    return ret;
}

/* Looks at the first bytes as they come, since another kind of server may send only a few. */
static int read_header(struct link *link, uint8_t *bytes, struct vmm_error *err)
{
    for (size_t length = 0; length < WIRE_HEADER_BYTES;) {
        ssize_t got = link_read_some(link, bytes + length, WIRE_HEADER_BYTES - length, err);
        int ret = (int)got;

        if (got == -EAGAIN) {
            ret = link_await_input(link, link->timeout_ms, err);
        } else if (got > 0) {
            length += (size_t)got;
            ret = check_magic(link, bytes, length, err);
        }
        if (ret)
            return ret;
    }
    return 0;
}

int wire_receive(struct link *link, struct message *message, struct vmm_error *err)
{
    uint8_t bytes[WIRE_HEADER_BYTES], small[MAX_FIELD_BYTES], *body = small;
    struct header header = {0};
    int ret = read_header(link, bytes, err);

    if (!ret)
        ret = decode_header(link, bytes, &header, err);
    if (ret)
        return ret;
    if (has_blob(header.type)) {
        free(link->body);
        body = link->body = malloc((size_t)header.length + 1);
        if (!body)
            return error_no_memory(err);
    }
    ret = link_read(link, body, header.length, err);
    return ret ? ret : decode_body(link, &header, body, message, err);
}

int wire_receive_hello(struct link *link, struct hello_reader *reader, struct message *message,
                       struct vmm_error *err)
{
    for (;;) {
        struct header header = {0};
        int ret = check_magic(link, reader->bytes, reader->length, err);

        if (!ret && reader->length >= WIRE_HEADER_BYTES) {
            ret = decode_header(link, reader->bytes, &header, err);
            if (!ret && (header.type != MESSAGE_HELLO || header.length > WIRE_HELLO_BYTES))
                ret = error_set(err, EPROTO, "the peer did not begin with HELLO");
        }
        if (ret)
            return ret;

        size_t missing = WIRE_HEADER_BYTES + header.length - reader->length;

        if (!missing)
            return decode_body(link, &header, reader->bytes + WIRE_HEADER_BYTES, message, err);

        ssize_t got = link_read_some(link, reader->bytes + reader->length, missing, err);

        if (got < 0)
            return (int)got;
        reader->length += (size_t)got;
    }
}

struct message wire_abort(const char *reason)
{
    struct message message = {.type = MESSAGE_ABORT};

    snprintf(message.reason, sizeof(message.reason), "%s", reason);
    return message;
}

int wire_unexpected(const struct message *message, struct vmm_error *err)
{
    return error_set(err, EPROTO, "the peer sent %s out of turn", type_names[message->type]);
}

/*
 * Only the words that have a bit set, each after its index, so that a few pages take a few
 * bytes.
 */
int wire_pack_bitmap(const uint64_t *set, const uint64_t *known, uint64_t pages,
                     struct message *message, struct vmm_error *err)
{
    struct codec codec = codec_growing_writer();

    for (uint32_t index = 0; index < bitmap_words(pages); index++) {
        uint64_t word =
            __atomic_load_n(&set[index], __ATOMIC_RELAXED) & ~(known ? known[index] : 0);

        if (word) {
            codec_u32(&codec, &index);
            codec_u64(&codec, &word);
        }
    }
    message->blob = codec.data;
    message->blob_bytes = codec.position;
    return codec.failure ? error_no_memory(err) : 0;
}

int wire_unpack_bitmap(const struct message *message, uint64_t *set, uint64_t pages,
                       struct vmm_error *err)
{
    struct codec codec = codec_reader(message->blob, message->blob_bytes);

    while (!codec.failure && codec.position < message->blob_bytes) {
        uint32_t index = 0;
        uint64_t word = 0;

        codec_u32(&codec, &index);
        codec_u64(&codec, &word);
        if (codec_require(
                &codec, word && index * UINT64_C(64) + 63 - (unsigned)__builtin_clzll(word) < pages,
                "it names pages that the guest does not have"))
            __atomic_fetch_or(&set[index], word, __ATOMIC_RELAXED);
    }
    return codec_finish(&codec, "the peer's list of pages", err);
}

uint64_t wire_next_data(const struct page_range *range, uint64_t *index)
{
    for (;;) {
        *index = bitmap_find(range->carried, *index, range->count, true);
        if (*index == range->count)
            return 0;
        if (!bitmap_test(range->zero, *index))
            break;
        *index = bitmap_find(range->zero, *index, range->count, false);
    }

    uint64_t end = bitmap_find(range->carried, *index, range->count, false);

    return bitmap_find(range->zero, *index, end, true) - *index;
}
