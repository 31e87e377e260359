#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "devices/block/qcow2_image.h"

#define MIN_CLUSTER_BITS 9
#define MAX_CLUSTER_BITS 21
#define MAX_DISK_BYTES   (UINT64_C(1) << 44)
#define FEATURE_DIRTY    1

int qcow2_damaged(const struct qcow2 *image, const char *how, struct vmm_error *err)
{
    return error_set(err, EBADMSG, "%s is damaged: %s; try 'qemu-img check'",
                     volume_name(&image->volume), how);
}

bool qcow2_holds(const struct qcow2 *image, uint64_t offset, uint64_t length)
{
    return offset && offset % image->cluster_bytes == 0 && range_within(offset, length, image->end);
}

int qcow2_get(struct qcow2 *image, void *data, uint64_t offset, size_t length,
              struct vmm_error *err)
{
    size_t done = 0;

    for (ssize_t got = 1; got && done < length; done += (size_t)got) {
        got = TEMP_FAILURE_RETRY(
            pread(image->volume.fd, (uint8_t *)data + done, length - done, (off_t)(offset + done)));
        if (got < 0)
            return error_errno(err, "cannot read %s", volume_name(&image->volume));
    }
    if (done < length && offset + done < image->file_bytes)
        return qcow2_damaged(image, "it has been cut short", err);
    memset((uint8_t *)data + done, 0, length - done);
    return 0;
}

void qcow2_packed_range(const struct qcow2 *image, uint64_t entry, uint64_t *offset,
                        uint64_t *length)
{
    unsigned offset_bits = 62 - (be32toh(image->header.cluster_bits) - 8);

    entry &= ENTRY_COMPRESSED - 1;
    *offset = entry & ((UINT64_C(1) << offset_bits) - 1);
    *length = ((entry >> offset_bits) + 1) * SECTOR_BYTES - *offset % SECTOR_BYTES;
}

static bool entry_is_sound(const struct qcow2 *image, uint64_t entry)
{
    uint64_t offset = entry & ENTRY_OFFSET, length;

    if (!(entry & ENTRY_COMPRESSED))
        return !offset || qcow2_holds(image, offset, 1);
    qcow2_packed_range(image, entry, &offset, &length);
    return offset < image->file_bytes;
}

int qcow2_table(struct qcow2 *image, uint64_t offset, uint64_t **out, struct vmm_error *err)
{
    uint64_t index = offset / image->cluster_bytes / image->table_entries;
    uint64_t place = be64toh(image->l1[index]) & ENTRY_OFFSET, *table;
    int ret;

    *out = image->tables[index];
    if (*out || !place)
        return 0;
    /* The second test keeps the tables in memory from outgrowing the file. */
    if (!qcow2_holds(image, place, image->cluster_bytes) ||
        image->table_count >= image->end / image->cluster_bytes)
        return qcow2_damaged(image, "its first table points out of the file", err);
    table = malloc(image->cluster_bytes);
    ret = table ? qcow2_get(image, table, place, image->cluster_bytes, err) : error_no_memory(err);
    for (uint64_t i = 0; !ret && i < image->table_entries; i++)
        if (!entry_is_sound(image, be64toh(table[i])))
            ret = qcow2_damaged(image, "a table points out of the file", err);
    if (ret) {
        free(table);
        return ret;
    }
    image->table_count++;
    *out = image->tables[index] = table;
    return 0;
}

static enum piece_kind kind_of(const struct qcow2 *image, uint64_t entry)
{
    uint64_t place = entry & ENTRY_OFFSET;

    if (entry & ENTRY_COMPRESSED)
        return PIECE_OTHER;
    if (entry & ENTRY_ZEROS)
        return PIECE_ZEROS;
    if (!place)
        return PIECE_BELOW;
    return place < image->file_bytes && place + image->cluster_bytes > image->file_bytes
               ? PIECE_OTHER
               : PIECE_FILE;
}

static int find(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err)
{
    struct qcow2 *image = qcow2_of(volume);
    uint64_t size = image->cluster_bytes, span = size * image->table_entries;
    uint64_t index = offset % span / size, length = size - offset % size, *table;
    int ret;

    if (effort == FIND_NOW && image->l1[offset / span] && !image->tables[offset / span])
        return -EAGAIN;
    ret = qcow2_table(image, offset, &table, err);
    piece->kind = PIECE_BELOW;
    piece->length = min_u64(piece->length, span - offset % span);
    if (ret || !table)
        return ret;
    piece->kind = kind_of(image, be64toh(table[index]));
    piece->offset = (be64toh(table[index]) & ENTRY_OFFSET) + offset % size;
    for (; length < piece->length && piece->kind != PIECE_OTHER; length += size) {
        uint64_t next = be64toh(table[++index]);

        if (kind_of(image, next) != piece->kind ||
            (piece->kind == PIECE_FILE && (next & ENTRY_OFFSET) != piece->offset + length))
            break;
    }
    piece->length = min_u64(piece->length, length);
    return 0;
}

static int unpack(struct qcow2 *image, uint64_t entry, struct vmm_error *err)
{
    z_stream stream = {0};
    uint64_t offset, length;
    int ret;

    if (!image->packed && !(image->packed = malloc(3 * image->cluster_bytes)))
        return error_no_memory(err);
    image->unpacked = image->packed + 2 * image->cluster_bytes;
    image->unpacked_entry = 0;
    qcow2_packed_range(image, entry, &offset, &length);
    ret = qcow2_get(image, image->packed, offset, length, err);
    if (ret || inflateInit2(&stream, -MAX_WBITS) != Z_OK)
        return ret ? ret : error_no_memory(err);
    stream.next_in = image->packed;
    stream.avail_in = (uInt)min_u64(length, image->file_bytes - offset);
    stream.next_out = image->unpacked;
    stream.avail_out = (uInt)image->cluster_bytes;
    ret = inflate(&stream, Z_FINISH);
    inflateEnd(&stream);
    if ((ret != Z_STREAM_END && ret != Z_BUF_ERROR) || stream.avail_out)
        return qcow2_damaged(image, "a cluster cannot be decompressed", err);
    image->unpacked_entry = entry;
    return 0;
}

/* Within one cluster, whose table find() has loaded. */
static int read_other(struct volume *volume, uint8_t *data, uint64_t offset, size_t length,
                      struct vmm_error *err)
{
    struct qcow2 *image = qcow2_of(volume);
    uint64_t cluster = offset / image->cluster_bytes, within = offset % image->cluster_bytes;
    uint64_t entry =
        be64toh(image->tables[cluster / image->table_entries][cluster % image->table_entries]);
    int ret;

    if (!(entry & ENTRY_COMPRESSED))
        return qcow2_get(image, data, (entry & ENTRY_OFFSET) + within, length, err);
    ret = entry == image->unpacked_entry ? 0 : unpack(image, entry, err);
    if (!ret)
        memcpy(data, image->unpacked + within, length);
    return ret;
}

static const char *unreadable_part(const struct qcow2_header *header)
{
    static const char *const features[] = {NULL, "a mark that it is corrupt",
                                           "a separate data file", "zstd compression",
                                           "subclusters"};
    uint64_t unknown = be64toh(header->incompatible) & ~(uint64_t)FEATURE_DIRTY;

    if (header->encryption)
        return "encryption";
    if (!unknown)
        return NULL;
    return unknown >> ARRAY_SIZE(features) ? "an unknown feature"
                                           : features[__builtin_ctzll(unknown)];
}

static const char *unwritable_part(const struct qcow2_header *header)
{
    if (header->snapshots)
        return "internal snapshots";
    if (header->incompatible)
        return "reference counts that are out of date";
    return be32toh(header->count_order) != COUNT_ORDER ? "unusual reference counts" : NULL;
}

static int check_header(struct qcow2 *image, struct vmm_error *err)
{
    struct qcow2_header *header = &image->header;
    const char *name = volume_name(&image->volume), *part;
    uint32_t version = be32toh(header->version), bits = be32toh(header->cluster_bits);

    if (be32toh(header->magic) != QCOW2_MAGIC)
        return error_set(err, EINVAL, "%s is not a qcow2 image", name);
    if (version != 2 && version != 3)
        return error_set(err, ENOTSUP, "%s is of qcow version %u, and vmm reads 2 and 3", name,
                         version);
    if (version == 2) {
        header->incompatible = header->autoclear = 0;
        header->count_order = htobe32(COUNT_ORDER);
    }
    if ((part = unreadable_part(header)))
        return error_set(err, ENOTSUP, "%s has %s; copy it with 'qemu-img convert'", name, part);
    if (!image->volume.read_only && (part = unwritable_part(header)))
        return error_set(err, ENOTSUP, "%s has %s, so vmm can only read it; add ',cow' or ',ro'",
                         name, part);
    if (bits < MIN_CLUSTER_BITS || bits > MAX_CLUSTER_BITS ||
        (header->backing_offset && (be32toh(header->backing_bytes) > MAX_BACKING_BYTES ||
                                    be64toh(header->backing_offset) >> bits)))
        return qcow2_damaged(image, "its header gives impossible sizes", err);
    if (be64toh(header->size_bytes) > MAX_DISK_BYTES)
        return error_set(err, EFBIG, "%s is a disk of more than 16 TiB", name);
    image->cluster_bytes = UINT64_C(1) << bits;
    image->table_entries = image->cluster_bytes / sizeof(uint64_t);
    return 0;
}

static void forget(struct volume *volume)
{
    struct qcow2 *image = qcow2_of(volume);

    for (uint64_t i = 0; image->tables && i < image->l1_entries; i++)
        free(image->tables[i]);
    free(image->tables);
    free(image->l1);
    free(image->packed);
    free(image->counts);
    free(image->changed_tables);
    free(image->released);
    free(image->cluster);
    *image = (struct qcow2){.volume = *volume};
}

static int load(struct qcow2 *image, struct vmm_error *err)
{
    const struct qcow2_header *header = &image->header;
    int ret = qcow2_get(image, &image->header, 0, sizeof(*header), err);

    if (ret || (ret = check_header(image, err)))
        return ret;

    uint64_t size_bytes = align_down(be64toh(header->size_bytes), SECTOR_BYTES);
    uint64_t entries = div_round_up(size_bytes, image->cluster_bytes * image->table_entries);
    uint64_t l1_bytes = entries * sizeof(uint64_t);

    image->file_bytes = (uint64_t)lseek(image->volume.fd, 0, SEEK_END);
    image->end = image->counted = align_up(image->file_bytes, image->cluster_bytes);
    if (entries > be32toh(header->l1_entries) || l1_bytes > MAX_L1_BYTES ||
        (entries && !qcow2_holds(image, be64toh(header->l1_offset), l1_bytes)))
        return qcow2_damaged(image, "its first table does not fit", err);
    image->l1 = malloc(l1_bytes + 1);
    image->tables = calloc(entries + 1, sizeof(*image->tables));
    if (!image->l1 || !image->tables)
        return error_no_memory(err);
    image->l1_entries = entries;
    ret = entries ? qcow2_get(image, image->l1, be64toh(header->l1_offset), l1_bytes, err) : 0;
    if (!ret && header->backing_offset)
        ret = qcow2_get(image, image->backing, be64toh(header->backing_offset),
                        be32toh(header->backing_bytes), err);
    image->volume.size_bytes = size_bytes;
    return ret;
}

/* A failure leaves the tables as they were. */
static int reload(struct volume *volume, struct vmm_error *err)
{
    int ret = qcow2_flush(volume, true, err);
    struct qcow2 fresh = {.volume = *volume};

    if (!ret)
        ret = load(&fresh, err);
    if (!ret && qcow2_of(volume)->l1 && fresh.volume.size_bytes != volume->size_bytes)
        ret = error_set(err, EINVAL, "%s has been resized", volume_name(volume));
    forget(ret ? &fresh.volume : volume);
    if (!ret)
        *qcow2_of(volume) = fresh;
    return ret;
}

struct volume *qcow2_new(int fd)
{
    static const struct volume_ops ops = {find,        read_other, qcow2_write,
                                          qcow2_flush, reload,     forget};

    return volume_new(sizeof(struct qcow2), &ops, fd, 0);
}

/* Files move, so a base may also be known by its last name, if the one that is named is gone. */
int qcow2_check_base(const struct volume *volume, struct vmm_error *err)
{
    const char *named = qcow2_of(volume)->backing, *name = volume_name(volume);
    const struct volume *base = volume->below;
    struct stat expected, given;

    if (!base && !*named)
        return 0;
    if (!base)
        return error_set(err, EINVAL,
                         "%s needs a base, which an image may not choose; give --disk "
                         "BASE,overlay=%s, or merge them with 'qemu-img convert'",
                         name, name);
    if (!*named)
        return error_set(err, EINVAL, "%s is a whole disk, and no overlay; give it format=qcow2",
                         name);
    if (*named == '/' && !stat(named, &expected) && !fstat(base->fd, &given)
            ? expected.st_dev == given.st_dev && expected.st_ino == given.st_ino
            : !strcmp(basename(named), basename(base->path)))
        return 0;
    return error_set(err, EINVAL,
                     "%s is an overlay of %s, not of %s; if they are the same, say so with "
                     "'qemu-img rebase -u'",
                     name, named, base->path);
}
