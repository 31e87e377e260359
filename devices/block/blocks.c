/* What jobs do with a disk's blocks, and what that asks of the guest's requests. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "devices/block/internal.h"
#include "vmm/base/bitmap.h"

#define BLOCK        host_page_bytes()
#define BEHIND_BYTES (32 * MIB)

static bool any_set(const uint64_t *map, uint64_t offset, uint64_t length)
{
    uint64_t end = div_round_up(offset + length, BLOCK);

    return map && bitmap_find(map, offset / BLOCK, end, true) < end;
}

static bool is_owed(struct disk *disk, uint64_t offset, uint64_t length)
{
    for (const struct disk_watch *watch = disk->watches; watch; watch = watch->next)
        if (!watch->error.code && any_set(watch->owed, offset, length))
            return true;
    return false;
}

bool blocks_in_the_way(struct disk *disk, uint64_t offset, uint64_t length, bool write)
{
    return (disk->absent_blocks && any_set(disk->absent, offset, length)) ||
           (write && is_owed(disk, offset, length));
}

void blocks_note_write(struct disk *disk, uint64_t offset, uint64_t length)
{
    if (!disk->watches)
        return;
    pthread_mutex_lock(&disk->watch_lock);
    for (const struct disk_watch *watch = disk->watches; watch; watch = watch->next)
        if (watch->changed)
            bitmap_set(watch->changed, offset / BLOCK,
                       div_round_up(offset + length, BLOCK) - offset / BLOCK);
    pthread_mutex_unlock(&disk->watch_lock);
}

/* The last block may be short. */
static uint64_t bytes_of(const struct disk *disk, uint64_t first, uint64_t count)
{
    return min_u64(count * BLOCK, disk->size_bytes - first * BLOCK);
}

/* A new file is synced once it is whole, so that little should be left by then. */
static void write_behind(struct disk *disk, uint64_t bytes)
{
    uint64_t before = disk->unnamed ? atomic_fetch_add(&disk->arrived_bytes, bytes) : 0;

    if (disk->unnamed && before / BEHIND_BYTES != (before + bytes) / BEHIND_BYTES)
        sync_file_range(disk->volume->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
}

/* ---- Absent blocks ---- */

int disk_attach(struct disk *disk, struct volume *source, struct vmm_error *err)
{
    disk->source = source;
    disk->absent = bitmap_new(disk->blocks + 1);
    return source && disk->absent ? 0 : error_no_memory(err);
}

void disk_invalidate(struct disk *disk, uint64_t first, uint64_t count)
{
    pthread_mutex_lock(&disk->lock);
    disk->absent_blocks += count - bitmap_count(disk->absent, first, first + count);
    bitmap_set(disk->absent, first, count);
    pthread_mutex_unlock(&disk->lock);
}

static void note_present(struct disk *disk, uint64_t first, uint64_t end)
{
    uint64_t count = disk->absent_blocks ? bitmap_count(disk->absent, first, end) : 0;

    if (count)
        bitmap_clear(disk->absent, first, end - first);
    disk->absent_blocks -= count;
}

/* Blocks of zeros take no room. */
static int put_sparsely(struct disk *disk, uint64_t first, uint64_t count, const uint8_t *data,
                        struct vmm_error *err)
{
    int ret = 0;

    for (uint64_t i = 0, end; !ret && i < count; i = end) {
        bool zeros = !data || is_all_zero(data + i * BLOCK, BLOCK);

        for (end = data ? i + 1 : count; end < count; end++)
            if (is_all_zero(data + end * BLOCK, BLOCK) != zeros)
                break;
        ret =
            disk->volume->ops->write(disk->volume, zeros ? NULL : data + i * BLOCK,
                                     (first + i) * BLOCK, bytes_of(disk, first + i, end - i), err);
    }
    return ret;
}

int disk_install(struct disk *disk, uint64_t first, uint64_t count, const uint8_t *data,
                 struct vmm_error *err)
{
    int ret = 0;

    pthread_mutex_lock(&disk->lock);
    for (uint64_t at = first, run;
         !ret && disk->absent && (run = bitmap_next_run(disk->absent, &at, first + count));
         at += run) {
        ret = put_sparsely(disk, at, run, data ? data + (at - first) * BLOCK : NULL, err);
        if (!ret)
            note_present(disk, at, at + run);
    }
    pthread_mutex_unlock(&disk->lock);
    write_behind(disk, data ? count * BLOCK : 0);
    return ret;
}

/* Without the lock, since the source may wait for a link, whose mending waits for installs. */
int blocks_fetch(struct disk *disk, uint64_t offset, uint64_t length, uint8_t *room,
                 struct vmm_error *err)
{
    uint64_t end = div_round_up(offset + length, BLOCK);
    int ret = 0;

    for (uint64_t at = offset / BLOCK, run;
         !ret && disk->absent_blocks && (run = bitmap_next_run(disk->absent, &at, end));
         at += run) {
        struct piece piece;

        run = min_u64(run, DISK_MAX_BLOCKS - at % DISK_MAX_BLOCKS);
        ret = volume_find(disk->source, at * BLOCK, run * BLOCK, FIND_HOLES, &piece, err);

        bool hole = !ret && piece.kind == PIECE_ZEROS && piece.length == run * BLOCK;

        if (!ret && !hole)
            ret = volume_read(disk->source, room, at * BLOCK, run * BLOCK, err);
        if (!ret)
            ret = disk_install(disk, at, run, hole ? NULL : room, err);
    }
    return ret;
}

uint64_t disk_absent_blocks(struct disk *disk)
{
    return disk->absent_blocks;
}

void disk_absent_bitmap(struct disk *disk, uint64_t *absent)
{
    if (disk->absent_blocks)
        bitmap_or(absent, disk->absent, disk->blocks);
}

/* ---- Watches ---- */

void disk_watch(struct disk *disk, struct disk_watch *watch)
{
    pthread_mutex_lock(&disk->lock);
    pthread_mutex_lock(&disk->watch_lock);
    watch->next = disk->watches;
    disk->watches = watch;
    pthread_mutex_unlock(&disk->watch_lock);
    pthread_mutex_unlock(&disk->lock);
}

int disk_unwatch(struct disk *disk, struct disk_watch *watch, struct vmm_error *err)
{
    pthread_mutex_lock(&disk->lock);
    pthread_mutex_lock(&disk->watch_lock);
    if (disk->watches == watch)
        disk->watches = watch->next;
    for (struct disk_watch *each = disk->watches; each; each = each->next)
        if (each->next == watch)
            each->next = watch->next;
    pthread_mutex_unlock(&disk->watch_lock);
    pthread_mutex_unlock(&disk->lock);
    return watch->error.code ? error_copy(err, &watch->error) : 0;
}

void disk_mark(struct disk *disk, const void *since, const void *now, uint64_t *blocks)
{
    uint64_t *changed = disk->changes.changed;
    bool known = changed && since && !memcmp(since, disk->mark, DISK_MARK_BYTES);

    for (uint64_t i = 0; known && blocks && i < bitmap_words(disk->blocks); i++)
        blocks[i] &= changed[i];
    memcpy(disk->mark, now, DISK_MARK_BYTES);
    if (changed)
        bitmap_clear(changed, 0, disk->blocks);
    else if ((disk->changes.changed = bitmap_new(disk->blocks + 1)))
        disk_watch(disk, &disk->changes);
}

void disk_resize(struct disk *disk, uint64_t size_bytes)
{
    disk_unwatch(disk, &disk->changes, NULL);
    free(disk->changes.changed);
    disk->changes.changed = NULL;
    disk->volume->size_bytes = disk->size_bytes = size_bytes;
    disk->blocks = div_round_up(size_bytes, BLOCK);
}

/* Gives the sink the start of a range, and cuts `*count` to that. */
static int pay_some(struct disk *disk, struct disk_watch *watch, uint64_t first, uint64_t *count,
                    uint8_t *room)
{
    const struct volume *base = watch->over_base ? disk_base(disk) : NULL;
    uint64_t bytes = bytes_of(disk, first, *count);
    struct piece piece;
    int ret = volume_find(disk->volume, first * BLOCK, bytes, FIND_HOLES, &piece, &watch->error);

    if (ret)
        return ret;

    uint64_t whole = piece.length == bytes ? *count : piece.length / BLOCK;

    if (whole && ((base && piece.volume == base) || piece.kind == PIECE_ZEROS)) {
        *count = whole;
        return base && piece.volume == base ? 0
                                            : watch->sink->save(watch->sink, watch->first + first,
                                                                whole, NULL, &watch->error);
    }
    *count = base ? max_u64(whole, 1) : *count;
    ret = volume_read(disk->volume, room, first * BLOCK, *count * BLOCK, &watch->error);
    return ret ? ret
               : watch->sink->save(watch->sink, watch->first + first, *count, room, &watch->error);
}

/* With the lock held, and the range present. */
static void pay(struct disk *disk, struct disk_watch *watch, uint64_t first, uint64_t end,
                uint8_t *room)
{
    for (uint64_t count;
         watch->owed && !watch->error.code && (count = bitmap_next_run(watch->owed, &first, end));
         first += count) {
        count = min_u64(count, DISK_MAX_BLOCKS - first % DISK_MAX_BLOCKS);
        if (!pay_some(disk, watch, first, &count, room))
            bitmap_clear(watch->owed, first, count);
    }
}

int disk_pay(struct disk *disk, struct disk_watch *watch, uint64_t first, uint64_t count,
             uint8_t *room, struct vmm_error *err)
{
    int ret = any_set(watch->owed, first * BLOCK, count * BLOCK)
                  ? blocks_fetch(disk, first * BLOCK, count * BLOCK, room, err)
                  : 0;

    pthread_mutex_lock(&disk->lock);
    if (!ret)
        pay(disk, watch, first, first + count, room);
    if (!ret && watch->error.code)
        ret = error_copy(err, &watch->error);
    pthread_mutex_unlock(&disk->lock);
    return ret;
}

/* ---- Reading and writing ---- */

/* No watch is added, and no block becomes absent, while a write is under way. */
int blocks_write(struct disk *disk, const uint8_t *data, uint64_t offset, uint64_t length,
                 uint8_t *room, struct vmm_error *err)
{
    uint64_t first = offset / BLOCK, end = div_round_up(offset + length, BLOCK);
    int ret = 0;

    pthread_mutex_lock(&disk->lock);
    if (disk->absent_blocks && ((offset | length) % BLOCK || is_owed(disk, offset, length))) {
        pthread_mutex_unlock(&disk->lock);
        ret = blocks_fetch(disk, offset, length, room, err);
        pthread_mutex_lock(&disk->lock);
    }
    for (struct disk_watch *watch = disk->watches; !ret && watch; watch = watch->next)
        pay(disk, watch, first, end, room);
    if (!ret)
        ret = disk->volume->ops->write(disk->volume, data, offset, length, err);
    if (!ret)
        note_present(disk, first, end);
    pthread_mutex_unlock(&disk->lock);
    blocks_note_write(disk, offset, length);
    return ret;
}

int disk_write(struct disk *disk, uint64_t first, uint64_t count, const uint8_t *data,
               struct vmm_error *err)
{
    uint8_t *room = disk->watches || disk->absent_blocks ? malloc(count * BLOCK) : NULL;
    int ret = room || !(disk->watches || disk->absent_blocks)
                  ? blocks_write(disk, data, first * BLOCK, bytes_of(disk, first, count), room, err)
                  : error_no_memory(err);

    free(room);
    write_behind(disk, data ? count * BLOCK : 0);
    return ret;
}

int disk_read(struct disk *disk, uint64_t first, uint64_t count, uint8_t *data,
              struct vmm_error *err)
{
    int ret = blocks_fetch(disk, first * BLOCK, count * BLOCK, data, err);

    if (ret)
        return ret;
    pthread_mutex_lock(&disk->lock);
    ret = volume_read(disk->volume, data, first * BLOCK, count * BLOCK, err);
    pthread_mutex_unlock(&disk->lock);
    return ret;
}

int disk_find_data(struct disk *disk, uint64_t *blocks, struct vmm_error *err)
{
    struct piece piece = {0};
    int ret = 0;

    disk_absent_bitmap(disk, blocks);
    for (uint64_t at = 0; !ret && at < disk->size_bytes; at += piece.length) {
        pthread_mutex_lock(&disk->lock);
        ret = volume_find(disk->volume, at, min_u64(disk->size_bytes - at, 256 * MIB), FIND_HOLES,
                          &piece, err);
        pthread_mutex_unlock(&disk->lock);
        if (!ret && piece.kind != PIECE_ZEROS)
            bitmap_set(blocks, at / BLOCK, div_round_up(at + piece.length, BLOCK) - at / BLOCK);
    }
    return ret;
}

int disk_find_unchanged(struct disk *disk, const struct volume *origin, uint64_t *blocks,
                        struct vmm_error *err)
{
    struct piece piece = {0};
    int ret = 0;

    if (disk->source == origin)
        disk_absent_bitmap(disk, blocks);
    for (uint64_t at = 0; !ret && disk->volume->below == origin && at < disk->size_bytes;
         at += piece.length) {
        pthread_mutex_lock(&disk->lock);
        ret = volume_find(disk->volume, at, min_u64(disk->size_bytes - at, 256 * MIB), FIND_WAIT,
                          &piece, err);
        pthread_mutex_unlock(&disk->lock);

        uint64_t first = div_round_up(at, BLOCK), end = (at + piece.length) / BLOCK;

        if (!ret && piece.volume == origin && first < end)
            bitmap_set(blocks, first, end - first);
    }
    return ret;
}
