/* Fills an empty machine from a snapshot, by one of the three loads or an outside handler. */
#include <stdlib.h>

#include "vmm/base/parallel.h"
#include "vmm/snapshot/handler.h"
#include "vmm/snapshot/history.h"
#include "vmm/snapshot/image_disk.h"
#include "vmm/snapshot/prefetch.h"

struct restore {
    struct snapshot_history *history;
    struct machine *machine;
    const struct vmm_restore *options;
    struct image *image;
    struct lazy_source *lazy;
    struct disk_set disks;
    const struct layer *mapped; /* whose pages are in memory without being copied */
};

static int copy_extent(struct machine *machine, const struct extent *extent, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(machine);
    uint8_t *host = memory->layout.base + extent->first * memory->layout.page_bytes;
    int ret;

    /* Discarding from a mapped file takes a VMA, which a small range is not worth. */
    if (extent->zero && extent->count == memory->layout.huge_pages) {
        ret = pager_discard(memory->pager, extent->first, extent->count);
        return ret ? error_code(err, ret, "cannot clear guest memory") : 0;
    }
    ret = keeper_make_room(machine_keeper(machine), extent->count * memory->layout.page_bytes, true,
                           err);
    if (ret)
        return ret;
    ret = pager_hold(memory->pager, extent->first, extent->count);
    if (ret)
        return error_code(err, ret, "cannot fill guest memory");
    if (extent->zero)
        memset(host, 0, extent->count * memory->layout.page_bytes);
    else
        ret = layer_read(extent->layer, extent->first, extent->count, host, err);
    pager_release(memory->pager, extent->first, extent->count);
    return ret;
}

static int copy_chunk(void *opaque, uint64_t first, uint64_t count, unsigned thread,
                      struct vmm_error *err)
{
    struct restore *restore = opaque;
    struct extent extent;
    int ret = 0;

    (void)thread;
    if (machine_state(restore->machine) == VMM_STATE_EXITED)
        return error_set(err, ECANCELED, "the VM was stopped before it started");
    for (uint64_t end = first + count; first < end && !ret; first += extent.count) {
        ret = image_extent(restore->image, first, end, &extent, err);
        if (!ret && (restore->mapped ? extent.layer != restore->mapped : !extent.zero))
            ret = copy_extent(restore->machine, &extent, err);
    }
    return ret;
}

static int copy_memory(struct restore *restore, struct vmm_error *err)
{
    const struct pager_layout *layout = &machine_memory(restore->machine)->layout;
    struct parallel_work work = {
        .spawner = machine_spawner(restore->machine),
        .threads = machine_config(restore->machine)->memory_limit_bytes ? 1 : parallel_threads(),
        .pages = layout->pages,
        .chunk_pages = layout->huge_pages,
        .run = copy_chunk,
        .opaque = restore,
    };

    return parallel_run(&work, err);
}

struct image_checker {
    struct page_checker checker;
    struct image *image;
};

static int check_pages(struct page_checker *checker, uint64_t first, uint64_t count,
                       const uint8_t *data, struct vmm_error *err)
{
    struct image *image = CONTAINER_OF(checker, struct image_checker, checker)->image;
    size_t page_bytes = image->layers[0]->metadata.page_bytes;
    struct extent extent;
    int ret = 0;

    for (uint64_t done = 0; !ret && done < count; done += extent.count) {
        ret = image_extent(image, first + done, first + count, &extent, err);
        if (!ret &&
            !(extent.zero && is_all_zero(data + done * page_bytes, extent.count * page_bytes)))
            ret = layer_check(image->layers[0], extent.first, extent.count,
                              data + done * page_bytes, err);
    }
    return ret;
}

static void release_checker(struct page_checker *checker)
{
    struct image_checker *own = CONTAINER_OF(checker, struct image_checker, checker);

    image_put(own->image);
    free(own);
}

/* Diffs are copied over the full snapshot, since mapping scattered pages would exhaust VMAs. */
static int map_memory(struct restore *restore, struct vmm_error *err)
{
    const struct layer *root = image_root(restore->image);
    struct image_checker *own = NULL;

    if (restore->options->check_mapped) {
        if (restore->image->depth > 1)
            return error_set(err, ENOTSUP, "the pages of a mapped diff cannot be checked");
        own = malloc(sizeof(*own));
        if (!own)
            return error_no_memory(err);
        *own = (struct image_checker){{.check = check_pages, .release = release_checker},
                                      image_get(restore->image)};
    }

    int ret = pager_map_file(machine_memory(restore->machine)->pager, root->memory_fd,
                             root->memory_offset, own ? &own->checker : NULL, err);

    restore->mapped = root;
    return ret || restore->image->depth == 1 ? ret : copy_memory(restore, err);
}

static int attach_memory(struct restore *restore, struct vmm_error *err)
{
    const struct vmm_restore *options = restore->options;
    struct guest_memory *memory = machine_memory(restore->machine);

    if (options->uffd_socket)
        return handler_connect(restore->machine, options->uffd_socket, &restore->history->handler,
                               err);
    if (options->load == VMM_LOAD_MAP)
        return map_memory(restore, err);
    if (options->load == VMM_LOAD_EAGER)
        return copy_memory(restore, err);
    return lazy_attach(memory, restore->image,
                       options->no_prefetch ? 0 : prefetch_limit_pages(&memory->layout),
                       &restore->lazy, err);
}

static int attach_disks(struct restore *restore, struct vmm_error *err)
{
    const struct layer *layer = restore->image->layers[0];
    const struct disk_set *disks = &restore->disks;
    int ret = machine_list_disks(restore->machine, DISKS_ARRIVING, &restore->disks, err);

    if (!ret && disks->end != layer->metadata.all_pages)
        ret =
            error_set(err, EBADMSG, "%s: damaged: its parts disagree about its disks", layer->path);
    for (const struct placed_disk *each = disks->list; !ret && each < disks->list + disks->count;
         each++) {
        ret = disk_fill_from(each->disk, image_disk(restore->image, each), err);
        disk_mark(each->disk, NULL, &(struct disk_mark){layer->metadata.id, each->first}, NULL);
    }
    return ret;
}

static int load(struct restore *restore, struct vmm_error *err)
{
    const struct layer *layer = restore->image->layers[0];
    struct state *shape = NULL, *state = NULL;
    int ret = layer_parse(layer, &layer->metadata.shape, &shape, err);

    if (!ret)
        ret = layer_parse(layer, &layer->metadata.state, &state, err);
    if (!ret)
        ret = machine_assemble(restore->machine, shape, err);
    if (!ret)
        ret = state_check_all_read(shape, err);
    if (!ret)
        ret = attach_disks(restore, err);
    if (!ret)
        ret = attach_memory(restore, err);
    if (!ret)
        ret = machine_load(restore->machine, state, WAKE_RESTORED, err);
    state_free(shape);
    state_free(state);
    return ret;
}

static int start(struct restore *restore, struct vmm_error *err)
{
    struct snapshot_history *history = restore->history;
    const struct snapshot_metadata *metadata = &restore->image->layers[0]->metadata;
    int ret;

    history->origin = history->latest = metadata->id;
    if (metadata->separate_memory)
        history->flat = image_get(restore->image);
    ret = machine_start(restore->machine, restore->options->paused, err);
    for (unsigned i = 0; !ret && i < restore->disks.count; i++)
        ret = disk_start_filling(restore->disks.list[i].disk, err);
    if (!ret && restore->lazy && !restore->options->no_prefetch)
        history->prefetcher = prefetcher_start(restore->machine, restore->lazy);
    /* If this fails, the snapshot merely stays in use. */
    if (!ret && restore->lazy && !history->prefetcher)
        pager_finish(machine_memory(restore->machine)->pager, &restore->lazy->source, NULL);
    return ret;
}

static int check_options(struct machine *machine, const struct vmm_restore *options,
                         struct vmm_error *err)
{
    static const unsigned needs[] = {
        [VMM_LOAD_LAZY] = CAN_FETCH, [VMM_LOAD_MAP] = CAN_MAP, [VMM_LOAD_EAGER] = 0};

    if (!options->path)
        return error_set(err, EINVAL, "give the path of a snapshot");
    if ((unsigned)options->load > VMM_LOAD_EAGER)
        return error_set(err, EINVAL, "there is no such way to load a snapshot");
    if (!!options->memory_path + !!options->uffd_socket + !!options->page_source > 1)
        return error_set(err, EINVAL,
                         "give only one of a memory file, a handler's socket and a page source");
    if (options->uffd_socket && options->load != VMM_LOAD_LAZY)
        return error_set(err, EINVAL, "an outside page-fault handler can only load lazily");
    if (options->page_source && options->load == VMM_LOAD_MAP)
        return error_set(err, EINVAL, "a page source cannot be mapped; load it lazily or eagerly");
    if (options->load == VMM_LOAD_MAP && options->check_mapped)
        return machine_require(machine, CAN_MAP | CAN_WATCH, err);
    return machine_require(machine, options->uffd_socket ? CAN_DELEGATE : needs[options->load],
                           err);
}

int snapshot_restore(struct snapshot_history *history, const struct vmm_restore *options,
                     struct vmm_error *err)
{
    struct restore restore = {.history = history, .machine = history->machine, .options = options};
    struct vmm_error error;
    int ret = check_options(restore.machine, options, err);

    if (!ret)
        ret = machine_reserve(restore.machine, false, err);
    if (ret)
        return ret;
    log_info(machine_log(restore.machine), "restoring %s", options->path);
    if (image_open(options->path, &restore.image, &error) ||
        image_set_memory(restore.image, options, &error) || load(&restore, &error) ||
        start(&restore, &error)) {
        machine_fail(restore.machine, &error);
        /* If the pager failed first, it has the cause and this is only the symptom. */
        machine_wait(restore.machine, 0, NULL, &error);
        ret = error_copy(err, &error);
    }
    disk_set_release(&restore.disks);
    lazy_put(restore.lazy);
    image_put(restore.image);
    return ret;
}
