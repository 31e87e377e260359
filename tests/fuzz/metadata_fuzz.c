/* A guest's frames to the metadata service: any bytes, or segments that are nearly in order. */
#include <stdlib.h>

#include "tests/fuzz/mock_play.h"
#include "tests/unit/metadata_link.h"

static const char *const phrases[] = {
    "GET /a",
    "PUT /latest/api/token",
    " HTTP/1.1\r\n",
    "\r\n",
    "Accept: application/json\r\n",
    "X-metadata-token-ttl-seconds: 9\r\n",
    "X-metadata-token: ",
    "Content-Length: 3\r\n",
};

static void act(struct metadata *service, struct link_stream *stream, struct script *script)
{
    static const uint8_t flags[] = {TH_ACK, TH_ACK, TH_ACK, TH_ACK,
                                    TH_ACK, TH_SYN, TH_RST, TH_FIN | TH_ACK};
    uint8_t choice = script_take(script, 1), detail = script_take(script, 1);
    const char *data =
        choice & 8 ? (const char *)script->data : phrases[detail % ARRAY_SIZE(phrases)];
    size_t length = choice & 8 ? min_u64((size_t)detail * 15, script->size) : strlen(data);
    struct link_frame frame;

    stream->port ^= choice & 16 ? detail : 0;
    stream->window = choice & 32 ? detail : 4096;
    length = link_frame(&frame, stream, flags[choice % 8], data,
                        flags[choice % 8] == TH_SYN ? 0 : length);
    for (int i = 0; choice & 64 && i < 4; i++)
        ((uint8_t *)&frame)[script_take(script, 1) % length] = script_take(script, 1);
    length -= choice & 128 ? script_take(script, 1) % length : 0;

    uint8_t *exact = malloc(length);

    if (!exact)
        abort();
    metadata_take(service, memcpy(exact, &frame, length), length);
    free(exact);
    for (int frames = 0; link_receive(service, stream, &frame) >= 0; frames++)
        if (frames > 10000)
            abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct script script = {data, size};
    uint8_t mode = script_take(&script, 1);
    struct metadata_spec spec = {SERVICE_ADDRESS, mode & 1, mode & 2};
    json_t *document = mode & 4 ? NULL : json_pack("{s{ss s[sin]}}", "a", "b", "c", "l", "x", 1);
    struct metadata *service = metadata_create(&spec, &document);
    struct link_stream stream = {0};
    struct script call = {(const uint8_t *)"\5\0", 2};

    act(service, &stream, &call);
    while (script.size)
        act(service, &stream, &script);
    metadata_destroy(service);
    json_decref(document);
    return 0;
}
