/* Stacks a disk's volumes as its spec asks, and looks after the files that the monitor makes. */
#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "devices/block/internal.h"
#include "devices/block/qcow2.h"
#include "vmm/base/host.h"

#define DEFAULT_FOLDER "/var/tmp"

static int make_folder(const char **folder, struct vmm_error *err)
{
    *folder = *folder ? *folder : DEFAULT_FOLDER;
    return host_make_folders(*folder) ? error_errno(err, "cannot make %s (see --disk-dir)", *folder)
                                      : 0;
}

int disk_open_temporary(const char *folder, struct vmm_error *err)
{
    int fd = make_folder(&folder, err);

    if (!fd && (fd = host_open_temporary(folder)) < 0)
        return error_errno(err, "cannot make a file in %s (see --disk-dir)", folder);
    return fd;
}

static int open_image(const char *path, enum vmm_disk_format format, bool read_only,
                      struct volume **volume, struct vmm_error *err)
{
    int ret = volume_open(path, format, read_only, volume, err);

    return ret || format != VMM_DISK_QCOW2 ? ret : qcow2_check_base(*volume, err);
}

static void stack(struct disk *disk, struct volume *top)
{
    if (top) {
        top->below = disk->volume;
        disk->volume = top;
    }
}

static int add_scratch(struct disk *disk, uint64_t size_bytes, struct vmm_error *err)
{
    int fd = disk_open_temporary(disk->env->disk_folder, err);
    struct volume *top = NULL;
    int ret = fd < 0 ? fd : scratch_create(fd, size_bytes, &top, err);

    disk->temporary = true;
    stack(disk, top);
    return ret;
}

/* An empty image, which has no name until disk_settle(). */
static int add_new_file(struct disk *disk, const char *path, enum vmm_disk_format format,
                        uint64_t size_bytes, struct vmm_error *err)
{
    struct staged_file *file = calloc(1, sizeof(*file));
    struct volume *top = NULL;
    int ret = file ? staged_open(file, path, false, err) : error_no_memory(err);

    disk->unnamed = file;
    if (ret)
        return ret;
    file->is_new = true;
    if (format == VMM_DISK_QCOW2)
        ret = qcow2_format(file->fd, path, size_bytes, disk->volume, err);
    else if (ftruncate(file->fd, (off_t)size_bytes))
        ret = error_errno(err, "cannot write %s", path);
    if (!ret)
        ret = volume_adopt(fcntl(file->fd, F_DUPFD_CLOEXEC, 0), path, format, false, &top, err);
    stack(disk, top);
    return ret ? ret : disk_claim(disk, err);
}

static int add_overlay(struct disk *disk, const char *path, struct vmm_error *err)
{
    struct volume *top = NULL;
    int ret;

    if (access(path, F_OK) && errno == ENOENT) {
        ret = add_new_file(disk, path, VMM_DISK_QCOW2, disk->volume->size_bytes, err);
        return ret ? ret : disk_settle(disk, err);
    }
    ret = volume_open(path, VMM_DISK_QCOW2, false, &top, err);
    stack(disk, top);
    return ret ? ret : qcow2_check_base(top, err);
}

static int open_given(struct disk *disk, const struct device_spec *spec, const char *path,
                      struct vmm_error *err)
{
    bool layered = spec->cow || (!spec->read_only && *spec->overlay);
    int ret = open_image(path, spec->format, spec->read_only || layered, &disk->volume, err);

    disk->plain = !layered && spec->format == VMM_DISK_RAW;
    if (ret || !layered)
        return ret;
    return spec->cow ? add_scratch(disk, disk->volume->size_bytes, err)
                     : add_overlay(disk, spec->overlay, err);
}

static int choose_name(struct disk *disk, struct device_spec *spec, struct vmm_error *err)
{
    const char *folder = disk->env->disk_folder;
    char stem[32], absolute[PATH_MAX];
    uint64_t nonce = 0;
    size_t length = 0;
    int ret = make_folder(&folder, err);

    if (ret || !realpath(folder, absolute))
        return ret ? ret : error_errno(err, "cannot find %s", folder);
    for (const char *c = spec->id; *c && length < sizeof(stem) - 1; c++)
        stem[length++] = isalnum((unsigned char)*c) ? *c : '_';
    stem[length] = '\0';
    random_bytes(&nonce, sizeof(nonce));
    if (snprintf(spec->path, sizeof(spec->path), "%s/%s-%016" PRIx64 ".raw", absolute, stem,
                 nonce) >= (int)sizeof(spec->path))
        return error_set(err, ENAMETOOLONG, "the path of --disk-dir is too long");
    spec->format = VMM_DISK_RAW;
    disk->made = true;
    return 0;
}

/* What is named here is a base, or the place for a new file. Nothing that exists is written to. */
static int open_arriving(struct disk *disk, struct device_spec *spec, struct vmm_error *err)
{
    bool temporary = spec->read_only || spec->cow;
    const char *file = *spec->overlay ? spec->overlay : spec->path;
    int ret = 0;

    if (*spec->path && (temporary || *spec->overlay))
        ret = open_image(spec->path, spec->format, true, &disk->volume, err);
    else if (!*spec->path && !temporary)
        ret = choose_name(disk, spec, err);
    if (ret || temporary)
        return ret ? ret : add_scratch(disk, spec->capacity_bytes, err);
    if (!access(file, F_OK))
        return error_set(err, EEXIST,
                         "disk '%s' comes with the VM, and would replace %s; leave it out, name a "
                         "new file, or make it a base with ',cow'",
                         spec->id, file);
    return add_new_file(disk, file, *spec->overlay ? VMM_DISK_QCOW2 : spec->format,
                        spec->capacity_bytes, err);
}

int disk_open(struct device_spec *spec, const char *path, const struct device_env *env,
              struct disk **out, struct vmm_error *err)
{
    struct disk *disk = *out = calloc(1, sizeof(*disk));
    int ret;

    if (!disk)
        return error_no_memory(err);
    disk->env = env;
    disk->ignore_flush = spec->ignore_flush;
    memcpy(disk->id, spec->id, sizeof(disk->id));
    pthread_mutex_init(&disk->lock, NULL);
    pthread_mutex_init(&disk->watch_lock, NULL);
    ret = spec->arriving ? open_arriving(disk, spec, err) : open_given(disk, spec, path, err);
    if (ret)
        return ret;
    disk->size_bytes = disk->volume->size_bytes;
    disk->blocks = div_round_up(disk->size_bytes, host_page_bytes());
    ret = io_create(spec->no_io_uring, env->spawner, &disk->direct, err);
    return ret || disk->plain ? ret : disk_start_thread(disk, err);
}

void disk_close(struct disk *disk)
{
    struct vmm_error error;

    if (!disk)
        return;
    io_destroy(disk->slow);
    io_destroy(disk->direct);
    thread_join(&disk->filler);
    if (disk->volume && disk->volume->dirty && !disk->unnamed && disk_flush(disk, true, &error))
        log_error(disk->env->log, "%s: %s; what the guest had not flushed is lost", disk->id,
                  error.message);
    volume_close(disk->volume);
    volume_close(disk->source);
    if (disk->unnamed)
        staged_close(disk->unnamed);
    if (disk->bounce)
        munmap(disk->bounce, 2 * DISK_MAX_BYTES);
    free(disk->unnamed);
    free(disk->absent);
    free(disk->changes.changed);
    free(disk);
}

uint64_t disk_size_bytes(const struct disk *disk)
{
    return disk->size_bytes;
}

int disk_claim(struct disk *disk, struct vmm_error *err)
{
    int ret = 0;

    pthread_mutex_lock(&disk->lock);
    for (struct volume *volume = disk->volume; !ret && volume; volume = volume->below)
        ret = volume_claim(volume, err);
    pthread_mutex_unlock(&disk->lock);
    return ret;
}

int disk_share(struct disk *disk, struct vmm_error *err)
{
    const struct volume *top = disk->volume;

    return top->read_only || disk_is_private(disk) || (!top->shared && !top->ops->flush)
               ? 0
               : disk_flush(disk, top->shared, err);
}

/* A base is only read, so it is no one's obstacle; nor is a file that has no name yet. */
void disk_release(struct disk *disk)
{
    pthread_mutex_lock(&disk->lock);
    if (!disk->unnamed)
        volume_release(disk->volume);
    pthread_mutex_unlock(&disk->lock);
}

bool disk_is_private(struct disk *disk)
{
    return disk->temporary || disk->unnamed;
}

const struct volume *disk_base(const struct disk *disk)
{
    const struct volume *bottom = disk->volume;

    while (bottom->below)
        bottom = bottom->below;
    return bottom->path && bottom->read_only ? bottom : NULL;
}

int disk_settle(struct disk *disk, struct vmm_error *err)
{
    struct staged_file *file = disk->unnamed;
    int ret;

    if (!file)
        return 0;
    if ((ret = disk_flush(disk, true, err)) || (ret = staged_prepare(file, true, err)) ||
        (ret = staged_publish(file, err)))
        return ret;
    if (disk->made)
        log_info(disk->env->log, "disk '%s' is in %s", disk->id, file->path);
    disk->unnamed = NULL;
    ret = staged_sync_folder(file, err);
    staged_close(file);
    free(file);
    return ret;
}

/* It goes on after the VM has ended, since the guest's writes are in a file with no name till then.
 */
static void fill(void *opaque)
{
    struct disk *disk = opaque;
    uint8_t *room = malloc(DISK_MAX_BYTES);
    struct vmm_error error;
    int ret;

    do
        ret =
            room ? blocks_fetch(disk, 0, disk->size_bytes, room, &error) : error_no_memory(&error);
    while (ret && disk_await_room(disk, &error));
    if (ret || disk_settle(disk, &error))
        log_error(disk->env->log, "disk '%s' will not outlast the VM: %s", disk->id, error.message);
    free(room);
}

int disk_fill_from(struct disk *disk, struct volume *volume, struct vmm_error *err)
{
    int ret;

    if (!volume)
        return error_no_memory(err);
    if (disk->temporary) {
        volume_close(disk->volume->below);
        disk->volume->below = volume;
        return 0;
    }
    ret = disk_attach(disk, volume, err);
    if (!ret)
        disk_invalidate(disk, 0, disk->blocks);
    return ret;
}

int disk_start_filling(struct disk *disk, struct vmm_error *err)
{
    return disk->temporary ? 0
                           : thread_start(&disk->filler, disk->env->spawner, THREAD_CONTROL,
                                          "vmm-fill", fill, disk, err);
}

void disk_abandon(struct disk *disk)
{
    if (disk->made && !disk->unnamed)
        unlink(disk->volume->path);
}
