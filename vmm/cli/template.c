#include "vmm/cli/template.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define SUFFIX        ".template"
#define ERA_BYTES     8
#define MAX_TEMPLATES 8 /* of one image */

/* Other disks and taps are the user's, and may be anything the next time. */
static bool can_have_one(const struct image_options *image, const struct host_options *host)
{
    return !image->no_template && host->config.disk_count == IMAGE_DISKS &&
           host->config.net_count == host->user_net.wanted && !host->nets[0].mac &&
           !host->nets[0].id && !host->user && !host->guest.boot.paused &&
           host->config.backend <= VMM_BACKEND_ANON && !host->config.kernel_aging;
}

/* What outdates every template: another monitor, or a host that may have changed. */
static void describe_era(char text[KEY_BYTES])
{
    struct cache_key key = {0};
    char boot_id[40] = "";
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);

    if (fd >= 0 && read(fd, boot_id, sizeof(boot_id)) > 0)
        key_add(&key, boot_id, sizeof(boot_id));
    if (fd >= 0)
        close(fd);
    key_add_file(&key, "/proc/self/exe");
    key_text(&key, text);
    text[ERA_BYTES] = '\0';
}

static void describe_shape(const struct image_options *image, const struct host_options *host,
                           char text[KEY_BYTES])
{
    const struct vmm_boot *boot = &host->guest.boot;
    const uint64_t facts[] = {
        boot->cpus,      boot->smt, boot->memory_bytes,    !!boot->balloon,
        boot->vsock_cid, boot->rng, host->config.cpu_mode, image->space_bytes};
    struct cache_key key = {0};

    key_add(&key, facts, sizeof(facts));
    key_add_text(&key, boot->cmdline);
    key_add_file(&key, boot->kernel);
    key_add_file(&key, boot->initrd);
    for (size_t i = 0; i < boot->cpu_baseline_count; i++) {
        key_add_text(&key, boot->cpu_baselines[i]);
        key_add_file(&key, boot->cpu_baselines[i]);
    }
    key_text(&key, text);
}

static void remove_others(const char *folder, const char *era)
{
    DIR *list = opendir(folder);
    unsigned kept = 0;

    for (const struct dirent *entry; list && (entry = readdir(list));)
        if (strstr(entry->d_name, SUFFIX) &&
            (strncmp(entry->d_name, era, ERA_BYTES) != 0 || ++kept >= MAX_TEMPLATES))
            unlinkat(dirfd(list), entry->d_name, 0);
    if (list)
        closedir(list);
}

int await_agent(struct vmm *vm, struct vmm_error *err)
{
    static const char *const argv[] = {VMM_GUEST_SHELL, "-c", "sync", NULL};
    struct vmm_command command = {
        .size = sizeof(command), .argv = argv, .stdin_fd = -1, .stdout_fd = -1, .stderr_fd = -1};

    if (!vmm_exec(vm, &command, NULL, err))
        return 0;
    return fail(err, err->code, "the image's VM has not come up: %s%s", err->message,
                err->code == -ENOTSUP ? "" : "; --no-template --verbose shows its console");
}

static int save(struct vmm *vm, const char *path, struct vmm_error *err)
{
    struct vmm_job *job = NULL;
    int result = vmm_pause(vm, err);

    if (!result)
        result = vmm_snapshot(
            vm, &(struct vmm_snapshot){.size = sizeof(struct vmm_snapshot), .path = path}, &job,
            err);
    if (!result)
        result = vmm_job_wait(job, -1, err);
    vmm_job_free(job);
    if (!result && cache_seal(path))
        result = fail_errno(err, "cannot write %s", path);
    if (result == -ENOSPC)
        fail(err, result, "%s; use 'vmm image rm', or set XDG_CACHE_HOME", err->message);
    return result;
}

/* Its root is not cow, so that the snapshot does not hold it. Its network leads nowhere. */
static int make(const char *path, const struct host_options *host, struct vmm_error *err)
{
    struct vmm_disk disks[IMAGE_DISKS] = {host->disks[0], host->disks[1]};
    struct vmm_net net = {.size = sizeof(net)};
    struct vmm_config config = {.size = sizeof(config),
                                .disks = disks,
                                .disk_count = IMAGE_DISKS,
                                .nets = &net,
                                .net_count = host->user_net.wanted,
                                .sandbox = host->config.sandbox,
                                .cpu_mode = host->config.cpu_mode,
                                .disk_folder = host->config.disk_folder};
    struct vmm *vm = NULL;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno(err, "cannot make a socket pair");
    disks[0].cow = false;
    net.stream_fd = ends[0];

    bool failed = vmm_create(&config, &vm, err) || vmm_boot(vm, &host->guest.boot, err) ||
                  await_agent(vm, err) || save(vm, path, err);

    vmm_destroy(vm);
    close(ends[0]);
    close(ends[1]);
    return failed ? err->code : 0;
}

int template_prepare(struct template *template, const struct image_options *image,
                     struct host_options *host, struct vmm_error *err)
{
    char era[KEY_BYTES], shape[KEY_BYTES];

    if (!can_have_one(image, host))
        return 0;
    describe_era(era);
    describe_shape(image, host, shape);
    if (snprintf(template->path, PATH_MAX, "%s/%s-%s" SUFFIX, image->folder, era, shape) >=
        PATH_MAX)
        return fail(err, -ENAMETOOLONG, "the path of the image cache is too long");
    if (cache_is_sound(template->path) && !vmm_inspect(template->path, NULL, NULL, NULL, NULL))
        return 0;
    remove_others(image->folder, era);
    return make(template->path, host, err);
}

int template_restore(const struct template *template, struct vmm *vm, struct vmm_error *err)
{
    struct vmm_restore options = {.size = sizeof(options),
                                  .path = template->path,
                                  .load = VMM_LOAD_MAP,
                                  .no_prefetch = true,
                                  .check_mapped = true};
    int result = vmm_restore(vm, &options, err);

    /* The checks need userfaultfd, which an ordinary user may lack. */
    if (result && vmm_get_state(vm) == VMM_STATE_EMPTY) {
        options.check_mapped = false;
        result = vmm_verify(template->path, NULL, err) ? err->code : vmm_restore(vm, &options, err);
    }
    return result ? fail(err, result, "%s; 'vmm image rm' has it made again", err->message) : 0;
}
