/* The snapshot job: chooses the pages to look at, and gives the writer them as of one instant. */
#include <stdlib.h>
#include <sys/stat.h>

#include "vmm/base/bitmap.h"
#include "vmm/snapshot/history.h"
#include "vmm/snapshot/image_disk.h"
#include "vmm/snapshot/instant.h"
#include "vmm/snapshot/writer.h"

struct save {
    struct instant instant;
    struct snapshot_history *history;
    struct machine *machine;
    char *path, *base_path, *memory_path;
    bool memory_diff, disks;

    struct image *base;
    struct writer writer;
    uint64_t *taken;  /* moved out of history->changed, and owed to it after a failure */
    bool was_logging; /* history->changed reaches back to history->latest */
};

static int save_pages(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    return writer_save(&CONTAINER_OF(sink, struct save, instant.sink)->writer, first, count, data,
                       err);
}

static int save_chunk(struct instant *instant, uint64_t first, unsigned lane, struct vmm_error *err)
{
    struct save *save = CONTAINER_OF(instant, struct save, instant);
    const struct keeper *keeper = machine_keeper(save->machine);
    int ret = instant_copy_chunk(instant, first, lane, err);

    if (!ret && keeper && keeper->limit_bytes)
        ret = writer_write_through(&save->writer, first, instant->chunk_pages, err);
    else if (!instant->guest_waits)
        writer_write_behind(&save->writer, first, instant->chunk_pages);
    return ret;
}

static bool base_is(const struct save *save, const struct snapshot_id *id)
{
    return save->base && id_equal(&save->base->layers[0]->metadata.id, id);
}

/* A disk remembers what has changed since its last snapshot, which costs the guest nothing. */
static void choose_blocks(struct save *save)
{
    const struct disk_set *disks = &save->instant.disks;
    bool diff = save->base && !save->memory_path;

    for (const struct placed_disk *each = disks->list; each < disks->list + disks->count; each++)
        disk_mark(each->disk,
                  diff ? &(struct disk_mark){save->base->layers[0]->metadata.id, each->first}
                       : NULL,
                  &(struct disk_mark){save->writer.metadata.id, each->first},
                  save->instant.owed + each->first / 64);
}

/*
 * While frozen. The writer compares checksums, so any base will do and `wanted` only saves work:
 * it leaves out what the dirty log, or else the pager, knows to be as it was in the base.
 */
static int choose_pages(struct instant *instant, struct vmm_error *err)
{
    struct save *save = CONTAINER_OF(instant, struct save, instant);
    struct snapshot_history *history = save->history;
    struct guest_memory *memory = machine_memory(save->machine);
    uint64_t pages = memory->layout.pages;
    bool follows = base_is(save, &history->latest);

    choose_blocks(save);
    if (history->changed.pages) {
        int ret = dirty_sync(&memory->dirty, err);

        if (ret)
            return ret;
        save->taken = bitmap_new(pages);
        if (!save->taken)
            return error_no_memory(err);
        bitmap_or(save->taken, history->changed.pages, pages);
        bitmap_clear(history->changed.pages, 0, pages);
    }
    if (!follows && !base_is(save, &history->origin))
        return 0;
    instant->wanted = bitmap_new(pages);
    if (!instant->wanted)
        return error_no_memory(err);
    if (follows && save->was_logging) {
        bitmap_or(instant->wanted, save->taken, pages);
        return 0;
    }
    pager_absent_bitmap(memory->pager, instant->wanted);
    for (uint64_t i = 0; i < bitmap_words(pages); i++)
        instant->wanted[i] = ~instant->wanted[i];
    bitmap_clear(instant->wanted, pages, bitmap_words(pages) * 64 - pages);
    return 0;
}

struct disk_search {
    struct stat target;
    bool found;
};

static void compare_disk(void *opaque, const struct vmm_device_info *device)
{
    struct disk_search *search = opaque;
    struct stat disk;
    const char *paths[] = {device->path, device->overlay};

    for (size_t i = 0; device->kind == VMM_DEVICE_DISK && i < ARRAY_SIZE(paths); i++)
        search->found |= paths[i] && !stat(paths[i], &disk) &&
                         disk.st_dev == search->target.st_dev &&
                         disk.st_ino == search->target.st_ino;
}

/* The guest would go on writing to a file with no name, and lose all of it when it ends. */
static int check_not_a_disk(struct save *save, const char *path, struct vmm_error *err)
{
    struct disk_search search = {0};
    int ret = 0;

    if (path && stat(path, &search.target) == 0)
        ret = machine_list_devices(save->machine, compare_disk, &search, err);
    if (!ret && search.found)
        return error_set(err, EINVAL, "%s is one of the VM's disks; choose another path", path);
    return ret;
}

static int prepare(struct save *save, struct vmm_error *err)
{
    struct snapshot_history *history = save->history;
    struct guest_memory *memory = machine_memory(save->machine);
    struct writer_config config = {
        .path = save->path,
        .memory_path = save->memory_path,
        .page_bytes = (uint32_t)memory->layout.page_bytes,
        .pages = memory->layout.pages,
    };
    int ret = save->base_path ? image_open(save->base_path, &save->base, err) : 0;

    if (save->memory_diff && history->flat)
        save->base = image_get(history->flat);
    config.base = save->base;
    save->was_logging = history->changed.pages != NULL;
    if (!ret)
        ret = check_not_a_disk(save, save->path, err);
    if (!ret)
        ret = check_not_a_disk(save, save->memory_path, err);
    if (!ret)
        ret = machine_list_disks(save->machine, save->disks ? DISKS_ALL : DISKS_PRIVATE,
                                 &save->instant.disks, err);
    config.all_pages = save->instant.disks.end;
    if (!ret)
        ret = writer_open(&save->writer, &config, err);
    if (!ret)
        ret = instant_prepare(&save->instant, err);
    /* One link of a chain suggests another. */
    if (!ret && !save->was_logging && base_is(save, &history->latest))
        ret = dirty_open(&memory->dirty, &history->changed, err);
    return ret;
}

/* Only a snapshot that is in its place becomes what the next one is relative to. */
static void update_history(struct save *save, bool saved, struct image *flat)
{
    struct snapshot_history *history = save->history;
    struct guest_memory *memory = machine_memory(save->machine);

    if (saved ? !base_is(save, &history->latest) : !save->was_logging)
        dirty_close(&memory->dirty, &history->changed);
    else if (!saved && save->taken)
        bitmap_or(history->changed.pages, save->taken, memory->layout.pages);
    if (saved) {
        history->latest = save->writer.metadata.id;
        image_put(history->flat);
        history->flat = flat ? image_get(flat) : NULL;
    }
}

static int run(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct save *save = context;
    struct image *flat = NULL;
    int ret = prepare(save, err);

    if (!ret && !(ret = instant_take(&save->instant, job, err)))
        ret = instant_copy(&save->instant, err);
    ret = instant_end(&save->instant, ret, err);
    if (!ret) {
        job_set_phase(job, "syncing");
        ret = writer_finish(&save->writer, save->instant.shape, save->instant.state,
                            heat_working_set(&machine_memory(save->machine)->heat), err);
    }
    /* With all of memory written, the guest's exit is no reason to throw the snapshot away. */
    if (!ret && save->instant.stop == ECANCELED)
        ret = instant_check(&save->instant, err);
    if (!ret)
        ret = writer_publish(&save->writer, err);
    if (!ret && save->memory_path)
        ret = image_open(save->writer.file.path, &flat, err);
    update_history(save, !ret, flat);
    image_put(flat);
    return ret;
}

static void get_status(void *context, struct vmm_job_status *status)
{
    instant_status(context, status);
    status->bytes = ((struct save *)context)->writer.stored_pages * host_page_bytes();
}

static void destroy(void *context)
{
    struct save *save = context;

    instant_free(&save->instant);
    writer_close(&save->writer);
    image_put(save->base);
    free(save->taken);
    free(save->path);
    free(save->base_path);
    free(save->memory_path);
    free(save);
}

static const struct job_ops save_ops = {"snapshot",    run,        instant_cancel,
                                        instant_abort, get_status, destroy};

static int check_options(const struct vmm_snapshot *options, struct vmm_error *err)
{
    if (!options->path || !options->path[0])
        return error_set(err, EINVAL, "give the snapshot a path");
    if (options->flags & ~(uint64_t)VMM_WITH_DISKS)
        return error_set(err, EINVAL, "the snapshot has flags that this version does not know");
    if (options->base && options->memory_path)
        return error_set(err, EINVAL,
                         "a diff against a base cannot keep its memory in a separate file; ask for "
                         "a memory diff instead");
    if (options->memory_diff && !options->memory_path)
        return error_set(err, EINVAL, "a memory diff needs a memory file");
    return 0;
}

static bool copy_text(char **copy, const char *text)
{
    *copy = text ? strdup(text) : NULL;
    return *copy || !text;
}

int snapshot_start(struct snapshot_history *history, const struct vmm_snapshot *options,
                   struct vmm_job **job, struct vmm_error *err)
{
    struct save *save;
    int ret = check_options(options, err);

    if (!ret)
        ret = machine_require_live(history->machine, err);
    if (ret)
        return ret;
    save = calloc(1, sizeof(*save));
    if (!save)
        return error_no_memory(err);
    save->history = history;
    save->machine = history->machine;
    save->instant = (struct instant){
        save->machine,
        "snapshot",
        {save_pages},
        .pause = options->pause || machine_state(save->machine) != VMM_STATE_RUNNING,
        .slow_sink = true,
        .choose = choose_pages,
        .copy = save_chunk};
    save->memory_diff = options->memory_diff;
    save->disks = options->flags & VMM_WITH_DISKS;
    if (copy_text(&save->path, options->path) && copy_text(&save->base_path, options->base) &&
        copy_text(&save->memory_path, options->memory_path))
        ret = job_start(save->machine, &save_ops, save, job, err);
    else
        ret = error_no_memory(err);
    if (ret)
        destroy(save);
    return ret;
}
