#include "devices/spec.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "devices/disk_set.h"
#include "vmm/base/abi.h"
#include "vmm/base/util.h"

#define FIRST_GUEST_CID 3
#define MAC_MULTICAST   0x01
#define MAC_LOCAL       0x02
#define STREAM_PATH     "user mode" /* which is no name for a tap */

/* RFC 3927 reserves the first and last 256 of the link-local addresses. */
#define METADATA_FIRST   0xa9fe0100
#define METADATA_LAST    0xa9fefeff
#define METADATA_DEFAULT "169.254.169.254"

static const struct {
    const char *noun, *stem, *flag;
    unsigned most;
} kinds[] = {
    [VMM_DEVICE_DISK] = {"disk", "disk", "--disk", VMM_MAX_DISKS},
    [VMM_DEVICE_NET] = {"network interface", "net", "--net", VMM_MAX_NETS},
    [VMM_DEVICE_VSOCK] = {"vsock device", "vsock", "--vsock", 1},
    [VMM_DEVICE_RNG] = {"entropy device", "rng", NULL, 1},
    [VMM_DEVICE_BALLOON] = {"balloon", "balloon", NULL, 1},
};

const char *spec_noun(enum vmm_device_kind kind)
{
    return kinds[kind].noun;
}

static bool cid_valid(uint32_t cid)
{
    return cid >= FIRST_GUEST_CID && cid != UINT32_MAX;
}

static int parse_mac(const char *text, uint8_t mac[ETH_ALEN], struct vmm_error *err)
{
    for (size_t i = 0; i < ETH_ALEN; i++) {
        const unsigned char *pair = (const unsigned char *)text + 3 * i;

        if (!isxdigit(pair[0]) || !isxdigit(pair[1]) || pair[2] != (i < ETH_ALEN - 1 ? ':' : '\0'))
            return error_set(err, EINVAL, "'%s' is not a MAC address like 02:00:00:00:00:01", text);
        mac[i] = (uint8_t)strtoul((const char *)pair, NULL, 16);
    }
    if (mac[0] & MAC_MULTICAST || is_all_zero(mac, ETH_ALEN))
        return error_set(err, EINVAL, "MAC address %s is multicast or zero; begin it with 02",
                         text);
    return 0;
}

static int choose_mac(const char *text, uint8_t mac[ETH_ALEN], struct vmm_error *err)
{
    int ret;

    if (text)
        return parse_mac(text, mac, err);
    ret = random_bytes(mac, ETH_ALEN);
    mac[0] = (mac[0] & ~MAC_MULTICAST) | MAC_LOCAL;
    return ret ? error_code(err, ret, "cannot make a MAC address") : 0;
}

int spec_set_path(struct device_spec *spec, const char *path, struct vmm_error *err)
{
    if (!path || !*path || strlen(path) >= sizeof(spec->path))
        return error_set(
            err, EINVAL, "%s '%s' needs a %s of 1 to %zu bytes", kinds[spec->kind].noun, spec->id,
            spec->kind == VMM_DEVICE_NET ? "tap name" : "path", sizeof(spec->path) - 1);
    memcpy(spec->path, path, strlen(path) + 1);
    return 0;
}

static struct device_spec *append(struct device_specs *specs, enum vmm_device_kind kind)
{
    struct device_spec *spec = &specs->list[specs->count++];

    spec->kind = kind;
    snprintf(spec->id, sizeof(spec->id), "%s", kinds[kind].stem);
    return spec;
}

static int name_latest(struct device_specs *specs, const char *id, size_t number,
                       struct vmm_error *err)
{
    struct device_spec *spec = &specs->list[specs->count - 1];

    if (!id)
        snprintf(spec->id, sizeof(spec->id), "%s%zu", kinds[spec->kind].stem, number);
    else if (!*id || (size_t)snprintf(spec->id, sizeof(spec->id), "%s", id) >= sizeof(spec->id))
        return error_set(err, EINVAL, "a device's id must have 1 to %d bytes", SPEC_ID_BYTES - 1);
    for (const struct device_spec *other = specs->list; other < spec; other++)
        if (other->kind == spec->kind && !strcmp(other->id, spec->id))
            return error_set(err, EINVAL, "two %ss have the id '%s'", kinds[spec->kind].noun,
                             spec->id);
    return 0;
}

/* A saved limit stays unless the host gives another. */
static void take_limit(struct device_spec *spec, enum direction direction,
                       const struct vmm_rate_limit *from)
{
    spec->limits_given[direction] = !is_all_zero(from, sizeof(*from));
    if (spec->limits_given[direction])
        spec->limits[direction] = *from;
}

static int take_disk(struct device_spec *spec, const struct vmm_disk *disk, struct vmm_error *err)
{
    if (spec->saved && disk->read_only && !spec->read_only)
        return error_set(err, EINVAL, "the VM writes to disk '%s', so it cannot be read-only here",
                         spec->id);
    if ((unsigned)disk->format > VMM_DISK_QCOW2)
        return error_set(err, EINVAL, "there is no such format of disk");
    if (disk->overlay && (disk->cow || disk->read_only || spec->read_only))
        return error_set(err, EINVAL, "disk '%s' has an overlay, so it can be neither cow nor ro",
                         spec->id);
    if (disk->overlay && (!*disk->overlay || strlen(disk->overlay) >= sizeof(spec->overlay)))
        return error_set(err, EINVAL, "an overlay needs a path of 1 to %d bytes", PATH_MAX - 1);
    if (spec->saved && !spec->arriving && *spec->overlay && !disk->overlay && disk->path &&
        !strcmp(disk->path, spec->path))
        return error_set(err, EINVAL,
                         "%s is only the base of disk '%s'; add its overlay, which was %s",
                         spec->path, spec->id, spec->overlay);
    snprintf(spec->overlay, sizeof(spec->overlay), "%s", disk->overlay ? disk->overlay : "");
    spec->cow = disk->cow;
    spec->format = disk->format;
    spec->read_only |= disk->read_only;
    spec->ignore_flush = disk->ignore_flush;
    spec->no_io_uring = disk->no_io_uring;
    take_limit(spec, 0, &disk->limit);
    return spec_set_path(spec, disk->path, err);
}

static int take_metadata(struct metadata_spec *spec, const struct vmm_metadata *given,
                         struct vmm_error *err)
{
    const char *text = given->address ? given->address : METADATA_DEFAULT;
    struct in_addr address;

    if (!inet_pton(AF_INET, text, &address) || ntohl(address.s_addr) < METADATA_FIRST ||
        ntohl(address.s_addr) > METADATA_LAST)
        return error_set(err, EINVAL, "'%s' is not a link-local address like " METADATA_DEFAULT,
                         text);
    *spec = (struct metadata_spec){ntohl(address.s_addr), given->needs_token, given->only_text};
    return 0;
}

static int take_net(struct device_spec *spec, const struct vmm_net *net, struct vmm_error *err)
{
    uint8_t mac[ETH_ALEN];
    struct spec_texts texts;

    if (net->metadata && take_metadata(&spec->metadata, net->metadata, err))
        return -EINVAL;
    if (!spec->saved || net->mac) {
        int ret = choose_mac(net->mac, spec->saved ? mac : spec->mac, err);

        if (ret)
            return ret;
        if (spec->saved && memcmp(mac, spec->mac, ETH_ALEN) != 0)
            return error_set(err, EINVAL, "the VM's interface '%s' has MAC address %s, not %s",
                             spec->id, spec_describe(spec, &texts).mac, net->mac);
    }
    take_limit(spec, DIRECTION_IN, &net->rx_limit);
    take_limit(spec, DIRECTION_OUT, &net->tx_limit);
    if (net->stream_fd && net->tap)
        return error_set(err, EINVAL, "interface '%s' has both a tap and a socket", spec->id);
    spec->stream_fd = net->stream_fd;
    return spec_set_path(spec, net->stream_fd ? STREAM_PATH : net->tap, err);
}

static int take(struct device_spec *spec, const struct vmm_config *config, size_t index,
                struct vmm_error *err)
{
    if (spec->kind == VMM_DEVICE_DISK)
        return take_disk(spec, &config->disks[index], err);
    if (spec->kind == VMM_DEVICE_NET)
        return take_net(spec, &config->nets[index], err);
    return spec_set_path(spec, config->vsock_path, err);
}

static size_t given_count(const struct vmm_config *config, enum vmm_device_kind kind)
{
    if (kind == VMM_DEVICE_VSOCK)
        return config->vsock_path != NULL;
    return kind == VMM_DEVICE_DISK ? config->disk_count : config->net_count;
}

static const char *given_id(const struct vmm_config *config, enum vmm_device_kind kind, size_t i)
{
    if (kind == VMM_DEVICE_VSOCK)
        return NULL;
    return kind == VMM_DEVICE_DISK ? config->disks[i].id : config->nets[i].id;
}

int specs_from_boot(struct device_specs *specs, const struct vmm_config *config,
                    const struct vmm_boot *boot, struct vmm_error *err)
{
    bool has_vsock = boot->vsock || config->vsock_path;
    int ret = 0;

    if (config->disk_count + config->net_count + has_vsock + boot->rng + !!boot->balloon >
        SPEC_MAX_DEVICES)
        return error_set(err, E2BIG, "no VM has interrupts for more than %d virtio devices",
                         SPEC_MAX_DEVICES);
    for (enum vmm_device_kind kind = VMM_DEVICE_DISK; kind <= VMM_DEVICE_NET; kind++) {
        for (size_t i = 0; !ret && i < given_count(config, kind); i++) {
            struct device_spec *spec = append(specs, kind);

            ret = name_latest(specs, given_id(config, kind, i), i, err);
            if (!ret)
                ret = take(spec, config, i, err);
        }
    }
    if (!ret && has_vsock) {
        struct device_spec *spec = append(specs, VMM_DEVICE_VSOCK);

        spec->vsock_cid = boot->vsock_cid ? boot->vsock_cid : FIRST_GUEST_CID;
        if (!cid_valid(spec->vsock_cid))
            return error_set(err, EINVAL, "a guest's vsock CID must be from %d to %u",
                             FIRST_GUEST_CID, UINT32_MAX - 1);
        ret = config->vsock_path ? take(spec, config, 0, err) : 0;
    }
    if (!ret && boot->rng)
        take_limit(append(specs, VMM_DEVICE_RNG), 0, &boot->rng_limit);
    if (!ret && boot->balloon)
        ret = abi_import(&append(specs, VMM_DEVICE_BALLOON)->balloon, boot->balloon, err);
    return ret;
}

static void code_bucket(struct codec *codec, struct vmm_bucket *bucket)
{
    codec_u64(codec, &bucket->capacity);
    codec_u64(codec, &bucket->burst);
    codec_u64(codec, &bucket->refill_ms);
}

static void code_limit(struct codec *codec, struct vmm_rate_limit *limit)
{
    code_bucket(codec, &limit->bytes);
    code_bucket(codec, &limit->operations);
}

int spec_code_changes(struct device_spec *spec, struct state *state, uint32_t instance,
                      struct vmm_error *err)
{
    if (state_reading(state) ? !state_has(state, "DLIM", instance) : !spec->limits_changed)
        return 0;

    struct codec *codec = state_begin(state, "DLIM", instance, 1);

    for (int i = 0; i < DIRECTIONS; i++) {
        struct vmm_rate_limit limit = spec->limits[i];

        code_limit(codec, &limit);
        if (!spec->limits_given[i])
            spec->limits[i] = limit;
    }
    return state_end(state, err);
}

static void code_spec(struct codec *codec, struct device_spec *spec)
{
    uint32_t kind = spec->kind;

    codec_count(codec, &kind, ARRAY_SIZE(kinds) - 1);
    if (codec->reading) {
        spec->kind = kind;
        spec->saved = true;
    }
    codec_string(codec, spec->id, sizeof(spec->id));
    codec_string(codec, spec->path, sizeof(spec->path));
    for (int i = 0; i < DIRECTIONS; i++)
        code_limit(codec, &spec->limits[i]);
    spec->limits_changed = false;
    codec_u64(codec, &spec->capacity_bytes);
    codec_bool(codec, &spec->read_only);
    codec_bool(codec, &spec->ignore_flush);
    codec_bool(codec, &spec->no_io_uring);
    codec_bytes(codec, spec->mac, sizeof(spec->mac));
    codec_u32(codec, &spec->vsock_cid);
    codec_bool(codec, &spec->balloon.deflate_on_oom);
    codec_bool(codec, &spec->balloon.free_page_reporting);
    codec_require(codec, kind != VMM_DEVICE_VSOCK || cid_valid(spec->vsock_cid),
                  "the vsock CID is reserved");
}

static int code_metadata(struct device_spec *spec, struct state *shape, uint32_t instance,
                         struct vmm_error *err)
{
    if (spec->kind != VMM_DEVICE_NET ||
        (state_reading(shape) ? !state_has(shape, "MMDS", instance) : !spec->metadata.address))
        return 0;

    struct codec *codec = state_begin(shape, "MMDS", instance, 1);

    codec_u32(codec, &spec->metadata.address);
    codec_bool(codec, &spec->metadata.needs_token);
    codec_bool(codec, &spec->metadata.only_text);
    codec_require(
        codec, spec->metadata.address >= METADATA_FIRST && spec->metadata.address <= METADATA_LAST,
        "its address is not link-local");
    return state_end(shape, err);
}

static int code_disk(struct device_spec *spec, bool going, struct state *shape, uint32_t instance,
                     struct vmm_error *err)
{
    uint32_t format = spec->format;

    if (spec->kind != VMM_DEVICE_DISK ||
        (state_reading(shape) ? !state_has(shape, "DISK", instance)
                              : !(going || spec->cow || format || *spec->overlay)))
        return 0;

    struct codec *codec = state_begin(shape, "DISK", instance, 1);

    codec_count(codec, &format, VMM_DISK_QCOW2);
    codec_bool(codec, &spec->cow);
    codec_string(codec, spec->overlay, sizeof(spec->overlay));
    codec_bool(codec, codec->reading ? &spec->arriving : &going);
    codec_require(codec,
                  !spec->arriving || (spec->capacity_bytes % SECTOR_BYTES == 0 &&
                                      spec->capacity_bytes <= DISK_SET_MAX_BYTES),
                  "the disk's size is impossible");
    if (codec->reading)
        spec->format = format;
    return state_end(shape, err);
}

int specs_disinherit(struct device_specs *specs, struct vmm_error *err)
{
    int ret = 0;

    for (struct device_spec *spec = specs->list; !ret && spec < specs->list + specs->count;
         spec++) {
        *spec->path = *spec->overlay = '\0';
        spec->cow = spec->kind == VMM_DEVICE_DISK && !spec->read_only;
        if (spec->kind == VMM_DEVICE_NET)
            ret = choose_mac(NULL, spec->mac, err);
    }
    return ret;
}

int specs_code(struct device_specs *specs, uint32_t going, struct state *shape,
               struct vmm_error *err)
{
    struct codec *codec = state_begin(shape, "DEVS", 0, 1);
    unsigned seen[ARRAY_SIZE(kinds)] = {0};

    codec_count(codec, &specs->count, SPEC_MAX_DEVICES);
    for (struct device_spec *spec = specs->list; spec < specs->list + specs->count; spec++) {
        code_spec(codec, spec);
        codec_require(codec, ++seen[spec->kind] <= kinds[spec->kind].most,
                      "it has too many devices of one kind");
    }

    int ret = state_end(shape, err);

    for (uint32_t i = 0; !ret && i < specs->count; i++) {
        ret = code_metadata(&specs->list[i], shape, i, err);
        if (!ret)
            ret = code_disk(&specs->list[i], going >> i & 1, shape, i, err);
    }
    return ret;
}

/* The first device of a kind that has no path yet and, unless `id` is NULL, has that id. */
static int find_unmatched(const struct device_specs *specs, const bool *matched,
                          enum vmm_device_kind kind, const char *id)
{
    for (uint32_t i = 0; i < specs->count; i++)
        if (specs->list[i].kind == kind && !matched[i] && (!id || !strcmp(id, specs->list[i].id)))
            return (int)i;
    return -1;
}

static int match_kind(struct device_specs *specs, bool *matched, const struct vmm_config *config,
                      enum vmm_device_kind kind, bool by_id, struct vmm_error *err)
{
    int ret = 0;

    for (size_t i = 0; !ret && i < given_count(config, kind); i++) {
        const char *id = given_id(config, kind, i);
        int found = find_unmatched(specs, matched, kind, id);

        if (by_id != (id != NULL))
            continue;
        if (found < 0 && id)
            return error_set(err, ENODEV, "the VM has no %s '%s', or it is given twice",
                             kinds[kind].noun, id);
        if (found < 0)
            return error_set(err, ENODEV, "the VM has no %s for %s number %zu; leave it out",
                             kinds[kind].noun, kinds[kind].flag, i + 1);
        matched[found] = true;
        ret = take(&specs->list[found], config, i, err);
    }
    return ret;
}

int specs_match(struct device_specs *specs, const struct vmm_config *config, struct vmm_error *err)
{
    bool matched[SPEC_MAX_DEVICES] = {0};
    int ret = 0;

    for (enum vmm_device_kind kind = VMM_DEVICE_DISK; !ret && kind <= VMM_DEVICE_VSOCK; kind++) {
        ret = match_kind(specs, matched, config, kind, true, err);
        if (!ret)
            ret = match_kind(specs, matched, config, kind, false, err);
    }
    for (uint32_t i = 0; !ret && i < specs->count; i++) {
        struct device_spec *spec = &specs->list[i];

        /* Only a base is still what it was. */
        if (!matched[i] && spec->arriving &&
            !(config->same_paths && (spec->cow || spec->read_only)))
            *spec->path = *spec->overlay = '\0';
        if (!matched[i] && spec->kind == VMM_DEVICE_NET && !strcmp(spec->path, STREAM_PATH))
            return error_set(err, ENODEV, "the VM has a network; give --net user or -p");
        if (!matched[i] && !config->same_paths && kinds[spec->kind].flag && *spec->path)
            ret =
                error_set(err, ENODEV, "the VM has %s '%s', which was %s; give %s or --same-paths",
                          kinds[spec->kind].noun, spec->id, spec->path, kinds[spec->kind].flag);
    }
    return ret;
}

struct vmm_device_info spec_describe(const struct device_spec *spec, struct spec_texts *texts)
{
    const struct metadata_spec *metadata = &spec->metadata;
    const uint8_t *m = spec->mac;

    inet_ntop(AF_INET, &(struct in_addr){htonl(metadata->address)}, texts->address,
              sizeof(texts->address));
    texts->metadata = (struct vmm_metadata){sizeof(texts->metadata), texts->address,
                                            metadata->needs_token, metadata->only_text};
    snprintf(texts->mac, MAC_TEXT_BYTES, "%02x:%02x:%02x:%02x:%02x:%02x", m[0], m[1], m[2], m[3],
             m[4], m[5]);
    return (struct vmm_device_info){
        .size = sizeof(struct vmm_device_info),
        .kind = spec->kind,
        .id = spec->id,
        .path = *spec->path ? spec->path : NULL,
        .mac = spec->kind == VMM_DEVICE_NET ? texts->mac : NULL,
        .read_only = spec->read_only,
        .vsock_cid = spec->vsock_cid,
        .capacity_bytes = spec->capacity_bytes,
        .limit = spec->limits[DIRECTION_IN],
        .tx_limit = spec->limits[DIRECTION_OUT],
        .metadata = metadata->address ? &texts->metadata : NULL,
        .ignore_flush = spec->ignore_flush,
        .no_io_uring = spec->no_io_uring,
        .cow = spec->cow,
        .included = spec->arriving,
        .format = spec->format,
        .overlay = *spec->overlay ? spec->overlay : NULL,
    };
}
