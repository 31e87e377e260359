/*
 * Data goes to the file at once, and tables only in a flush: first the reference counts, then what
 * points to the counted clusters. So a crash at any moment may leak clusters, and does no more.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "devices/block/qcow2_image.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"

/* With small clusters a guest's block is never more than one write. Vast disks need large ones. */
#define SMALL_CLUSTER_BITS 12
#define LARGE_CLUSTER_BITS 16
#define MAX_SMALL_BYTES    (256 * GIB)

#define EXTENSION_BACKING_FORMAT 0xe2792aca

static int sync_file(struct qcow2 *image, bool durable, struct vmm_error *err)
{
    /* Not -ENOSPC, since the kernel has dropped the data and a repeat would not tell. */
    return durable && fdatasync(image->volume.fd)
               ? error_set(err, EIO, "cannot flush %s: %s", volume_name(&image->volume),
                           strerrordesc_np(errno))
               : 0;
}

static int append(struct qcow2 *image, const void *data, uint64_t length, uint64_t *place,
                  struct vmm_error *err)
{
    int ret = volume_put(&image->volume, data, image->end, length, err);

    if (!ret) {
        *place = image->end;
        image->end += length;
        image->volume.dirty = true;
    }
    return ret;
}

static int append_zeros(struct qcow2 *image, uint64_t *place, struct vmm_error *err)
{
    return append(image, memset(image->cluster, 0, image->cluster_bytes), image->cluster_bytes,
                  place, err);
}

/* ---- Reference counts ---- */

static uint64_t counts_per_block(const struct qcow2 *image)
{
    return image->cluster_bytes / sizeof(uint16_t);
}

/* Where the count of the cluster at `offset` is. Makes its block if need be. */
static int find_count(struct qcow2 *image, uint64_t offset, uint64_t *place, struct vmm_error *err)
{
    uint64_t cluster = offset / image->cluster_bytes, index = cluster / counts_per_block(image);
    uint64_t block = 0;
    int ret = 0;

    if (index >= image->counts_entries)
        return qcow2_damaged(image, "it has outgrown its reference counts", err);
    if (!image->counts[index] && !(ret = append_zeros(image, &block, err))) {
        image->counts[index] = htobe64(block);
        image->counts_changed = true;
    }
    *place = be64toh(image->counts[index]) + cluster % counts_per_block(image) * sizeof(uint16_t);
    return ret;
}

static int count_new_clusters(struct qcow2 *image, struct vmm_error *err)
{
    uint64_t most = counts_per_block(image), place = 0;
    int ret = 0;

    while (!ret && image->counted < image->end &&
           !(ret = find_count(image, image->counted, &place, err))) {
        uint64_t count = min_u64((image->end - image->counted) / image->cluster_bytes,
                                 most - image->counted / image->cluster_bytes % most);

        for (uint64_t i = 0; i < count; i++)
            ((uint16_t *)image->cluster)[i] = htobe16(1);
        ret = volume_put(&image->volume, image->cluster, place, count * sizeof(uint16_t), err);
        image->counted += ret ? 0 : count * image->cluster_bytes;
    }
    return ret;
}

static int uncount(struct qcow2 *image, uint64_t offset, uint64_t length, struct vmm_error *err)
{
    int ret = 0;

    for (uint64_t at = align_down(offset, image->cluster_bytes), place = 0;
         !ret && at < offset + length; at += image->cluster_bytes) {
        uint16_t count = 0;

        ret = find_count(image, at, &place, err);
        if (!ret)
            ret = qcow2_get(image, &count, place, sizeof(count), err);
        if (!ret && count)
            ret = volume_put(&image->volume, &(uint16_t){htobe16(be16toh(count) - 1)}, place,
                             sizeof(count), err);
    }
    return ret;
}

static int put_counts(struct qcow2 *image, uint64_t place, bool durable, struct vmm_error *err)
{
    uint64_t used = image->end / image->cluster_bytes / counts_per_block(image) + 1;
    int ret = volume_put(&image->volume, image->counts, place,
                         min_u64(used, image->counts_entries) * sizeof(uint64_t), err);

    if (!ret)
        ret = sync_file(image, durable, err);
    image->counts_changed = ret != 0;
    return ret;
}

/* Version 2's header is shorter, and its extensions follow. */
static int put_header(struct qcow2 *image, struct vmm_error *err)
{
    int ret =
        volume_put(&image->volume, &image->header, 0,
                   be32toh(image->header.version) == 2 ? offsetof(struct qcow2_header, incompatible)
                                                       : sizeof(image->header),
                   err);

    return ret ? ret : sync_file(image, true, err);
}

static int move_counts(struct qcow2 *image, uint64_t old_bytes, struct vmm_error *err)
{
    uint64_t bytes = image->counts_entries * sizeof(uint64_t), place = 0;
    uint64_t old = be64toh(image->header.counts_offset);
    int ret = append(image, image->counts, bytes, &place, err);

    if (ret || (ret = count_new_clusters(image, err)) ||
        (ret = put_counts(image, place, true, err)))
        return ret;
    image->header.counts_offset = htobe64(place);
    image->header.counts_clusters = htobe32((uint32_t)(bytes / image->cluster_bytes));
    ret = put_header(image, err);
    return ret ? ret : uncount(image, old, old_bytes, err);
}

/* Gives the table of counts room for a disk that is written all over, so that it never moves again.
 */
static int load_counts(struct qcow2 *image, struct vmm_error *err)
{
    uint64_t size = image->cluster_bytes, place = be64toh(image->header.counts_offset);
    uint64_t old_bytes = be32toh(image->header.counts_clusters) * size;
    uint64_t clusters = (image->end + image->volume.size_bytes) / size + image->l1_entries;
    uint64_t blocks = (clusters + clusters / 64) / counts_per_block(image) + 2;
    uint64_t bytes = max_u64(old_bytes, align_up(blocks * sizeof(uint64_t), size));
    int ret;

    if (bytes > MAX_COUNTS_BYTES || !old_bytes || !qcow2_holds(image, place, old_bytes))
        return qcow2_damaged(image, "its reference counts do not fit", err);
    image->counts = calloc(1, bytes);
    image->counts_entries = bytes / sizeof(uint64_t);
    ret = image->counts ? qcow2_get(image, image->counts, place, old_bytes, err)
                        : error_no_memory(err);
    for (uint64_t i = 0; !ret && i < image->counts_entries; i++)
        if (image->counts[i] && !qcow2_holds(image, be64toh(image->counts[i]), size))
            ret = qcow2_damaged(image, "its reference counts lie out of the file", err);
    return ret || bytes == old_bytes ? ret : move_counts(image, old_bytes, err);
}

static int prepare(struct qcow2 *image, struct vmm_error *err)
{
    uint64_t end = image->end;
    int ret = 0;

    if (!image->cluster)
        image->cluster = malloc(image->cluster_bytes);
    if (!image->changed_tables)
        image->changed_tables = bitmap_new(image->l1_entries + 1);
    if (!image->cluster || !image->changed_tables)
        return error_no_memory(err);
    /* Those bits vouch for things, such as bitmaps, that only their owners keep up to date. */
    if (image->header.autoclear) {
        image->header.autoclear = 0;
        ret = put_header(image, err);
    }
    if (!ret && (ret = load_counts(image, err))) {
        free(image->counts);
        image->counts = NULL;
        image->counted = max_u64(end, image->end);
        image->volume.dirty = false;
    }
    return ret;
}

/* ---- Flushing ---- */

static int put_tables(struct qcow2 *image, struct vmm_error *err)
{
    int ret = 0;

    for (uint64_t i = 0; !ret && (i = bitmap_find(image->changed_tables, i, image->l1_entries,
                                                  true)) < image->l1_entries;
         i++) {
        ret = volume_put(&image->volume, image->tables[i], be64toh(image->l1[i]) & ENTRY_OFFSET,
                         image->cluster_bytes, err);
        if (!ret)
            ret = volume_put(&image->volume, &image->l1[i],
                             be64toh(image->header.l1_offset) + i * sizeof(uint64_t),
                             sizeof(uint64_t), err);
        if (!ret)
            bitmap_clear(image->changed_tables, i, 1);
    }
    return ret;
}

int qcow2_flush(struct volume *volume, bool durable, struct vmm_error *err)
{
    struct qcow2 *image = qcow2_of(volume);
    uint64_t offset, length;
    int ret;

    if (!volume->dirty)
        return 0;
    if ((ret = count_new_clusters(image, err)) || (ret = sync_file(image, durable, err)) ||
        (image->counts_changed &&
         (ret = put_counts(image, be64toh(image->header.counts_offset), durable, err))) ||
        (ret = put_tables(image, err)) || (ret = sync_file(image, durable, err)))
        return ret;
    while (!ret && image->released_count) {
        qcow2_packed_range(image, image->released[--image->released_count], &offset, &length);
        ret = uncount(image, offset, length, err);
    }
    volume->dirty = ret != 0;
    return ret;
}

/* ---- Writing ---- */

/* A new table is zeros in the file before anything points to it. */
static int make_table(struct qcow2 *image, uint64_t index, struct vmm_error *err)
{
    uint64_t *table = calloc(1, image->cluster_bytes), place = 0;
    int ret = table ? append_zeros(image, &place, err) : error_no_memory(err);

    if (ret) {
        free(table);
        return ret;
    }
    image->tables[index] = table;
    image->table_count++;
    image->l1[index] = htobe64(place | ENTRY_COPIED);
    bitmap_set(image->changed_tables, index, 1);
    return 0;
}

static int note_released(struct qcow2 *image, uint64_t entry, struct vmm_error *err)
{
    size_t count = image->released_count;

    if (!(count & (count - 1))) {
        uint64_t *larger = reallocarray(image->released, 2 * count + 1, sizeof(*larger));

        if (!larger)
            return error_no_memory(err);
        image->released = larger;
    }
    image->released[image->released_count++] = entry;
    return 0;
}

/* Gives a cluster that has no contents of its own, or only compressed ones, a new entry. */
static int replace(struct qcow2 *image, uint64_t *entry, const uint8_t *data, uint64_t offset,
                   uint64_t length, struct vmm_error *err)
{
    uint64_t size = image->cluster_bytes, old = be64toh(*entry), value = ENTRY_ZEROS;
    uint64_t place = old & ENTRY_COMPRESSED ? 0 : old & ENTRY_OFFSET;
    int ret = 0;

    if (data || place || length < size || be32toh(image->header.version) == 2) {
        if (length < size)
            ret = volume_read(&image->volume, image->cluster, align_down(offset, size), size, err);
        if (data)
            memcpy(image->cluster + offset % size, data, length);
        else
            memset(image->cluster + offset % size, 0, length);
        if (!ret)
            ret = place ? volume_put(&image->volume, image->cluster, place, size, err)
                        : append(image, image->cluster, size, &place, err);
        value = place | ENTRY_COPIED;
    }
    if (!ret && old & ENTRY_COMPRESSED)
        ret = note_released(image, old, err);
    if (!ret)
        *entry = htobe64(value);
    return ret;
}

/* Writes the start of a range, and cuts `*length` to that. */
static int write_some(struct qcow2 *image, const uint8_t *data, uint64_t offset, uint64_t *length,
                      struct vmm_error *err)
{
    uint64_t size = image->cluster_bytes, at = offset / size % image->table_entries;
    uint64_t index = offset / size / image->table_entries, whole = 0, place = 0, *table;
    struct piece piece;
    int ret = volume_find(&image->volume, offset, *length, FIND_WAIT, &piece, err);

    if (ret)
        return ret;
    if (piece.kind == PIECE_FILE ? piece.volume == &image->volume
                                 : piece.kind == PIECE_ZEROS && !data) {
        *length = piece.length;
        return piece.kind == PIECE_ZEROS
                   ? 0
                   : volume_put(&image->volume, data, piece.offset, piece.length, err);
    }
    if (!image->tables[index] && (ret = make_table(image, index, err)))
        return ret;
    table = image->tables[index];
    bitmap_set(image->changed_tables, index, 1);
    image->volume.dirty = true;
    while (data && offset % size == 0 && whole < *length / size &&
           at + whole < image->table_entries && !table[at + whole])
        whole++;
    *length = whole ? whole * size : min_u64(*length, size - offset % size);
    if (!whole)
        return replace(image, &table[at], data, offset, *length, err);
    ret = append(image, data, *length, &place, err);
    for (uint64_t i = 0; !ret && i < whole; i++)
        table[at + i] = htobe64((place + i * size) | ENTRY_COPIED);
    return ret;
}

int qcow2_write(struct volume *volume, const uint8_t *data, uint64_t offset, uint64_t length,
                struct vmm_error *err)
{
    struct qcow2 *image = qcow2_of(volume);
    int ret = image->counts ? 0 : prepare(image, err);

    for (uint64_t done = 0, step; !ret && done < length; done += step) {
        step = length - done;
        ret = write_some(image, data ? data + done : NULL, offset + done, &step, err);
    }
    return ret;
}

/* ---- A new image: the header, one block of counts, their table and the first table ---- */

struct __attribute__((packed)) first_cluster {
    struct qcow2_header header;
    uint32_t extension, format_bytes;
    char format[8];
    uint64_t last_extension;
    char backing[MAX_BACKING_BYTES + 1];
};

int qcow2_format(int fd, const char *path, uint64_t size_bytes, const struct volume *base,
                 struct vmm_error *err)
{
    uint32_t bits = size_bytes <= MAX_SMALL_BYTES ? SMALL_CLUSTER_BITS : LARGE_CLUSTER_BITS;
    uint64_t size = UINT64_C(1) << bits, entries = div_round_up(size_bytes, size * size / 8);
    uint64_t clusters = 3 + div_round_up(entries * sizeof(uint64_t), size);
    struct first_cluster first = {.header = {.magic = htobe32(QCOW2_MAGIC),
                                             .version = htobe32(3),
                                             .cluster_bits = htobe32(bits),
                                             .size_bytes = htobe64(size_bytes),
                                             .l1_entries = htobe32((uint32_t)entries),
                                             .l1_offset = htobe64(3 * size),
                                             .counts_offset = htobe64(2 * size),
                                             .counts_clusters = htobe32(1),
                                             .count_order = htobe32(COUNT_ORDER),
                                             .header_bytes = htobe32(sizeof(first.header))}};
    char absolute[PATH_MAX];
    int ret;

    if (base) {
        if (!realpath(base->path, absolute) || strlen(absolute) > MAX_BACKING_BYTES)
            return error_set(err, ENAMETOOLONG, "an overlay cannot name %s as its base",
                             base->path);
        memcpy(first.backing, absolute, strlen(absolute));
        first.header.backing_offset = htobe64(offsetof(struct first_cluster, backing));
        first.header.backing_bytes = htobe32((uint32_t)strlen(absolute));
        first.extension = htobe32(EXTENSION_BACKING_FORMAT);
        memcpy(first.format, base->format == VMM_DISK_QCOW2 ? "qcow2" : "raw\0\0", sizeof("qcow2"));
        first.format_bytes = htobe32((uint32_t)strlen(first.format));
    }
    ret =
        ftruncate(fd, (off_t)(clusters * size)) ? -errno : pwrite_all(fd, &first, sizeof(first), 0);
    for (uint64_t i = 0; !ret && i < clusters; i++)
        ret =
            pwrite_all(fd, &(uint16_t){htobe16(1)}, sizeof(uint16_t), size + i * sizeof(uint16_t));
    if (!ret)
        ret = pwrite_all(fd, &(uint64_t){htobe64(size)}, sizeof(uint64_t), 2 * size);
    return ret ? error_code(err, ret, "cannot write %s", path) : 0;
}
