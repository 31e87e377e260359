#include "devices/spec.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/abi.h"
#include "vmm/base/util.h"

#define FIRST_GUEST_CID 3
#define MAC_MULTICAST   0x01
#define MAC_LOCAL       0x02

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
    spec->read_only |= disk->read_only;
    spec->ignore_flush = disk->ignore_flush;
    spec->no_io_uring = disk->no_io_uring;
    take_limit(spec, 0, &disk->limit);
    return spec_set_path(spec, disk->path, err);
}

static int take_net(struct device_spec *spec, const struct vmm_net *net, struct vmm_error *err)
{
    uint8_t mac[ETH_ALEN];
    char text[MAC_TEXT_BYTES];

    if (!spec->saved || net->mac) {
        int ret = choose_mac(net->mac, spec->saved ? mac : spec->mac, err);

        if (ret)
            return ret;
        if (spec->saved && memcmp(mac, spec->mac, ETH_ALEN) != 0)
            return error_set(err, EINVAL, "the VM's interface '%s' has MAC address %s, not %s",
                             spec->id, spec_describe(spec, text).mac, net->mac);
    }
    take_limit(spec, DIRECTION_IN, &net->rx_limit);
    take_limit(spec, DIRECTION_OUT, &net->tx_limit);
    return spec_set_path(spec, net->tap, err);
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
    int ret = 0;

    for (enum vmm_device_kind kind = VMM_DEVICE_DISK; kind <= VMM_DEVICE_NET; kind++) {
        for (size_t i = 0; !ret && i < given_count(config, kind); i++) {
            struct device_spec *spec = append(specs, kind);

            ret = name_latest(specs, given_id(config, kind, i), i, err);
            if (!ret)
                ret = take(spec, config, i, err);
        }
    }
    if (!ret && (boot->vsock || config->vsock_path)) {
        struct device_spec *spec = append(specs, VMM_DEVICE_VSOCK);

        spec->vsock_cid = boot->vsock_cid ? boot->vsock_cid : FIRST_GUEST_CID;
        if (!cid_valid(spec->vsock_cid))
            return error_set(err, EINVAL, "a guest's vsock CID must be from %d to %u",
                             FIRST_GUEST_CID, UINT32_MAX - 1);
        ret = config->vsock_path ? take(spec, config, 0, err) : 0;
    }
    if (!ret && boot->rng)
        append(specs, VMM_DEVICE_RNG);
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

int specs_code(struct device_specs *specs, struct state *shape, struct vmm_error *err)
{
    struct codec *codec = state_begin(shape, "DEVS", 0, 1);
    unsigned seen[ARRAY_SIZE(kinds)] = {0};

    codec_count(codec, &specs->count, SPEC_MAX_DEVICES);
    for (struct device_spec *spec = specs->list; spec < specs->list + specs->count; spec++) {
        code_spec(codec, spec);
        codec_require(codec, ++seen[spec->kind] <= kinds[spec->kind].most,
                      "it has too many devices of one kind");
    }
    return state_end(shape, err);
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
    for (uint32_t i = 0; !ret && !config->same_paths && i < specs->count; i++) {
        const struct device_spec *spec = &specs->list[i];

        if (!matched[i] && kinds[spec->kind].flag && *spec->path)
            ret =
                error_set(err, ENODEV, "the VM has %s '%s', which was %s; give %s or --same-paths",
                          kinds[spec->kind].noun, spec->id, spec->path, kinds[spec->kind].flag);
    }
    return ret;
}

struct vmm_device_info spec_describe(const struct device_spec *spec, char mac[MAC_TEXT_BYTES])
{
    const uint8_t *m = spec->mac;

    snprintf(mac, MAC_TEXT_BYTES, "%02x:%02x:%02x:%02x:%02x:%02x", m[0], m[1], m[2], m[3], m[4],
             m[5]);
    return (struct vmm_device_info){
        .size = sizeof(struct vmm_device_info),
        .kind = spec->kind,
        .id = spec->id,
        .path = *spec->path ? spec->path : NULL,
        .mac = spec->kind == VMM_DEVICE_NET ? mac : NULL,
        .read_only = spec->read_only,
        .vsock_cid = spec->vsock_cid,
        .capacity_bytes = spec->capacity_bytes,
        .limit = spec->limits[DIRECTION_IN],
        .tx_limit = spec->limits[DIRECTION_OUT],
    };
}
