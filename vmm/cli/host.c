#include "vmm/cli/host.h"

#include "vmm/api/sockets.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define MS_PER_SECOND           1000
#define DEFAULT_TERM_TIMEOUT_MS 30000
#define HOME_TERM_TIMEOUT_MS    3600000 /* a scheduler has a limit of its own */

/* A limit of so much a second. */
static FLAG_PARSER(set_bandwidth)
{
    struct vmm_bucket *bucket = field;

    bucket->refill_ms = MS_PER_SECOND;
    return flag_size(flag, text, &bucket->capacity, err);
}

static FLAG_PARSER(set_rate)
{
    unsigned rate = 0;

    if (flag_count(flag, text, &rate, err))
        return err->code;
    *(struct vmm_bucket *)field = (struct vmm_bucket){.capacity = rate, .refill_ms = MS_PER_SECOND};
    return 0;
}

#define DISK(member) offsetof(struct vmm_disk, member)
#define NET(member)  offsetof(struct vmm_net, member)

static const struct flag disk_keys[] = {
    {"ro", NULL, flag_set, DISK(read_only), NULL, 0},
    {"id", "ID", flag_text, DISK(id), NULL, 0},
    {"format", "raw|qcow2", flag_choice, DISK(format), NULL, 0},
    {"cow", NULL, flag_set, DISK(cow), NULL, 0},
    {"overlay", "FILE", flag_text, DISK(overlay), NULL, 0},
    {"no-io-uring", NULL, flag_set, DISK(no_io_uring), NULL, 0},
    {"ignore-flush", NULL, flag_set, DISK(ignore_flush), NULL, 0},
    {"bandwidth", "SIZE", set_bandwidth, DISK(limit.bytes), NULL, 0},
    {"iops", "N", set_rate, DISK(limit.operations), NULL, 0},
    {0},
};

static const struct flag net_keys[] = {
    {"tap", "NAME", flag_text, NET(tap), NULL, 0},
    {"mac", "MAC", flag_text, NET(mac), NULL, 0},
    {"id", "ID", flag_text, NET(id), NULL, 0},
    {"rx-bandwidth", "SIZE", set_bandwidth, NET(rx_limit.bytes), NULL, 0},
    {"tx-bandwidth", "SIZE", set_bandwidth, NET(tx_limit.bytes), NULL, 0},
    {0},
};

/* Applies "key" or "key=value". The word is cut in two, and must outlive the device. */
static int apply_key(const struct flag *keys, char *word, void *device, struct vmm_error *err)
{
    struct suggestion suggestion = {.typed = strsep(&word, "=")};

    for (const struct flag *key = keys; key->name; key++) {
        suggestion_offer(&suggestion, key->name);
        if (strcmp(key->name, suggestion.typed) != 0)
            continue;
        if (key->value ? !word || !*word : word != NULL)
            return fail(err, -EINVAL, "write %s%s%s", key->name, key->value ? "=" : " alone",
                        key->value ? key->value : "");
        return key->parse(key, word, (char *)device + key->offset, err);
    }
    return fail(err, -EINVAL, "unknown setting '%s'%s", suggestion.typed,
                suggestion_text(&suggestion, ""));
}

static bool is_setting(const char *word)
{
    return !strchr(word, '/') || !strncmp(word, "overlay=", strlen("overlay="));
}

/* Settings come off the end until what is left exists, so a file's name may hold commas. */
static FLAG_PARSER(add_disk)
{
    struct host_options *host = field;

    if (host->config.disk_count == VMM_MAX_DISKS)
        return fail(err, -E2BIG, "a VM can have at most %d disks", VMM_MAX_DISKS);

    struct vmm_disk *disk = &host->disks[host->config.disk_count++];
    char *path = strdup(text), *comma;

    if (!path)
        return fail_errno(err, "cannot copy it");
    *disk = (struct vmm_disk){.size = sizeof(*disk), .path = path};
    while ((comma = strrchr(path, ',')) && is_setting(comma + 1) && access(path, F_OK)) {
        *comma = '\0';
        if (apply_key(disk_keys, comma + 1, disk, err))
            return err->code;
    }
    return *path ? 0 : fail(err, -EINVAL, "name the image first: FILE[,ro][,id=ID]");
}

static FLAG_PARSER(add_net)
{
    struct host_options *host = field;
    struct vmm_net net = {.size = sizeof(net)};
    char *rest = host->net_text = strdup(text);
    bool user = false;

    if (!rest)
        return fail_errno(err, "cannot copy it");
    for (char *word; (word = strsep(&rest, ","));) {
        if (!strcmp(word, "user"))
            user = true;
        else if (user && !strcmp(word, "host-loopback"))
            host->user_net.host_loopback = true;
        else if (apply_key(net_keys, word, &net, err))
            return fail(err, -EINVAL, "%s (the form is %s)", err->message, flag->value);
    }
    if (user == !!net.tap)
        return fail(err, -EINVAL, "name the tap, or else say user: %s", flag->value);
    if (!user && host->config.net_count == VMM_MAX_NETS)
        return fail(err, -E2BIG, "a VM can have at most %d network interfaces", VMM_MAX_NETS);
    host->user_net.wanted |= user;
    /* The first is kept free until it is known whether there is a user network. */
    host->nets[user ? 0 : ++host->config.net_count] = net;
    return 0;
}

static FLAG_PARSER(add_port)
{
    return user_net_add_port(field, text, err);
}

static FLAG_PARSER(set_backend)
{
    int index = 0;

    if (flag_choice(flag, text, &index, err))
        return err->code;
    *(enum vmm_backend *)field = VMM_BACKEND_ANON + index;
    return 0;
}

static FLAG_PARSER(set_reclaim)
{
    uint64_t *flags = field;
    int off = 0;

    if (flag_choice(flag, text, &off, err))
        return err->code;
    *flags = off ? *flags & ~(uint64_t)VMM_CONFIG_RECLAIM_AUTO : *flags | VMM_CONFIG_RECLAIM_AUTO;
    return 0;
}

static FLAG_PARSER(set_halt_poll)
{
    unsigned ns = 0;

    if (flag_number(flag, text, &ns, err))
        return err->code;
    *(int64_t *)field = ns ? (int64_t)ns : -1;
    return 0;
}

static FLAG_PARSER(set_limit)
{
    if (flag_size(flag, text, field, err))
        return err->code;
    return *(uint64_t *)field ? 0 : fail(err, -EINVAL, "it must be more than zero");
}

static FLAG_PARSER(set_log_format)
{
    struct host_options *host = field;

    host->log_format.given = true;
    return flag_choice(flag, text, &host->log_format.value, err);
}

#define HOST(member) offsetof(struct host_options, member)

const struct flag host_flags[] = {
    {"name", "NAME", flag_text, HOST(name), "what other commands call this VM (default vm-PID)", 0},
    {"api-sock", "PATH", flag_text, HOST(socket_path), "the control socket, instead of a name", 0},
    {"no-api", NULL, flag_set, HOST(no_api), "have no control socket", 0},
    {"detach", NULL, flag_set, HOST(detach), "run in the background, and print the name", 'd'},
    {"disk", "FILE[,ro][,cow][,overlay=FILE]", add_disk, 0,
     "an image; also format=raw|qcow2, id=ID, no-io-uring, ignore-flush, bandwidth=SIZE, iops=N",
     0},
    {"disk-dir", "DIR", flag_text, HOST(config.disk_folder),
     "for disks that come with the VM, cow layers and checkpoints", 0},
    {"net", "user|tap=NAME[,mac=MAC][,id=ID]", add_net, 0,
     "an interface; also rx-bandwidth=SIZE, tx-bandwidth=SIZE, and for user host-loopback", 0},
    {"publish", "[ADDRESS:]HOST_PORT:GUEST_PORT[/udp]", add_port, HOST(user_net),
     "forward a port of the host's, on loopback by default; implies --net user", 'p'},
    {"vsock", "PATH", flag_text, HOST(config.vsock_path), "a Unix socket for vsock connections", 0},
    {"console", "FILE", flag_text, HOST(console_path),
     "append the serial port's output here, with no input", 0},
    {"user", "USER", flag_text, HOST(user), "become this user once KVM is open", 0},
    {"no-sandbox", NULL, flag_set, HOST(no_sandbox), "do without seccomp and Landlock", 0},
    {"verbose", NULL, flag_set, HOST(verbose), "log everything that happens to the VM", 0},
    {"log-format", "text|json", set_log_format, 0, "log events, with the time and the name", 0},
    {"on-reboot", "exit|restart", flag_choice, HOST(on_reboot),
     "whether a guest's reboot ends the VM (default) or boots it again", 0},
    {"on-term", "kill|shutdown", flag_choice, HOST(on_term),
     "whether SIGTERM pulls the plug (default) or lets the guest shut down", 0},
    {"term-timeout", "DURATION", flag_period, HOST(term_timeout_ms),
     "how long that shutdown may take (default 30s)", 0},
    {0},
};

const struct flag resource_flags[] = {
    {"memory-backend", "anon|memfd|hugetlb", set_backend, HOST(config.backend),
     "what holds guest memory", 0},
    {"memory-limit", "SIZE", set_limit, HOST(config.memory_limit_bytes),
     "run in a memory cgroup with this limit", 0},
    {"aging", "DURATION", flag_period, HOST(config.aging_period_ms),
     "measure the working set with this period", 0},
    {"kernel-aging", NULL, flag_set, HOST(config.kernel_aging),
     "age and reclaim through the kernel's MGLRU", 0},
    {"reclaim", "auto|off", set_reclaim, HOST(config.flags),
     "evict as memory runs short, and when the guest is idle", 0},
    {"reclaim-after", "DURATION", flag_period, HOST(config.reclaim_after_ms),
     "evict pages that stay idle this long", 0},
    {"cold-store", "DIR", flag_text, HOST(config.cold_store), "the folder for evicted pages", 0},
    {"cold-store-limit", "SIZE", set_limit, HOST(config.cold_store_limit_bytes),
     "stop evicting when the store is this large", 0},
    {"cpu-mode", "shared|dedicated", flag_choice, HOST(config.cpu_mode),
     "whether vCPUs have host CPUs to themselves", 0},
    {"pin", "CPUS", flag_cpus, HOST(pins), "host CPUs for the vCPUs in turn, such as 0,2-5", 0},
    {"halt-poll", "NS", set_halt_poll, HOST(config.halt_poll_ns),
     "nanoseconds a halted vCPU polls; 0 for none", 0},
    {0},
};

/* Disks are meant to last, and the library's own default is a folder that the system clears up. */
static void choose_disk_folder(struct host_options *host)
{
    static char folder[PATH_MAX];

    if (!host->config.disk_folder && !host->user && data_folder("/disks", folder))
        host->config.disk_folder = folder;
}

void host_options_finish(const struct command *command, struct host_options *host)
{
    struct vmm_error err;

    if ((host->name != NULL) + (host->socket_path != NULL) + host->no_api > 1)
        usage_error(command, "give only one of --name, --api-sock and --no-api");
    if (host->name && sockets_check_name(host->name, &err))
        usage_error(command, "--name: %s", err.message);

    if (host->detach && host->no_api)
        usage_error(command, "a detached VM needs its control socket; leave out --no-api");

    choose_disk_folder(host);
    boot_check(command, &host->guest);
    if (command != &run_command && !host->replaced &&
        (host->on_reboot == REBOOT_RESTART ? !host->guest.own_kernel && !host->guest.boot.builtin
                                           : boot_is_given(&host->guest)))
        usage_error(command, "a saved or incoming VM brings no kernel, so here --on-reboot restart "
                             "and --kernel go together");
    if (host->has_home && host->on_term == TERM_SHUTDOWN)
        usage_error(command,
                    "SIGTERM hands over or parks a VM that has a home; leave out --on-term");
    if (host->term_timeout_ms && host->on_term != TERM_SHUTDOWN && !host->has_home)
        usage_error(command, "--term-timeout goes with --on-term shutdown");
    if (!host->term_timeout_ms && host->has_home)
        host->term_timeout_ms = HOME_TERM_TIMEOUT_MS;
    if (!host->term_timeout_ms && host->on_term == TERM_SHUTDOWN)
        host->term_timeout_ms = DEFAULT_TERM_TIMEOUT_MS;
    host->config.size = sizeof(host->config);
    host->config.disks = host->disks;
    host->nets[0].size = sizeof(host->nets[0]);
    host->config.nets = host->nets + !host->user_net.wanted;
    host->config.net_count += host->user_net.wanted;
    host->guest.has_user_net = host->user_net.wanted;
    host->config.pin_cpus = host->pins.cpus;
    host->config.pin_count = host->pins.count;
    host->config.sandbox = !host->no_sandbox;
    /* Its clients name every file later, and put it into a jail themselves. */
    host->confines_files = !host->no_sandbox && command != &firecracker_command;
}
