#include "vmm/store/head.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define MAX_CONFLICTS 100
#define CONFLICT_US   20000

static void code_member(struct codec *codec, struct member *member)
{
    codec_u64(codec, &member->id);
    codec_u64(codec, &member->beat);
    codec_u64(codec, &member->lease_ms);
    codec_require(codec, member->lease_ms <= MAX_LEASE_MS, "its lease is over an hour");
}

static void code_head(struct codec *codec, struct head *head)
{
    codec_bytes(codec, &head->manifest, sizeof(head->manifest));
    codec_u64(codec, &head->saved_unix_ms);
    codec_u64(codec, &head->memory_bytes);
    codec_u64(codec, &head->data_bytes);
    codec_u64(codec, &head->epoch);
    code_member(codec, &head->holder);
    code_member(codec, &head->taker);
    codec_string(codec, head->call.address, sizeof(head->call.address));
    codec_string(codec, head->call.key, sizeof(head->call.key));
    codec_u64(codec, &head->serial);
}

int head_read(struct store *store, const char *snapshot, struct head *head, struct tag *tag,
              struct vmm_error *err)
{
    char name[OBJECT_NAME_BYTES];
    struct bytes contents;
    int ret = store_get(store, head_name(snapshot, name), MAX_SMALL_BYTES, &contents, tag, err);
    struct codec codec = codec_reader(contents.data, contents.length);

    *head = (struct head){0};
    if (ret == -ENOENT && tag)
        *tag->text = '\0';
    if (!ret) {
        code_head(&codec, head);
        ret = codec_finish(&codec, name, err);
    }
    free(contents.data);
    return ret == -ENOENT ? 0 : ret;
}

int head_update(struct store *store, const char *snapshot,
                int (*change)(struct head *head, void *opaque, struct vmm_error *err), void *opaque,
                struct vmm_error *err)
{
    char name[OBJECT_NAME_BYTES];
    uint8_t buffer[1024];
    struct head head;
    struct tag tag;

    for (int conflicts = 0;; conflicts++) {
        struct codec codec = codec_writer(buffer, sizeof(buffer));
        int ret = head_read(store, snapshot, &head, &tag, err);

        if (ret || (ret = change(&head, opaque, err)))
            return ret == HEAD_AS_IS ? 0 : ret;
        head.serial = host_nonce();
        code_head(&codec, &head);
        ret = codec_finish(&codec, "a head", err);
        if (!ret)
            ret = store_put(store, head_name(snapshot, name),
                            (struct bytes){buffer, codec.position}, &tag, NULL, err);
        if (ret != -ESTALE || conflicts == MAX_CONFLICTS)
            return ret;
        usleep((useconds_t)(host_nonce() % CONFLICT_US));
    }
}

bool vigil_finds_gone(struct vigil *vigil, const struct member *member)
{
    if (memcmp(&vigil->seen, member, sizeof(*member)) != 0)
        *vigil = (struct vigil){*member, monotonic_ns(), vigil->seen.id == member->id};
    return !member->id || monotonic_ns() - vigil->since_ns >= member->lease_ms * NS_PER_MS;
}
