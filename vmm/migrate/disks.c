#include "vmm/migrate/disks.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/codec.h"

#define MIN_GROUP_BYTES (64 * KIB)
#define MAX_GROUPS      (UINT64_C(1) << 18) /* of one disk */

struct survey {
    const struct placed_disk *placed;
    struct session *session;
    uint64_t seed, group_blocks, groups;
    uint64_t *data; /* by block: it may not be zeros */
    uint8_t *room;
};

/* free() `data` and `room`, even if it fails. */
static int survey_begin(struct survey *survey, struct vmm_error *err)
{
    uint64_t blocks = survey->placed->blocks;

    survey->group_blocks = div_round_up(MIN_GROUP_BYTES, host_page_bytes());
    while ((survey->groups = div_round_up(blocks, survey->group_blocks)) > MAX_GROUPS)
        survey->group_blocks *= 2;
    survey->data = bitmap_new(blocks + 1);
    survey->room = malloc(DISK_MAX_BYTES);
    return survey->data && survey->room ? disk_find_data(survey->placed->disk, survey->data, err)
                                        : error_no_memory(err);
}

/* 0 for zeros. The guest cannot know the seed, and so cannot make a change pass for none. */
static int sum_group(struct survey *survey, uint64_t first, uint64_t end, uint64_t *sum,
                     struct vmm_error *err)
{
    int ret = survey->session->broken ? session_break(survey->session, err) : 0;

    *sum = 0;
    for (uint64_t count; !ret && first < end; first += count) {
        count = min_u64(end - first, DISK_MAX_BLOCKS);
        if (bitmap_find(survey->data, first, first + count, true) < first + count &&
            !(ret = disk_read(survey->placed->disk, first, count, survey->room, err)) &&
            !is_all_zero(survey->room, count * host_page_bytes()))
            *sum = XXH3_64bits_withSeed(survey->room, count * host_page_bytes(),
                                        survey->seed + first + *sum) |
                   1;
    }
    return ret;
}

/* Writes the sums, or reads them and makes `data` the blocks that differ. */
static int code_sums(struct survey *survey, struct codec *codec, struct vmm_error *err)
{
    bool has_base = disk_base(survey->placed->disk);
    int ret = 0;

    codec_bool(codec, &has_base);
    if (has_base || codec->reading)
        ret = survey_begin(survey, err);
    for (uint64_t i = 0; !ret && has_base && !codec->failure && i < survey->groups; i++) {
        uint64_t first = i * survey->group_blocks, ours = 0, theirs = 0;
        uint64_t end = min_u64(first + survey->group_blocks, survey->placed->blocks);

        if (!codec->reading)
            ret = sum_group(survey, first, end, &theirs, err);
        codec_u64(codec, &theirs);
        if (codec->reading && theirs && !(ret = sum_group(survey, first, end, &ours, err)))
            (ours == theirs ? bitmap_clear : bitmap_set)(survey->data, first, end - first);
    }
    return ret;
}

static int survey_all(const struct disk_set *disks, struct survey common, struct codec *codec,
                      uint64_t *pending, struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < disks->count; i++) {
        struct survey survey = common;

        survey.placed = &disks->list[i];
        ret = code_sums(&survey, codec, err);
        if (!ret && pending)
            bitmap_or(pending + survey.placed->first / 64, survey.data, survey.placed->blocks);
        free(survey.data);
        free(survey.room);
    }
    return ret;
}

int disks_sum(const struct disk_set *disks, struct session *session, uint64_t seed,
              struct message *message, struct vmm_error *err)
{
    struct codec codec = codec_growing_writer();
    int ret =
        survey_all(disks, (struct survey){.session = session, .seed = seed}, &codec, NULL, err);

    *message = (struct message){MESSAGE_SUMS, .blob = codec.data, .blob_bytes = codec.position};
    return ret || !codec.failure ? ret : error_no_memory(err);
}

int disks_compare(const struct disk_set *disks, struct session *session, uint64_t seed,
                  const struct message *sums, uint64_t *pending, struct vmm_error *err)
{
    struct codec codec = codec_reader(sums->blob, sums->blob_bytes);
    int ret =
        survey_all(disks, (struct survey){.session = session, .seed = seed}, &codec, pending, err);

    return ret ? ret : codec_finish(&codec, "the target's list of what its disks have", err);
}

const struct placed_disk *disks_locate(const struct disk_set *disks, uint64_t first, uint64_t count)
{
    uint64_t within = count;
    const struct placed_disk *placed = disks ? disk_set_find(disks, first, &within) : NULL;

    return within == count && count <= DISK_MAX_BLOCKS ? placed : NULL;
}

/* ---- The target's blocks ---- */

struct remote_disk {
    struct volume volume;
    struct page_source *source;
    unsigned lane;
    uint64_t first;
};

static int find(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err)
{
    (void)volume, (void)offset, (void)effort, (void)err;
    piece->kind = PIECE_OTHER;
    return 0;
}

/* A disk asks its source only for whole blocks. */
static int fetch(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                 struct vmm_error *err)
{
    struct remote_disk *disk = CONTAINER_OF(volume, struct remote_disk, volume);
    uint64_t size = host_page_bytes(), zero[WIRE_MAX_RANGE_PAGES / 64] = {0};
    struct page_fetch request = {disk->lane, disk->first + offset / size, length / size, true, data,
                                 zero};
    int ret = disk->source->fetch(disk->source, &request, err);

    for (uint64_t i = 0, run; !ret && (run = bitmap_next_run(zero, &i, request.count)); i += run)
        memset(data + i * size, 0, run * size);
    return ret;
}

int disks_attach(const struct disk_set *disks, struct page_source *source, unsigned lane,
                 struct vmm_error *err)
{
    static const struct volume_ops ops = {.find = find, .read = fetch};
    int ret = 0;

    for (unsigned i = 0; !ret && i < disks->count; i++) {
        const struct placed_disk *placed = &disks->list[i];
        struct remote_disk *disk =
            volume_new(sizeof(*disk), &ops, -1, placed->blocks * host_page_bytes());

        if (disk)
            *disk = (struct remote_disk){disk->volume, source, lane, placed->first};
        ret = disk_attach(placed->disk, (struct volume *)disk, err);
    }
    return ret;
}

void disks_invalidate(const struct disk_set *disks, uint64_t *stale)
{
    for (unsigned i = 0; i < disks->count; i++) {
        const struct placed_disk *placed = &disks->list[i];

        for (uint64_t at = placed->first, count;
             (count = bitmap_next_run(stale, &at, placed->first + placed->blocks)); at += count) {
            bitmap_clear(stale, at, count);
            disk_invalidate(placed->disk, at - placed->first, count);
        }
    }
}

int disks_store(const struct placed_disk *placed, const struct page_range *range,
                const uint8_t *data, bool only_absent, struct vmm_error *err)
{
    int ret = 0;

    for (uint64_t i = 0, count; !ret && (count = bitmap_next_run(range->carried, &i, range->count));
         i += count) {
        bool zero = bitmap_test(range->zero, i);

        count = bitmap_find(range->zero, i, i + count, !zero) - i;
        ret = (only_absent ? disk_install
                           : disk_write)(placed->disk, range->first - placed->first + i, count,
                                         zero ? NULL : data + i * host_page_bytes(), err);
    }
    return ret;
}

uint64_t disks_absent(const struct disk_set *disks, uint64_t *bitmap)
{
    uint64_t count = 0;

    for (unsigned i = 0; i < disks->count; i++) {
        count += disk_absent_blocks(disks->list[i].disk);
        if (bitmap)
            disk_absent_bitmap(disks->list[i].disk, bitmap + disks->list[i].first / 64);
    }
    return count;
}
