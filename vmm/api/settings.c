#include "vmm/api/settings.h"

#include "vmm/api/sockets.h"
#include "vmm/api/support.h"
#include "vmm/common/gunzip.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_BOOT_ARGS_BYTES 2047
#define MAX_WARNINGS        16

json_t *settings_copy(struct monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    json_t *copy = monitor->settings ? json_deep_copy(monitor->settings) : json_object();
    pthread_mutex_unlock(&monitor->lock);
    return copy;
}

static void read_bucket(const json_t *object, struct vmm_bucket *bucket)
{
    if (!object)
        return;
    *bucket = (struct vmm_bucket){.capacity = get_number(object, "size"),
                                  .burst = get_number(object, "one_time_burst"),
                                  .refill_ms = get_number(object, "refill_time")};
    if (!bucket->capacity || !bucket->refill_ms)
        *bucket = (struct vmm_bucket){0};
}

void settings_read_limit(const json_t *limiter, struct vmm_rate_limit *limit)
{
    read_bucket(json_object_get(limiter, "bandwidth"), &limit->bytes);
    read_bucket(json_object_get(limiter, "ops"), &limit->operations);
}

/* ---- What each section needs beyond its shape. `current` is what it holds so far. ---- */

#define SECTION(name)                                                                              \
    static int name(struct monitor *monitor __attribute__((unused)),                               \
                    const json_t *current __attribute__((unused)), json_t *value,                  \
                    struct vmm_error *err)

/* Files are opened at the start, but a mistake is best reported by the request that made it. */
static int check_file(const json_t *value, const char *key, int mode, struct vmm_error *err)
{
    const char *path = get_text(value, key);
    struct stat status;

    if (!path)
        return 0;
    if (stat(path, &status) || faccessat(AT_FDCWD, path, mode, AT_EACCESS))
        return fail_errno(err, "%s: cannot open %s", key, path);
    return S_ISDIR(status.st_mode) ? fail(err, -EISDIR, "%s: %s is a folder", key, path) : 0;
}

/* Generated clients send "" for a text that was not set. */
static void drop_if_empty(json_t *value, const char *key)
{
    if (!json_string_length(json_object_get(value, key)))
        json_object_del(value, key);
}

static void add_defaults(json_t *value, json_t *defaults)
{
    json_object_update_missing(value, defaults);
    json_decref(defaults);
}

SECTION(put_boot_source)
{
    drop_if_empty(value, "initrd_path");
    if (json_string_length(json_object_get(value, "boot_args")) > MAX_BOOT_ARGS_BYTES)
        return fail(err, -E2BIG, "boot_args may have at most %d bytes", MAX_BOOT_ARGS_BYTES);
    if (check_file(value, "kernel_image_path", R_OK, err))
        return err->code;
    return check_file(value, "initrd_path", R_OK, err);
}

static int check_balloon(const json_t *balloon, const json_t *machine, struct vmm_error *err)
{
    uint64_t memory_mib = machine ? get_number(machine, "mem_size_mib") : DEFAULT_MEMORY_MIB;

    if (get_number(balloon, "amount_mib") > memory_mib)
        return fail(err, -EINVAL, "the balloon's amount_mib would be more than mem_size_mib");
    return 0;
}

SECTION(put_balloon)
{
    return check_balloon(value, json_object_get(monitor->settings, "machine-config"), err);
}

SECTION(put_machine)
{
    uint64_t cpus = get_number(value, "vcpu_count");

    if (get_bool(value, "smt") && cpus > 1 && cpus % 2)
        return fail(err, -EINVAL, "with smt, vcpu_count must be 1 or an even number");
    if (text_is(value, "huge_pages", "2M") && get_number(value, "mem_size_mib") % 2)
        return fail(err, -EINVAL, "with 2M huge_pages, mem_size_mib must be an even number");
    if (text_is(value, "cpu_template", "V1N1"))
        return schema_refuse("the CPU template V1N1 (use 'vmm run --cpu-baseline')", err);
    return check_balloon(json_object_get(monitor->settings, "balloon"), value, err);
}

SECTION(put_drive)
{
    const json_t *first = json_array_get(current, 0);

    drop_if_empty(value, "partuuid");
    add_defaults(value, json_pack("{sb ss ss}", "is_read_only", false, "cache_type", "Unsafe",
                                  "io_engine", "Sync"));

    const char *uuid = get_text(value, "partuuid");

    if (uuid && uuid[strspn(uuid, "0123456789abcdefABCDEF-")])
        return fail(err, -EINVAL, "partuuid may hold only hexadecimal digits and dashes");
    if (get_bool(value, "is_root_device") && get_bool(first, "is_root_device") &&
        !text_is(first, "drive_id", get_text(value, "drive_id")))
        return fail(err, -EEXIST, "the drive '%s' is already the root device",
                    get_text(first, "drive_id"));
    return check_file(value, "path_on_host", get_bool(value, "is_read_only") ? R_OK : R_OK | W_OK,
                      err);
}

static bool is_mac(const char *text)
{
    const size_t length = strlen("00:00:00:00:00:00");
    bool valid = strlen(text) == length;

    for (size_t i = 0; valid && i < length; i++)
        valid = i % 3 == 2 ? text[i] == ':' : isxdigit((unsigned char)text[i]);
    return valid;
}

SECTION(put_interface)
{
    static const char *const unique[] = {"guest_mac", "host_dev_name"};

    drop_if_empty(value, "guest_mac");

    const char *mac = get_text(value, "guest_mac");

    if (mac && !is_mac(mac))
        return fail(err, -EINVAL, "guest_mac must look like 02:00:00:00:00:01, not '%s'", mac);
    for (size_t i = 0; i < COUNT(unique); i++) {
        const json_t *other = find_entry(current, unique[i], get_text(value, unique[i]));

        if (other && !text_is(other, "iface_id", get_text(value, "iface_id")))
            return fail(err, -EEXIST, "the interface '%s' already has that %s",
                        get_text(other, "iface_id"), unique[i]);
    }
    return 0;
}

SECTION(put_mmds)
{
    const json_t *ids = json_object_get(value, "network_interfaces");
    struct in_addr address;

    drop_if_empty(value, "ipv4_address");
    add_defaults(value, json_pack("{ss ss sb}", "version", "V1", "ipv4_address", "169.254.169.254",
                                  "imds_compat", false));
    if (!inet_pton(AF_INET, get_text(value, "ipv4_address"), &address) ||
        ntohl(address.s_addr) >> 16 != 0xa9fe || (ntohl(address.s_addr) >> 8 & 0xff) % 0xff == 0)
        return fail(err, -EINVAL, "ipv4_address must be from 169.254.1.0 to 169.254.254.255");
    if (!json_array_size(ids))
        return fail(err, -EINVAL, "network_interfaces must name at least one");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const char *id = json_string_value(json_array_get(ids, i));

        if (!find_entry(json_object_get(monitor->settings, "network-interfaces"), "iface_id", id))
            return fail(err, -ENODEV, "there is no network interface '%.100s'; put it first", id);
    }
    return 0;
}

int settings_hold_vsock(struct monitor *monitor, const char *path, struct vmm_error *err)
{
    const char *held = get_text(json_object_get(monitor->settings, "vsock"), "uds_path");
    int fd = path ? socket_listen(path) : -1;

    /* Its listener may be a migration's source, which will give it up. */
    if (path && fd < 0 && fd != -EADDRINUSE)
        return fail(err, fd, "uds_path: cannot listen on %s: %s", path, strerror(-fd));
    if (path && held && fd == -EADDRINUSE && !strcmp(path, held))
        return 0;
    if (monitor->early_vsock >= 0) {
        close(monitor->early_vsock);
        socket_remove_if_stale(held);
    }
    monitor->early_vsock = fd < 0 ? -1 : fd;
    return 0;
}

SECTION(put_vsock)
{
    return settings_hold_vsock(monitor, get_text(value, "uds_path"), err);
}

SECTION(put_logger)
{
    static const struct {
        const char *name;
        int level;
    } levels[] = {{"Off", LOG_OFF},          {"Error", VMM_LOG_ERROR}, {"Warning", VMM_LOG_WARNING},
                  {"Warn", VMM_LOG_WARNING}, {"Info", VMM_LOG_INFO},   {"Debug", VMM_LOG_DEBUG},
                  {"Trace", VMM_LOG_DEBUG}};
    struct logger *logger = &monitor->logger;
    const char *path = get_text(value, "log_path");
    size_t i = 0;

    add_defaults(value, json_deep_copy(current));

    const char *level = get_text(value, "level");

    while (i < COUNT(levels) && strcasecmp(levels[i].name, level ? level : "Info") != 0)
        i++;
    if (i == COUNT(levels))
        return fail(err, -EINVAL,
                    "level must be one of Off|Error|Warning|Info|Debug|Trace, not '%s'", level);
    if (path && logger_open(&logger->fd, path, err))
        return err->code;
    logger->level = levels[i].level;
    logger->show_level = get_bool(value, "show_level");
    logger->show_origin = get_bool(value, "show_log_origin");
    return 0;
}

SECTION(put_metrics)
{
    return logger_open(&monitor->metrics_fd, get_text(value, "metrics_path"), err);
}

SECTION(put_serial)
{
    const char *path = get_text(value, "serial_out_path");

    return path ? logger_open(&monitor->serial_fd, path, err) : 0;
}

static const struct section {
    const char *name;
    typeof(put_serial) *put;
    const char *id_key; /* of a list */
    size_t limit;
} sections[] = {
    {"boot-source", put_boot_source, NULL, 0},
    {"machine-config", put_machine, NULL, 0},
    {"drives", put_drive, "drive_id", VMM_MAX_DISKS},
    {"network-interfaces", put_interface, "iface_id", VMM_MAX_NETS},
    {"balloon", put_balloon, NULL, 0},
    {"vsock", put_vsock, NULL, 0},
    {"mmds-config", put_mmds, NULL, 0},
    {"logger", put_logger, NULL, 0},
    {"metrics", put_metrics, NULL, 0},
    {"serial", put_serial, NULL, 0},
    {0}, /* stands for those that need nothing more */
};

/* An entry keeps its place, except that the root device comes first, to be /dev/vda. */
static int put_entry(json_t *settings, const struct section *section, json_t *value,
                     struct vmm_error *err)
{
    if (!json_object_get(settings, section->name))
        put_json(settings, section->name, json_array());

    json_t *list = json_object_get(settings, section->name);
    size_t at = 0;

    while (at < json_array_size(list) &&
           !text_is(json_array_get(list, at), section->id_key, get_text(value, section->id_key)))
        at++;
    if (at == section->limit)
        return fail(err, -E2BIG, "a VM can have at most %zu %s", section->limit, section->name);
    json_array_remove(list, at);
    if (json_array_insert_new(list, get_bool(value, "is_root_device") ? 0 : at,
                              json_deep_copy(value)))
        return fail(err, -ENOMEM, "out of memory");
    return 0;
}

int settings_put(struct monitor *monitor, const char *name, json_t *value, struct vmm_error *err)
{
    const struct section *section = sections;
    json_t *settings = settings_copy(monitor);

    while (section->name && strcmp(section->name, name) != 0)
        section++;

    int result =
        section->put ? section->put(monitor, json_object_get(settings, name), value, err) : 0;

    if (!result && section->id_key)
        result = put_entry(settings, section, value, err);
    else if (!result && json_object_set_new(settings, name, json_deep_copy(value)))
        result = fail(err, -ENOMEM, "out of memory");
    if (!result) {
        pthread_mutex_lock(&monitor->lock);
        json_t *previous = monitor->settings;
        monitor->settings = settings;
        pthread_mutex_unlock(&monitor->lock);
        settings = previous;
    }
    json_decref(settings);
    return result;
}

/* ---- The config file ---- */

/* A repeated PUT replaces an entry, but a repeated id in a file is a slip that would lose one. */
static int put_list(struct monitor *monitor, const char *name, const json_t *list,
                    struct vmm_error *err)
{
    const char *key = strcmp(name, "drives") ? "iface_id" : "drive_id";

    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *entry = json_array_get(list, i);

        if (find_entry(list, key, get_text(entry, key)) != entry)
            return fail(err, -EEXIST, "two %s have the %s '%s'", name, key, get_text(entry, key));
        if (settings_put(monitor, name, entry, err))
            return err->code;
    }
    return 0;
}

/* Takes over `config`. As with Firecracker, a key at the top that means nothing is no error. */
static int load(struct monitor *monitor, json_t *config, const char *name, struct vmm_error *err)
{
    for (int i = 0; i < MAX_WARNINGS && json_object_get(config, "boot-source") &&
                    schema_drop_unknown(config, config_fields, err);
         i++) {
        fail(err, 0, "%s: ignoring the %s", name, err->message);
        logger_write(&monitor->logger, VMM_LOG_WARNING, err->message);
    }

    int result = schema_check(config, config_fields, err);

    for (const struct field *field = config_fields; field->name && !result; field++) {
        json_t *value = json_object_get(config, field->name);

        if (json_is_array(value))
            result = put_list(monitor, field->name, value, err);
        else if (value)
            result = settings_put(monitor, field->name, value, err);
    }
    json_decref(config);
    return result ? fail(err, result, "%s: %s", name, err->message) : 0;
}

int settings_load_text(struct monitor *monitor, const char *text, size_t length, const char *name,
                       struct vmm_error *err)
{
    json_t *config = schema_parse(text, length, name, err);

    return config ? load(monitor, config, name, err) : err->code;
}

struct config_text {
    size_t length;
    char bytes[MAX_CONFIG_BYTES + 1];
};

static int append_text(void *opaque, const void *piece, size_t length)
{
    struct config_text *text = opaque;

    if (length > MAX_CONFIG_BYTES - text->length)
        return -E2BIG;
    memcpy(text->bytes + text->length, piece, length);
    text->length += length;
    return 0;
}

json_t *settings_read_file(const char *what, const char *path, struct vmm_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    json_t *value = NULL;

    if (fd < 0) {
        fail_errno(err, "cannot open the %s %s", what, path);
        return NULL;
    }

    struct config_text *text = calloc(1, sizeof(*text));
    int result = text ? gunzip(fd, append_text, text) : -ENOMEM;

    if (result == -ENODATA || result == -EBADMSG)
        fail(err, -EINVAL, "the %s %s is a damaged gzip file", what, path);
    else if (result == -E2BIG)
        fail(err, result, "the %s %s is larger than the limit of 1 MiB", what, path);
    else if (result)
        fail(err, result, "cannot read the %s %s: %s", what, path, strerror(-result));
    else
        value = schema_parse(text->bytes, text->length, path, err);
    close(fd);
    free(text);
    return value;
}

int settings_load_file(struct monitor *monitor, const char *path, struct vmm_error *err)
{
    json_t *config = settings_read_file("config file", path, err);

    return config ? load(monitor, config, path, err) : err->code;
}
