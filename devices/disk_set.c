#include "devices/disk_set.h"

#include "devices/block/block.h"
#include "devices/set.h"

static bool is_chosen(struct virtio *device, enum disk_choice choice)
{
    if (device->spec->kind != VMM_DEVICE_DISK)
        return false;
    if (choice == DISKS_ARRIVING)
        return device->spec->arriving;
    return choice == DISKS_ALL || disk_is_private(block_disk(device));
}

static int place(struct disk_set *set, enum disk_choice choice, struct vmm_error *err)
{
    struct devices *devices = set->devices;
    int ret = 0;

    for (uint32_t i = 0; !ret && i < devices->specs->count; i++) {
        uint64_t size_bytes = devices->specs->list[i].capacity_bytes;
        struct placed_disk *placed = &set->list[set->count];

        if (!is_chosen(devices->virtio[i], choice))
            continue;
        *placed = (struct placed_disk){block_disk(devices->virtio[i]), i,
                                       align_up(set->end, DISK_SET_ALIGNMENT),
                                       div_round_up(size_bytes, host_page_bytes()), size_bytes};
        set->count++;
        set->pages += placed->blocks;
        set->end = placed->first + placed->blocks;
        ret = set->end > DISK_SET_MAX_BYTES / host_page_bytes()
                  ? error_set(err, EFBIG, "memory and the disks that go with it exceed 2 TiB")
                  : disk_start_thread(placed->disk, err);
    }
    return ret;
}

int disk_set_make(struct devices *devices, enum disk_choice choice, struct disk_set *set,
                  struct vmm_error *err)
{
    int ret;

    *set = (struct disk_set){devices, .end = devices->env->memory->layout.pages,
                             .pages = devices->env->memory->layout.pages};
    pthread_mutex_lock(&devices->disks_lock);
    ret = place(set, choice, err);
    devices->disk_sets += set->count != 0;
    pthread_mutex_unlock(&devices->disks_lock);
    return ret;
}

void disk_set_release(struct disk_set *set)
{
    if (set->count)
        set->devices->disk_sets--;
    set->count = 0;
}

const struct placed_disk *disk_set_find(const struct disk_set *set, uint64_t first, uint64_t *count)
{
    for (const struct placed_disk *each = set->list; each < set->list + set->count; each++) {
        if (first - each->first < each->blocks) {
            *count = min_u64(*count, each->first + each->blocks - first);
            return each;
        }
    }
    return NULL;
}
